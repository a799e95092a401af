"""Wild cells, such as 9999 for "unknown" or a fill value of 1e20, and statistics that ignore them.

A cell is wild if a wide, empty gap parts it from the bulk of its column. A long tail has no such
gap, so on data without wild cells these are the ordinary statistics.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jkr._jax import ratio, root

GAP = 12.0  # over 10, so that doses a decade apart are ordinary


def inliers(values: Any, present: Any, gap: float = GAP) -> Array:
    """`(n, d)`: the cells of the `present` rows that are not wild."""
    values = lax.stop_gradient(values)
    sample = evenly_spread(present, 256)
    median = jnp.sort(values[sample], 0)[(len(sample) - 1) // 2]
    return before_the_gap(jnp.abs(values - median), present, gap)


def mean_and_sd(values: Array, weights: Array) -> tuple[Array, Array]:
    """Of each column, under `(n, d)` or `(n, 1)` weights. The sd of a constant is exactly 0."""
    counted = weights > 0
    low = lax.stop_gradient(jnp.where(counted, values, jnp.inf).min(0))
    span = lax.stop_gradient(jnp.where(counted, values, -jnp.inf).max(0)) - low
    unit = jnp.where(counted, values - low, 0) * ratio(1, span)  # squares stay in range
    shares = ratio(weights, weights.sum(0))
    mean = (shares * unit).sum(0)
    return low + span * mean, span * root((shares * (unit - mean) ** 2).sum(0))


def column_moments(X: Array, weights: Array) -> tuple[Array, Array]:
    """The mean and the sd of each column of X, without its wild cells."""
    return mean_and_sd(X, weights[:, None] * inliers(X, weights > 0))


def before_the_gap(deviations: Array, present: Array, gap: float = GAP) -> Array:
    """From the upper quartile, takes in all within `gap` times the largest deviation so far."""
    deviations = jnp.where(present[:, None], deviations, jnp.inf)

    def grow(radii: tuple[Array, Array]) -> tuple[Array, Array]:
        reached = (deviations / gap <= radii[1]) & present[:, None]
        return radii[1], jnp.where(reached, deviations, 0).max(0)

    # Ties at the median say nothing of the scale. If all are ties, the start is inf.
    sample = deviations[evenly_spread(present, 256)]
    rank = jnp.maximum(3 * ((sample > 0).sum(0, keepdims=True) - 1) // 4, 0)
    start = jnp.take_along_axis(jnp.sort(jnp.where(sample > 0, sample, jnp.inf), 0), rank, 0)[0]
    _, radius = lax.while_loop(
        lambda radii: (radii[1] > radii[0]).any(), grow, grow((start, start))
    )
    return (deviations <= radius) & present[:, None]


def evenly_spread(present: Array, most: int) -> Array:
    """Indices that are spread evenly over the present rows."""
    count, before = min(most, len(present)), jnp.cumsum(present)
    ranks = (jnp.arange(count) * (before[-1] / count)).astype(before.dtype)
    return jnp.minimum(jnp.searchsorted(before, ranks, side="right"), len(present) - 1)
