"""How work meets the machine. Nothing else asks what the machine is.

`fit` and `predict` are lists of stages. Under a user's `jit` they inline. In a plain call Python
runs the list: small jobs stay in NumPy, with nothing to compile, and large ones go to XLA in tiles
of one size, so that a long call can show its progress and be interrupted.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jkr._core.compiling import compiled
from jkr._core.numerics import is_traced

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

shows_progress = contextvars.ContextVar("shows_progress", default=False)


@functools.cache
def on_cpu() -> bool:
    """Whether to use the tile sizes and shortcuts that suit a CPU."""
    return jax.default_backend() == "cpu"


def tile_size(floats_per_query: int, least: int = 1) -> int:
    """How many queries to take at once: 7 MB to stay in a CPU's cache, 512 MB to fill a GPU."""
    budget = 1_800_000 if on_cpu() else 2**27
    return max(least, budget // max(floats_per_query, 1))


def fixed_tile(on_a_cpu: int) -> int:
    """The queries in each call of a stage. An accelerator wants more of them."""
    return on_a_cpu if on_cpu() else 8 * on_a_cpu


def stage(function: F) -> F:
    """Runs in NumPy if all its arrays are NumPy's, and is compiled if any is JAX's."""
    program = compiled(function)

    @functools.wraps(function)
    def call(*args: Any, **static: Any) -> Any:
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(args)):
            return program(*args, **static)
        return jax.tree.map(_in_jax_dtype, function(*args, **static))

    return cast(F, call)


def hot(function: F) -> F:
    """A stage that is always compiled. In a plain call its results come back in NumPy."""
    program = compiled(function)

    @functools.wraps(function)
    def call(*args: Any, **static: Any) -> Any:
        return to_numpy(program(*args, **static))

    return cast(F, call)


def to_numpy(tree: T) -> T:
    """Waits for the concrete arrays. On a CPU nothing is copied."""
    return jax.tree.map(lambda leaf: leaf if is_traced(leaf) else np.asarray(leaf), tree)


def progress(count: int, what: str | None) -> Any:
    """`range(count)`, with a bar if the user asked for one."""
    if what is None or not shows_progress.get():
        return range(count)
    from tqdm.auto import trange  # here, since it is slow to import

    return trange(count, desc=what)


def repeat(step: Callable[[Any, T], T], state: T, count: int, what: str) -> T:
    """`lax.fori_loop`; or in a plain call a Python loop, which shows its progress."""
    if is_traced(*jax.tree.leaves(state)):
        return jax.lax.fori_loop(0, count, step, state)
    for i in progress(count, what):
        state = step(np.int32(i), state)
    return state


def _in_jax_dtype(array: Any) -> np.ndarray:
    """NumPy widens to 64 bits at the least excuse, which would slow the next stage."""
    array = np.asarray(array)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
