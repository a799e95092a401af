"""A plain call works on the device that holds its arrays, and leaves its results there.

Off the host, the whole public function is one program, with its checks. If any of them fails, the
host takes the call again: to name the bad row, or to deal with gaps and long integers.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jkr._core import checks
from jkr._core.compiling import own_settings
from jkr._core.numerics import is_traced, is_under_jit
from jkr._engine import backend

# The host keeps every digit of these, and so it must read them unless they are JAX's already.
_DATA = ("X", "y", "labels", "targets", "weights", "groups")


def where_the_data_lie[F: Callable[..., Any]](function: F) -> F:
    """Decorates a public function."""
    names = list(inspect.signature(function).parameters)
    data = _DATA if "X" in names else ("queries", "weights")
    kept = 10 if {"method", "model"} & set(names) else 128  # `calling` says why so few of `fit`'s
    programs = functools.lru_cache(kept)(functools.partial(_program, function))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if backend.has_only_the_host() and not _is_guarded():
            return function(*args, **kwargs)
        given = dict(zip(names, args)) | kwargs
        leaves, structure = jax.tree.flatten((args, kwargs))
        array = None if given.get("mesh") is not None else _deciding_array(leaves)
        if array is None:
            return function(*args, **kwargs)
        (device,), sound = array.devices(), True
        place = device if array.committed else None
        with _working_on(device):
            is_resident = all(isinstance(given.get(name), jax.Array | None) for name in data)
            if is_resident and not backend.is_the_host(device):
                # What cannot be traced, such as a label's name or a progress bar, is for the host.
                with contextlib.suppress(TypeError, ValueError):
                    results, sound = _as_one_program(programs, leaves, structure, place)
                    if sound:
                        return results
            with _transfers_allowed(device.platform == "cpu" or not sound):
                results = function(*args, **kwargs)
            return results if place is None else jax.device_put(results, place)

    return cast(F, call)


def _deciding_array(leaves: list[Any]) -> Any:
    """The first that is committed to a device, as in JAX; None under `jit`, or across devices."""
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    if not arrays or is_traced(*arrays) or is_under_jit():
        return None
    if any(each.sharding.num_devices > 1 for each in arrays):
        return None
    return next((each for each in arrays if each.committed), arrays[0])


def _working_on(device: jax.Device) -> contextlib.AbstractContextManager[Any]:
    """A setting that changes nothing is left alone, since any setting rules out threads."""
    is_default = jax.device_put(0).devices() == {device}
    return contextlib.nullcontext() if is_default else jax.default_device(device)


def _is_guarded() -> bool:
    config: Any = jax.config
    guards = config.jax_transfer_guard_host_to_device, config.jax_transfer_guard_device_to_host
    return not {None, "allow"}.issuperset(guards)


def _transfers_allowed(allowed: bool) -> contextlib.AbstractContextManager[Any]:
    return jax.transfer_guard("allow") if allowed and _is_guarded() else contextlib.nullcontext()


def _as_one_program(
    programs: Callable[..., Any], leaves: list[Any], structure: Any, place: jax.Device | None
) -> tuple[Any, bool]:
    """The results, and whether all the checks passed: the one thing that is fetched."""
    arrays = {i: leaf for i, leaf in enumerate(leaves) if _is_traceable(leaf)}
    static = tuple(np.shape(leaf) if i in arrays else leaf for i, leaf in enumerate(leaves))
    with backend.tuned_for(backend.name()):
        results, sound = programs(structure, static)(jax.device_put(arrays, place))
    return results, sound is None or bool(jax.device_get(sound))


def _is_traceable(leaf: Any) -> bool:
    is_float = type(leaf) is np.ndarray and leaf.dtype.kind == "f"
    return is_float or isinstance(leaf, jax.Array | float | np.floating)


def _program[F: Callable[..., Any]](
    function: F, structure: Any, static: tuple[Hashable, ...]
) -> Callable[..., Any]:
    @jax.jit
    @functools.wraps(function, ("__name__",), ())
    def whole(arrays: dict[int, Any]) -> tuple[Any, Any]:
        args, kwargs = structure.unflatten(arrays.get(i, leaf) for i, leaf in enumerate(static))
        with _transfers_allowed(True), checks.own_program() as outcomes:  # of constants, once
            results = function(*args, **kwargs)
        with own_settings():
            passed = [jnp.all(outcome()) for outcome in outcomes]
            return results, jnp.stack(passed).all() if passed else None

    return whole
