"""Turns one query's distances into kernel values, without underflow."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkr._core.compiling import own_settings
from jkr._core.numerics import anywhere, safe_divide
from jkr._engine.backend import on_cpu
from jkr._engine.cpu import exp2, in_parts
from jkr._engine.distances import Distances
from jkr._engine.tiles import saved
from jkr.kernels import Kernel

_GLANCE, _FAINTEST = 1024, 40  # rows; and in powers of a half, the least that the nearest may weigh


@jax.custom_jvp
def _decay(excess: Array, rate: Array) -> Array:
    return exp2(-excess * rate)


@_decay.defjvp
@own_settings()
def _decay_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # Grouped so that the backward pass makes one array for both arguments.
    (excess, rate), value = primals, _decay(*primals)
    change = tangents[0] + jnp.where(value > 0, excess, 0) * safe_divide(tangents[1], rate)
    return value, change * (value * (-math.log(2) * rate))


@jax.custom_jvp
def total(values: Array, columns: Array) -> Array:
    """`values @ columns`, for one query's `(n,)` kernel values."""
    return in_parts(jnp.inner, values, columns.T)


@total.defjvp
@own_settings()
def _total_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    values, columns = primals
    if columns.shape[1] <= 4:  # backward, these fuse with what follows, and a matmul would not
        first = jnp.stack([(tangents[0] * each).sum() for each in columns.T])
    else:
        first = tangents[0] @ columns
    # The barrier keeps the backward matmul in the orientation that is quick.
    second = lax.optimization_barrier(tangents[1].T) @ values
    return total(values, columns), first + second


def weigh(
    kernel: Kernel,
    distances: Distances,
    unit: Array,
    h: Array,
    usable: Array | None,
    for_a_mean: bool = False,
) -> tuple[Array, Array]:
    """K(ρ/h) at each row, 0 where it is not `usable`, as values and a factor common to them all.

    The largest value of a Gaussian is 1; but `for_a_mean`, which needs less range, it may be less.
    """

    def masked(values: Array, fill: float) -> Array:
        return values if usable is None else jnp.where(usable, values, fill)

    if kernel.is_gaussian:
        rate = jnp.minimum((unit / h) ** 2 * (0.5 / math.log(2)), jnp.finfo(h.dtype).max)
        nearest = saved(_nearest(lax.stop_gradient(distances.squared), rate, usable, for_a_mean))
        values = _decay(masked(distances.squared - nearest, 0), rate)
        return masked(values, 0), jnp.exp2(-nearest * rate)
    u = distances.plain / h
    if kernel.compact:  # balls are closed, however the device rounds a division
        u = jnp.where(distances.plain == h, 1, u)
    elif kernel.in_logs:
        logs = masked(kernel.profile(u), -jnp.inf)
        largest = jnp.nan_to_num(lax.stop_gradient(logs).max())
        return jnp.exp(logs - largest), jnp.exp(largest)
    return masked(kernel(u), 0), jnp.ones_like(h)


def _nearest(squares: Array, rate: Array, usable: Array | None, for_a_mean: bool) -> Array:
    """The least square; or 0, which spares a CPU a pass, if a glance shows that none is needed."""

    def least(rows: slice) -> Array:
        found = squares[rows] if usable is None else jnp.where(usable[rows], squares[rows], jnp.inf)
        return jnp.nan_to_num(found.min())

    if not (for_a_mean and on_cpu() and len(squares) > 2 * _GLANCE):
        return least(slice(None))
    may_be_far = anywhere(~(least(slice(_GLANCE)) * lax.stop_gradient(rate) < _FAINTEST))
    return lax.cond(may_be_far, lambda: least(slice(None)), lambda: jnp.zeros((), squares.dtype))
