"""Splits queries into tiles, so that memory is bounded forward and backward."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jkr import _devices
from jkr._jax import on_cpu


def tile_size(floats_per_query: int, least: int = 1) -> int:
    """How many queries to take at once: 10 MB to stay in a CPU's cache, 512 MB to fill a GPU."""
    budget = 2_600_000 if on_cpu() else 2**27
    return max(least, budget // max(floats_per_query, 1))


def map_tiles(on_tile: Callable[[Any], Any], per_query: Any, size: int) -> Any:
    """Applies `on_tile` to slices of at most `size` along the first axis, and joins the results.

    The backward pass computes each tile again instead of storing it.
    """
    return _devices.split(lambda share: _on_one_device(on_tile, share, size), per_query)


def _on_one_device(on_tile: Callable[[Any], Any], per_query: Any, size: int) -> Any:
    m = len(jax.tree.leaves(per_query)[0])
    if 0 < m <= size:
        return on_tile(per_query)
    tiles = -(-m // size)
    size = -(-m // tiles) if m else 1

    def split(leaf: jax.Array) -> jax.Array:
        # Copies of the last query are as safe to compute on as it is.
        padding = jnp.repeat(leaf[-1:], tiles * size - m, axis=0)
        return jnp.concatenate([leaf, padding]).reshape(tiles, size, *leaf.shape[1:])

    def join(leaf: jax.Array) -> jax.Array:
        return leaf.reshape(tiles * size, *leaf.shape[2:])[:m]

    results = lax.map(jax.checkpoint(on_tile, prevent_cse=False), jax.tree.map(split, per_query))
    return jax.tree.map(join, results)


def map_queries(on_query: Callable[..., Any], *per_query: Any, floats: int) -> Any:
    """`vmap` in tiles, for a formula that holds about `floats` numbers for each query."""
    return map_tiles(lambda tile: jax.vmap(on_query)(*tile), per_query, tile_size(floats))
