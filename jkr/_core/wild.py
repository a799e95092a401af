"""Wild cells, such as 9999 for "unknown" or a fill value of 1e20, and statistics that ignore them.

A cell is wild if a wide, empty gap parts it from the bulk of its column. A long tail has no such
gap, so on data without wild cells these are the ordinary statistics.
"""

from typing import Any

import numpy as np

from jkr._core.numerics import cond, namespace, safe_divide, safe_sqrt, stop_gradient, while_loop

GAP = 12.0  # over 10, so that doses a decade apart are ordinary
_SAMPLE = 256


def inliers(values: Any, present: Any, gap: float = GAP) -> Any:
    """`(n, d)`: the cells of the `present` rows that are not wild."""
    values = stop_gradient(values)
    return before_the_gap(abs(values - _median(values, present)), present, gap)


def before_the_gap(deviations: Any, present: Any, gap: float = GAP) -> Any:
    """From the upper quartile, takes in all within `gap` times the largest deviation so far."""
    xp = namespace(deviations, present)

    def grow(radii: tuple[Any, Any]) -> tuple[Any, Any]:
        reached = (deviations / gap <= radii[1]) & present[:, None]
        return radii[1], xp.where(reached, deviations, 0).max(0)

    start = _upper_quartile(deviations[evenly_spread(present, _SAMPLE)])
    _, radius = while_loop(lambda radii: (radii[1] > radii[0]).any(), grow, grow((start, start)))
    return (deviations <= radius) & present[:, None]


def _median(values: Any, present: Any) -> Any:
    sample = values[evenly_spread(present, _SAMPLE)]
    return namespace(sample).sort(sample, 0)[(len(sample) - 1) // 2]


def _upper_quartile(deviations: Any) -> Any:
    """Without ties at the median, which say nothing of the scale. If all are ties, it is inf."""
    xp = namespace(deviations)
    rank = xp.maximum(3 * ((deviations > 0).sum(0, keepdims=True) - 1) // 4, 0)
    return xp.take_along_axis(xp.sort(xp.where(deviations > 0, deviations, np.inf), 0), rank, 0)[0]


def mean_and_sd(values: Any, weights: Any) -> tuple[Any, Any]:
    """Of each column, under `(n, d)` or `(n, 1)` weights. The sd of a constant is exactly 0."""
    xp, counted = namespace(values, weights), weights > 0
    low = stop_gradient(xp.where(counted, values, np.inf).min(0))
    span = stop_gradient(xp.where(counted, values, -np.inf).max(0)) - low
    unit = xp.where(counted, values - low, 0) * safe_divide(1, span)  # squares stay in range
    # NumPy sums a column of float32 one entry at a time, which drifts.
    shares = safe_divide(weights, weights.sum(0, float))
    mean = (shares * unit).sum(0)
    return low + span * mean, span * safe_sqrt((shares * (unit - mean) ** 2).sum(0))


def column_moments(X: Any, weights: Any) -> tuple[Any, Any]:
    """The mean and the sd of each column of cleaned rows, without its wild cells."""
    fixed, present = stop_gradient(X), weights > 0
    median = _median(fixed, present)
    quartile = _upper_quartile(abs(fixed[evenly_spread(present, _SAMPLE)] - median))
    # Most columns end so soon that they have no room for a gap, which spares a search for one.
    no_room = (abs(fixed - median) / GAP <= quartile).all()
    return cond(
        no_room,
        lambda: mean_and_sd(X, weights[:, None]),
        lambda: mean_and_sd(X, weights[:, None] * inliers(X, present)),
    )


def evenly_spread(present: Any, most: int) -> Any:
    """Indices that are spread evenly over the present rows."""
    xp, count, before = namespace(present), min(most, len(present)), present.cumsum()
    ranks = (np.arange(count) * (before[-1] / count)).astype(before.dtype)
    return xp.minimum(xp.searchsorted(before, ranks, side="right"), len(present) - 1)
