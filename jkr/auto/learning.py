"""Learns the metric and the local ridge's kernel together, on `vsm.fit`'s own loop."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jkr._engine.tiles import map_queries
from jkr._jax import ratio
from jkr.auto import ridge
from jkr.auto.geometry import Frame
from jkr.auto.sites import Probe, Rows, Sites, listed, neighbors, probed, without_wild
from jkr.metrics import Metric
from jkr.vsm.loop import Callback, Plan, train

_MIXED_COLUMNS = 100  # past this many, the metric only scales the columns
_JUDGES = 1536  # rows whose error decides which columns stay
_CUTS = (1e-6, 0.05, 0.1, 0.2, 0.4)  # of the strongest column
_COLUMN_PRICE = 2.0
_PLAN = Plan(steps=44, updates=10, batch=128)
_FIRST_STEPS = 34


class _Params(NamedTuple):
    shape: ridge.Shape
    log_scales: Array | None  # s
    mixing: Array | None  # A


class _Problem(NamedTuple):
    """The leave-one-out error of the local ridge on standardised sites."""

    sites: Sites
    rows: Rows
    metric: Metric

    def find(self, frame: Frame | None, batch: Array) -> Array:
        probes = self._probes(batch)
        sites = self.sites._replace(points=_moved(frame, self.sites.points))
        return neighbors(
            sites,
            self.metric,
            sites.points[probes.site],
            ridge.WIDTH_NEIGHBORS,
            probes,
            exact=False,
        )

    def risk(self, frame: Frame | None, shape: ridge.Shape, batch: Array, lists: Array) -> Array:
        """½ ln MSE."""
        points = self.sites.points

        def error(probe: Probe, index: Array) -> Array:
            offsets = jax.vmap(self.metric.offsets, (None, 0))(points[probe.site], points[index])
            guess = ridge.local_ridge(
                shape, _moved(frame, offsets), *listed(self.sites, index, probe)
            )
            return ((guess.mean[0] - probe.y) ** 2).sum()

        errors, weights = (
            map_queries(error, self._probes(batch), lists, floats=4096),
            self.rows.tame[batch],
        )
        return jnp.log(ratio(errors @ weights, weights.sum()) + 1e-8) / 2

    def _probes(self, batch: Array) -> Probe:
        return jax.tree.map(lambda field: field[batch], self.rows.probes)


def learn(
    frame: Frame | None,
    sites: Sites,
    metric: Metric,
    rows: Rows,
    seed: Array,
    callback: Callback | None,
) -> tuple[Frame | None, ridge.Shape]:
    """Minimises ½ ln(leave-one-out MSE) + (4‖s − mean s‖² + 24d‖A‖²)/n, for z = x·diag(eˢ)(I + A).

    It then drops the useless columns, which the penalty only shrinks, and trains a little more.
    With no frame the metric is given, and only the kernel is learned.
    """
    sites, rows = probed((without_wild(sites, rows), rows))
    problem, d = _Problem(sites, rows, metric), sites.points.shape[1]

    def framed(params: _Params, kept: Array) -> Frame | None:
        if frame is None or params.log_scales is None:
            return None
        return dataclasses.replace(
            frame, stretch=kept * jnp.exp(params.log_scales), mixing=params.mixing
        )

    def phase(state: tuple[_Params, Array], span: Array) -> tuple[tuple[_Params, Array], None]:
        params, kept = state

        def loss(params: _Params, batch: Array, lists: Array) -> Array:
            risk = problem.risk(framed(params, kept), params.shape, batch, lists)
            return risk + _penalty(params) / rows.evidence.sum()

        def find(params: _Params, batch: Array) -> Array:
            return problem.find(framed(params, kept), batch)

        optimizer = _optimizer(
            d, (span[1] - span[0]) * _PLAN.updates, jnp.where(span[0] == 0, 1, 0.5)
        )
        params, _ = train(params, loss, find, rows.evidence, optimizer, _PLAN, seed, callback, span)
        learned = framed(params, kept)
        if learned is not None:
            kept = lax.cond(
                span[0] == 0, lambda: _useful(problem, learned, params.shape), lambda: kept
            )
        return (params, kept), None

    log_scales = None if frame is None else jnp.zeros(d)
    mixing = None if frame is None or d > _MIXED_COLUMNS else jnp.zeros((d, d))
    start = _Params(ridge.starting_shape(), log_scales, mixing), jnp.ones(d, bool)
    (params, kept), _ = lax.scan(
        phase, start, jnp.array([[0, _FIRST_STEPS], [_FIRST_STEPS, _PLAN.steps]], jnp.int32)
    )
    return framed(params, kept), params.shape


def _moved(frame: Frame | None, points: Array) -> Array:
    return points if frame is None else frame.learned(points)


def _penalty(params: _Params) -> Array:
    total = jnp.zeros(())
    if params.log_scales is not None:
        total += 4 * ((params.log_scales - params.log_scales.mean()) ** 2).sum()
    if params.mixing is not None:
        total += 24 * len(params.mixing) * (params.mixing**2).sum()
    return total


def _useful(problem: _Problem, frame: Frame, shape: ridge.Shape) -> Array:
    """The columns to keep. The weakest go if shuffling them costs less than their price.

    Shuffling tests what they say of y. Removing them would also upset the kernel's learned scale.
    """
    points, n = problem.sites.points, len(problem.sites.points)
    lengths = jnp.linalg.norm(frame.learned(jnp.diag(1.0 * (frame.scales > 0))), axis=1)
    others = points[(jnp.arange(n) + 1) % jnp.maximum((problem.sites.weights > 0).sum(), 1)]
    judges, options = (
        jnp.arange(min(n, _JUDGES)),
        lengths >= jnp.array(_CUTS)[:, None] * lengths.max(),
    )

    def cost(kept: Array) -> Array:
        trial = problem._replace(
            sites=problem.sites._replace(points=jnp.where(kept, points, others))
        )
        risk = trial.risk(frame, shape, judges, trial.find(frame, judges))
        return risk + _COLUMN_PRICE * kept.sum() / problem.rows.evidence.sum()

    return options[jnp.nanargmin(lax.map(cost, options))]


def _optimizer(d: int, updates: Array, boldness: Array) -> optax.GradientTransformation:
    """Adam, at a rate that falls to 0 over the second half of the updates."""

    def rates(steps: _Params, _: _Params | None) -> _Params:
        mixing = optax.tree.scale(-0.03 * min(1, 16 / d), steps.mixing)
        return optax.tree.scale(-0.08, steps)._replace(mixing=mixing)

    fading = optax.scale_by_schedule(lambda done: boldness * jnp.minimum(2 - 2 * done / updates, 1))
    return optax.chain(optax.scale_by_adam(b2=0.99), optax.stateless(rates), fading)
