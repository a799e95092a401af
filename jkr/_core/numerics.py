"""Arithmetic that is written once: it runs in NumPy on concrete arrays, and in JAX on traced ones.

Formulas take their functions from `namespace(...)`. Here are the few that the two libraries spell
differently, and the guarded ones whose gradient stays finite.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular
from scipy.linalg import get_lapack_funcs

# NumPy's or JAX's; no static type covers the operators of both. jaxtyping 0.3.0 refuses `type`.
Array: TypeAlias = Any  # noqa: UP040

_IS_TRACER: dict[type, bool] = {}


def is_traced(*arrays: Any) -> bool:
    try:
        return any(map(_IS_TRACER.__getitem__, map(type, arrays)))
    except KeyError:
        return any(map(_is_tracer, arrays))


def is_under_jit() -> bool:
    """Inside a user's `jit`, even a constant comes back traced."""
    return is_traced(jax.device_put(0))


def _is_tracer(value: Any) -> bool:
    """JAX promises no name for its tracers, but one has no devices. Asking is slow, so ask once."""
    if type(value) not in _IS_TRACER:
        try:
            _IS_TRACER[type(value)] = isinstance(value, jax.Array) and not value.devices()
        except jax.errors.ConcretizationTypeError:
            _IS_TRACER[type(value)] = True
    return _IS_TRACER[type(value)]


def namespace(*arrays: Any) -> ModuleType:
    """NumPy for concrete arrays, which keeps float64 and compiles nothing; JAX for traced ones."""
    return jnp if is_traced(*arrays) else np


def safe_sqrt(x: Any) -> Any:
    """The square root, with gradient 0 instead of NaN at 0. NaN passes through."""
    xp, zero = namespace(x), x <= 0
    return xp.where(zero, 0, xp.sqrt(xp.where(zero, 1, x)))


def safe_divide(top: Any, bottom: Any, otherwise: Any = 0) -> Any:
    """`top / bottom`, or `otherwise` where `bottom` is 0, with a finite gradient there."""
    xp, zero = namespace(top, bottom, otherwise), bottom == 0
    return xp.where(zero, otherwise, top / xp.where(zero, 1, bottom))


def safe_argmin(risks: Any) -> Any:
    """The place of the least risk. A candidate that failed, with NaN, comes last."""
    return namespace(risks).nan_to_num(risks, nan=np.inf).argmin()


def sum_last(array: Any) -> Any:
    """The sum over a short last axis. As a product, it is quicker to run and to compile."""
    return array @ namespace(array).ones(array.shape[-1], array.dtype)


def expand(mask: Any, array: Any) -> Any:
    """Appends axes to `mask`, so that it lines up with the leading axes of `array`."""
    return mask.reshape(mask.shape + (1,) * (array.ndim - mask.ndim))


def nan_unless[T](good: Any, results: T) -> T:
    """Puts NaN in the float arrays of `results` wherever `good`, on their leading axes, fails."""

    def spoil(leaf: Any) -> Any:
        xp = namespace(good, leaf)
        return xp.where(expand(good, leaf), leaf, np.nan) if leaf.dtype.kind == "f" else leaf

    return jax.tree.map(spoil, results)


def finite_rows(array: Any) -> Any:
    """Whether each slice along the first axis is finite throughout."""
    return namespace(array).isfinite(array).all(tuple(range(1, array.ndim)))


def stop_gradient[T](tree: T) -> T:
    return jax.tree.map(lambda leaf: lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)


def take(array: Any, index: Any) -> Any:
    """`array[index]`, which NumPy does several times faster this way."""
    return jnp.asarray(array)[index] if is_traced(array, index) else array.take(index, 0)


def unpermute(values: Any, order: Any) -> Any:
    """The array whose entries at `order`, a permutation, are `values`."""
    if is_traced(values, order):
        return jnp.zeros_like(values).at[order].set(values, unique_indices=True)
    result = np.empty_like(values)
    result[order] = values
    return result


def only[T](chosen: Any, rows: T) -> T:
    """The chosen rows. Where that is traced, the others stay as zeros."""
    if is_traced(chosen):
        return jax.tree.map(lambda each: jnp.where(expand(chosen, each), each, 0), rows)
    return jax.tree.map(lambda each: each[chosen], rows)


def whitening(gram: Any) -> Any:
    """The inverse of a Cholesky factor; or 0, if rounding has left the matrix indefinite."""
    if is_traced(gram):
        found = solve_triangular(jnp.linalg.cholesky(gram), jnp.eye(len(gram)), lower=True)
        return jnp.nan_to_num(found, posinf=0, neginf=0)
    return _from_cholesky("trtri", gram)


def inverse(gram: Any) -> Any:
    """Of a positive definite matrix; or 0, as `whitening`."""
    if is_traced(gram):
        whiten = whitening(gram)
        return whiten.T @ whiten
    lower = _from_cholesky("potri", gram)
    full = lower.T + lower
    np.fill_diagonal(full, lower.diagonal())
    return full


def _from_cholesky(routine: str, gram: np.ndarray) -> np.ndarray:
    """NumPy's own routines widen to float64, and take four times as long."""
    potrf, finish = get_lapack_funcs(("potrf", routine), (gram,))
    factor, failed = potrf(gram.T, lower=True)
    return np.zeros_like(gram) if failed else finish(factor, lower=True, overwrite_c=True)[0]


def cummax(values: Any) -> Any:
    """Along the last axis."""
    if is_traced(values):
        return lax.cummax(values, values.ndim - 1)
    return np.maximum.accumulate(values, -1)


def cond[T](condition: Any, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    if is_traced(condition):
        return lax.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


@jax.custom_batching.custom_vmap
def anywhere(condition: Any) -> Any:
    """Whether it holds at all, in any member of a `vmap` too. A `cond` on that stays a branch."""
    return condition.any()


anywhere.def_vmap(lambda _size, _batched, condition: (anywhere(condition), False))


def rarely[T](condition: Any, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`cond`; but under `vmap`, `if_true` runs only when some member needs it."""
    if not is_traced(condition):
        return cond(condition, if_true, if_false)
    return cond(anywhere(condition), lambda: cond(condition, if_true, if_false), if_false)


def while_loop[T](condition: Callable[[T], Any], body: Callable[[T], T], state: T) -> T:
    if is_traced(*jax.tree.leaves(state)):
        return lax.while_loop(condition, body, state)
    while condition(state):
        state = body(state)
    return state


def scan[T](body: Callable[[T, Any], tuple[T, Any]], state: T, inputs: Any) -> tuple[T, Any]:
    """`lax.scan`, or the same as a Python loop if `state` and `inputs` are concrete."""
    if is_traced(*jax.tree.leaves((state, inputs))):
        return lax.scan(body, state, inputs)
    outputs = []
    for i in range(len(jax.tree.leaves(inputs)[0])):
        state, output = body(
            state, jax.tree.map(functools.partial(np.take, indices=i, axis=0), inputs)
        )
        outputs.append(output)
    return state, jax.tree.map(lambda *leaves: np.stack(leaves), *outputs)
