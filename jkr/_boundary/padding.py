"""Plain calls grow their rows and queries to a few sizes, so that new numbers seldom compile.

Traced arrays stay as they are, since the user's own `jit` compiles for each shape anyway.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jkr._core.numerics import is_traced
from jkr._engine.data import Data
from jkr._engine.tiles import grown, padded_size

_QUERIES = (0, 1, 16, 64, 128, 256, 512, 1024, 1536, 2048, 3072, 4096, 6144)
_ROWS = (32, 128, 256, 512, 768, 1024, 1536)


class Batch(NamedTuple):
    """The user's queries, flat and perhaps padded."""

    points: Any
    shape: tuple[int, ...]

    def padded(self) -> "Batch":
        return Batch(grown(self.points, padded_size(len(self.points), _QUERIES, 8)), self.shape)

    def restored[T](self, results: T) -> T:
        """Drops the padding from flat results, and restores the user's batch axes."""
        m = math.prod(self.shape)
        if self.shape == (len(self.points),):
            return results
        if m == len(self.points) == 1:  # quicker than a trip through NumPy
            return _unbatched(results, self.shape)
        return edited(lambda leaf: leaf[:m].reshape(self.shape + leaf.shape[1:]), results)


@functools.partial(jax.jit, static_argnums=1)
def _unbatched[T](results: T, shape: tuple[int, ...]) -> T:
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), results)


def rows(data: Data, small: tuple[int, ...] = _ROWS, per_octave: int = 8) -> Data:
    """The rows, with more at weight 0: to the first of the `small` sizes that will do, if any."""
    if is_traced(*jax.tree.leaves(data)):
        return data
    n = len(data.X)
    size = padded_size(n, small, per_octave)
    if size > small[-1]:  # columns that lie a multiple of 4 kB apart would fight over the cache
        size += 16
    data = data.map_rows(lambda each: grown(each, size))
    if size > n:
        data.weights[n:] = 0  # `grown` made a new array
    return data


def edited[T](edit: Callable[[Any], Any], results: T) -> T:
    """Maps `edit` over the arrays; in NumPy if it can, since JAX would compile even a slice."""
    leaves = jax.tree.leaves(results)
    if is_traced(*leaves):
        return jax.tree.map(edit, results)
    on_mesh = leaves[0].sharding if leaves[0].sharding.num_devices > 1 else None
    return jax.device_put(jax.tree.map(lambda leaf: edit(np.asarray(leaf)), results), on_mesh)
