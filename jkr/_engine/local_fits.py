"""The local fit of each query, from its distance to every row in reach."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jkr._core.numerics import safe_divide, safe_sqrt
from jkr._engine.data import Data
from jkr._engine.leave_out import LeftOut
from jkr._engine.pairs import View, over_pairs
from jkr._engine.segments import segment_sum
from jkr._engine.solve import Polynomial, fit_polynomial, line_by_moments, terms
from jkr._engine.tiles import map_tiles, rematerialized, saved
from jkr._engine.weighing import total
from jkr._engine.windows import Reach
from jkr.kernels import Kernel, gaussian
from jkr.metrics import Linear

MAX_FLOATS = 2**29  # in any one array: 2 GB of float32


class Estimate(NamedTuple):
    """All there is to know at a query. XLA computes only the fields that a caller keeps."""

    mean: Float[Array, " k"]  # about `data.level`
    constant: Float[Array, " k"]  # the mean at degree 0, which every degree finds on its way
    slope: Float[Array, "d k"]
    stderr: Float[Array, " k"]
    mass: Array
    effective_neighbors: Array
    empty: Array
    variance: Array  # Σ ℓ²/w, with weights that average 1
    smoother: Float[Array, " n"]


class Path(NamedTuple):
    """The like-named fields of `Estimate`, at m queries and H bandwidths."""

    mean: Float[Array, "m H k"]
    constant: Float[Array, "m H k"]
    mass: Float[Array, "m H"]  # 0 for an empty ball


def estimate(
    data: Data,
    queries: Array,
    h: Float[Array, " m"],
    kernel: Kernel,
    left_out: LeftOut | None,
    *,
    degree: int,
    fields: tuple[str, ...],
) -> dict[str, Array]:
    """As `estimates.estimate`."""

    def on_query(rows: Data, view: View, h: Array) -> dict[str, Array]:
        result = _at(rows, view, view.weigh(kernel, h, for_a_mean=degree == 0), degree)
        return {name: getattr(result, name) for name in fields}

    found = over_pairs(
        on_query,
        data,
        queries,
        h,
        left_out=left_out,
        gaussian_h=h if kernel.is_gaussian else None,
        reach=None if {"smoother", "variance"} & set(fields) else _reach(h, kernel, degree),
        width=_width(data, degree, "stderr" in fields),
    )
    if kernel.compact and "stderr" in fields:  # a window keeps the far rows' mean, not their spread
        overall = fit_polynomial(data.weights / data.weights.sum(), jnp.zeros((1, 0)), data.y.T, 0)
        found["stderr"] = jnp.where(
            found["empty"][:, None], _stderr(data, overall), found["stderr"]
        )
    return found


def path(
    data: Data,
    queries: Array,
    bandwidths: Array,
    kernel: Kernel,
    left_out: LeftOut | None,
    *,
    degree: int,
) -> Path:
    """As `estimates.path`."""
    columns, outputs = data.X[0].size, data.y.shape[1]
    by_moments = kernel.is_gaussian and degree == 1 and columns * (columns + outputs) <= 12

    def on_query(rows: Data, view: View) -> Path:
        def at(h: Array) -> Path:
            result = _at(rows, view, view.weigh(kernel, h), degree)
            return Path(result.mean, result.constant, result.mass)

        return lax.map(rematerialized(at), bandwidths)

    return over_pairs(
        functools.partial(_lines, bandwidths) if by_moments else on_query,
        data,
        queries,
        left_out=left_out,
        gaussian_h=jnp.full(len(queries), bandwidths.min()) if kernel.is_gaussian else None,
        reach=Reach(jnp.full(len(queries), bandwidths.max())) if kernel.compact else None,
        width=16 if by_moments else _width(data, degree, False),
    )


def _reach(h: Array, kernel: Kernel, degree: int) -> Reach | None:
    if kernel.is_gaussian:  # a polynomial may hang on a row of any weight that a float holds
        return Reach(h, negligible=1e-30 if degree else 5e-6)
    return Reach(h) if kernel.compact else None


def _lines(bandwidths: Array, data: Data, view: View) -> Path:
    """A Gaussian path at degree 1, eight bandwidths to a matmul."""
    offsets, nearest = _offsets(data, view), view.weigh(gaussian, bandwidths.min())[0]
    pivot = safe_divide(offsets * nearest @ data.weights, nearest @ data.weights)
    solve = line_by_moments(lax.stop_gradient(pivot), data.weights, offsets, data.y.T)

    def at(h: Array) -> Path:
        values, factor = view.weigh(gaussian, h)
        mean, constant, mass = solve(values)
        return Path(mean, constant, mass * factor)

    return map_tiles(jax.vmap(at), bandwidths, 8)


def _at(data: Data, view: View, weighed: tuple[Array, Array], degree: int) -> Estimate:
    values, factor = weighed
    sums = saved(total(values, data.weighted()))
    empty = sums[0] == 0
    # An empty ball takes every row alike: the mean of y, with no slope.
    others = data.weights if view.usable is None else data.weights * view.usable
    overall = (1.0 * (others > 0)) @ data.weighted()
    sums = jnp.where(empty, overall, sums)
    shares = jnp.where(empty, others, values * data.weights) * safe_divide(1, sums[0], jnp.nan)
    offsets = _offsets(data, view) * ~empty if degree else jnp.zeros((1, 0))
    fit = fit_polynomial(shares, offsets, data.y.T, degree)
    constant = safe_divide(sums[1:], sums[0], jnp.nan)
    return Estimate(
        mean=fit.value if degree else constant,
        constant=constant,
        slope=jax.vmap(data.metric.slope, 1, 1)(fit.slope) / view.unit if degree else fit.slope,
        stderr=_stderr(data, fit),
        mass=jnp.where(empty, 0, sums[0] * factor),
        effective_neighbors=jnp.where(empty, 0, 1 / (shares**2).sum()),
        empty=empty,
        variance=safe_divide(fit.smoother**2, data.weights).sum() * data.weights.sum() / data.size,
        smoother=fit.smoother,
    )


def _offsets(data: Data, view: View) -> Array:
    offsets = jax.vmap(data.metric.offsets, (None, 1), 1)(view.query, data.X.T) / view.unit
    farthest = jnp.finfo(offsets.dtype).max ** 0.45  # or a wild row's square, times 0, is NaN
    return offsets.clip(-farthest, farthest)


def _stderr(data: Data, fit: Polynomial) -> Array:
    scores = fit.smoother * fit.residuals
    if data.groups is not None:
        scores = segment_sum(scores.T, data.groups, len(data.y)).T
    size = lax.stop_gradient(jnp.abs(scores).max(1))  # squares stay in range
    return size * safe_sqrt(((scores * safe_divide(1, size)[:, None]) ** 2).sum(1))


def _width(data: Data, degree: int, with_residuals: bool) -> int:
    """About how many floats each pair holds. Refuses a polynomial that cannot fit in memory."""
    n, k = data.y.shape
    columns = len(data.metric.A) if isinstance(data.metric, Linear) else data.X[0].size
    p = terms(columns, degree)
    if p > 2048 or n * p > MAX_FLOATS:
        raise ValueError(
            f"degree={degree} in {columns} columns has {p:,} terms, on {n:,} rows; the limits are "
            f"2,048 terms and {MAX_FLOATS:,} rows × terms. Lower the degree, or project the "
            "columns with jkr.metrics.linear"
        )
    return 1 + p + p * p // n + (k if degree or with_residuals else 0)
