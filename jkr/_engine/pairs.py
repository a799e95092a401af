"""The pass over all pairs: a formula for one query is given its distance to every row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkr._data import Data
from jkr._engine.distances import Distances, Space
from jkr._engine.tiles import map_tiles, tile_size
from jkr._engine.weighing import weigh
from jkr._jax import nan_unless
from jkr.kernels import Kernel

# The rounding of ρ²/h² that matmul distances may add. The weights move by about a quarter of this,
# and a Gaussian estimate by less than 1e-4 sd(y).
_MATMUL_TOLERANCE = 2.5e-4


class LeftOut(NamedTuple):
    """A query ignores each row that shares any of its labels."""

    rows: Array  # (kinds, n)
    queries: Array  # (m, kinds)


class View(NamedTuple):
    """The rows as one query sees them."""

    query: Array
    distances: Distances  # (n,) each
    usable: Array | None  # (n,), or None if no row is left out
    unit: Array

    def weigh(self, kernel: Kernel, h: Array) -> tuple[Array, Array]:
        """K(ρ/h) at each row, as `(n,)` values and a factor common to them all."""
        return weigh(kernel, self.distances, self.unit, h, self.usable)


def over_tiles(
    on_tile: Callable[..., Any],
    data: Data,
    queries: Array,
    *per_query: Any,
    left_out: LeftOut | None = None,
    gaussian_h: Array | None = None,
    width: int = 1,
) -> Any:
    """Calls `on_tile(view, *per_query)` on tiles of queries; a NaN distance makes results NaN.

    Args:
        on_tile: takes arguments with a leading axis of queries, and returns such arrays.
        data: cleaned rows.
        queries: `(m, *point)`.
        *per_query: more arrays of `(m, ...)`.
        left_out: the rows that each query must ignore.
        gaussian_h: `(m,)`, given if the distances feed only Gaussians at least this wide. Those
            are smooth, so they can bear a matmul's rounding.
        width: about how many floats `on_tile` holds for each pair.
    """
    space, n = Space(data.X, data.metric), len(data.X)

    def run(tile: Any) -> Any:
        points, labels, h, extras = tile
        if h is None:
            distances = space.exact(points)
        else:
            distances = space.within(points, _MATMUL_TOLERANCE * (h / space.unit) ** 2)
        usable = None
        if left_out is not None:
            usable = data.weights > 0
            for kind, row_labels in enumerate(left_out.rows):
                usable = usable & (labels[:, kind, None] != row_labels)
        units = jnp.broadcast_to(space.unit, len(points))
        results = on_tile(View(points, distances, usable, units), *extras)
        if data.metric.total:
            return results
        return nan_unless(~jnp.isnan(distances.plain).any(1), results)

    labels = None if left_out is None else left_out.queries
    tiled = (queries, labels, lax.stop_gradient(gaussian_h), per_query)
    if gaussian_h is None or not space.has_matmul:
        return map_tiles(run, tiled, tile_size(max(n * width, space.floats)))
    # A matmul needs some queries to share each row that it loads.
    return map_tiles(run, tiled, tile_size(n * width, least=-(-32 // width)))


def over_pairs(on_query: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """`over_tiles`, for a formula that is written for one query."""
    return over_tiles(jax.vmap(on_query), *arguments, **options)


def distance_range(data: Data) -> tuple[Array, Array]:
    """The smallest positive and the largest distance between rows; inf and 0 if all coincide."""
    data = lax.stop_gradient(data)

    def extremes(distances: Array) -> tuple[Array, Array]:
        return jnp.where(distances > 0, distances, jnp.inf).min(), distances.max()

    if data.X.shape[1:] == (1,) and data.metric.monotone:
        line, space = jnp.sort(data.X, 0), Space(data.X, data.metric)
        gaps = jax.vmap(space.between)(line, jnp.roll(line, 1, 0)[:, None])
        return extremes(gaps)
    low, high = over_pairs(lambda view: extremes(view.distances.plain), data, data.X)
    return low.min(), high.max()
