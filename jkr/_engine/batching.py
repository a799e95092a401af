"""Maps a function over whole jobs, such as data sets or trials, within one budget of memory."""

import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jkr._core.numerics import is_traced
from jkr._engine import backend
from jkr._engine.stages import map_in_threads
from jkr._engine.tiles import on_one_device

_ALIVE = 4  # about how many arrays as large as a job's largest it holds at once


def map_each[T](function: Callable[[Any], T], inputs: Any) -> T:
    """`function` over the first axis: on threads in a plain call, and else as the backend likes.

    A CPU takes the jobs in turn. An accelerator takes as many at once as its budget holds.
    """
    leaves = jax.tree.leaves(inputs)
    count = len(leaves[0])
    if not is_traced(*leaves):
        slices = [jax.tree.map(operator.itemgetter(i), inputs) for i in range(count)]
        return jax.tree.map(lambda *parts: np.stack(parts), *map_in_threads(function, slices, None))
    if backend.on_cpu() or count == 0:
        return jax.lax.map(function, inputs)
    budget, together = backend.tile_size(1), jax.vmap(jax.jit(function))
    with backend.shared_by(count):
        floats = _ALIVE * _largest_array(jax.make_jaxpr(together)(inputs))
        return on_one_device(together, inputs, max(1, count * budget // floats))


def _largest_array(jaxpr: Any) -> int:
    largest = 1
    for step in jaxpr.eqns:
        parts = [*step.params.values(), *step.params.get("branches", ())]
        inner = [_largest_array(each) for each in parts if hasattr(each, "eqns")]
        largest = max(largest, *inner, *(math.prod(each.aval.shape) for each in step.outvars), 1)
    return largest
