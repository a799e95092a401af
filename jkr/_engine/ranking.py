"""The k smallest of many scores."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkr._engine.backend import on_cpu

_FAST_ON_A_GPU = 16  # the largest k for which its `top_k` does not sort


def block_size(n: int, k: int) -> int:
    """Balances the two rounds of `smallest`; 1 if a single round is quicker."""
    size = 2 ** round(math.log2(max(n / k, 1)) / 2)
    return min(size, 128) if size >= 8 else 1


def smallest(scores: Array, k: int, block: int = 1) -> tuple[Array, Array]:
    """The k smallest of each row as float32, the only type with a fast `top_k`, and their places.

    They all lie in the k blocks with the smallest minima, and a minimum costs far less than a rank.
    """

    def top(values: Array) -> tuple[Array, Array]:
        n = values.shape[1]
        if not on_cpu() and _FAST_ON_A_GPU < k < n // 16:
            padded = jnp.pad(values, ((0, 0), (0, -n % 8)), constant_values=jnp.inf)
            values, place = smallest(padded, k, 8)
            return values, jnp.minimum(place, n - 1)
        # Without the barrier XLA may merge a later slice into a full sort.
        largest, place = map(lax.optimization_barrier, lax.top_k(-values.astype(jnp.float32), k))
        return -largest, place

    if block == 1:
        return top(scores)
    blocks = scores.reshape(len(scores), -1, block)
    _, chosen = top(blocks.min(2))
    members = jax.vmap(lambda row, i: row.at[i].get(mode="promise_in_bounds"))(blocks, chosen)
    values, place = top(members.reshape(len(scores), -1))
    return values, jnp.take_along_axis(chosen, place // block, 1) * block + place % block


def in_order(values: Array) -> tuple[Array, Array]:
    """Each row ascending, and the places that its values came from."""
    if values.dtype == jnp.float32:
        # One more column keeps XLA from turning `top_k` into its far slower sort.
        return smallest(jnp.pad(values, ((0, 0), (0, 1)), constant_values=jnp.inf), values.shape[1])
    return lax.sort_key_val(values, lax.broadcasted_iota(jnp.int32, values.shape, 1))
