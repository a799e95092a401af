"""Where `vmap` must take its inputs in turn: whole data sets."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jkr._core import devices
from jkr._core.compiling import own_settings
from jkr._engine.backend import on_cpu


def vmap_in_turn(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `vmap` run `function` on a few of its inputs at a time, instead of on all at once."""

    axes = devices.axes.value

    def precise(*arguments: Any) -> Any:  # the rules below are traced outside `compiled`
        with own_settings(), devices.axes(axes):
            return function(*arguments)

    mapped = jax.custom_batching.custom_vmap(precise)

    @mapped.def_vmap
    def batch(size: int, batched: Any, *arguments: Any) -> tuple[Any, Any]:
        of, moving = _of_some(mapped if on_cpu() else precise, arguments, jax.tree.leaves(batched))
        results = lax.map(of, moving, batch_size=None if on_cpu() else 64)
        return results, jax.tree.map(lambda _: True, results)

    # `custom_vmap` has no reverse mode, so derivatives take the plain function.
    def differentiate(arguments: Any, tangents: Any) -> Any:
        tangents = jax.tree.leaves(tangents)
        moves = [not isinstance(each, jax.custom_derivatives.SymbolicZero) for each in tangents]
        of, moving = _of_some(precise, arguments, moves)
        return jax.jvp(of, (moving,), ({i: tangents[i] for i in moving},))

    wrapped = jax.custom_jvp(lambda *arguments: mapped(*arguments))
    wrapped.defjvp(differentiate, symbolic_zeros=True)
    return wrapped


def _of_some(function: Callable[..., Any], arguments: Any, chosen: list[bool]) -> tuple[Any, Any]:
    """`function` of the chosen leaves of its arguments alone, and those leaves."""
    leaves, structure = jax.tree.flatten(arguments)

    def partial(moving: dict[int, Any]) -> Any:
        return function(
            *jax.tree.unflatten(structure, [moving.get(i, leaf) for i, leaf in enumerate(leaves)])
        )

    return partial, {i: leaf for i, leaf in enumerate(leaves) if chosen[i]}
