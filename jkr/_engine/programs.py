"""The compiled work of a public function, as a user's `jit`, `vmap` and `grad` meet it.

While it is traced, nobody knows where it will run. So it is traced for the default device, and
again for the other backend only if it is lowered for that, as in an export for a GPU.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import Mesh

from jkr._core import checks, devices
from jkr._core.arrays import refuse_symbolic
from jkr._core.compiling import compiled, own_settings
from jkr._core.numerics import is_traced
from jkr._engine import backend
from jkr._engine.batching import map_each

T = TypeVar("T")
Function = Callable[..., Any]


def program(function: Callable[..., T], in_turn: bool = False) -> Callable[..., T]:
    """`compiled`, for the backend of the device that runs it, and with one budget under `vmap`.

    With `in_turn`, a CPU takes the members of a `vmap` one at a time.
    """
    plain = compiled(function)

    @compiled
    @functools.wraps(function)
    def transformed(*arrays: Any, **static: Any) -> T:
        return _on_any_device(functools.partial(function, **static), in_turn, *arrays)

    def call(*arrays: Any, mesh: Mesh | None = None, **static: Any) -> T:
        is_plain = checks.in_own_program() or not is_traced(*jax.tree.leaves(arrays))
        version = plain if is_plain else transformed
        if mesh is None:
            return version(*arrays, **static)
        with backend.tuned_for(backend.name(mesh.devices.flat[0])):
            return version(*arrays, mesh=mesh, **static)

    return call


def _on_any_device(function: Function, in_turn: bool, *arrays: Any) -> Any:
    home = backend.name()
    at_home = _tuned(jax.jit(function), home)
    if is_traced(*jax.make_jaxpr(at_home)(*arrays).consts):
        return at_home(*arrays)  # a user's kernel or metric closes over tracers, which no rule sees

    def mappable(name: str) -> Function:
        version = at_home if name == home else _tuned(jax.jit(function), name)
        return version if name == "cpu" and not in_turn else _within_budget(version, name)

    versions = {name: mappable(name) for name in backend.BACKENDS}
    for name in versions.keys() - {home}:
        versions[name] = _deferred(versions[name], like=versions[home])
    by_platform = functools.partial(
        lax.platform_dependent, cpu=versions["cpu"], default=versions["accelerator"]
    )
    primal = versions[home] if backend.is_chosen() else by_platform
    return _with_derivative_of(at_home, primal)(*arrays)


def _tuned(function: Function, name: str) -> Function:
    """With the settings of this moment, since rules are traced later, under the user's."""
    axes = devices.axes.value

    def call(*arrays: Any) -> Any:
        with own_settings(), checks.own_program(), devices.axes(axes), backend.tuned_for(name):
            return function(*arrays)

    return call


def _within_budget(function: Function, name: str) -> Function:
    """Makes `vmap` mean `map_each`."""
    mapped = jax.custom_batching.custom_vmap(lambda *arrays: function(*arrays))

    def over_members(batched: Any, *arrays: Any) -> Any:
        return map_each(*_of_some(function, arrays, jax.tree.leaves(batched)))

    in_settings = _tuned(lambda job: job(), name)

    @mapped.def_vmap
    def batch(size: int, batched: Any, *arrays: Any) -> tuple[Any, Any]:
        refuse_symbolic((size,), "the axis of vmap")

        def members(*arrays: Any) -> Any:
            return in_settings(functools.partial(over_members, batched, *arrays))

        results = in_settings(lambda: _within_budget(members, name)(*arrays))
        return results, jax.tree.map(lambda _: True, results)

    return mapped


_DEFERRED = Primitive("jkr_deferred")
_DEFERRED.multiple_results = True
_DEFERRED.def_abstract_eval(lambda *_, function, results: results)
mlir.register_lowering(
    _DEFERRED, mlir.lower_fun(lambda *leaves, function, results: function(*leaves))
)


def _deferred(function: Function, like: Function) -> Function:
    """`function`, traced only if it is lowered. Its results have the shapes of those of `like`."""

    @jax.custom_batching.custom_vmap
    def call(*arrays: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(like, return_shape=True)(*arrays)
        leaves, structure = jax.tree.flatten(arrays)

        def flat(*leaves: Any) -> list[Any]:
            return jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

        results = _DEFERRED.bind(*leaves, function=flat, results=tuple(jaxpr.out_avals))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    @call.def_vmap
    def batch(_size: int, batched: Any, *arrays: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda each: 0 if each else None, tuple(batched))
        results = _deferred(jax.vmap(function, axes), jax.vmap(like, axes))(*arrays)
        return results, jax.tree.map(lambda _: True, results)

    return call


def _with_derivative_of(plain: Function, function: Function) -> Function:
    """`function`, differentiated as `plain` is: `custom_vmap` has no reverse mode."""

    def differentiate(arrays: Any, tangents: Any) -> Any:
        tangents = jax.tree.leaves(tangents)
        moves = [not isinstance(each, jax.custom_derivatives.SymbolicZero) for each in tangents]
        of, moving = _of_some(plain, arrays, moves)

        # `jax.jvp` would give a constant result a tangent of zeros; a rule sees that it has none.
        seen, look = [], jax.custom_jvp(lambda both: both)

        def keep(both: Any, changes: Any) -> Any:
            seen.append(changes[0][0])
            return both[0], changes[0]

        look.defjvp(keep, symbolic_zeros=True)
        along = {i: tangents[i] for i in moving}
        results = jax.jvp(lambda moving: look((of(moving), moving))[0], (moving,), (along,))
        return results[0], seen[0] if seen else results[1]

    wrapped = jax.custom_jvp(lambda *arrays: function(*arrays))
    wrapped.defjvp(differentiate, symbolic_zeros=True)
    return wrapped


def _of_some(function: Function, arguments: Any, chosen: list[bool]) -> tuple[Any, Any]:
    """`function` of the chosen leaves of its arguments alone, and those leaves."""
    leaves, structure = jax.tree.flatten(arguments)

    def partial(moving: dict[int, Any]) -> Any:
        return function(
            *jax.tree.unflatten(structure, [moving.get(i, leaf) for i, leaf in enumerate(leaves)])
        )

    return partial, {i: leaf for i, leaf in enumerate(leaves) if chosen[i]}
