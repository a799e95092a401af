"""Splits queries into tiles, so that memory is bounded forward and backward."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jkr import _devices
from jkr._jax import on_cpu


def tile_size(floats_per_query: int, least: int = 1) -> int:
    """How many queries to take at once: 7 MB to stay in a CPU's cache, 512 MB to fill a GPU."""
    budget = 1_800_000 if on_cpu() else 2**27
    return max(least, budget // max(floats_per_query, 1))


def recomputed(function: Callable[..., Any]) -> Callable[..., Any]:
    """The backward pass computes `function` again, all but what it `kept`."""
    policy = jax.checkpoint_policies.save_only_these_names("kept")
    return jax.checkpoint(function, prevent_cse=False, policy=policy)


def kept(array: Array) -> Array:
    """Marks a few numbers of a query that took a pass over the rows to find."""
    return checkpoint_name(array, "kept")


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

    def split(leaf: Array) -> Array:
        # Copies of the last query are as safe to compute on as it is.
        padding = jnp.repeat(leaf[-1:], tiles * size - m, axis=0)
        return jnp.concatenate([leaf, padding]).reshape(tiles, size, *leaf.shape[1:])

    def join(leaf: Array) -> Array:
        return leaf.reshape(tiles * size, *leaf.shape[2:])[:m]

    results = lax.map(recomputed(on_tile), jax.tree.map(split, per_query))
    return jax.tree.map(join, results)


def map_queries(on_query: Callable[..., Any], *per_query: Any, floats: int) -> Any:
    """`vmap` in tiles, for a formula that holds about `floats` numbers for each query."""
    return map_tiles(lambda tile: jax.vmap(on_query)(*tile), per_query, tile_size(floats))
