"""What each query sees: its nearest sites, and its nearest cells in coarser copies of them.

The sites are shuffled, so the first n/4, n/16, … of them are random samples. At each such level
every site joins the cell of the nearest sampled one, its anchor, which needs nothing of the metric
but distances. Through the cells, 64 neighbours reach any bandwidth.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jkr._core.compiling import pytree, static
from jkr._core.numerics import Array, namespace, safe_divide, take
from jkr._engine import stages
from jkr._engine.backend import fixed_tile, tile_size
from jkr._engine.batching import map_each
from jkr._engine.distances import distances_to, offsets_to
from jkr._engine.leave_out import LeftOut
from jkr._engine.nearest import search, search_prefixes
from jkr._engine.segments import segment_sum
from jkr._engine.stages import stage
from jkr._engine.tiles import over_queries
from jkr.auto import axes
from jkr.auto.prepare import (
    FOLDS,
    HeldOut,
    Rows,
    Sites,
    validation_part,
    values_at,
)
from jkr.metrics import Metric

NEIGHBORS = 64
_TILE = 256
_MAIN_AXES = 12
_COARSENING = 4
# In many columns every site meets every anchor, and radii grow so slowly that levels can be missed.
_INDEXED_COLUMNS, _MOST_ANCHORS = 6, 2**14


@pytree
class Index:
    """The sites in their metric, and which of them anchor the cells of each level."""

    sites: Sites
    metric: Metric
    axes: Float[Array, "d p"] | None  # the offsets' principal axes; None without offsets
    validated: Bool[Array, " v"] | None  # whether a site has a validation row; None if all do
    counts: Int[Array, " 1+levels"]  # of the sites, and then of the anchors, fine to coarse
    capacities: tuple[int, ...] = static()  # the most anchors that each level could have

    @property
    def anchors(self) -> Int[Array, " levels"]:
        return self.counts[1:]

    @property
    def needed(self) -> Bool[Array, " levels"]:
        """Whether the level before leaves anything out of reach."""
        return self.counts[:-1] >= NEIGHBORS

    @property
    def starts(self) -> np.ndarray:
        """Where each level begins among the cells of all the levels."""
        return np.cumsum([0, *self.capacities], dtype=np.int32)[:-1]


class Nearest(NamedTuple):
    """Indices, nearest first, with −1 at an unfilled place."""

    sites: Int[Array, "m J"]
    validated: Int[Array, "m 64"]  # among the sites that have a validation row
    distances: Float[Array, "m 64"]  # to those
    cells: Int[Array, "m levels 64"] | None


class Queries(NamedTuple):
    """New points, or training rows that are each held out."""

    points: Float[Array, "m ..."]
    global_mean: Float[Array, "m k"] | None  # the global GP's, which needs no neighbours
    held_out: HeldOut
    nearest: Nearest
    rows: Int[Array, " m"] | None = None  # the places of the rows, if `loo_predict` is asking


class Neighborhood(NamedTuple):
    """Each query's nearest sites or cells, less what is held out."""

    indices: Int[Array, "*queries J"]
    distances: Float[Array, "*queries J"]  # 0 at an unfilled place
    offsets: Float[Array, "*queries J p"]
    y: Float[Array, "*queries J k"]
    weights: Float[Array, "*queries J"]


@stage
def build(sites: Sites, metric: Metric, rows: Rows, *, coarsen: bool) -> Index:
    xp, n = namespace(sites.points), len(sites.points)
    few_columns = metric.indexed and sites.points[0].size <= _INDEXED_COLUMNS
    most = n if few_columns else _MOST_ANCHORS
    capacities, anchors = [n], [(sites.weights > 0).sum()]
    while coarsen and capacities[-1] >= NEIGHBORS:
        capacities.append(min(-(-capacities[-1] // _COARSENING), most))
        anchors.append(xp.minimum(-(-anchors[-1] // _COARSENING), most))
    validation_sites = validation_part(rows.held_out.site, sites.y)
    validated = np.arange(len(validation_sites)) <= validation_sites.max()
    return Index(
        sites=sites,
        metric=metric,
        axes=_principal_axes(sites, metric) if metric.has_offsets else None,
        validated=None if len(validated) == n else validated,
        counts=xp.stack(anchors),
        capacities=tuple(capacities[1:]),
    )


def _principal_axes(sites: Sites, metric: Metric) -> Array:
    xp, offsets = (
        namespace(sites.points),
        offsets_to(metric, sites.points[:1], sites.points[None])[0],
    )
    if offsets.shape[1] <= 2:
        return xp.eye(offsets.shape[1])
    return axes.principal(offsets, sites.weights, _MAIN_AXES)


def find(index: Index, queries: Array, held_out: HeldOut | None, count: int) -> Nearest:
    """The `count` nearest sites, and the nearest cells."""
    sites = validated = nearest_sites(index.sites, index.metric, queries, count, held_out)
    if index.validated is not None:
        first = validation_part(index.sites, index.sites.y)
        first = first._replace(weights=first.weights * index.validated)
        validated = nearest_sites(first, index.metric, queries, NEIGHBORS, held_out)
    cells = _nearest_cells(index, queries, NEIGHBORS) if index.capacities else None
    validated = validated[:, :NEIGHBORS]
    distances = over_tiles(_distances_of_tile, (index,), (queries, validated))
    return Nearest(sites, validated, distances, cells)


@stage
def _distances_of_tile(shared: tuple[Index], tile: tuple[Array, Array]) -> Array:
    return distances_at(*shared, *tile)


def over_tiles[T](
    function: Callable[..., T], shared: Any, queries: Any, what: str | None = None
) -> T:
    """Runs stages on tiles of `queries`. `shared` starts with the `Index`."""
    sites, m = shared[0].sites, len(jax.tree.leaves(queries)[0])
    d, k = sites.points[0].size, sites.y.shape[1]
    floats = 4096 + NEIGHBORS * (d + k) + (d > 1) * 2 * NEIGHBORS**2
    tile = _TILE if m < stages.COMPILED_FROM else fixed_tile(2 * _TILE)
    tile = tile if d + k <= 256 else 64 if d + k <= 4096 else 4
    return over_queries(
        function,
        shared,
        queries,
        tile=tile,
        traced_tile=tile_size(floats),
        numpy_below=stages.COMPILED_FROM,
        what=what,
    )


def nearest_sites(
    sites: Sites,
    metric: Metric,
    queries: Array,
    k: int,
    held_out: HeldOut | None,
    exact: bool = True,
) -> Int[Array, "m k"]:
    left_out = None if held_out is None else LeftOut(sites.labels[None], held_out.label[:, None])
    return search(sites.points, sites.weights > 0, metric, queries, k, left_out, exact=exact)


def _nearest_cells(index: Index, queries: Array, k: int) -> Int[Array, "m levels k"]:
    points = index.sites.points
    return search_prefixes(points, index.anchors, index.capacities, index.metric, queries, k)


def cell_sums(index: Index, rows: Rows, nearest: Nearest) -> Float[Array, "cells folds v"] | None:
    """Σw, Σw·(offset from the anchor) and Σw·y: over the rows outside each fold, then over all."""
    if nearest.cells is None:
        return None
    xp, held_out, points = namespace(nearest.cells), rows.held_out, index.sites.points
    own = take(points, held_out.site)
    homes = nearest.cells if len(nearest.cells) == len(own) else _nearest_cells(index, own, 1)
    homes = xp.maximum(homes[..., 0], 0)

    def along_axes(home: Array) -> Array:
        return _along_axes(index, take(points, home), own[:, None])[:, 0]

    # Summing the other folds, rather than subtracting one, leaves an emptied cell at exactly 0.
    others, levels = 1 - np.eye(FOLDS + 1, FOLDS, dtype=held_out.y.dtype), []
    for home, shifts, cells in zip(homes.T, map_each(along_axes, homes.T), index.capacities):
        values = xp.hstack([xp.ones_like(held_out.y[:, :1]), shifts, held_out.y])
        places = home * FOLDS + held_out.fold
        folds = segment_sum(rows.inlier_weight[:, None] * values, places, cells * FOLDS)
        levels.append(others @ folds.reshape(cells, FOLDS, -1))
    return xp.concatenate(levels)


def distances_at(index: Index, queries: Array, listed: Int[Array, "m J"]) -> Float[Array, "m J"]:
    found = distances_to(index.metric, queries, take(index.sites.points, listed))
    return namespace(found).where(listed >= 0, found, 0)


def of_sites(index: Index, queries: Array, listed: Array, held_out: HeldOut) -> Neighborhood:
    """With offsets in the metric's own coordinates, if it has any."""
    points = take(index.sites.points, listed)
    offsets: Array = np.zeros((*listed.shape, 0), np.float32)
    if index.axes is not None:
        offsets = offsets_to(index.metric, queries, points)
    distances = distances_at(index, queries, listed)
    return Neighborhood(listed, distances, offsets, *values_at(index.sites, listed, held_out))


def on_principal_axes(index: Index, sites: Neighborhood) -> Neighborhood:
    """The nearest 64 of `of_sites`."""
    nearest = jax.tree.map(lambda field: field[:, :NEIGHBORS], sites)
    return nearest._replace(offsets=_projected(index, nearest.offsets))


def of_cells(index: Index, sums: Array, queries: Array, listed: Array, fold: Array) -> Neighborhood:
    """`(m, levels, …)`, on the principal axes. A cell lies at its centroid."""
    places = (index.starts[:, None] + listed) * (FOLDS + 1) + fold[:, None, None]
    sums = take(sums.reshape(-1, sums.shape[2]), places)
    means, k = safe_divide(sums[..., 1:], sums[..., :1]), index.sites.y.shape[1]
    shifts, flat = means[..., :-k], listed.reshape(len(listed), -1)
    anchors = _along_axes(index, queries, take(index.sites.points, flat)).reshape(shifts.shape)
    distances = distances_at(index, queries, flat).reshape(listed.shape)
    weights = sums[..., 0] * (listed >= 0)
    return Neighborhood(listed, distances, anchors + shifts, means[..., -k:], weights)


def _along_axes(index: Index, queries: Array, points: Array) -> Float[Array, "m J p"]:
    if index.axes is None:
        return namespace(points).zeros((*points.shape[:2], 0), np.float32)
    return _projected(index, offsets_to(index.metric, queries, points))


def _projected(index: Index, offsets: Array) -> Array:
    return offsets if index.axes is None or len(index.axes) <= 2 else offsets @ index.axes
