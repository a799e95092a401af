"""Notices when floats are too coarse: for a bandwidth, as with float32 timestamps, or for y."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkr._arrays import is_traced
from jkr._data import Data, Queries
from jkr._jax import along, ratio
from jkr._wild import mean_and_sd
from jkr.metrics import Embedded, Gower


def spacing(data: Data, points: Array) -> tuple[Array, Array]:
    """The distance to the next float: at each point, and where the rows come nearest to it."""
    data, points = lax.stop_gradient((data, points))
    if data.metric.discrete:
        return jnp.zeros(len(points)), jnp.zeros(len(points))

    def step(point: Array) -> Array:
        beside = jnp.nextafter(jnp.abs(point), jnp.inf) - jnp.abs(point)
        if isinstance(data.metric, Gower):
            beside = jnp.where(data.metric.categorical, 0, beside)
        if isinstance(data.metric, Embedded):
            return jnp.abs(data.metric.embed(beside)).max()
        if data.metric.has_offsets:
            return jnp.abs(data.metric.offsets(point, point - jnp.sign(point) * beside)).max()
        return data.metric.distance(point, point - jnp.sign(point) * beside)

    inside = jnp.clip(points, data.X.min(0), data.X.max(0))
    both = jax.vmap(step)(jnp.concatenate([points, inside]))
    return both[: len(points)], jnp.nan_to_num(both[len(points) :])


def judge(data: Data, queries: Queries, h: Array, empty: Array) -> tuple[Array, Array]:
    """The spacing of floats over h: for each result, and the worst among the rows.

    A query far outside the rows is surely in an empty ball, however it was rounded.
    """
    spacings = jnp.where(queries.valid, jnp.stack(spacing(data, queries.points)), 0)
    at_query, at_rows = (along(each, empty) / lax.stop_gradient(h) for each in spacings)
    return jnp.where(empty, at_rows, at_query), jnp.max(at_rows, initial=0)


def typical(data: Data) -> Array:
    """The finest spacing of floats within the rows' range: what an offset costs everywhere."""
    return spacing(data, jnp.zeros_like(data.X[:1]))[1][0]


def of_y(data: Data) -> Array:
    """The spacing of floats at the level of y, over the sd of y; the worst among the outputs."""
    y, level, weights = lax.stop_gradient((data.y, data.level, data.weights))
    sd = mean_and_sd(y, weights[:, None])[1]
    step = jnp.nextafter(jnp.abs(level), jnp.inf) - jnp.abs(level)
    # A y that varies only by the rounding of a float64 is a constant.
    return jnp.max(jnp.where(sd > 1e-6 * step, ratio(step, sd), 0), initial=0)


def refuse_if_y_is_lost(coarseness: Any) -> None:
    """Raises if a float cannot show any of the variation of y, when that is known."""
    if not is_traced(coarseness) and np.asarray(coarseness) > 1:
        raise ValueError(
            f"y would lose its precision: {coarseness.dtype} values this large are spaced "
            f"{float(coarseness):.3g} times wider than its standard deviation. Subtract an offset "
            "from y, or enable x64"
        )


def refuse_if_lost(worst: Any) -> None:
    """Raises if floats among the rows are spaced wider than h, when that is known."""
    if not is_traced(worst) and np.asarray(worst) > 1:
        raise ValueError(
            f"X has lost its precision: {worst.dtype} values this large are spaced "
            f"{float(worst):.3g} times wider than the bandwidth h. Subtract an origin before X "
            "and the queries are rounded, pass both as NumPy float64, or enable x64. If the "
            "large values are codes for a missing one, give their rows weight 0"
        )
