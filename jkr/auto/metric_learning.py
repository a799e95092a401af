"""Learns the metric and the local GP's kernel together, as Lowe learns VSM's.

Adam minimises ½ ln(leave-one-out MSE of the local GP) + (4‖Δs − mean Δs‖² + 24d‖A‖²)/n, for the map
z = x·diag(eˢ)(I + A), where s starts at s − Δs, halfway to the global GP's weights. Part of the way
through, the useless columns are dropped, since the penalty only shrinks them. Many columns are
first reduced to a few axes. Under a given metric only the kernel is learned.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Bool, Float

from jkr._core import devices
from jkr._core.numerics import (
    Array,
    cond,
    is_traced,
    namespace,
    rarely,
    safe_argmin,
    safe_divide,
)
from jkr._engine.backend import tile_size
from jkr._engine.batching import map_each
from jkr._engine.distances import offsets_to
from jkr._engine.stages import hot, repeat
from jkr._engine.tiles import grown, map_tiles, padded_size, with_zero_columns
from jkr.auto import axes
from jkr.auto.experts import global_gp, local_gp
from jkr.auto.neighborhoods import nearest_sites
from jkr.auto.prepare import HeldOut, Rows, Sites, inlying_sites, validation_part, values_at
from jkr.metrics import Metric
from jkr.vsm.step import Callback, minibatches, report, without_failures

_SMALL_TABLE = 4096  # rows. More steps on so few would fit their noise,
_QUIET = 0.01  # unless that is under this share of the variance of y
_STEPS, _FEW_STEPS = 36, 9
_UPDATES, _BATCH = 10, 128  # in a step, which shares one search for neighbours
_CUTS = np.array([1e-6, 0.05, 0.1, 0.2, 0.4])  # of the strongest column
_COLUMN_PRICE = 2.0
_KERNEL_RATE, _SCALE_RATE = 0.3, 0.08
_FAINTEST = 0.1  # strength, over the greatest, from which a column starts
_FARTHEST_Y = 12.0  # in standard deviations, so that no few rows of a long tail decide the metric
_ADAM = optax.scale_by_adam(b2=0.99)


class LinearMap(NamedTuple):
    """z = x·diag(stretch)·mixing."""

    stretch: Float[Array, " d"]
    mixing: Float[Array, "d p"] | None


def mapped(linear_map: LinearMap | None, points: Array) -> Array:
    if linear_map is None:
        return points
    z = points * linear_map.stretch
    return z if linear_map.mixing is None else z @ linear_map.mixing


class _Params(NamedTuple):
    kernel: local_gp.Hyperparameters
    log_scales: Float[Array, " d"] | None  # s
    mixing: Float[Array, "d d"] | None  # A

    def map(self, kept: Array) -> LinearMap | None:
        if self.log_scales is None or self.mixing is None:
            return None
        stretch = kept * namespace(self.log_scales).exp(self.log_scales)
        return LinearMap(stretch, np.eye(len(kept), dtype=stretch.dtype) + self.mixing)


class _State(NamedTuple):
    params: _Params
    adam: Any
    kept: Bool[Array, " d"]


class _Problem(NamedTuple):
    sites: Sites  # with columns of zeros after the real ones
    metric: Metric
    is_column: Bool[Array, " d"]  # whether it is a real one
    size: Float[Array, ""]  # n
    anchor: Float[Array, " d"] | None  # where s starts; None under a given metric


def learn(
    sites: Sites,
    rows: Rows,
    metric: Metric,
    prior: global_gp.Prior | None,
    seed: Array,
    callback: Callback | None,
) -> tuple[LinearMap | None, local_gp.Hyperparameters]:
    """The map starts from what the global GP has learned. With None, `metric` stays as it is."""
    sites, rows = validation_part((inlying_sites(sites, rows), rows), sites.y)
    basis = anchor = None
    strengths, is_noisy = (
        (None, True) if prior is None else (prior.strengths, prior.kernel.noise > _QUIET)
    )
    if strengths is not None and len(strengths) > axes.MOST:
        basis, strengths = axes.of_many_columns(sites.points, sites.weights, strengths)
        sites = sites._replace(points=sites.points @ basis)
    if strengths is not None:
        anchor = namespace(strengths).log(safe_divide(strengths, strengths.max()) + _FAINTEST) / 2
        anchor = with_zero_columns(anchor - anchor.mean())
    sites = sites._replace(y=sites.y.clip(-_FARTHEST_Y, _FARTHEST_Y))
    held_out = rows.held_out._replace(y=rows.held_out.y.clip(-_FARTHEST_Y, _FARTHEST_Y))
    rows = rows._replace(held_out=held_out)
    xp, d, present = namespace(sites.y), sites.points.shape[1], (rows.evidence > 0).sum()
    points = sites.points if anchor is None else with_zero_columns(sites.points)
    is_column = np.arange(points.shape[1]) < d
    problem = _Problem(
        sites._replace(points=points), metric, is_column, rows.evidence.sum(), anchor
    )
    start = _initial(problem, d)

    steps = xp.where((present <= _SMALL_TABLE) & is_noisy, _FEW_STEPS, _STEPS)
    pruning_step = steps * 7 // 9

    def one_step(step: Any, state: _State) -> _State:
        state = rarely(
            step == pruning_step, lambda: _pruned(problem, rows, state, start), lambda: state
        )
        batches = minibatches(step, _UPDATES * _BATCH, present, seed)
        weights, rates = rows.inlier_weight[batches], _rates(step, pruning_step, steps)
        state, errors = _descend(problem, rows, state, batches, weights, rates)
        report(callback, step + 1, steps, _risk(*errors.T).mean())
        return state

    state = repeat(one_step, jax.tree.map(xp.asarray, start), steps, "learning the metric")
    learned = jax.tree.map(lambda leaf: leaf[(slice(d),) * leaf.ndim], state.params.map(state.kept))
    if basis is not None:
        learned = LinearMap(xp.ones_like(basis[:, 0]), mapped(learned, basis))
    return learned, state.params.kernel


def _initial(problem: _Problem, d: int) -> _State:
    points, dtype = problem.sites.points[:1], problem.sites.y.dtype
    if problem.anchor is None:
        d = offsets_to(problem.metric, points, points[None]).shape[2]
    padded = len(problem.is_column)
    params = _Params(
        kernel=local_gp.initial(d, dtype),
        log_scales=problem.anchor,
        mixing=None if problem.anchor is None else np.zeros((padded, padded), dtype),
    )
    moments = jax.tree.map(lambda leaf: np.zeros(leaf.shape, dtype), params)
    return _State(params, optax.ScaleByAdamState(np.int32(0), moments, moments), problem.is_column)


def _rates(step: Array, pruning_step: Array, steps: Array) -> Array:
    """For each update of a step. In each phase the rate falls to 0 over the second half."""
    xp, late = namespace(step), step >= pruning_step
    first, end = xp.where(late, pruning_step, 0), xp.where(late, steps, pruning_step)
    done = (step - first + np.arange(_UPDATES) / _UPDATES) / (end - first)
    return xp.where(late, 0.5, 1) * xp.minimum(2 - 2 * done, 1)


def _descend(
    problem: _Problem, rows: Rows, state: _State, batches: Array, weights: Array, rates: Array
) -> tuple[_State, Array]:
    """Finds the neighbours of the rows in `batches` afresh, then makes the updates."""
    sites, n = problem.sites, len(rows.evidence)
    held_out = jax.tree.map(lambda field: field[batches], rows.held_out)
    moved = sites._replace(points=mapped(state.params.map(state.kept), sites.points))
    asked = rows.held_out if n < len(batches) else held_out  # each row is searched for once
    k = local_gp.WIDTH_NEIGHBORS
    lists = nearest_sites(moved, problem.metric, moved.points[asked.site], k, asked, exact=False)
    lists = lists[batches] if n < len(batches) else lists
    if not is_traced(lists):  # the updates only gather from the sites, so padding costs nothing
        size = padded_size(n, (2048,), 1)
        problem = problem._replace(sites=jax.tree.map(lambda field: grown(field, size), sites))
    per_row = (held_out, lists, weights)
    per_update = jax.tree.map(
        lambda field: field.reshape(_UPDATES, _BATCH, *field.shape[1:]), per_row
    )
    return _updates(problem, state, per_update, rates)


@hot
def _updates(problem: _Problem, state: _State, batches: Any, rates: Array) -> tuple[_State, Array]:
    """Also gives each batch's weighted sum of squared errors, and its weight."""
    mixing_rate = 0.03 * jnp.minimum(1, 16 / problem.is_column.sum())

    def update(state: _State, each: tuple[Any, Array]) -> tuple[_State, Array]:
        (held_out, lists, weights), rate = each

        def loss(params: _Params) -> tuple[Array, Array]:
            params = devices.averaged_over_devices(params)
            errors = _squared_errors(problem, params, state.kept, held_out, lists)
            sums = jnp.stack([errors @ weights, weights.sum()])
            return _risk(*sums) + _penalty(params, problem) / problem.size, sums

        gradient, sums = jax.grad(loss, has_aux=True)(state.params)
        steps, adam = _ADAM.update(without_failures(gradient), state.adam)
        sizes = _KERNEL_RATE, _SCALE_RATE, mixing_rate
        steps = _Params(*(optax.tree.scale(-rate * size, each) for size, each in zip(sizes, steps)))
        return _State(optax.apply_updates(state.params, steps), adam, state.kept), sums

    return lax.scan(update, state, (batches, rates))


def _squared_errors(
    problem: _Problem, params: _Params, kept: Array, held_out: HeldOut, lists: Array
) -> Array:
    sites, predict = problem.sites, jax.vmap(local_gp.posterior_mean, (None, 0, 0, 0))

    def on_tile(tile: tuple[HeldOut, Array]) -> Array:
        held_out, lists = tile
        offsets = offsets_to(problem.metric, sites.points[held_out.site], sites.points[lists])
        offsets = mapped(params.map(kept), offsets)
        mean, *_ = predict(params.kernel, offsets, *values_at(sites, lists, held_out))
        return ((mean - held_out.y) ** 2).sum(1)

    return map_tiles(on_tile, (held_out, lists), tile_size(4096))


def _risk(squares: Array, weight: Array) -> Array:
    """½ ln MSE."""
    return namespace(squares).log(safe_divide(squares, weight) + 1e-8) / 2


def _penalty(params: _Params, problem: _Problem) -> Array:
    if params.log_scales is None or params.mixing is None:
        return jnp.zeros(())
    moved, is_column = params.log_scales - problem.anchor, problem.is_column
    spread = (moved - moved.mean(where=is_column)) ** 2 @ is_column
    return 4 * spread + 24 * is_column.sum() * (params.mixing**2).sum()


def _pruned(problem: _Problem, rows: Rows, state: _State, start: _State) -> _State:
    """Drops the weakest columns if shuffling them costs less than their price; restarts Adam.

    Shuffling tests what they say of y. Removing them would also upset the kernel's learned scale.
    """
    if state.params.log_scales is None:
        return state._replace(adam=start.adam)
    xp, points, n = namespace(state.kept), problem.sites.points, len(rows.evidence)
    varies = xp.diag((points != points[0]).any(0).astype(points.dtype))
    lengths = xp.linalg.norm(mapped(state.params.map(state.kept), varies), axis=1)
    options = lengths >= _CUTS.astype(lengths.dtype)[:, None] * lengths.max()
    others = points[(np.arange(n) + 1) % xp.maximum((problem.sites.weights > 0).sum(), 1)]
    first = xp.arange(_UPDATES * _BATCH)
    batches = xp.minimum(first, n - 1)
    weights, still = rows.inlier_weight[batches] * (first < n), np.zeros(_UPDATES)

    def cost(kept: Array) -> Array:
        trial = problem._replace(
            sites=problem.sites._replace(points=xp.where(kept, points, others))
        )
        _, errors = _descend(trial, rows, state, batches, weights, still)
        return _risk(*errors.sum(0)) + _COLUMN_PRICE * kept.sum() / problem.size

    def cost_if_new(each: tuple[Array, Array]) -> Array:
        kept, is_new = each
        return cond(is_new, lambda: cost(kept), lambda: xp.asarray(np.inf, lengths.dtype))

    is_new = xp.diff(options.sum(1), prepend=-1) != 0
    costs = map_each(cost_if_new, (options, is_new))
    return _State(state.params, start.adam, options[safe_argmin(costs)])
