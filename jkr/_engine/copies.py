"""Equal rows: copies of one observation, as a join makes, or separate ones that agree by chance.

Copies predict each other perfectly, and pull any tuning to h = 0. Yet in discrete data most rows
have equals, and leaving them all out biases every prediction. So equal rows count as copies where
chance could hardly have made them: where they share a value of a finely measured column.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from jkr._core.numerics import Array, cond, cummax, namespace, stop_gradient, unpermute
from jkr._engine.data import Data
from jkr._engine.segments import segment_sum

LEFT_OUT_TOGETHER = 4  # of equal rows that may or may not be copies
_MOST_CASES = 100  # up to this many distinct rows may be a table of exact values, each seen often


def merged(data: Data) -> tuple[Data, Int[Array, " n"]]:
    """The rows, with the weight of copies moved to the first of them; and each row's first."""
    first = first_copy(data, 1)
    weights = segment_sum(data.weights, first, len(first))
    return dataclasses.replace(data, weights=weights / weights.max()), first


def first_copy(data: Data, by_chance: int) -> Int[Array, " n"]:
    """For each row, the first of its copies. Rows equal by chance go `by_chance` at a time."""
    X, y, present = stop_gradient((data.X, data.y, data.weights > 0))
    columns = [each for each in (X, y, data.groups, data.codes) if each is not None]
    xp, first = namespace(X), first_equal(present, *columns)
    index = xp.arange(len(X), dtype=np.int32)

    def in_runs() -> Array:
        times = by_chance * _times_repeated(first, present)
        lengths = xp.where(_are_copies(X, y, first, present), len(X), times)
        return xp.where(present, first_equal(present, *columns, in_runs_of=lengths), index)

    return cond((present & (first != index)).any(), in_runs, lambda: index)


def _are_copies(X: Array, y: Array, first: Array, present: Array) -> Bool[Array, " n"]:
    index = np.arange(len(X))
    distinct, site = present & (first == index), first_equal(present, X)

    def is_alone(among: Array) -> Array:
        return segment_sum(1.0 * distinct, among, len(X))[among] == 1

    alone_in_x, alone_in_y = is_alone(site), is_alone(first_equal(present, y))
    may_be_exact = alone_in_x & ((present & (site == index)).sum() <= _MOST_CASES)
    by_y = _is_fine(y, distinct) & alone_in_y & ~may_be_exact
    return by_y | (_is_fine(X, distinct) & alone_in_x)


def _times_repeated(first: Array, present: Array) -> Array:
    """How often the table as a whole was repeated."""
    xp, n = namespace(first), len(first)
    counts = segment_sum(1.0 * present, first, n)[first].astype(np.int32)
    fewest = xp.where(present, counts, n).min()
    is_large = (present & (first == np.arange(n))).sum() > _MOST_CASES
    return xp.where(is_large & (counts % fewest == 0).all(), fewest, 1)


def _is_fine(values: Array, rows: Array) -> Bool[Array, ""]:
    """Whether a column has many values, with gaps between them as uneven as random ones are."""
    xp, values = namespace(values), values.reshape(len(values), -1).astype(float)
    ordered = xp.sort(xp.where(rows[:, None], values, np.nan), 0)
    gaps = xp.diff(ordered, axis=0, prepend=ordered[:1])
    count, gaps = (gaps > 0).sum(0), xp.sort(xp.where(gaps > 0, gaps, np.inf), 0)
    small, median = xp.take_along_axis(gaps, xp.stack([count // 10, count // 2]), 0)
    return ((count >= 16) & (2.5 * small < median)).any()


def first_equal(present: Array, *columns: Array, in_runs_of: Any = None) -> Int[Array, " n"]:
    """For each row, the index of the first that equals it; or of the first in its run of such."""
    xp = namespace(present, *columns)
    words = xp.concatenate([_words(each) for each in columns], 1)
    salts = mix(np.arange(1, 2 * words.shape[1] + 1)).reshape(2, 1, -1)
    keys = xp.where(present, mix(words ^ salts).sum(2, dtype=np.uint32), 0)
    order, position = xp.lexsort(keys).astype(np.int32), np.arange(len(words), dtype=np.int32)
    starts = (keys[:, order] != keys[:, xp.roll(order, 1)]).any(0)
    first = cummax(xp.where(starts, position, 0))
    if in_runs_of is not None:
        first = position - (position - first) % xp.broadcast_to(in_runs_of, len(order))[order]
    return unpermute(order[first], order)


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
