"""Pytrees, and how jkr compiles a function."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, dataclass_transform

import jax
from jax.sharding import Mesh

from jkr._core import checks, devices
from jkr._core.numerics import is_traced


def static(**options: Any) -> Any:
    """Marks a field of a `pytree` as part of its structure, which `jit` does not trace."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree[T](cls: type[T]) -> type[T]:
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


def refuse_gradients[T](inputs: T, function: str, instead: str) -> T:
    """`inputs`; but differentiating them raises, where stopping the gradient would give zeros."""

    def refuse(primals: Any, tangents: Any) -> Any:
        zero = jax.custom_derivatives.SymbolicZero
        if not all(isinstance(each, zero) for each in jax.tree.leaves(tangents)):
            raise TypeError(
                f"{function} is not differentiable in its data. Pass them through "
                f"jax.lax.stop_gradient to hold the fit fixed, or differentiate {instead}"
            )
        return primals[0], tangents[0]

    if not is_traced(*jax.tree.leaves(inputs)):
        return inputs
    guard = jax.custom_jvp(lambda inputs: inputs)
    guard.defjvp(refuse, symbolic_zeros=True)
    return guard(inputs)


def compiled[T](function: Callable[..., T]) -> Callable[..., T]:
    """`jax.jit` with keyword-only arguments static, under `own_settings`.

    The result also takes `mesh=`, and then runs the function on every device of that mesh.
    """

    @functools.wraps(function)
    def precise(*args: Any, mesh: Mesh | None = None, **kwargs: Any) -> Any:
        call = functools.partial(function, **kwargs)
        with own_settings(), checks.own_program():
            return call(*args) if mesh is None else devices.on_each(call, mesh, *args)

    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    del precise.__wrapped__  # or `jit` would look for `mesh` in the signature of `function`
    return jax.jit(precise, static_argnames=[*names, "mesh"])
