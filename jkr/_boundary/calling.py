"""Runs a list of stages: from Python in a plain call, and otherwise as one program."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.sharding import Mesh

from jkr._core.numerics import is_traced, is_under_jit
from jkr._engine import backend
from jkr._engine.programs import program
from jkr._engine.stages import COMPILED_FROM, from_python, to_numpy


def run[T](
    stages: Callable[..., T],
    arrays: tuple[Any, ...],
    *,
    mesh: Mesh | None,
    progress: bool = False,
    size: int = 0,
    **static: Hashable,
) -> T:
    """`stages(*arrays, **static)`. From a plain call the results are in NumPy."""
    if is_for_an_accelerator(size) and not progress:
        return run_fused(stages, arrays, mesh=mesh, **static)
    if mesh is not None or is_traced(*jax.tree.leaves(arrays)) or is_under_jit():
        if progress:
            raise ValueError("progress=True needs a plain call, with no mesh; use callback=")
        return run_fused(stages, arrays, mesh=mesh, **static)
    with from_python(bool(progress)):
        return stages(*to_numpy(arrays), **static)


def is_for_an_accelerator(size: int) -> bool:
    """Whether a plain call on so many rows or queries is one program, with no trips to the host."""
    return size >= COMPILED_FROM and not backend.on_cpu()


def run_fused[T](
    stages: Callable[..., T], arrays: tuple[Any, ...], mesh: Mesh | None = None, **static: Hashable
) -> T:
    """The same as one program, which is also the quickest way to answer a single query."""
    leaves = jax.tree.leaves(arrays)
    shapes = len(leaves), sum(getattr(leaf, "size", 1) for leaf in leaves)
    return _programs(stages)(shapes, *static.items())(*arrays, mesh=mesh)


@functools.cache
def _programs[T](stages: Callable[..., T]) -> Callable[..., Callable[..., T]]:
    """Only the latest programs are kept.

    Each of a program's kernels takes memory mappings, of which Linux allows a process some 65,000.
    A fused fit has so many kernels that twenty shapes would crash the process.
    """

    @functools.lru_cache(10)
    def for_shapes(_shapes: Hashable, *static: Any) -> Callable[..., T]:
        def fused(*arrays: Any) -> T:
            return stages(*arrays, **dict(static))

        return program(fused, in_turn=True)

    return for_shapes


def on_device[T](results: T) -> T:
    """What users get is JAX's arrays."""
    leaves, structure = jax.tree.flatten(results)
    on_host = [i for i, leaf in enumerate(leaves) if not isinstance(leaf, jax.Array)]
    for i, leaf in zip(on_host, jax.device_put([leaves[i] for i in on_host])):
        leaves[i] = leaf
    return jax.tree.unflatten(structure, leaves)
