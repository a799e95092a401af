"""Splits queries into tiles, so that memory is bounded forward and backward."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jkr._core import devices
from jkr._core.numerics import anywhere, is_traced, unpermute
from jkr._engine.backend import tile_size
from jkr._engine.stages import map_in_threads, to_numpy


def rematerialized(function: Callable[..., Any]) -> Callable[..., Any]:
    """The backward pass computes `function` again, all but what it `saved`."""
    policy = jax.checkpoint_policies.save_only_these_names("saved")
    return jax.checkpoint(function, prevent_cse=False, policy=policy)


def saved(array: Array) -> Array:
    """Marks a few numbers of a query that took a pass over the rows to find."""
    return checkpoint_name(array, "saved")


def map_tiles(on_tile: Callable[[Any], Any], per_query: Any, size: int) -> Any:
    """Applies `on_tile` to slices of at most `size` along the first axis, and joins the results.

    The backward pass computes each tile again instead of storing it.
    """
    return devices.split(lambda share: on_one_device(on_tile, share, size), per_query)


def on_one_device(on_tile: Callable[[Any], Any], per_query: Any, size: int) -> Any:
    """`map_tiles`, with no share for the other devices of a mesh."""
    m = len(jax.tree.leaves(per_query)[0])
    if 0 < m <= size:
        return on_tile(per_query)
    tiles = -(-m // size)
    size = -(-m // tiles) if m else 1

    def split(leaf: Array) -> Array:
        return grown(leaf, tiles * size).reshape(tiles, size, *leaf.shape[1:])

    def join(leaf: Array) -> Array:
        return leaf.reshape(tiles * size, *leaf.shape[2:])[:m]

    results = lax.map(rematerialized(on_tile), jax.tree.map(split, per_query))
    return jax.tree.map(join, results)


def map_queries(on_query: Callable[..., Any], *per_query: Any, floats: int) -> Any:
    """`vmap` in tiles, for a formula that holds about `floats` numbers for each query."""
    return map_tiles(lambda tile: jax.vmap(on_query)(*tile), per_query, tile_size(floats))


def over_queries(
    function: Callable[[Any, Any], Any],
    shared: Any,
    per_query: Any,
    *,
    tile: int,
    traced_tile: int,
    numpy_below: float = 0,
    what: str | None = None,
) -> Any:
    """`function(shared, per_query)` in tiles, for a function that is made of stages.

    In a plain call Python runs the loop. With fewer than `numpy_below` queries the stages are given
    NumPy's arrays. With more they are given JAX's, and every tile is padded to one size.
    """
    if is_traced(*jax.tree.leaves((shared, per_query))):
        return map_tiles(functools.partial(function, shared), per_query, traced_tile)
    per_query, m = to_numpy(per_query), len(jax.tree.leaves(per_query)[0])
    compiles = m >= numpy_below
    shared = jax.device_put(shared) if compiles else shared

    results: list[Any] = []
    lock = threading.Lock()

    def on_tile(start: int) -> None:
        part = jax.tree.map(lambda leaf: leaf[start : start + tile], per_query)
        part = jax.tree.map(lambda leaf: grown(leaf, tile), part) if compiles else part
        found = to_numpy(function(shared, part))
        with lock:  # joining the parts at the end would take twice the memory
            if not results:
                results.append(jax.tree.map(lambda a: np.empty((m, *a.shape[1:]), a.dtype), found))
        for whole, leaf in zip(jax.tree.leaves(results), jax.tree.leaves(found)):
            whole[start : start + tile] = leaf[: m - start]

    map_in_threads(on_tile, range(0, m, tile), what)
    return results[0]


def where_needed(
    function: Callable[[Any], Any], per_query: Any, needed: Any, *, traced_tile: int
) -> Any:
    """`function(per_query)`, but with any values at the queries that are not `needed`."""
    if not is_traced(needed):
        results = function(jax.tree.map(lambda leaf: leaf[needed], per_query))
        return jax.tree.map(lambda leaf: leaf.take(needed.cumsum() - 1, 0), results)
    order, traced_once = jnp.argsort(~needed), jax.jit(function)

    def on_tile(tile: tuple[Any, Array]) -> Any:
        shapes = jax.eval_shape(traced_once, tile[0])
        zeros = jax.tree.map(jnp.zeros_like, shapes)
        return lax.cond(anywhere(tile[1]), traced_once, lambda _: zeros, tile[0])

    whole_tiles = grown(order, len(order) + -len(order) % traced_tile)
    ordered = jax.tree.map(lambda leaf: leaf[whole_tiles], (per_query, needed))
    results = map_tiles(on_tile, ordered, traced_tile)
    return jax.tree.map(lambda leaf: unpermute(leaf[: len(order)], order), results)


def mended(
    results: Any, function: Callable[[Any], Any], per_query: Any, unsure: Array, *, tile: int
) -> Any:
    """`results`, with those of `function` at the few queries that are `unsure`. No derivative."""
    m = len(unsure)

    def again() -> Any:
        (places,) = jnp.nonzero(unsure, size=m + tile, fill_value=m)

        def on_tile(i: Array, results: Any) -> Any:
            at = lax.dynamic_slice_in_dim(places, i * tile, tile)
            found = function(jax.tree.map(lambda leaf: leaf[jnp.minimum(at, m - 1)], per_query))
            return jax.tree.map(lambda old, new: old.at[at].set(new, mode="drop"), results, found)

        return lax.fori_loop(0, -(-unsure.sum() // tile), on_tile, results)

    return lax.cond(anywhere(unsure), again, lambda: results)


def grown(array: Any, size: int) -> Any:
    """With copies of its last row, which are as safe to compute on as it is."""
    extra = size - len(array)
    if not extra:
        return array
    parts = [array, array[-1:].repeat(extra, 0)]
    if is_traced(array):
        return jnp.concatenate(parts)
    # XLA reads an array in place if it starts on a cache line, and otherwise copies it slowly.
    shape, space = (size, *array.shape[1:]), np.empty(size * array[:1].nbytes + 64, np.uint8)
    return np.concatenate(parts, out=np.ndarray(shape, array.dtype, space, -space.ctypes.data % 64))


def padded_size(n: int, small: tuple[int, ...], per_octave: int) -> int:
    """The first of the `small` sizes that holds n; past them, one of a few in each octave."""
    if n <= small[-1]:
        return next(size for size in small if n <= size)
    step = 2 ** (n.bit_length() - 1) // per_octave
    return n + -n % step


def with_zero_columns(array: Any) -> Any:
    """Pads the last axis to one of a few sizes, so that a new number of columns seldom compiles."""
    if is_traced(array):
        return array
    extra = padded_size(array.shape[-1], (2, 4, 12, 24, 36, 48, 64, 80, 100), 4) - array.shape[-1]
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, extra)])


def with_zero_rows(tree: Any) -> Any:
    """For a short compiled loop over rows, so that one program serves many numbers of them."""
    leaves = jax.tree.leaves(tree)
    if is_traced(*leaves):
        return tree
    extra = padded_size(len(leaves[0]), (252, 1008, 1512), 4) - len(leaves[0])
    return jax.tree.map(lambda leaf: np.pad(leaf, [(0, extra)] + [(0, 0)] * (leaf.ndim - 1)), tree)


def weighted_rows(table: Any, indices: Any, weights: Any) -> Any:
    """Σⱼ weights[…, j] · table[indices[…, j]], without storing the rows that it gathers."""

    def on_tile(tile: tuple[Array, Array]) -> Array:
        rows = table.at[tile[0]].get(mode="clip", wrap_negative_indices=False)
        return jnp.einsum("...j,...jc->...c", tile[1], rows)

    if is_traced(table, indices):
        return map_tiles(on_tile, (indices, weights), tile_size(weights[0].size * table.shape[1]))
    from scipy.sparse import csr_array  # here, since it is slow to import

    starts = np.arange(0, weights.size + 1, weights.shape[-1], dtype=np.int32)
    matrix = csr_array(
        (weights.ravel(), indices.clip(0, len(table) - 1).ravel(), starts),
        (len(starts) - 1, len(table)),
    )
    return (matrix @ table).reshape(*weights.shape[:-1], -1)
