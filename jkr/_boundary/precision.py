"""Notices when floats are too coarse: for a bandwidth, as with float32 timestamps, or for y."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkr._core.checks import expect
from jkr._core.numerics import expand, is_traced, namespace, safe_divide, safe_sqrt, stop_gradient
from jkr._engine.backend import or_x64
from jkr._engine.data import Data, SafeQueries
from jkr._engine.distances import distances_to, offsets_to
from jkr.metrics import Embedded, Gower


def spacing(data: Data, points: Array) -> tuple[Array, Array]:
    """The distance to the next float: at each point, and where the rows come nearest to it."""
    data, points = stop_gradient((data, points))
    xp, metric, m = namespace(data.X, points), data.metric, len(points)
    if metric.discrete:
        return xp.zeros(m), xp.zeros(m)
    points = xp.concatenate([points, xp.clip(points, data.X.min(0), data.X.max(0))])
    beside = xp.nextafter(abs(points), np.inf) - abs(points)
    if isinstance(metric, Gower):
        beside = xp.where(metric.categorical, 0, beside)
    inward = (points - xp.sign(points) * beside)[:, None]
    if isinstance(metric, Embedded):
        steps = abs(metric.embed(beside)).max(1)
    elif metric.has_offsets:
        steps = abs(offsets_to(metric, points, inward)).max((1, 2))
    else:
        steps = distances_to(metric, points, inward)[:, 0]
    return steps[:m], xp.nan_to_num(steps[m:])


def judge(data: Data, queries: SafeQueries, h: Array, empty: Array) -> tuple[Array, Array]:
    """The spacing of floats over h: for each result, and the worst among the rows.

    A query far outside the rows is surely in an empty ball, however it was rounded.
    """
    spacings = jnp.where(queries.valid, jnp.stack(spacing(data, queries.points)), 0)
    at_query, at_rows = (expand(each, empty) / lax.stop_gradient(h) for each in spacings)
    return jnp.where(empty, at_rows, at_query), jnp.max(at_rows, initial=0)


def typical(data: Data) -> Array:
    """The finest spacing of floats within the rows' range: what an offset costs everywhere."""
    return spacing(data, jnp.zeros_like(data.X[:1]))[1][0]


def of_y(data: Data) -> Array:
    """The spacing of floats at the level of y, over the sd of y; the worst among the outputs."""
    y, level, weights = stop_gradient((data.y, data.level, data.weights))
    xp = namespace(y)
    mean, square = (safe_divide(weights @ each, weights.sum()) for each in (y, y * y))
    sd = safe_sqrt(square - mean**2)  # y starts near 0
    step = xp.nextafter(abs(level), np.inf) - abs(level)
    # A y that varies only by the rounding of a float64 is a constant.
    return xp.max(xp.where(sd > 1e-6 * step, safe_divide(step, sd), 0), initial=0)


def refuse_if_y_is_lost(coarseness: Any) -> None:
    """Raises if a float cannot show any of the variation of y, when that is known."""
    if is_traced(coarseness):
        expect(lambda: ~(coarseness > 1))
    elif np.asarray(coarseness) > 1:
        raise ValueError(
            f"y would lose its precision: {coarseness.dtype} values this large are spaced "
            f"{float(coarseness):.3g} times wider than its standard deviation. Subtract an offset "
            f"from y{or_x64()}"
        )


def refuse_if_lost(worst: Any) -> None:
    """Raises if floats among the rows are spaced wider than h, when that is known."""
    if is_traced(worst):
        expect(lambda: ~(worst > 1))
    elif np.asarray(worst) > 1:
        raise ValueError(
            f"X has lost its precision: {worst.dtype} values this large are spaced "
            f"{float(worst):.3g} times wider than the bandwidth h. Subtract an origin before X "
            f"and the queries are rounded, or pass both as NumPy float64{or_x64()}. If the "
            "large values are codes for a missing one, give their rows weight 0"
        )
