"""Learns VSM's parameters."""

import dataclasses

import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jkr import _devices, _inputs, _padding, _strays
from jkr._arrays import count, scalar
from jkr._data import Data
from jkr._engine.leaving import LeftOut, in_shuffled_order, tuning_labels
from jkr._engine.nearest import search
from jkr._jax import compiled, ratio, refuse_gradients
from jkr._wild import inliers, mean_and_sd
from jkr.metrics import Scaled
from jkr.vsm import model
from jkr.vsm.loop import Callback, Plan, Progress, seed_of, train
from jkr.vsm.model import Params

__all__ = ["Progress", "fit"]

_ADAM = optax.adam(0.1, b2=0.99)
_PLAN = Plan(steps=100, updates=5, batch=256, watched=2048, patience=5)


def fit(
    X: ArrayLike,
    targets: ArrayLike,
    *,
    optimizer: optax.GradientTransformation | None = None,
    params: Params | None = None,
    num_neighbors: int = model.NEIGHBORS,
    stabilizer: ArrayLike = model.STABILIZER,
    steps: int = _PLAN.steps,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    key: Array | None = None,
    callback: Callback | None = None,
    mesh: Mesh | None = None,
) -> tuple[Params, Array]:
    """Minimises `vsm.loss`, anchored at wₖ = 1/sd, in one compiled optax loop.

    Each step finds the neighbours afresh, records the loss, and makes five updates. The loop stops
    when six steps in a row gain under 0.1%. Past 2,048 rows, updates take minibatches, and the loss
    is recorded on a fixed 2,048. A row is left out with its group and with its exact copies, four
    at a time. Targets other than class probabilities are standardised, so λ suits any units.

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
    data = _inputs.rows(
        X, model.float_targets(targets), weights=weights, groups=groups, y_name="targets"
    )
    return fit_rows(
        _padding.rows(data),
        None if params is None else model.checked_params(params, data),
        scalar(stabilizer, "stabilizer", or_zero=True),
        key,
        optimizer=_ADAM if optimizer is None else optimizer,
        k=count(num_neighbors, "num_neighbors"),
        plan=_PLAN._replace(steps=count(steps, "steps")),
        callback=callback,
        mesh=_devices.checked(mesh),
    )


@compiled
def fit_rows(
    data: Data,
    start: Params | None,
    stabilizer: ArrayLike,
    key: Array | None,
    *,
    optimizer: optax.GradientTransformation = _ADAM,
    k: int = model.NEIGHBORS,
    plan: Plan = _PLAN,
    callback: Callback | None,
    mesh: Mesh | None = None,
) -> tuple[Params, Array]:
    data, start, stabilizer = refuse_gradients(
        (data, start, stabilizer), "vsm.fit", "vsm.loss or kernel_estimate"
    )
    data = lax.stop_gradient(data.cleaned())
    are_inliers = jnp.hstack([inliers(data.X, data.weights > 0), _strays.inliers_of_y(data)])
    data = in_shuffled_order(_strays.without_strays(data, are_inliers))
    labels, anchor = tuning_labels(data), model.starting_params(data)
    _, sd = mean_and_sd(data.y, data.weights[:, None])
    scale = jnp.where(model.are_probabilities(data), 1, ratio(1, sd))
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
        return model.mean_error(params, data, rows, lists) + model.stabilizing(
            params, data, anchor.log_weights, stabilizer
        )

    start = anchor if start is None else lax.stop_gradient(start)
    varies = anchor.log_weights > model.IGNORED
    offset = jnp.where(varies, jnp.maximum(start.log_weights - anchor.log_weights, -60), 0)
    best, losses = train(
        Params(1 + offset, start.log_r[None]),
        loss,
        find,
        data.weights,
        optimizer,
        plan,
        seed_of(key),
        callback,
    )
    data = dataclasses.replace(data, valid=data.valid & jnp.isfinite(losses[0]))
    return data.checked((absolute(best), losses))
