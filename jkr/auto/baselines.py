"""The methods "global", "lepski" and "vsm": the public functions, behind `fit`'s interface."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jkr import _calibration, cross_validation, lepski
from jkr._core.compiling import pytree
from jkr._core.numerics import safe_divide
from jkr._engine import estimates
from jkr._engine.backend import fixed_tile
from jkr._engine.data import Data
from jkr._engine.distances import distances_to
from jkr._engine.leave_out import LeftOut, own_labels, tuning_labels
from jkr._engine.nearest import nearest
from jkr._engine.solve import terms
from jkr._engine.stages import hot
from jkr._engine.tiles import over_queries
from jkr.auto.aggregation import Answer
from jkr.auto.neighborhoods import NEIGHBORS, Index, Queries
from jkr.auto.prepare import validation_rows
from jkr.kernels import gaussian
from jkr.status import flags
from jkr.vsm import model as vsm

_LINEAR_TERMS = 32  # past this many, a local linear fit is too slow to search over


class Baseline:
    """A method with one expert."""

    neighbors = NEIGHBORS  # for the error bars

    def at(self, points: Array, left_out: LeftOut | None) -> Answer:
        raise NotImplementedError

    def answer(self, _: Index, queries: Queries) -> Answer:
        per_query = queries.points, queries.rows
        return over_queries(_at_tile, self, per_query, tile=fixed_tile(128), traced_tile=2**14)


@hot
def _at_tile(method: Any, tile: tuple[Array, Array | None]) -> Answer:
    (points, rows), labels = tile, own_labels(method.data)
    if rows is None:
        return method.at(points, None)
    return method.at(points, LeftOut(labels, jnp.where(rows[:, None] < 0, -1, labels.T[rows])))


def _answer(mean: Array, variance: Array, bandwidth: Array, status: Array | int = 0) -> Answer:
    statuses = jnp.full(len(mean), status, jnp.int32)
    return Answer(mean, variance, jnp.zeros_like(mean), bandwidth, statuses)


@pytree
class Global(Baseline):
    """A Gaussian kernel at one bandwidth and one degree, both by leave-one-out."""

    data: Data
    h: Array
    degree: Array

    def at(self, points: Array, left_out: LeftOut | None) -> Answer:
        h, fields = jnp.full(len(points), self.h), ("mean", "variance")

        def of_degree(degree: int) -> Answer:
            found = estimates.estimate(self.data, points, h, gaussian, degree, fields, left_out)
            return _answer(found["mean"], found["variance"], h)

        return jax.lax.switch(self.degree, [lambda d=d: of_degree(d) for d in _degrees(self.data)])


def _fit_global(data: Data, min_bandwidth: Array) -> Global:
    degree = _degrees(data)[-1]
    cost = len(data.X) * (4 + terms(data.X[0].size, degree)) ** 2
    rows = cross_validation.held_out_rows(data, max(512, int(4e9) // cost))
    return Global(data, *cross_validation.search(data, rows, gaussian, degree, True, min_bandwidth))


def _degrees(data: Data) -> list[int]:
    return [0, 1] if data.metric.has_offsets and data.X[0].size <= _LINEAR_TERMS else [0]


@pytree
class Lepski(Baseline):
    """`select_bandwidth` under `rules.calibrated`."""

    data: Data
    rule: lepski.Rule

    def at(self, points: Array, left_out: LeftOut | None) -> Answer:
        chosen = lepski.choose(self.data, points, self.rule, left_out)
        variance = safe_divide(1, self.data.as_counts(self.rule.kernel, chosen.mass))
        status = flags(EMPTY_BALL=chosen.mass == 0, NO_ADMISSIBLE=~chosen.admissible)
        return _answer(chosen.mean, variance, chosen.bandwidth, status)


def _fit_lepski(data: Data, min_bandwidth: Array) -> Lepski:
    rule = _calibration.calibrate(data)
    grid, widest = (jnp.maximum(each, min_bandwidth) for each in (rule.bandwidths, rule.widest))
    return Lepski(data, dataclasses.replace(rule, bandwidths=grid, widest=widest))


@pytree
class Vsm(Baseline):
    """Lowe's variable kernel, on rows whose metric has the learned weights in it."""

    data: Data
    log_r: Array

    def at(self, points: Array, left_out: LeftOut | None) -> Answer:
        data, index = self.data, nearest(self.data, points, vsm.NEIGHBORS, left_out)
        distances = jnp.minimum(distances_to(data.metric, points, data.X[index]), vsm.FARTHEST)
        weights = data.weights[index] * (index >= 0)
        shares, sigma = jax.vmap(vsm.variable_kernel, (0, 0, None))(
            distances**2, weights, self.log_r
        )
        variance = (shares**2 * safe_divide(1, weights)).sum(1) * data.weights.sum() / data.size
        return _answer(jnp.einsum("mj,mjk->mk", shares, data.y[index]), variance, sigma)


def _fit_vsm(data: Data) -> Vsm:
    """In one column, or under a given metric, only r is left to learn, and a grid serves."""
    rows, trials = cross_validation.held_out_rows(data, 2048), jnp.linspace(-2, 1.5, 15)

    def risk(log_r: Array) -> Array:
        return rows.risk(((Vsm(data, log_r).at(rows.X, rows.left_out).mean - rows.y) ** 2).sum(1))

    return Vsm(data, trials[jnp.argmin(jax.vmap(risk)(trials))])


@hot
def fit(
    data: Data, log_r: Array | None, min_bandwidth: Array, *, name: str
) -> tuple[Baseline, Answer]:
    """The method, and its answer at the validation rows. `log_r` is VSM's, if it was learned."""
    if name == "vsm":
        method: Baseline = _fit_vsm(data) if log_r is None else Vsm(data, log_r)
    else:
        method = (_fit_global if name == "global" else _fit_lepski)(data, min_bandwidth)
    labels, first = tuning_labels(data), slice(validation_rows(data.y))
    return method, method.at(data.X[first], LeftOut(labels, labels.T[first]))
