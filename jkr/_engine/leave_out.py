"""Which rows a row must not see when it is predicted from the others."""

import functools
import operator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jkr._core.numerics import Array, namespace, unpermute
from jkr._engine import copies
from jkr._engine.data import Data


class LeftOut(NamedTuple):
    """A query ignores each row that shares any of its labels."""

    rows: Int[Array, "kinds n"]
    queries: Int[Array, "m kinds"]


def labels_of(left_out: LeftOut | None) -> Array | None:
    """The queries' labels, to be split into tiles with them."""
    return None if left_out is None else left_out.queries


def with_labels(left_out: LeftOut | None, labels: Array | None) -> LeftOut | None:
    """`left_out`, for a tile of its queries."""
    return None if left_out is None else LeftOut(left_out.rows, labels)


def is_left_out(rows: Any, queries: Any) -> Any:
    """Whether any kind of label matches. Both run over the kinds first; the rest broadcasts."""
    return functools.reduce(operator.or_, map(operator.eq, rows, queries))


def own_labels(data: Data) -> Int[Array, "1 n"]:
    """Labels under which a row leaves out itself, or its group."""
    return (jnp.arange(len(data.X), dtype=jnp.int32) if data.groups is None else data.groups)[None]


def tuning_labels(data: Data) -> Int[Array, "kinds n"]:
    """Labels under which a row also leaves out its copies, or up to three rows that may be such."""
    firsts = copies.first_copy(data, copies.LEFT_OUT_TOGETHER)
    return firsts[None] if data.groups is None else namespace(firsts).stack([firsts, data.groups])


def has_others(labels: Array, weights: Array) -> Array:
    """Whether any row remains when each row is left out."""
    present = (weights > 0).astype(jnp.int32)
    sharing = jnp.stack([jnp.zeros_like(present).at[kind].add(present)[kind] for kind in labels])
    return sharing.max(0) < present.sum()


def shuffled(weights: Array) -> Array:
    """A fixed pseudo-random order of the rows. Absent ones come last, and do not disturb it."""
    xp, present, index = namespace(weights), weights > 0, np.arange(len(weights), dtype=np.int32)
    # The order of the ranks is known when this is compiled, so nothing need be sorted.
    ranks = np.argsort(copies.mix(index + 1)).astype(np.int32)

    def to_the_front(chosen: Array, values: Any) -> Array:
        before = chosen.cumsum()
        return unpermute(values, xp.where(chosen, before - 1, before[-1] + index - before))

    return to_the_front(present, index)[to_the_front(ranks < present.sum(), ranks)]


def in_shuffled_order(data: Data) -> Data:
    order = shuffled(data.weights)
    return data.map_rows(lambda rows: rows[order])
