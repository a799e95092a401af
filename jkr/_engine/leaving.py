"""Which rows a row must not see when it is predicted from the others."""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkr._data import Data

# Copies of a row predict it perfectly, and pull any tuning to h = 0. Yet in discrete data most
# rows are copies, and leaving all of them out biases every prediction. Four serves both.
COPIES = 4


class LeftOut(NamedTuple):
    """A query ignores each row that shares any of its labels."""

    rows: Array  # (kinds, n)
    queries: Array  # (m, kinds)


def hidden(rows: Any, queries: Any) -> Any:
    """Whether any kind of label matches. Both run over the kinds first; the rest broadcasts."""
    return functools.reduce(operator.or_, map(operator.eq, rows, queries))


def own_labels(data: Data) -> Array:
    """`(1, n)` labels under which a row leaves out itself, or its group."""
    return (jnp.arange(len(data.X), dtype=jnp.int32) if data.groups is None else data.groups)[None]


def tuning_labels(data: Data) -> Array:
    """`(kinds, n)` labels under which a row also leaves out its exact copies, in fours."""
    leader, rank = first_copy(data.weights > 0, data.X, data.y)
    sizes = jnp.zeros_like(leader).at[leader].add(1)
    copies = (jnp.cumsum(sizes, dtype=jnp.int32) - sizes)[leader] + rank - rank % COPIES
    return copies[None] if data.groups is None else jnp.stack([copies, data.groups])


def first_copy(present: Array, *columns: Array) -> tuple[Array, Array]:
    """For each row, the index of the first that equals it, and how many such come before it."""
    words = jnp.concatenate([_words(each) for each in columns], 1)
    salts = mix(np.arange(1, 2 * words.shape[1] + 1)).reshape(2, 1, -1)
    high, low = jnp.where(present, mix(words ^ salts).sum(2, dtype=jnp.uint32), 0)
    position = jnp.arange(len(words), dtype=jnp.int32)
    high, low, order = lax.sort((high, low, position), num_keys=2)
    starts = (high != jnp.roll(high, 1)) | (low != jnp.roll(low, 1))
    first = lax.cummax(jnp.where(starts, position, 0))
    return position.at[order].set(order[first]), position.at[order].set(position - first)


def has_others(labels: Array, weights: Array) -> Array:
    """Whether any row remains when each row is left out."""
    present = (weights > 0).astype(jnp.int32)
    sharing = jnp.stack([jnp.zeros_like(present).at[kind].add(present)[kind] for kind in labels])
    return sharing.max(0) < present.sum()


def shuffled(weights: Array) -> Array:
    """A fixed pseudo-random order of the rows. Absent ones come last, and do not disturb it."""
    present = weights > 0
    # The order of the ranks is known when this is compiled, so nothing need be sorted.
    ranks = jnp.asarray(np.argsort(mix(np.arange(1, len(weights) + 1))), jnp.int32)

    def first(chosen: Array, values: Array) -> Array:
        before = jnp.cumsum(chosen)
        place = jnp.where(chosen, before - 1, before[-1] + jnp.arange(len(chosen)) - before)
        return jnp.zeros_like(values).at[place].set(values, unique_indices=True)

    return first(present, jnp.arange(len(ranks), dtype=jnp.int32))[
        first(ranks < present.sum(), ranks)
    ]


def in_shuffled_order(data: Data) -> Data:
    order = shuffled(data.weights)
    X, y, weights, groups = jax.tree.map(
        lambda rows: rows[order], (data.X, data.y, data.weights, data.groups)
    )
    return dataclasses.replace(data, X=X, y=y, weights=weights, groups=groups)


def mix(words: Any) -> Any:
    """A bijective hash of 32-bit words (MurmurHash3's finaliser)."""
    rounds = ((16, np.uint32(0x85EBCA6B)), (13, np.uint32(0xC2B2AE35)), (16, np.uint32(1)))
    return functools.reduce(lambda x, r: (x ^ (x >> r[0])) * r[1], rounds, words.astype(jnp.uint32))


def _words(array: Array) -> Array:
    array = lax.stop_gradient(array)
    if array.dtype.kind == "f":
        array = lax.bitcast_convert_type(jnp.where(array == 0, 0, array), jnp.uint32)
    return array.astype(jnp.uint32).reshape(len(array), array.size // len(array))
