"""Learns the metric and the local ridge's kernel together, on `vsm.fit`'s own loop."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jkr._jax import ratio
from jkr.auto import ridge
from jkr.auto.geometry import Frame
from jkr.auto.sites import Probe, Rows, Sites, listed, neighbors, without_wild
from jkr.metrics import Metric
from jkr.vsm.loop import Callback, Plan, train

_MIXED_COLUMNS = 100  # past this many, the metric only scales the columns
_PLAN = Plan(steps=25, updates=10, batch=128)


class _Params(NamedTuple):
    shape: ridge.Shape
    log_scales: Array | None  # s
    mixing: Array | None  # A


def learn(
    frame: Frame | None,
    sites: Sites,
    metric: Metric,
    rows: Rows,
    seed: Array,
    callback: Callback | None,
) -> tuple[Frame | None, ridge.Shape]:
    """Minimises ½ ln(leave-one-out MSE) + (2‖s − mean s‖² + 8d‖A‖²)/n, for z = x·diag(eˢ)(I + A).

    With no frame the metric is given, and only the kernel is learned.
    """
    d = sites.points.shape[1]
    log_scales = None if frame is None else jnp.zeros(d)
    mixing = None if frame is None or d > _MIXED_COLUMNS else jnp.zeros((d, d))
    sites = without_wild(sites, rows)

    def framed(params: _Params) -> Frame | None:
        if frame is None or params.log_scales is None:
            return None
        return dataclasses.replace(frame, stretch=jnp.exp(params.log_scales), mixing=params.mixing)

    def moved(params: _Params, points: Array) -> Array:
        current = framed(params)
        return points if current is None else current.learned(points)

    def pick(batch: Array) -> Probe:
        return jax.tree.map(lambda field: field[batch], rows.probes)

    def find(params: _Params, batch: Array) -> Array:
        now, probes = sites._replace(points=moved(params, sites.points)), pick(batch)
        return neighbors(
            now, metric, now.points[probes.site], ridge.WIDTH_NEIGHBORS, probes, exact=False
        )

    def loss(params: _Params, batch: Array, lists: Array) -> Array:
        def error(probe: Probe, index: Array) -> Array:
            offsets = jax.vmap(metric.offsets, (None, 0))(
                sites.points[probe.site], sites.points[index]
            )
            guess = ridge.local_ridge(
                params.shape, moved(params, offsets), *listed(sites, index, probe)
            )
            return ((guess.mean[0] - probe.y) ** 2).sum()

        mse = ratio(jax.vmap(error)(pick(batch), lists) @ rows.tame[batch], rows.tame[batch].sum())
        penalty = jnp.zeros(())
        if params.log_scales is not None:
            penalty += 2 * ((params.log_scales - params.log_scales.mean()) ** 2).sum()
        if params.mixing is not None:
            penalty += 8 * d * (params.mixing**2).sum()
        return jnp.log(mse + 1e-8) / 2 + penalty / rows.evidence.sum()

    start = _Params(ridge.starting_shape(), log_scales, mixing)
    params, _ = train(start, loss, find, rows.evidence, _optimizer(d), _PLAN, seed, callback)
    return framed(params), params.shape


def _optimizer(d: int) -> optax.GradientTransformation:
    """Adam, at a rate that falls to 0 over the second half."""
    half = _PLAN.steps * _PLAN.updates // 2

    def rates(updates: _Params, _: _Params | None) -> _Params:
        mixing = optax.tree.scale(-0.03 * min(1, 16 / d), updates.mixing)
        return optax.tree.scale(-0.08, updates)._replace(mixing=mixing)

    fading = optax.scale_by_schedule(optax.linear_schedule(1.0, 0.0, half, transition_begin=half))
    return optax.chain(optax.scale_by_adam(b2=0.99), optax.stateless(rates), fading)
