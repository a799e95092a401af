"""The k smallest of many scores."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkr._engine.backend import on_cpu

NETWORK = 256  # the most scores that `roughly_smallest` sorts at once


def block_size(n: int, k: int) -> int:
    """Balances the two rounds of `smallest`; 1 if a single round is quicker."""
    size = 2 ** round(math.log2(max(n / k, 1)) / 2)
    return min(size, 128) if size >= 8 else 1


def smallest(scores: Array, k: int, block: int = 1) -> tuple[Array, Array]:
    """The k smallest of each row as float32, the only type with a fast `top_k`, and their places.

    They all lie in the k blocks with the smallest minima, and a minimum costs far less than a rank.
    """

    def top(values: Array) -> tuple[Array, Array]:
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


def ranks_roughly(m: int, n: int, k: int) -> bool:
    """Whether `roughly_smallest` is quicker. A CPU's `top_k` keeps a heap, on one core."""
    return on_cpu() and m >= 32 and n <= 2**15 and 16 <= k <= NETWORK // 4


def roughly_smallest(scores: Array, k: int) -> tuple[Array, Array]:
    """`smallest` for scores that are not negative, where those within 0.003% count as tied."""
    (m, n), stack = scores.shape, NETWORK // k
    if n <= NETWORK:
        return _by_network(scores, k)
    stacks = jnp.pad(scores, ((0, 0), (0, -n % stack)), constant_values=jnp.inf).reshape(
        m, stack, -1
    )
    _, chosen = roughly_smallest(jax.tree.reduce(jnp.minimum, list(stacks.swapaxes(0, 1))), k)
    places = (
        chosen[:, None] + stacks.shape[2] * np.arange(stack, dtype=np.int32)[:, None]
    ).reshape(m, -1)
    values, place = _by_network(_picked(stacks.reshape(m, -1), places), k)
    return values, _picked(places, place)


def _by_network(scores: Array, k: int) -> tuple[Array, Array]:
    """A bitonic sort of all the rows at once. Each score carries its place in its lowest bits."""
    n = scores.shape[1]
    place = np.arange(2 ** (n - 1).bit_length(), dtype=np.int32)
    stages = [(2 << i, 1 << j) for i in range((n - 1).bit_length()) for j in range(i, -1, -1)]
    partners = np.array([place ^ gap for _, gap in stages])
    lower = np.array([(place & gap == 0) == (place & run == 0) for run, gap in stages])

    def exchange(keys: Array, stage: tuple[Any, Any]) -> tuple[Array, None]:
        other = keys.at[stage[0]].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jnp.where(
            stage[1][:, None], jnp.minimum(keys, other), jnp.maximum(keys, other)
        ), None

    padded = jnp.pad(
        scores.astype(jnp.float32), ((0, 0), (0, len(place) - n)), constant_values=jnp.inf
    )
    keys = lax.bitcast_convert_type(padded, jnp.int32) & -NETWORK | place
    keys = lax.scan(exchange, keys.T, (partners, lower))[0][:k].T
    return lax.bitcast_convert_type(keys & -NETWORK, jnp.float32), keys & (NETWORK - 1)


def _picked(rows: Array, places: Array) -> Array:
    return jax.vmap(lambda row, i: row.at[i].get(mode="clip", wrap_negative_indices=False))(
        rows, places
    )
