"""The pieces of an optax loop on lists of neighbours: minibatches, one update, and a report."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jkr._core import devices
from jkr._core.numerics import is_traced, namespace
from jkr._engine.copies import mix


class Progress(NamedTuple):
    """What a `callback=` is told: `step` of at most `steps` are done, and the latest `loss`."""

    step: int
    steps: int
    loss: float


Callback = Callable[[Progress], Any]


def minibatches(step: Array, count: int, present: Array, seed: Array) -> Array:
    """The next `count` rows of a stream that visits each once an epoch, each from a fresh start."""
    present = namespace(present).maximum(present, 1).astype(np.uint32)
    place = step.astype(np.uint32) * np.uint32(count) + np.arange(count, dtype=np.uint32)
    return ((place + mix(place // present + seed) % present) % present).astype(np.int32)


def seed_of(key: Array | None) -> Any:
    return np.zeros((), np.uint32) if key is None else jax.random.bits(key, (), jnp.uint32)


def update(
    optimizer: Any, loss: Callable[[Any], Array], params: Any, state: Any
) -> tuple[Any, Any, Array]:
    """The new parameters, the optimizer's new state, and the loss before the update."""

    def objective(params: Any) -> Array:
        return loss(devices.averaged_over_devices(params))

    value, grad = jax.value_and_grad(objective)(params)
    grad = without_failures(grad)
    offered = {"value": value, "grad": grad, "value_fn": objective}
    if not has_line_search(state):  # which refuses any other keyword
        offered |= {"obj_fn": objective, "grad_fn": lambda params, _: jax.grad(objective)(params)}
    updates, state = optimizer.update(grad, state, params, **_accepted(optimizer.update, offered))
    return optax.apply_updates(params, updates), state, value


def without_failures(grad: Any) -> Any:
    """A gradient that overflowed on one batch must not poison the optimizer's state."""
    return jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(leaf), leaf, 0), grad)


def has_line_search(state: Any) -> bool:
    """Optax's line searches, and no other of its parts, keep the latest value of the loss."""
    return bool(optax.tree.get_all_with_path(state, "value"))


def _accepted(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """The keywords that `function` takes, past its three positional arguments."""
    parameters = list(inspect.signature(function).parameters.values())[3:]
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return offered
    return {each.name: offered[each.name] for each in parameters if each.name in offered}


def for_plain_params(optimizer: Any, params: Any) -> Any:
    """Lookahead wants fast and slow parameters together. This keeps the slow ones in its state."""
    if not isinstance(optimizer.init(params), optax.LookaheadState):
        return optimizer

    def init(params: Any) -> Any:
        return optimizer.init(optax.LookaheadParams.init_synced(params)), params

    def fast_update(grads: Any, state: Any, params: Any) -> Any:
        inner, slow = state
        updates, inner = optimizer.update(grads, inner, optax.LookaheadParams(params, slow))
        return updates.fast, (inner, optax.apply_updates(slow, updates.slow))

    return optax.GradientTransformation(init, fast_update)


def report(callback: Callback | None, step: Array, steps: Any, loss: Array) -> None:
    """Among several devices, only the first reports."""
    if callback is None:
        return

    def call(is_first: Any, step: Array, steps: Array, loss: Array) -> None:
        if is_first:
            callback(Progress(int(step), int(steps), float(loss)))

    if is_traced(loss):
        jax.debug.callback(call, devices.is_first(), step, steps, loss)
    else:
        call(True, step, steps, loss)
