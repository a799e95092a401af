"""Past the edge of a column: continue the fit's trend, and judge that by trying it inward.

From the nearest point of the rows' box, the fit is probed at three places farther in. Its values
there give the trend, and the bend that a straight line will miss.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jkr._core.numerics import Array, namespace, safe_divide, safe_sqrt, stop_gradient
from jkr._engine.distances import distances_to
from jkr.metrics import Metric

PROBES = (1.0, 1.7, 3.0)  # in steps; uneven, so that no cycle looks like a line
_DOUBT_AT_AN_EDGE = 0.35
_IMPORTANT = 0.1  # a share of the importance, from which a column counts in full
_FARTHEST = 1e6  # in ranges; squares must stay finite


class Excursion(NamedTuple):
    """How each query lies beyond the box, in shares of the range of the column it leaves most."""

    edge: Float[Array, "m d"]
    direction: Float[Array, "m d"]  # outward, and one range long
    distance: Float[Array, " m"]  # 0 inside the box
    step: Float[Array, " m"]
    felt: Float[Array, " m"]  # the distance, with less for a column that the model hardly uses

    def probes(self) -> list[Float[Array, "m d"]]:
        return [self.edge - i * self.step[:, None] * self.direction for i in PROBES]


def clipped(ends: Float[Array, "2 d"], points: Float[Array, "m d"]) -> Float[Array, "m d"]:
    """Unlike `clip`, this keeps the whole gradient at a point on the edge."""
    xp, (low, high) = namespace(ends, points), ends
    return xp.where(points < low, low, xp.where(points > high, high, points))


def doubt_beside(metric: Metric, ends: Array, points: Array, h: Array) -> Float[Array, " m"]:
    """The share by which the standard error grows, within a bandwidth of an edge.

    The experts were judged on rows with neighbours to both sides, and have more bias here. That
    matters less the more columns there are, since most rows then lie at some edge themselves.
    """
    xp, (low, high), points = namespace(points, h), ends, stop_gradient(clipped(ends, points))
    shares = safe_divide(xp.minimum(points - low, high - points), high - low, 1)
    inward = (np.arange(len(low)) == shares.argmin(1)[:, None]) * shares * (high - low)
    distance = distances_to(metric, points, (points + inward)[:, None])[:, 0]
    depth = xp.maximum(safe_divide(distance, h), 4 * shares.min(1))
    return _DOUBT_AT_AN_EDGE / len(low) * (1 - depth).clip(0) ** 2


def excursion(
    ends: Float[Array, "2 d"], points: Float[Array, "m d"], sites: Array, importance: Array
) -> Excursion:
    """A step is as long as the query is far, but no shorter than the spacing of the `sites`."""
    xp, edge, ranges = namespace(ends, points), clipped(ends, points), ends[1] - ends[0]
    shares = safe_divide(points - edge, ranges).clip(-_FARTHEST, _FARTHEST)
    distance = abs(shares).max(1)
    spacing = xp.maximum(sites - 1, 1).astype(points.dtype) ** (-1 / len(ranges))
    step = xp.minimum(xp.maximum(distance, spacing), 1 / PROBES[-1])
    felt = (abs(shares) * xp.minimum(importance / _IMPORTANT, 1)).max(1)
    return Excursion(edge, safe_divide(shares, distance[:, None]) * ranges, distance, step, felt)


def continued(
    path: Excursion,
    means: Float[Array, "4 m k"],
    stderr: Float[Array, "m k"],
    bandwidths_out: Float[Array, " m"],
) -> tuple[Array, Array]:
    """The mean and its standard error, from the fit at the edge and then at each probe."""
    xp, f0 = namespace(means), means[0]
    rise, *wider = ((f0 - f) / place for f, place in zip(means[1:], PROBES))
    # Each wider secant gives a second derivative, per step.
    bends = [2 * (rise - secant) / (place - 1) for secant, place in zip(wider, PROBES[1:])]
    steps = (path.distance / path.step)[:, None]
    followed = xp.minimum(steps, 1 / path.step[:, None])  # for one range, so that none runs away
    roughness = bends[0] ** 2 / 2 + 2 * bends[1] ** 2
    # In several columns no row need lie near the edge, so a rise within its error is no trend.
    luck = (path.edge.shape[1] > 1) * (2 * stderr) ** 2
    trust = safe_divide(rise**2, rise**2 + roughness * xp.minimum(followed, 1) / 4 + luck + 1e-12)

    # The next term of Newton's formula; the part of the trend that is held back; and the slope
    # and the bend that noise could hide within one bandwidth.
    variance = (followed * (followed + 1) / 2) ** 2 * roughness
    variance += ((steps - trust * followed) * rise) ** 2
    out = stop_gradient(xp.minimum(xp.maximum(bandwidths_out, 2 * path.felt)[:, None], steps))
    growth = 1.5 * out + 3 * out * xp.minimum(out, 1)
    return f0 + trust * followed * rise, safe_sqrt(variance + (stderr * (1 + growth)) ** 2)
