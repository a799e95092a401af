"""Closes the gap between a column's bulk and wild cells that are too many to set aside.

Those cells, such as a common code for "unknown", then form a cluster just beyond the bulk, where
they are fitted like any others. Values within the bulk do not move.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jkr._core.numerics import Array, cond, namespace, safe_divide


class Gaps(NamedTuple):
    """Above the bulk; and mirrored, below it."""

    edges: Float[Array, "2 d"]  # of the bulk
    resumes: Float[Array, "2 d"]  # the nearest wild value; the edge itself if there is none

    def closed(self, points: Float[Array, "m d"]) -> Float[Array, "m d"]:
        """Monotone and smooth, with slope 1 at both ends of a gap, and logarithmic far beyond."""
        return cond((self.resumes > self.edges).any(), lambda: self._moved(points), lambda: points)

    def _moved(self, points: Array) -> Array:
        xp, unit = namespace(points), self.edges.sum(0) / 2

        def in_units(distance: Array) -> Array:
            return safe_divide(distance, unit).clip(-1e30, 1e30)

        for sign, edge, resume in zip((1, -1), self.edges, self.resumes):
            past_edge, past_gap = in_units(sign * points - edge), in_units(sign * points - resume)
            far = xp.where(past_gap < 0, xp.tanh(past_gap), xp.arcsinh(past_gap))
            moved = edge + unit * (xp.tanh(past_edge) + far + xp.tanh(in_units(resume - edge)))
            points = xp.where((past_edge > 0) & (resume > edge), sign * moved, points)
        return points


def find(X: Float[Array, "n d"], are_inliers: Bool[Array, "n d"]) -> Gaps:
    xp = namespace(X)
    sides = xp.stack([X, -X])
    edges = xp.where(are_inliers, sides, -np.inf).max(1)
    resumes = xp.where(sides > edges[:, None], sides, np.inf).min(1)
    return Gaps(edges, xp.where(resumes < np.inf, resumes, edges))
