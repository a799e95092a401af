"""The methods "global", "lepski" and "vsm": the existing functions, behind `fit`'s interface."""

import jax
import jax.numpy as jnp
from jax import Array

from jkr import _calibration, cross_validation, lepski
from jkr._data import Data
from jkr._engine import estimates
from jkr._engine.distances import Space
from jkr._engine.leaving import LeftOut, tuning_labels
from jkr._engine.nearest import nearest
from jkr._engine.solve import terms
from jkr._jax import pytree, ratio
from jkr.auto.candidates import Guess
from jkr.kernels import gaussian
from jkr.status import flags
from jkr.vsm import model as vsm_model

_LINEAR_TERMS = 32  # past this many, a local linear fit is too slow to search over


def _guess(mean: Array, variance: Array, bandwidth: Array, status: Array | int = 0) -> Guess:
    m = len(mean)
    return Guess(
        mean,
        variance,
        jnp.zeros_like(mean),
        jnp.broadcast_to(bandwidth, m),
        jnp.full(m, status, jnp.int32),
    )


@pytree
class Global:
    """A Gaussian kernel at one bandwidth and one degree, both by leave-one-out."""

    data: Data
    h: Array
    degree: Array

    def guess(self, points: Array, left_out: LeftOut | None) -> Guess:
        def at(degree: int) -> Guess:
            h = jnp.full(len(points), self.h)
            found = estimates.estimate(
                self.data, points, h, gaussian, degree, ("mean", "variance"), left_out
            )
            return _guess(found["mean"], found["variance"], h)

        return jax.lax.switch(self.degree, [lambda d=d: at(d) for d in _degrees(self.data)])


def _fit_global(data: Data) -> Global:
    degrees = _degrees(data)
    cost = len(data.X) * (4 + terms(data.X[0].size, degrees[-1])) ** 2
    rows = cross_validation.probes(data, max(512, int(4e9) // cost))
    return Global(data, *cross_validation.search(data, rows, gaussian, degrees[-1], True))


def _degrees(data: Data) -> list[int]:
    return [0, 1] if data.metric.has_offsets and data.X[0].size <= _LINEAR_TERMS else [0]


@pytree
class Lepski:
    """`select_bandwidth` under `rules.calibrated`."""

    data: Data
    rule: lepski.Rule

    def guess(self, points: Array, left_out: LeftOut | None) -> Guess:
        chosen = lepski.choose(self.data, points, self.rule, left_out)
        variance = ratio(1, lepski.as_counts(self.data, self.rule.kernel, chosen.mass))
        status = flags(EMPTY_BALL=chosen.mass == 0, NO_ADMISSIBLE=~chosen.admissible)
        return _guess(chosen.mean, variance, chosen.bandwidth, status)


def _fit_lepski(data: Data) -> Lepski:
    return Lepski(data, _calibration.calibrate(data))


@pytree
class Vsm:
    """Lowe's variable kernel, on rows whose metric has the learned weights in it."""

    data: Data
    log_r: Array

    def guess(self, points: Array, left_out: LeftOut | None) -> Guess:
        data = self.data

        def on_query(query: Array, index: Array) -> tuple[Array, Array, Array]:
            distances = Space(data.X, data.metric).between(query, data.X[index])
            squares = jnp.minimum(distances, vsm_model.FARTHEST) ** 2
            weights = data.weights[index] * (index >= 0)
            shares, sigma = vsm_model.variable_kernel(squares, weights, self.log_r)
            return (
                shares @ data.y[index],
                shares**2 @ ratio(1, weights) * data.weights.sum() / data.size,
                sigma,
            )

        return _guess(
            *jax.vmap(on_query)(points, nearest(data, points, vsm_model.NEIGHBORS, left_out))
        )


def _fit_vsm(data: Data, log_r: Array | None) -> Vsm:
    """Under a given metric only r is left to learn, and a grid serves."""
    if log_r is not None:
        return Vsm(data, log_r)
    rows, trials = cross_validation.probes(data, 2048), jnp.linspace(-2, 1.5, 15)

    def risk(log_r: Array) -> Array:
        return rows.risk(
            ((Vsm(data, log_r).guess(rows.X, rows.left_out).mean - rows.y) ** 2).sum(1)
        )

    return Vsm(data, trials[jnp.argmin(jax.vmap(risk)(trials))])


Method = Global | Lepski | Vsm


def fit(name: str, data: Data, log_r: Array | None, probes: int) -> tuple[Method, Guess]:
    """The method, and its leave-one-out guess at the first rows.

    `log_r` is VSM's, if it was learned along with the metric.
    """
    if name == "vsm":
        method: Method = _fit_vsm(data, log_r)
    else:
        method = _fit_global(data) if name == "global" else _fit_lepski(data)
    labels = tuning_labels(data)
    return method, method.guess(data.X[:probes], LeftOut(labels, labels.T[:probes]))
