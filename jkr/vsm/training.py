"""Learns VSM's parameters."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jkr._boundary import inputs, padding
from jkr._boundary.placing import where_the_data_lie
from jkr._core import devices
from jkr._core.arrays import count, scalar
from jkr._core.compiling import refuse_gradients
from jkr._core.numerics import safe_divide
from jkr._core.wild import inliers, mean_and_sd
from jkr._engine import strays
from jkr._engine.data import Data
from jkr._engine.leave_out import LeftOut, in_shuffled_order, tuning_labels
from jkr._engine.nearest import search
from jkr._engine.programs import program
from jkr.metrics import Scaled
from jkr.vsm import model
from jkr.vsm.model import Params
from jkr.vsm.step import (
    Callback,
    Progress,
    for_plain_params,
    has_line_search,
    minibatches,
    report,
    seed_of,
    update,
)

__all__ = ["Progress", "fit"]

_ADAM = optax.adam(0.1, b2=0.99)
_STEPS, _UPDATES, _BATCH = 100, 5, 256
_WATCHED = 2048  # rows whose loss picks the best step, and stops the loop
_PATIENCE, _TOLERANCE = 5, 1e-3  # steps that may pass without so large a relative gain


@where_the_data_lie
def fit(
    X: ArrayLike,
    targets: ArrayLike,
    *,
    optimizer: optax.GradientTransformation | None = None,
    params: Params | None = None,
    num_neighbors: int = model.NEIGHBORS,
    stabilizer: ArrayLike = model.STABILIZER,
    steps: int = _STEPS,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    key: Array | None = None,
    callback: Callback | None = None,
    mesh: Mesh | None = None,
) -> tuple[Params, Array]:
    """Minimises `vsm.loss`, anchored at wₖ = 1/sd, in one compiled optax loop.

    Each step finds the neighbours afresh, records the loss, and makes five updates. The loop stops
    when six steps in a row gain under 0.1%. Past 2,048 rows, updates take minibatches, and the loss
    is recorded on a fixed 2,048. A row is left out with its group and its copies.
    Targets other than class probabilities are standardised, so λ suits any units.

    Args:
        X: `(n, d)`, in any units.
        targets: `(n, *output)` floats.
        optimizer: one of optax's. Its update is also given `value`, `grad`, `value_fn`, `obj_fn`
            and `grad_fn`. By default, Adam.
        params: where to start. By default, `vsm.init(X)`.
        num_neighbors: J.
        stabilizer: λ.
        steps: the most steps to take.
        weights: `(n,)`. They multiply a row's vote, and its error.
        groups: `(n,)` ids of rows whose noise is dependent.
        key: draws other minibatches. Without it the fit is deterministic.
        callback: called with a `Progress` after each step.
        mesh: a `jax.sharding.Mesh`, among whose devices the left-out rows are split.

    Returns:
        The parameters with the least recorded loss, and the `(steps,)` losses, NaN after the last.

    Example:
        >>> X = np.random.default_rng(0).normal(size=(200, 2))
        >>> params, losses = jkr.vsm.fit(X, np.sin(2 * X[:, 0]))
        >>> bool(params.log_weights[0] > params.log_weights[1] + 1)
        True
    """
    data = inputs.rows(
        X, model.float_targets(targets), weights=weights, groups=groups, y_name="targets"
    )
    return fit_rows(
        padding.rows(data),
        None if params is None else model.checked_params(params, data),
        scalar(stabilizer, "stabilizer", or_zero=True),
        seed_of(key),
        optimizer=_ADAM if optimizer is None else optimizer,
        k=count(num_neighbors, "num_neighbors"),
        steps=count(steps, "steps"),
        callback=callback,
        mesh=devices.checked(mesh),
    )


@program
def fit_rows(
    data: Data,
    start: Params | None,
    stabilizer: ArrayLike,
    seed: Array,
    *,
    optimizer: optax.GradientTransformation = _ADAM,
    k: int = model.NEIGHBORS,
    steps: int = _STEPS,
    callback: Callback | None,
) -> tuple[Params, Array]:
    data, start, stabilizer = refuse_gradients(
        (data, start, stabilizer), "vsm.fit", "vsm.loss or kernel_estimate"
    )
    data = lax.stop_gradient(data.cleaned())
    are_inliers = jnp.hstack([inliers(data.X, data.weights > 0), strays.inliers_of_y(data)])
    data = in_shuffled_order(strays.without_strays(data, are_inliers))
    labels, anchor = tuning_labels(data), model.starting_params(data)
    _, sd = mean_and_sd(data.y, data.weights[:, None])
    scale = jnp.where(model.are_probabilities(data), 1, safe_divide(1, sd))
    data = dataclasses.replace(data, y=data.y * scale)

    # The optimizer moves 1 + ln(w/w⁰), which is free of units. Some optimizers step in proportion
    # to a parameter's size, hence the 1; and some refuse a scalar, so ln r has an axis.
    def absolute(relative: Params) -> Params:
        return Params(relative.log_weights - 1 + anchor.log_weights, relative.log_r[0])

    def find(relative: Params, rows: Array) -> Array:
        metric = Scaled(jnp.exp(absolute(relative).log_weights))
        left_out = LeftOut(labels, labels.T[rows])
        return search(data.X, data.weights > 0, metric, data.X[rows], k, left_out)

    def loss(relative: Params, rows: Array, lists: Array) -> Array:
        params = absolute(relative)
        return model.mean_error(params, data, rows, lists) + model.stabilizer_term(
            params, data, anchor.log_weights, stabilizer
        )

    start = anchor if start is None else lax.stop_gradient(start)
    varies = anchor.log_weights > model.IGNORED
    offset = jnp.where(varies, jnp.maximum(start.log_weights - anchor.log_weights, -60), 0)
    relative = Params(1 + offset, start.log_r[None])
    best, losses = _train(relative, loss, find, data.weights, optimizer, steps, seed, callback)
    data = dataclasses.replace(data, valid=data.valid & jnp.isfinite(losses[0]))
    return data.checked((absolute(best), losses))


class _State(NamedTuple):
    step: Array
    params: Params
    optimizer: Any
    best: Params
    losses: Array
    idle: Array  # steps since the last gain


def _train(
    params: Params,
    loss: Callable[[Params, Array, Array], Array],
    find: Callable[[Params, Array], Array],
    weights: Array,
    optimizer: Any,
    steps: int,
    seed: Array,
    callback: Callback | None,
) -> tuple[Params, Array]:
    """Each step finds the neighbours afresh, records the loss, and makes a few updates."""
    optimizer = for_plain_params(optimizer, params)
    fresh, watched = optimizer.init(params), jnp.arange(min(_WATCHED, len(weights)))
    # A line search sees one batch through a step, and what it stored belongs to the old lists.
    searches = has_line_search(fresh)
    batches = 0 if len(weights) <= _WATCHED else 1 if searches else _UPDATES

    def one_step(state: _State) -> _State:
        drawn = minibatches(
            state.step, _UPDATES * _BATCH if batches else 0, (weights > 0).sum(), seed
        )
        lists = find(state.params, jnp.concatenate([watched, drawn]))
        watched_lists, lists = jnp.split(lists, [len(watched)])
        rows, lists = (drawn, lists) if batches else (watched, watched_lists)
        rows = rows.reshape(max(batches, 1), -1)
        lists = lists.reshape(*rows.shape, -1)

        def one_update(carry: tuple[Params, Any], i: Array) -> tuple[Any, Array]:
            i = i % len(rows)
            params, inner, value = update(
                optimizer, lambda params: loss(params, rows[i], lists[i]), *carry
            )
            return (params, inner), value

        start = state.params, fresh if searches else state.optimizer
        (moved, inner), values = lax.scan(one_update, start, jnp.arange(_UPDATES))
        value = loss(state.params, watched, watched_lists) if batches else values[0]
        least = jnp.where(state.step == 0, jnp.inf, jnp.nanmin(state.losses))
        best = optax.tree.where(value < least, state.params, state.best)
        idle = jnp.where(value < least * (1 - _TOLERANCE), 0, state.idle + 1)
        report(callback, state.step + 1, steps, value)
        return _State(
            state.step + 1, moved, inner, best, state.losses.at[state.step].set(value), idle
        )

    zero = jnp.zeros((), jnp.int32)
    start = _State(zero, params, fresh, params, jnp.full(steps, jnp.nan, float), zero)
    end = lax.while_loop(
        lambda state: (state.step < steps) & (state.idle <= _PATIENCE), one_step, start
    )
    return end.best, end.losses
