"""Coarse copies of the data, through which a few neighbours reach wide bandwidths.

The sites are shuffled, so the first n/4, n/16, … of them are random samples. At each level every
site joins the cell of the nearest such anchor, which needs nothing of the metric but distances.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkr._engine.nearest import search
from jkr._jax import pytree, ratio, static
from jkr.auto.geometry import NEIGHBORS, Asked, Geometry
from jkr.auto.sites import FOLDS, Probe, Rows

_COARSENING = 4
# In many columns every site meets every anchor, and radii grow so slowly that levels can be missed.
_INDEXED_COLUMNS, _MOST_ANCHORS = 6, 2**14


class Near(NamedTuple):
    """The nearest sites or cells of each query, less what its probe takes out: (m, J, …)."""

    indices: Array  # −1 at an unfilled place
    distances: Array
    offsets: Array  # along the main axes
    y: Array
    weights: Array


@pytree
class Levels:
    """The copies, fine to coarse. They share arrays, so that one compiled loop serves them all."""

    sizes: tuple[int, ...] = static()  # the most cells that each can have
    filled: Array  # how many it has
    active: Array  # whether the level before leaves anything out of reach
    # (Σ sizes, FOLDS + 1, 1 + p + k): Σw, Σw·(offset from the anchor) and Σw·y over the rows
    # outside each fold, and then over all the rows.
    sums: Array

    def locate(self, geometry: Geometry, queries: Array, k: int = NEIGHBORS) -> Array:
        """`(m, levels, k)`: the cells with the nearest anchors."""
        anchors = geometry.sites.points[: self.sizes[0]]

        def on_level(filled: Array) -> Array:
            present = jnp.arange(len(anchors)) < filled
            return search(anchors, present, geometry.metric, queries, k, exact=False)

        return lax.map(on_level, self.filled).swapaxes(0, 1)

    def near(self, geometry: Geometry, queries: Array, probes: Probe, located: Array) -> Near:
        """The located cells, as `(m, levels, J, …)`. A cell lies at its centroid."""
        sums = self.sums[_starts(self.sizes)[:, None] + located, probes.fold[:, None, None]]
        means, k = ratio(sums[..., 1:], sums[..., :1]), probes.y.shape[1]
        flat = located.reshape(len(queries), -1)
        distances = jax.vmap(geometry.distances)(queries, flat).reshape(located.shape)
        offsets = geometry.main_offsets_to(queries, flat).reshape(means[..., :-k].shape)
        weights = sums[..., 0] * (located >= 0)
        return Near(located, distances, offsets + means[..., :-k], means[..., -k:], weights)


def coarsen(geometry: Geometry, rows: Rows, asked: Asked) -> tuple[Levels | None, Array | None]:
    """The levels, if the sites are many enough to need any; and `locate` of the probes."""
    points, site = geometry.sites.points, rows.probes.site
    indexed = geometry.metric.indexed and points[0].size <= _INDEXED_COLUMNS
    most = len(points) if indexed else _MOST_ANCHORS
    sizes, counts = [len(points)], [(geometry.sites.weights > 0).sum()]
    while sizes[-1] >= NEIGHBORS:
        sizes.append(min(-(-sizes[-1] // _COARSENING), most))
        counts.append(jnp.minimum(-(-counts[-1] // _COARSENING), most))
    if len(sizes) == 1:
        return None, None
    filled = jnp.stack(counts)
    levels = Levels(tuple(sizes[1:]), filled[1:], filled[:-1] >= NEIGHBORS, jnp.zeros(0))
    located = levels.locate(geometry, asked.points)
    homes = located if len(located) == len(site) else levels.locate(geometry, points[site], 1)

    def add(folds: Array, level: tuple[Any, Array]) -> tuple[Array, None]:
        start, cell = level
        shifts = jax.vmap(geometry.main_offsets)(points[cell], points[site, None])[:, 0]
        values = jnp.concatenate([jnp.ones((len(site), 1)), shifts, rows.probes.y], 1)
        return folds.at[start + cell, rows.probes.fold].add(rows.tame[:, None] * values), None

    empty = jnp.zeros((sum(levels.sizes), FOLDS, 1 + geometry.p + rows.probes.y.shape[1]))
    folds = lax.scan(add, empty, (_starts(levels.sizes), jnp.maximum(homes[..., 0].T, 0)))[0]
    # Summing the other folds, rather than subtracting one, leaves an emptied cell at exactly 0.
    sums = jnp.einsum("gf,cfv->cgv", 1 - np.eye(FOLDS + 1, FOLDS), folds)
    return Levels(levels.sizes, levels.filled, levels.active, sums), located


def _starts(sizes: tuple[int, ...]) -> np.ndarray:
    return np.cumsum([0, *sizes[:-1]], dtype=np.int32)
