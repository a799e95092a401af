"""The k nearest rows in a few columns, in a fixed number of wide steps: an accelerator's tree.

The rows are halved again and again along their widest side, into the leaves of a k-d tree. A query
measures its distance to the box of every leaf, and then to the rows of the nearest few. That takes
about √n steps a query. The answer is exact if the next box is farther than the k-th row.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from jkr._engine.backend import tile_size
from jkr._engine.distances import Space
from jkr._engine.leave_out import LeftOut, is_left_out, labels_of
from jkr._engine.ranking import block_size, smallest
from jkr._engine.tiles import map_tiles
from jkr.metrics import Linear, Metric

_FEWEST_QUERIES, _FEWEST_PAIRS = 1024, 2**26  # with fewer, the sorts cost more than they spare


def pays(X: Array, metric: Metric, m: int, k: int, exact: bool) -> bool:
    """In more columns, an exact search would too often have to start again among all the rows."""
    if not metric.indexed or _columns(X, metric) > (4 if exact else 6):
        return False
    depth, visited = _plan(X, metric, k)
    return m >= _FEWEST_QUERIES and m * len(X) >= _FEWEST_PAIRS and 2**depth >= 4 * visited


def _columns(X: Array, metric: Metric) -> int:
    return min(len(metric.A), X.shape[1]) if isinstance(metric, Linear) else X.shape[1]


def _plan(X: Array, metric: Metric, k: int) -> tuple[int, int]:
    """The depth of the tree, and how many leaves a query visits."""
    visited = 2 ** (_columns(X, metric) + 2) - 1
    leaf = max(math.sqrt(len(X) / visited), k, 32)
    return max(round(math.log2(len(X) / leaf)), 0), visited


def search(
    X: Array, present: Array, metric: Metric, queries: Array, k: int, left_out: LeftOut | None
) -> tuple[Int[Array, "m k"], Bool[Array, " m"]]:
    """As `nearest.search`; and whether each query's list is sure to be exact."""
    (depth, visited), space = _plan(X, metric, k), Space(X, metric)
    place = metric.coordinates if metric.has_coordinates else lambda points: points
    leaves, low, high = _leaves(jnp.where(present[:, None], place(X), jnp.nan), depth)
    leaves = jnp.where(jnp.append(present, False)[leaves], leaves, -1)
    points, wanted = X[leaves], min(2 * k + 8, visited * leaves.shape[1])  # with room for ties
    sound = metric.total or ~jnp.isnan(jax.vmap(metric.distance)(X, X)).any()

    def bounds(query: Array) -> Array:
        """No row of a leaf is nearer than this, as (ρ/unit)²."""
        at = place(query[None])[0]
        rounding = 8 * jnp.finfo(at.dtype).eps * abs(at).max()
        gaps = (jnp.maximum(low - at, at - high) - rounding).clip(0) / space.unit
        if metric.has_coordinates:
            return (gaps**2).sum(1)
        return space.squared_between(0 * query, gaps)

    def on_tile(tile: tuple[Array, Array | None]) -> tuple[Array, Array]:
        asked, labels = tile
        floors, chosen = smallest(jax.vmap(bounds)(asked), visited + 1)
        index, near = (lax.collapse(each[chosen[:, :-1]], 1, 3) for each in (leaves, points))
        usable = index >= 0
        if left_out is not None and labels is not None:
            usable &= ~is_left_out(left_out.rows[:, index], labels.T[..., None])
        squares = jnp.minimum(jax.vmap(space.squared_between)(asked, near), 1e36)
        squares, index = jnp.where(usable, squares, jnp.inf), jnp.where(usable, index, -1)
        block = math.gcd(block_size(index.shape[1], wanted), index.shape[1])
        values, best = smallest(squares, wanted, block)
        picked = [jnp.take_along_axis(each, best, 1) for each in (squares, index)]
        squares, index = lax.sort(picked, num_keys=2)
        passed_over = jnp.minimum(floors[:, -1], values[:, -1]).astype(squares.dtype)
        return index[:, :k], (squares[:, k - 1] < jnp.minimum(passed_over, 1e36) * (1 - 1e-5))

    floats = (len(leaves) + visited * leaves.shape[1]) * (low.shape[1] + 2)
    labels = labels_of(left_out)
    found, is_exact = map_tiles(on_tile, (queries, labels), tile_size(floats))
    return found, is_exact & sound


def _leaves(points: Array, depth: int) -> tuple[Int[Array, "leaves size"], Array, Array]:
    """Each leaf's rows, with n for none, and the corners of its box. An absent row is NaN."""
    (n, d), count = points.shape, 2**depth
    size, points = -(-n // count), jnp.vstack([points, jnp.full((1, d), jnp.nan)])

    def corners(order: Array) -> tuple[Array, Array]:
        inside = points[order].reshape(count, size, d)
        return jnp.nanmin(inside, 1, initial=jnp.inf), jnp.nanmax(inside, 1, initial=-jnp.inf)

    def halve(level: Array, order: Array) -> Array:
        (low, high), node = corners(order), jnp.arange(count) >> (depth - level)
        sides = jax.ops.segment_max(high, node, count) - jax.ops.segment_min(low, node, count)
        widest = sides.argmax(1)[node].repeat(size)
        return lax.sort((node.repeat(size), points[order, widest], order), num_keys=2)[2]

    order = lax.fori_loop(
        0, depth, halve, jnp.minimum(jnp.arange(count * size, dtype=jnp.int32), n)
    )
    return order.reshape(count, size), *corners(order)
