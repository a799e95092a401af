"""The compiled work of a public function, as a user's `jit`, `vmap` and `grad` meet it.

While it is traced, nobody knows where it will run. So it is traced for the default device, and
again for the other backend only if it is lowered for that, as in an export for a GPU.
"""

import functools
from collections.abc import Callable
from typing import Any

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

Function = Callable[..., Any]


def program[T](function: Callable[..., T], in_turn: bool = False) -> Callable[..., T]:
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


def differentiated_as(plain: Function, quick: Function) -> Function:
    """`quick`; but under `grad` or `jvp`, `plain` gives both the value and the derivative."""
    return _with_derivative_of(_tuned(plain, backend.name()), quick)


def _on_any_device(function: Function, in_turn: bool, *arrays: Any) -> Any:
    home = backend.name()
    names = [home] if backend.is_chosen() else backend.BACKENDS
    versions = {name: _tuned(jax.jit(function), name) for name in names}
    if is_traced(*jax.make_jaxpr(versions[home])(*arrays).consts):
        return versions[home](*arrays)  # a kernel or metric closes over tracers, which no rule sees
    return _with_derivative_of(versions[home], _mappable(versions, home, in_turn))(*arrays)


def _tuned(function: Function, name: str) -> Function:
    """With the settings of this moment, since rules are traced later, under the user's."""
    axes = devices.axes.value

    def call(*arrays: Any) -> Any:
        with own_settings(), checks.own_program(), devices.axes(axes), backend.tuned_for(name):
            return function(*arrays)

    return call


def _mappable(versions: dict[str, Function], home: str, in_turn: bool) -> Function:
    """The version for the platform. Under `vmap`, each backend maps its own in its own way."""
    call = jax.custom_batching.custom_vmap(lambda *arrays: _by_platform(versions, home, *arrays))
    axes = devices.axes.value

    @call.def_vmap
    def batch(_size: int, batched: Any, *arrays: Any) -> tuple[Any, Any]:
        def mapped(name: str) -> Function:
            over_members = functools.partial(_over_members, versions[name], batched, in_turn)
            return _tuned(jax.jit(over_members), name)

        with devices.axes(axes):
            results = _mappable({name: mapped(name) for name in versions}, home, in_turn)(*arrays)
        return results, jax.tree.map(lambda _: True, results)

    return call


def _over_members(function: Function, batched: Any, in_turn: bool, *arrays: Any) -> Any:
    of, members = _of_some(function, arrays, jax.tree.leaves(batched))
    if backend.on_cpu() and not in_turn:
        return jax.vmap(of)(members)
    refuse_symbolic(jax.tree.leaves(members)[0].shape[:1], "the axis of vmap")
    return map_each(of, members)


_DEFERRED = Primitive("jkr_deferred")
_DEFERRED.multiple_results = True
_DEFERRED.def_abstract_eval(lambda *_, function, results: results)
mlir.register_lowering(
    _DEFERRED, mlir.lower_fun(lambda *leaves, function, results: function(*leaves))
)


def _by_platform(versions: dict[str, Function], home: str, *arrays: Any) -> Any:
    """The version that is not `home`'s is traced only if it is lowered."""
    if len(versions) == 1:
        return versions[home](*arrays)
    (other,) = versions.keys() - {home}
    jaxpr, shapes = jax.make_jaxpr(versions[home], return_shape=True)(*arrays)
    structure = jax.tree.structure(arrays)

    def flat(*leaves: Any) -> list[Any]:
        return jax.tree.leaves(versions[other](*jax.tree.unflatten(structure, leaves)))

    def deferred(*arrays: Any) -> Any:
        leaves = jax.tree.leaves(arrays)
        results = _DEFERRED.bind(*leaves, function=flat, results=tuple(jaxpr.out_avals))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    both = versions | {other: deferred}
    return lax.platform_dependent(*arrays, cpu=both["cpu"], default=both["accelerator"])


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
