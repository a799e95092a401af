"""Which rows a row must not see when it is predicted from the others."""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jkr._core.numerics import Array, cummax, namespace, stop_gradient, unpermute
from jkr._engine.data import Data

# Copies of a row predict it perfectly, and pull any tuning to h = 0. Yet in discrete data most
# rows are copies, and leaving all of them out biases every prediction. Four serves both.
COPIES = 4


class LeftOut(NamedTuple):
    """A query ignores each row that shares any of its labels."""

    rows: Int[Array, "kinds n"]
    queries: Int[Array, "m kinds"]


def is_left_out(rows: Any, queries: Any) -> Any:
    """Whether any kind of label matches. Both run over the kinds first; the rest broadcasts."""
    return functools.reduce(operator.or_, map(operator.eq, rows, queries))


def own_labels(data: Data) -> Int[Array, "1 n"]:
    """Labels under which a row leaves out itself, or its group."""
    return (jnp.arange(len(data.X), dtype=jnp.int32) if data.groups is None else data.groups)[None]


def tuning_labels(data: Data) -> Int[Array, "kinds n"]:
    """Labels under which a row also leaves out its exact copies, in fours.

    The first label is the index of the first of those four.
    """
    copies = first_copy(data.weights > 0, data.X, data.y, in_runs_of=COPIES)
    return copies[None] if data.groups is None else namespace(copies).stack([copies, data.groups])


def first_copy(present: Array, *columns: Array, in_runs_of: int | None = None) -> Array:
    """For each row, the index of the first that equals it; or of the first in its run of such."""
    xp = namespace(present, *columns)
    words = xp.concatenate([_words(each) for each in columns], 1)
    salts = mix(np.arange(1, 2 * words.shape[1] + 1)).reshape(2, 1, -1)
    keys = xp.where(present, mix(words ^ salts).sum(2, dtype=np.uint32), 0)
    order, position = xp.lexsort(keys).astype(np.int32), np.arange(len(words), dtype=np.int32)
    starts = (keys[:, order] != keys[:, xp.roll(order, 1)]).any(0)
    first = cummax(xp.where(starts, position, 0))
    if in_runs_of is not None:
        first = position - (position - first) % in_runs_of
    return unpermute(order[first], order)


def has_others(labels: Array, weights: Array) -> Array:
    """Whether any row remains when each row is left out."""
    present = (weights > 0).astype(jnp.int32)
    sharing = jnp.stack([jnp.zeros_like(present).at[kind].add(present)[kind] for kind in labels])
    return sharing.max(0) < present.sum()


def shuffled(weights: Array) -> Array:
    """A fixed pseudo-random order of the rows. Absent ones come last, and do not disturb it."""
    xp, present, index = namespace(weights), weights > 0, np.arange(len(weights), dtype=np.int32)
    # The order of the ranks is known when this is compiled, so nothing need be sorted.
    ranks = np.argsort(mix(index + 1)).astype(np.int32)

    def to_the_front(chosen: Array, values: Any) -> Array:
        before = chosen.cumsum()
        return unpermute(values, xp.where(chosen, before - 1, before[-1] + index - before))

    return to_the_front(present, index)[to_the_front(ranks < present.sum(), ranks)]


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
    array = stop_gradient(array).reshape(len(array), array.size // len(array))
    if array.dtype.kind == "f":  # −0 equals 0
        return (
            namespace(array)
            .where(array == 0, 0, array)
            .ravel()
            .view(np.uint32)
            .reshape(len(array), -1)
        )
    return array.astype(np.uint32)
