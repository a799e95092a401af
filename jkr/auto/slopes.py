"""The slope of a fit: a polynomial's, through its values on a stencil along each column.

The fit's own derivative is rough, since rows enter its kernels and its experts trade places. The
stencil spans the local bandwidth, which smooths that away and is narrow where the function is.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jkr._core.numerics import Array, namespace, safe_divide, safe_sqrt
from jkr._engine.distances import distances_to
from jkr.auto.edges import clipped
from jkr.metrics import Haversine, Metric

_REACH = 1.0  # of the stencil to each side, in bandwidths
_DECAY = 3.0  # errors of the fit that lie Δ apart have the correlation exp(−decay·(Δ/h)²)


def nodes_and_degree(columns: int) -> tuple[np.ndarray, int]:
    """Each node costs a prediction, and in many columns a bandwidth is too wide to need many."""
    return (np.linspace(-1, 1, 13), 3) if columns <= 2 else (np.linspace(-1, 1, 5), 2)


class Stencil(NamedTuple):
    points: Float[Array, "m d P d"]  # P along each column
    weights: Float[Array, "m d P"]  # which turn the values there into a slope
    reach: Float[Array, "m d"]  # to each side, in bandwidths

    def slope(self, means: Float[Array, "m d P k"]) -> Float[Array, "m d k"]:
        return (self.weights[..., None] * (means - means[:, :, :1])).sum(2)

    def stderr(self, stderrs: Float[Array, "m d P k"]) -> Float[Array, "m d k"]:
        xp, nodes = namespace(stderrs), nodes_and_degree(self.reach.shape[1])[0]
        apart = self.reach[..., None, None] * (nodes[:, None] - nodes).astype(stderrs.dtype)
        size = abs(self.weights).max(2, keepdims=True)  # squares stay in range
        terms = safe_divide(self.weights, size)[..., None] * stderrs
        return size * safe_sqrt((terms * (xp.exp(-_DECAY * apart**2) @ terms)).sum(2))


def stencil(metric: Metric, ends: Float[Array, "2 d"], points: Array, h: Array) -> Stencil:
    """Beside an edge the stencil moves inward, and the slope is read off its centre."""
    xp, d, ranges = namespace(points, h), points.shape[1], ends[1] - ends[0]
    eye, (nodes, degree) = np.eye(d, dtype=points.dtype), nodes_and_degree(d)
    points = clipped(ends, points) if metric.monotone else points
    nudged = points[:, None] - (xp.where(points > 0, 0.01, -0.01) * ranges)[..., None] * eye
    rates = safe_divide(distances_to(metric, points, nudged), 0.01 * ranges)  # distance per unit
    reach = xp.minimum(safe_divide(_REACH * h[:, None], rates, np.inf), ranges / 2)
    if isinstance(metric, Haversine):  # no node may pass a pole
        reach = xp.stack([xp.minimum(reach[:, 0], 0.99 * (90 - abs(points[:, 0]))), reach[:, 1]], 1)
    centres = xp.clip(points, ends[0] + reach, ends[1] - reach) if metric.monotone else points

    moves = (centres - points)[..., None] + reach[..., None] * nodes.astype(points.dtype)
    at = safe_divide(points - centres, reach)
    derivatives = xp.stack([power * at ** (power - 1) for power in range(1, degree + 1)], -1)
    to_coefficients = np.linalg.pinv(np.vander(nodes, degree + 1, increasing=True))[1:]
    weights = derivatives @ to_coefficients.astype(points.dtype) * safe_divide(1, reach)[..., None]
    found = Stencil(
        points[:, None, None] + moves[..., None] * eye[:, None],
        weights,
        safe_divide(reach * rates, h[:, None]),
    )
    if not isinstance(metric, Haversine):
        return found
    per_km = found._replace(weights=safe_divide(weights, rates[..., None]))
    return Stencil(*(field[:, ::-1] for field in per_km))  # east, then north
