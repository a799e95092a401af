"""The habits that all of jkr's JAX code shares: pytrees, compilation and guarded arithmetic."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar, cast, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jkr import _devices

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def static(**options: Any) -> Any:
    """Marks a field of a `pytree` as part of its structure, which `jit` does not trace."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Makes a class a frozen dataclass that JAX can flatten."""
    # JAX takes dataclasses with the same fields for one structure, and `jit` may then run the
    # program of one metric for another. A static field with the class's name tells them apart.
    cls.__annotations__ = inspect.get_annotations(cls) | {"_kind": str}
    cls._kind = static(default=cls.__name__, kw_only=True, repr=False)  # type: ignore[attr-defined]
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def as_pytree(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a plain function; a callable that is a pytree already keeps its parameters."""
    is_plain = jax.tree_util.treedef_is_leaf(jax.tree.structure(function))
    is_partial = isinstance(function, jax.tree_util.Partial)
    return jax.tree_util.Partial(function) if is_plain and not is_partial else function


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """No TF32 or bfloat16 in a matmul, and NumPy's promotion rules, whatever the caller has set.

    JAX traces a custom derivative or batching rule later, under the caller's settings, so each
    such rule needs this too.
    """
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def refuse_gradients(inputs: T, function: str, instead: str) -> T:
    """`inputs`; but differentiating them raises, where stopping the gradient would give zeros."""

    def refuse(primals: Any, tangents: Any) -> Any:
        zero = jax.custom_derivatives.SymbolicZero
        if not all(isinstance(each, zero) for each in jax.tree.leaves(tangents)):
            raise TypeError(
                f"{function} is not differentiable in its data. Pass them through "
                f"jax.lax.stop_gradient to hold the fit fixed, or differentiate {instead}"
            )
        return primals[0], tangents[0]

    guard = jax.custom_jvp(lambda inputs: inputs)
    guard.defjvp(refuse, symbolic_zeros=True)
    return guard(inputs)


def compiled(function: F) -> F:
    """`jax.jit` with keyword-only arguments static, under `own_settings`.

    A keyword `mesh` is taken over: the function is then run on every device of that mesh.
    """

    @functools.wraps(function)
    def precise(*args: Any, mesh: Mesh | None = None, **kwargs: Any) -> Any:
        call = functools.partial(function, **kwargs)
        with own_settings():
            return call(*args) if mesh is None else _devices.on_each(call, mesh, *args)

    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    return cast(F, jax.jit(precise, static_argnames=names))


def compiled_keeping(most: int, kind: Callable[..., Hashable]) -> Callable[[F], F]:
    """`compiled`, but only the `most` latest kinds of positional arguments keep their machine code.

    On a CPU each of a program's kernels takes memory mappings, of which Linux allows a process some
    65,000. A fit has so many kernels that some dozens of shapes would crash the process.
    """

    def decorate(function: F) -> F:
        program_for = functools.lru_cache(most)(lambda *_signature: compiled(function))

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return program_for(kind(*args), *kwargs.items())(*args, **kwargs)

        return cast(F, call)

    return decorate


@functools.cache
def on_cpu() -> bool:
    """Whether to use the tile sizes and shortcuts that suit a CPU."""
    return jax.default_backend() == "cpu"


def root(x: ArrayLike) -> Array:
    """The square root, with gradient 0 instead of NaN at 0. NaN passes through."""
    zero = jnp.asarray(x) <= 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, x)))


def ratio(top: ArrayLike, bottom: ArrayLike, otherwise: ArrayLike = 0) -> Array:
    """`top / bottom`, or `otherwise` where `bottom` is 0, with a finite gradient there."""
    zero = jnp.asarray(bottom) == 0
    return jnp.where(zero, otherwise, top / jnp.where(zero, 1, bottom))


def summed(array: Array) -> Array:
    """The sum over the last axis.

    On a CPU a product is a library call, while XLA compiles two or three kernels for a small sum.
    """
    return array @ np.ones(array.shape[-1], array.dtype)


def along(mask: Array, array: Array) -> Array:
    """Appends axes to `mask`, so that it lines up with the leading axes of `array`."""
    return jnp.expand_dims(mask, range(mask.ndim, array.ndim))


def nan_unless(good: Array, results: T) -> T:
    """Puts NaN in the float arrays of `results` wherever `good`, on their leading axes, fails."""

    def spoil(leaf: Array) -> Array:
        is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
        return jnp.where(along(good, leaf), leaf, jnp.nan) if is_float else leaf

    return jax.tree.map(spoil, results)


def finite_rows(array: Array) -> Array:
    """Whether each slice along the first axis is finite throughout."""
    return jnp.isfinite(array).all(tuple(range(1, array.ndim)))
