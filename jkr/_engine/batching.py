"""Keeps `vmap` over whole data sets in bounded memory."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jkr._jax import on_cpu


def in_turn(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `vmap` run `function` on a few of its inputs at a time, instead of on all at once."""

    def precise(*arguments: Any) -> Any:  # the rules below are traced outside `compiled`
        with jax.default_matmul_precision("highest"):
            return function(*arguments)

    mapped = jax.custom_batching.custom_vmap(precise)

    @mapped.def_vmap
    def rule(size: int, batched: Any, *arguments: Any) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(arguments)
        moving = {i: leaves[i] for i, flag in enumerate(jax.tree.leaves(batched)) if flag}

        def one(chosen: dict[int, Any]) -> Any:
            return mapped(
                *structure.unflatten([chosen.get(i, leaf) for i, leaf in enumerate(leaves)])
            )

        def several(chosen: dict[int, Any]) -> Any:
            return precise(
                *structure.unflatten([chosen.get(i, leaf) for i, leaf in enumerate(leaves)])
            )

        results = lax.map(one, moving) if on_cpu() else lax.map(several, moving, batch_size=64)
        return results, jax.tree.map(lambda _: True, results)

    # `custom_vmap` has no reverse mode, so derivatives take the plain function.
    wrapped = jax.custom_jvp(lambda *arguments: mapped(*arguments))
    wrapped.defjvp(lambda primals, tangents: jax.jvp(precise, primals, tangents))
    return wrapped
