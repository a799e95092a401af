"""Coarse copies of the data, through which a few neighbours reach wide bandwidths.

The sites are shuffled, so the first n/4, n/16, … of them are random samples. At each level every
site joins the cell of the nearest such anchor, which needs nothing of the metric but distances.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jkr._engine.nearest import search
from jkr._jax import ratio
from jkr.auto.geometry import NEIGHBORS, Geometry
from jkr.auto.sites import FOLDS, Probe, Rows

_COARSENING = 4
# In many columns every site meets every anchor, and radii grow so slowly that levels can be missed.
_INDEXED_COLUMNS, _MOST_ANCHORS = 6, 2**14


class Level(NamedTuple):
    """One coarse copy."""

    # (cells, FOLDS + 1, 1 + p + k): Σw, Σw·(offset from the anchor) and Σw·y over the rows outside
    # each fold, and then over all the rows.
    sums: Array
    filled: Array  # how many of the cells exist
    active: Array  # whether the level before leaves anything out of reach


class Near(NamedTuple):
    """The nearest sites or cells of each query, less what its probe takes out: (m, J, …)."""

    indices: Array  # −1 at an unfilled place
    distances: Array
    offsets: Array  # along the main axes
    y: Array
    weights: Array


def coarsen(geometry: Geometry, rows: Rows) -> tuple[list[Level], list[Array]]:
    """The levels, fine to coarse, and each row's cell in each."""
    points, site = geometry.sites.points, rows.probes.site
    levels, homes, size, count = [], [], len(points), (geometry.sites.weights > 0).sum()
    indexed = geometry.metric.has_offsets and points[0].size <= _INDEXED_COLUMNS
    most = size if indexed else _MOST_ANCHORS
    while size >= NEIGHBORS:
        active = count >= NEIGHBORS
        size, count = (
            min(-(-size // _COARSENING), most),
            jnp.minimum(-(-count // _COARSENING), most),
        )
        cell = jnp.maximum(_nearest_anchors(geometry, size, count, points, 1)[:, 0], 0)
        shifts = jax.vmap(geometry.main_offsets)(points[cell], points[:, None])[:, 0]
        values = jnp.concatenate([jnp.ones((len(site), 1)), shifts[site], rows.probes.y], 1)
        folds = jnp.zeros((size, FOLDS, values.shape[1]))
        folds = folds.at[cell[site], rows.probes.fold].add(rows.tame[:, None] * values)
        # Summing the other folds, rather than subtracting one, leaves an emptied cell at exactly 0.
        sums = jnp.einsum("gf,cfv->cgv", 1 - jnp.eye(FOLDS + 1, FOLDS), folds)
        levels.append(Level(sums, count, active))
        homes.append(cell[site])
    return levels, homes


def locate(levels: list[Level], geometry: Geometry, queries: Array) -> Array:
    """`(m, levels, J)` indices of the cells with the nearest anchors."""
    found = [
        _nearest_anchors(geometry, len(each.sums), each.filled, queries, NEIGHBORS)
        for each in levels
    ]
    return jnp.stack(found, 1) if levels else jnp.zeros((len(queries), 0, NEIGHBORS), jnp.int32)


def near(
    levels: list[Level], geometry: Geometry, queries: Array, probes: Probe, index: Array
) -> Near:
    """The located cells, as `(m, levels, J, …)`. A cell lies at its centroid."""
    folds = probes.fold[:, None]
    sums = jnp.stack([each.sums[index[:, i], folds] for i, each in enumerate(levels)], 1)
    means, k = ratio(sums[..., 1:], sums[..., :1]), probes.y.shape[1]
    flat = index.reshape(len(queries), -1)
    distances = jax.vmap(geometry.distances)(queries, flat).reshape(index.shape)
    offsets = geometry.main_offsets_to(queries, flat).reshape(means[..., :-k].shape)
    return Near(
        index, distances, offsets + means[..., :-k], means[..., -k:], sums[..., 0] * (index >= 0)
    )


def _nearest_anchors(geometry: Geometry, size: int, count: Array, queries: Array, k: int) -> Array:
    return search(
        geometry.sites.points[:size],
        jnp.arange(size) < count,
        geometry.metric,
        queries,
        k,
        exact=False,
    )
