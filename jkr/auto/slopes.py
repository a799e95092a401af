"""The slope of a fit: a polynomial's, through its values on a stencil along each column.

The fit's own derivative is rough, since rows enter its kernels and its experts trade places. The
stencil spans the local bandwidth, which smooths that away and is narrow where the function is. A
slope needs more smoothing than a mean, so on a curve the stencil widens while the slope holds.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jkr._core.numerics import Array, namespace, safe_divide, safe_sqrt
from jkr._engine.distances import distances_to
from jkr.auto.edges import clipped
from jkr.metrics import Haversine, Metric

_TOLERANCE = 1.6  # in standard errors
_DECAY = 3.0  # errors of the fit that lie Δ apart have the correlation exp(−decay·(Δ/h)²)


class Design(NamedTuple):
    size: int  # of the stencil. Each node costs a prediction
    degree: int
    reach: float  # to each side, in bandwidths

    def nodes(self, dtype: np.dtype) -> Float[np.ndarray, " P"]:
        return np.linspace(-1, 1, self.size, dtype=dtype)


def designs(columns: int) -> list[Design]:
    """From the noisiest to the smoothest. In several columns a bandwidth is much of a range."""
    if columns > 1:
        return [Design(5, 2, 0.5)]
    return [*(Design(13, 5, reach) for reach in (1.0, 1.5, 2.2, 3.3)), Design(13, 3, 3.3)]


def widest_that_agrees(slopes: list[Array], stderrs: list[Array]) -> tuple[Array, Array]:
    """Lepski's rule, made smooth: move to the next slope as far as it agrees with those before."""
    xp, slope, stderr, agrees = namespace(*slopes), slopes[0], stderrs[0], 1.0
    unit = stderrs[0]  # squares stay in range
    variance = 0 * unit + 1
    for wider, its_stderr in zip(slopes[1:], stderrs[1:]):
        step = wider - slope
        agrees *= xp.exp(-(safe_divide(step, _TOLERANCE * stderr, 10).clip(-10, 10) ** 2))
        doubt = (1 - agrees) * safe_divide(step, unit).clip(-1e6, 1e6) ** 2
        variance += agrees * (safe_divide(its_stderr, unit) ** 2 + doubt - variance)
        slope, stderr = slope + agrees * step, stderr + agrees * (its_stderr - stderr)
    return slope, unit * safe_sqrt(variance)


class Stencil(NamedTuple):
    points: Float[Array, "m d P d"]  # P along each column
    weights: Float[Array, "m d P"]  # which turn the values there into a slope
    correlations: Float[Array, "m d P P"]  # of the errors of those values

    def slope(self, means: Float[Array, "m d P k"]) -> Float[Array, "m d k"]:
        return (self.weights[..., None] * (means - means[:, :, :1])).sum(2)

    def stderr(self, stderrs: Float[Array, "m d P k"]) -> Float[Array, "m d k"]:
        size = abs(self.weights).max(2, keepdims=True)  # squares stay in range
        terms = safe_divide(self.weights, size)[..., None] * stderrs
        return size * safe_sqrt((terms * (self.correlations @ terms)).sum(2))


def stencil(
    design: Design, metric: Metric, ends: Float[Array, "2 d"], points: Array, h: Float[Array, " m"]
) -> Stencil:
    """Beside an edge the stencil moves inward, and the slope is read off its centre."""
    xp, ranges = namespace(points, h), ends[1] - ends[0]
    eye, nodes = np.eye(len(ranges), dtype=points.dtype), design.nodes(points.dtype)
    points = clipped(ends, points) if metric.monotone else points
    nudges = xp.where(points > 0, -0.01, 0.01).astype(points.dtype) * ranges
    moved = distances_to(metric, points, points[:, None] + nudges[..., None] * eye)
    rates = safe_divide(moved, abs(nudges))  # distance per unit of each column
    reach = xp.minimum(safe_divide(design.reach * h[:, None], rates, np.inf), ranges / 2)
    if isinstance(metric, Haversine):  # no node may pass a pole
        reach = xp.stack([xp.minimum(reach[:, 0], 0.99 * (90 - abs(points[:, 0]))), reach[:, 1]], 1)
    centres = xp.clip(points, ends[0] + reach, ends[1] - reach) if metric.monotone else points
    moves = (centres - points)[..., None] + reach[..., None] * nodes

    at, powers = safe_divide(points - centres, reach), range(1, design.degree + 1)
    derivatives = xp.stack([power * at ** (power - 1) for power in powers], -1)
    to_coefficients = np.linalg.pinv(np.vander(nodes, design.degree + 1, increasing=True))[1:]
    apart = safe_divide(reach * rates, h[:, None])[..., None, None] * (nodes[:, None] - nodes)
    found = Stencil(
        points=points[:, None, None] + moves[..., None] * eye[:, None],
        weights=derivatives @ to_coefficients * safe_divide(1, reach)[..., None],
        correlations=xp.exp(-_DECAY * apart**2),
    )
    if not isinstance(metric, Haversine):
        return found
    per_km = found._replace(weights=safe_divide(found.weights, rates[..., None]))
    return Stencil(*(field[:, ::-1] for field in per_km))  # east, then north
