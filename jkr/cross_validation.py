"""The best single bandwidth, by leave-one-out error."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jkr import _dependence as dependence
from jkr._boundary import inputs, padding, precision
from jkr._boundary.placing import where_the_data_lie
from jkr._core.numerics import safe_divide
from jkr._engine import estimates, leave_out, sites, strays
from jkr._engine.data import Data
from jkr._engine.leave_out import LeftOut
from jkr._engine.pairs import View, over_pairs
from jkr._engine.programs import program
from jkr.kernels import Kernel, KernelLike, as_kernel, gaussian
from jkr.metrics import MetricLike, euclidean

_PER_PASS = 8


class HeldOutRows(NamedTuple):
    """Rows that are predicted from the others, to tune on."""

    X: Array
    y: Array
    weights: Array  # 0 for a row that has no other to learn from
    left_out: LeftOut
    correlation: Array  # of the noise from one row of a series to the next

    def path(self, data: Data, grid: Array, kernel: Kernel, degree: int) -> estimates.Path:
        tolerance = estimates.FOR_TUNING
        return estimates.path(data, self.X, grid, kernel, degree, self.left_out, tolerance)

    def risk(self, errors: Array) -> Array:
        """The weighted mean over the last axis; inf for a candidate that failed."""
        total = (jnp.where(self.weights > 0, errors, 0) * self.weights).sum(-1)
        return safe_divide(jnp.where(jnp.isnan(total), jnp.inf, total), self.weights.sum())


@where_the_data_lie
def cv_bandwidth(
    X: ArrayLike,
    y: ArrayLike,
    bandwidths: ArrayLike | None = None,
    *,
    kernel: KernelLike = gaussian,
    metric: MetricLike = euclidean,
    degree: int = 0,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Array:
    """The bandwidth with the least leave-one-out squared error, summed over the outputs.

    A row is left out with its group and its copies, which would pull h to 0. So would noise that is
    correlated along a single column: if there is such, and no `groups`, the errors are corrected
    for it. Ties go to the widest bandwidth. A few rows with a wild cell are ignored. Under `grad`
    the result is a constant.

    Args:
        X: `(n, *point)` training points.
        y: `(n, *output)` their outputs.
        bandwidths: `(H,)` candidates. By default the search spans the data's scales, from below
            the spacing of the rows to beyond their diameter, and then zooms in twice.
        kernel: as in `kernel_estimate`.
        metric: as in `kernel_estimate`.
        degree: as in `kernel_estimate`.
        weights: `(n,)`; they weigh the errors too.
        groups: `(n,)` ids of rows whose noise is dependent.

    Example:
        >>> x = np.linspace(0, 6, 200)
        >>> y = np.sin(x) + np.random.default_rng(0).normal(0, 0.3, 200)
        >>> float(jkr.cv_bandwidth(x, y, [0.002, 0.25, 5.0]))
        0.25
    """
    data = inputs.rows(X, y, metric, weights, groups)
    grid = None if bandwidths is None else inputs.grid(bandwidths, "bandwidths", data)
    degree = inputs.degree(degree, data.metric)
    h, coarseness = _cv_bandwidth(padding.rows(data), grid, as_kernel(kernel), degree=degree)
    precision.refuse_if_lost(coarseness)
    return h


@program
def _cv_bandwidth(
    data: Data, grid: Array | None, kernel: Kernel, *, degree: int
) -> tuple[Array, Array]:
    data = sites.in_order(strays.for_tuning(data))
    rows = held_out_rows(data, len(data.X))
    if grid is None:
        h, _ = search(data, rows, kernel, degree)
    else:
        safe = jnp.where(grid > 0, grid, 1)
        found = rows.path(data, safe, kernel, degree)
        h = _widest_best(
            grid, _risks(data, rows, found.mean, optimism(data, rows, kernel, degree, found.mass))
        )
        h = jnp.where((grid > 0).all(), h, jnp.nan)
    coarseness = precision.typical(data) / h
    return data.checked(jnp.where(coarseness <= 1, h, jnp.nan)), coarseness


def held_out_rows(data: Data, most: int) -> HeldOutRows:
    """Up to `most` of the cleaned rows, drawn by a fixed shuffle."""
    labels = leave_out.tuning_labels(data)
    index = slice(None) if most >= len(data.X) else leave_out.shuffled(data.weights)[:most]
    weights = data.weights * leave_out.has_others(labels, data.weights)
    return HeldOutRows(
        data.X if most >= len(data.X) else data.X[index],
        data.y[index],
        weights[index],
        LeftOut(labels, labels.T[index]),
        dependence.correlation(data, data.weights > 0),
    )


def scales(data: Data, kernel: Kernel) -> tuple[Array, Array]:
    """The narrowest and the widest bandwidth worth trying."""

    inside = strays.inlier_rows(data)

    def on_query(_: Data, view: View) -> tuple[Array, Array]:
        distances = jnp.where(inside, view.distances.plain, 0)
        return jnp.where(distances > 0, distances, jnp.inf).min(), distances.max()

    index = leave_out.shuffled(inside)[:256]
    nearest, farthest = over_pairs(on_query, data, data.X[index])
    spacing = jnp.nanquantile(jnp.where(inside[index], nearest, jnp.nan), 0.25, method="lower")
    # In many columns, a kernel with tails does best far below the distance to the nearest row.
    low, high = (
        spacing / (2 if kernel.compact else 8),
        2 * jnp.where(inside[index], farthest, 0).max(),
    )
    return jnp.where(high == 0, 1, low), jnp.where(high == 0, 2, high)


def search(
    data: Data,
    rows: HeldOutRows,
    kernel: Kernel,
    degree: int,
    or_constant: bool = False,
    narrowest: ArrayLike = 0.0,
) -> tuple[Array, Array]:
    """The best bandwidth and degree: two interleaved passes over all scales, then two zooms.

    With `or_constant`, degree 0 competes too, at no further cost.
    """
    low, high = jnp.log(jnp.stack(scales(data, kernel)))
    step, place = (high - low) / (2 * _PER_PASS - 1), np.arange(_PER_PASS)
    around = (place - _PER_PASS // 2 + (place >= _PER_PASS // 2)) / (_PER_PASS // 2 + 1)

    def one_pass(best: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], None]:
        zoom = best[0] * jnp.exp(step * around / jnp.where(i == 2, 1, _PER_PASS // 2 + 1))
        grid = jnp.where(i < 2, jnp.exp(low + step * (2 * place + i)), zoom)
        grid = jnp.maximum(grid, narrowest)
        found = rows.path(data, grid, kernel, degree)
        fits = [found.constant, found.mean] if or_constant else [found.mean]
        factors = optimism(data, rows, kernel, degree, found.mass)
        risks = jnp.stack([_risks(data, rows, each, factors) for each in fits], 1)
        risks = jnp.vstack([risks, best[1]])
        return (_widest_best(jnp.append(grid, best[0]), risks.min(1)), risks.min(0)), None

    start = jnp.exp(high), jnp.full(1 + or_constant, jnp.inf, high.dtype)
    h, risks = lax.scan(one_pass, start, jnp.arange(4))[0]
    return h, jnp.where(risks[0] <= risks[-1], 0 if or_constant else degree, degree)


def optimism(data: Data, rows: HeldOutRows, kernel: Kernel, degree: int, masses: Array) -> Array:
    """`(m, H)` factors on the held-out errors. Under independent noise they are 1."""
    # A parabola weighs its centre more, as a narrower kernel would.
    counts = data.as_counts(kernel, masses) / (1.7 if degree == 2 else 1)
    return jnp.where(rows.correlation > 0, dependence.optimism(rows.correlation, counts), 1)


def _risks(data: Data, rows: HeldOutRows, means: Array, factors: Array) -> Array:
    size = safe_divide(1, jnp.abs(data.y).max(initial=0))  # or tiny squares would underflow
    return rows.risk((((means.swapaxes(0, 1) - rows.y) * size) ** 2).sum(2) * factors.T)


def _widest_best(grid: Array, risks: Array) -> Array:
    widest = jnp.where(risks == risks.min(), grid, 0).max()
    return jnp.where(widest > 0, widest, jnp.nan)
