"""The pass over all pairs: a formula for one query is given its distance to every row."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Shaped

from jkr._core import devices
from jkr._core.numerics import nan_unless
from jkr._engine import windows
from jkr._engine.backend import tile_size
from jkr._engine.data import Data
from jkr._engine.distances import Distances, Space
from jkr._engine.leave_out import LeftOut, is_left_out
from jkr._engine.tiles import map_tiles
from jkr._engine.weighing import weigh
from jkr.kernels import Kernel

# The rounding of ρ²/h² that matmul distances may add. The weights move by about a quarter of this,
# and a Gaussian estimate by less than 1e-4 sd(y).
_MATMUL_TOLERANCE = 2.5e-4


class View(NamedTuple):
    """The rows as one query sees them."""

    query: Array
    distances: Distances  # (n,) each
    usable: Bool[Array, " n"] | None  # None if no row is left out
    unit: Array

    def weigh(self, kernel: Kernel, h: Array, for_a_mean: bool = False) -> tuple[Array, Array]:
        """K(ρ/h) at each row, as `(n,)` values and a factor common to them all."""
        return weigh(kernel, self.distances, self.unit, h, self.usable, for_a_mean)


def over_tiles(
    on_tile: Callable[..., Any],
    data: Data,
    queries: Shaped[Array, "m ..."],
    *per_query: Any,
    left_out: LeftOut | None = None,
    gaussian_h: Float[Array, " m"] | None = None,
    reach: windows.Reach | None = None,
    width: int = 1,
) -> Any:
    """Calls `on_tile(rows, view, *per_query)` on tiles of queries; a NaN distance gives NaN.

    Args:
        on_tile: takes `Data`, then arguments with a leading axis of queries. Returns such arrays.
        data: cleaned rows.
        queries: finite points.
        *per_query: more arrays of `(m, ...)`.
        left_out: the rows that each query must ignore.
        gaussian_h: given if the distances feed only Gaussians at least this wide. Those
            are smooth, so they can bear a matmul's rounding.
        reach: given if farther rows matter only by their total weight and their mean y.
            `rows` may then be a window of `data`.
        width: about how many floats `on_tile` holds for each pair.
    """

    def against(rows: Data, row_labels: Array | None) -> Callable[[Any], Any]:
        space, n = Space(rows.X, rows.metric, alone=len(queries) == 1), len(rows.X)

        def run(tile: Any) -> Any:
            points, labels, h, extras = tile
            if h is None:
                distances = space.exact(points)
            else:
                distances = space.within(points, _MATMUL_TOLERANCE * (h / space.unit) ** 2)
            usable = None
            if row_labels is not None:
                usable = (rows.weights > 0) & ~is_left_out(row_labels, labels.T[..., None])
            units = jnp.broadcast_to(space.unit, len(points))
            results = on_tile(rows, View(points, distances, usable, units), *extras)
            if rows.metric.total:
                return results
            return nan_unless(~jnp.isnan(distances.squared.sum(1)), results)

        if gaussian_h is None or not space.has_matmul:
            size = tile_size(max(n * width, space.floats))
        else:  # a matmul needs some queries to share each row that it loads
            size = tile_size(n * width, least=-(-32 // width))
        return lambda tiled: map_tiles(run, tiled, size)

    def on_device(share: Any) -> Any:
        tiled, h = share
        mine = None if reach is None else reach._replace(h=h)
        if mine is None or not windows.pays(data, mine, width):
            return against(data, row_labels)(tiled)
        return windows.over_windows(against, data, row_labels, tiled[0], mine, tiled)

    chex.assert_shape(queries, (None, *data.X.shape[1:]))
    chex.assert_tree_shape_prefix((per_query, gaussian_h), queries.shape[:1])
    row_labels, labels = (None, None) if left_out is None else left_out
    tiled = (queries, labels, lax.stop_gradient(gaussian_h), per_query)
    return devices.split(on_device, (tiled, None if reach is None else reach.h))


def over_pairs(on_query: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """`over_tiles`, for a formula that is written for one query."""

    def on_tile(rows: Data, *per_query: Any) -> Any:
        return jax.vmap(functools.partial(on_query, rows))(*per_query)

    return over_tiles(on_tile, *arguments, **options)


def distance_range(data: Data) -> tuple[Array, Array]:
    """The smallest positive and the largest distance between rows; inf and 0 if all coincide."""
    data = lax.stop_gradient(data)

    def extremes(distances: Array) -> tuple[Array, Array]:
        return jnp.where(distances > 0, distances, jnp.inf).min(), distances.max()

    if data.X.shape[1:] == (1,) and data.metric.monotone:
        line, space = jnp.sort(data.X, 0), Space(data.X, data.metric)
        gaps = jax.vmap(space.between)(line, jnp.roll(line, 1, 0)[:, None])
        return extremes(gaps)
    low, high = over_pairs(lambda _, view: extremes(view.distances.plain), data, data.X)
    return low.min(), high.max()
