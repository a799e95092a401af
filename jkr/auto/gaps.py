"""Closes the gap between a column's bulk and wild cells that are too many to set aside.

Those cells, such as a common code for "unknown", then form a cluster just beyond the bulk, where
they are fitted like any others. Values within the bulk do not move.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jkr._jax import ratio


class Gaps(NamedTuple):
    """`(2, d)` each: above the bulk, and mirrored, below it."""

    edges: Array  # of the bulk
    resumes: Array  # the nearest wild value; the edge itself if there is none

    def closed(self, points: Array) -> Array:
        """Monotone and smooth, with slope 1 at both ends of a gap, and logarithmic far beyond."""
        unit = self.edges.sum(0) / 2

        def in_units(distance: Array) -> Array:
            return ratio(distance, unit).clip(-1e30, 1e30)

        for sign, edge, resume in zip((1, -1), self.edges, self.resumes):
            past_edge, past_gap = in_units(sign * points - edge), in_units(sign * points - resume)
            far = jnp.where(past_gap < 0, jnp.tanh(past_gap), jnp.arcsinh(past_gap))
            moved = edge + unit * (jnp.tanh(past_edge) + far + jnp.tanh(in_units(resume - edge)))
            points = jnp.where((past_edge > 0) & (resume > edge), sign * moved, points)
        return points


def find(X: Array, are_inliers: Array) -> Gaps:
    sides = jnp.stack([X, -X])
    edges = jnp.where(are_inliers, sides, -jnp.inf).max(1)
    resumes = jnp.where(sides > edges[:, None], sides, jnp.inf).min(1)
    return Gaps(edges, jnp.where(resumes < jnp.inf, resumes, edges))
