"""How a stage runs.

`fit` and `predict` are lists of stages. Under a user's `jit` they inline. In a plain call Python
runs the list: small jobs stay in NumPy, with nothing to compile, and large ones go to XLA in tiles
of one size, so that a long call can show its progress and be interrupted.
"""

import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import jax
import numpy as np
import threadpoolctl

from jkr._core.compiling import compiled
from jkr._core.numerics import is_traced
from jkr._engine.backend import on_cpu

COMPILED_FROM = 4096  # rows or queries. With fewer, NumPy is done long before XLA has compiled
_CORES = min(os.cpu_count() or 1, 8)  # more threads than that would queue for the interpreter

_shows_progress = contextvars.ContextVar("shows_progress", default=False)
_free_cores = contextvars.ContextVar("free_cores", default=_CORES)
_BLAS_LOCK = threading.Lock()
_blas_limits: list[Any] = []


def stage[F: Callable[..., Any]](function: F) -> F:
    """Runs in NumPy if all its arrays are NumPy's, and is compiled if any is JAX's."""
    program = compiled(function)

    @functools.wraps(function)
    def call(*args: Any, **static: Any) -> Any:
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(args)):
            return program(*args, **static)
        return jax.tree.map(_in_jax_dtype, function(*args, **static))

    return cast(F, call)


def hot[F: Callable[..., Any]](function: F) -> F:
    """A stage that is always compiled. In a plain call its results come back in NumPy."""
    program = compiled(function)

    @functools.wraps(function)
    def call(*args: Any, **static: Any) -> Any:
        return to_numpy(program(*args, **static))

    return cast(F, call)


@contextlib.contextmanager
def from_python(progress: bool) -> Iterator[None]:
    """The settings for running stages in a plain call.

    After each product BLAS's threads spin, and take the cores from XLA's: a fifth of a large fit.
    The limit on them holds for the process, so the last of several Python threads lifts it.
    """
    with _BLAS_LOCK:
        _blas_limits.append(_blas_limits[0] if _blas_limits else _blas().limit(limits=1))
    shown = _shows_progress.set(progress)
    try:
        with np.errstate(all="ignore"):  # the formulas guard against inf and NaN, as JAX's must
            yield
    finally:
        _shows_progress.reset(shown)
        with _BLAS_LOCK:
            limit = _blas_limits.pop()
            if not _blas_limits:
                limit.restore_original_limits()


@functools.cache
def _blas() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def to_numpy[T](tree: T) -> T:
    """Waits for the concrete arrays. On a CPU nothing is copied."""
    return jax.tree.map(lambda leaf: leaf if is_traced(leaf) else np.asarray(leaf), tree)


def _with_progress(steps: Any, count: int, what: str | None) -> Any:
    if what is None or not _shows_progress.get():
        return steps
    from tqdm.auto import tqdm  # here, since it is slow to import

    return tqdm(steps, desc=what, total=count)


def map_in_threads[T](
    function: Callable[[Any], T], items: Sequence[Any], what: str | None
) -> list[T]:
    """`[function(item) for item in items]`, on several cores. LAPACK and NumPy use only one."""
    threads, context = min(len(items), _free_cores.get()), contextvars.copy_context()
    with ThreadPoolExecutor(max(threads, 1)) as pool:
        # A setting such as `with jax.enable_x64()` holds in the caller's thread alone.
        if threads <= 1 or pool.submit(_settings).result() != _settings():
            return list(_with_progress(map(function, items), len(items), what))
        context.run(_free_cores.set, _free_cores.get() // threads)
        try:
            results = pool.map(lambda item: context.copy().run(function, item), items)
            return list(_with_progress(results, len(items), what))
        finally:
            pool.shutdown(cancel_futures=True)  # on Ctrl-C


def _settings() -> Any:
    return jax.config.values, on_cpu()


def repeat[T](step: Callable[[Any, T], T], state: T, count: Any, what: str) -> T:
    """`lax.fori_loop`; or in a plain call a Python loop, which shows its progress."""
    if is_traced(*jax.tree.leaves(state)):
        return jax.lax.fori_loop(0, count, step, state)
    for i in _with_progress(range(count), int(count), what):
        state = step(np.int32(i), state)
    return state


def _in_jax_dtype(array: Any) -> np.ndarray:
    """NumPy widens to 64 bits at the least excuse, which would slow the next stage."""
    array = np.asarray(array)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
