"""The optax loop for any loss that is computed on lists of neighbours."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jkr import _devices
from jkr._engine.leaving import mix


class Progress(NamedTuple):
    """What a `callback=` is told: `step` of at most `steps` are done, and the latest `loss`."""

    step: int
    steps: int
    loss: float


Callback = Callable[[Progress], Any]


class Plan(NamedTuple):
    """A step finds the neighbours of some rows afresh, then makes `updates` optimizer updates."""

    steps: int
    updates: int
    batch: int  # rows in an update
    watched: int = 0  # rows whose loss picks the best step and stops the loop; 0 takes the last
    patience: int = 0  # steps that may pass without a gain
    tolerance: float = 1e-3  # the least relative fall of the loss that counts as a gain


class _State(NamedTuple):
    step: Array
    params: Any
    optimizer: Any
    best: Any
    losses: Array
    idle: Array


def train(
    params: Any,
    loss: Callable[[Any, Array, Array], Array],
    find: Callable[[Any, Array], Array],
    weights: Array,
    optimizer: optax.GradientTransformation,
    plan: Plan,
    seed: Array,
    callback: Callback | None,
    span: Array | None = None,
) -> tuple[Any, Array]:
    """Returns the parameters, and the loss at each step, which is NaN after the last.

    Args:
        params: any pytree.
        loss: `loss(params, rows, lists)`, over the rows with those indices.
        find: `find(params, rows)` gives their neighbour lists.
        weights: of the rows, which are shuffled, with absent ones last.
        optimizer: one with a line search sees the same rows in all the updates of a step.
        plan: the sizes.
        seed: a uint32 that moves the batches.
        callback: called after each step.
        span: the first step and the end, to run only a part of the plan.
    """
    first, stop = jnp.array([0, plan.steps], jnp.int32) if span is None else span
    if isinstance(optimizer.init(params), optax.LookaheadState):
        optimizer = _with_slow_params_in_state(optimizer)
    fresh = optimizer.init(params)
    searches = bool(optax.tree.get_all_with_path(fresh, "value"))
    n, present = len(weights), jnp.maximum((weights > 0).sum(), 1).astype(jnp.uint32)
    watched = jnp.arange(min(plan.watched, n))
    whole = n <= plan.watched
    shape = (1, plan.batch * plan.updates) if searches else (plan.updates, plan.batch)

    def draw(step: Array) -> Array:
        """The next rows of a stream that visits each once an epoch, each from a fresh start."""
        place = step.astype(jnp.uint32) * (shape[0] * shape[1]) + jnp.arange(
            shape[0] * shape[1], dtype=jnp.uint32
        )
        return ((place + mix(place // present + seed) % present) % present).astype(jnp.int32)

    def report(first: Array, step: Array, value: Array) -> None:
        if first and callback is not None:
            callback(Progress(int(step), plan.steps, float(value)))

    def one_step(state: _State) -> _State:
        drawn = watched[:0] if whole else draw(state.step)
        if len(drawn) > n:  # cheaper to search for each row once
            lists = find(state.params, jnp.arange(n))[jnp.concatenate([watched, drawn])]
        else:
            lists = find(state.params, jnp.concatenate([watched, drawn]))
        watched_lists, lists = jnp.split(lists, [len(watched)])
        batches = (
            (watched[None], watched_lists[None])
            if whole
            else (drawn.reshape(shape), lists.reshape(*shape, -1))
        )

        def update(carry: tuple[Any, Any], i: Array) -> tuple[tuple[Any, Any], Array]:
            def objective(params: Any) -> Array:
                return loss(_devices.in_step(params), *(leaf[i % len(leaf)] for leaf in batches))

            value, grad = jax.value_and_grad(objective)(carry[0])
            grad = jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(leaf), leaf, 0), grad)
            offered = {"value": value, "grad": grad, "value_fn": objective, "obj_fn": objective}
            offered["grad_fn"] = lambda params, _: jax.grad(objective)(params)
            extras = _accepted(optimizer.update, offered)
            updates, inner = optimizer.update(grad, carry[1], carry[0], **extras)
            return (optax.apply_updates(carry[0], updates), inner), value

        # A line search's stored value and curvature belong to the old lists.
        start = (state.params, fresh if searches else state.optimizer)
        (moved, inner), values = lax.scan(update, start, jnp.arange(plan.updates))
        if plan.watched:
            value = values[0] if whole else loss(state.params, watched, watched_lists)
            least = jnp.nanmin(state.losses, initial=jnp.inf)
            least = jnp.where(state.step == 0, jnp.inf, least)
            best = optax.tree.where(value < least, state.params, state.best)
            idle = jnp.where(value < least * (1 - plan.tolerance), 0, state.idle + 1)
        else:
            value, best, idle = values.mean(), moved, state.idle
        if callback is not None:
            jax.debug.callback(report, _devices.is_first(), state.step + 1, value)
        return _State(
            state.step + 1, moved, inner, best, state.losses.at[state.step].set(value), idle
        )

    def unfinished(state: _State) -> Array:
        return (state.step < stop) & (state.idle <= plan.patience)

    zero = jnp.zeros((), jnp.int32)
    start = _State(first, params, fresh, params, jnp.full(plan.steps, jnp.nan, float), zero)
    end = lax.while_loop(unfinished, one_step, start)
    return end.best, end.losses


def _accepted(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """The keywords that `function` takes, past its three positional arguments."""
    parameters = list(inspect.signature(function).parameters.values())[3:]
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return offered
    return {each.name: offered[each.name] for each in parameters if each.name in offered}


def _with_slow_params_in_state(optimizer: Any) -> Any:
    """Lookahead wants fast and slow parameters together; the loop knows only the fast ones."""
    paired = optax.LookaheadParams.init_synced

    def update(grads: Any, state: Any, params: Any) -> Any:
        inner, slow = state
        updates, inner = optimizer.update(grads, inner, optax.LookaheadParams(params, slow))
        return updates.fast, (inner, optax.apply_updates(slow, updates.slow))

    return optax.GradientTransformation(lambda p: (optimizer.init(paired(p)), p), update)


def seed_of(key: Array | None) -> Array:
    return jnp.zeros((), jnp.uint32) if key is None else jax.random.bits(key, (), jnp.uint32)
