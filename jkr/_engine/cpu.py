"""Tricks for XLA's CPU compiler. Each has a plain meaning, which its docstring gives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkr._core.numerics import anywhere, safe_sqrt
from jkr._engine.backend import on_cpu
from jkr.metrics import EARTH_RADIUS_KM, haversine

NETWORK = 256  # the most scores that `roughly_smallest` sorts at once
_LONG, _PART = 2**15, 2**11  # terms of a sum
# Minimax for (2ᶠ − 1)/f on |f| ≤ 1/2, highest power first; relative error of 2ᶠ under 1e-7.
_EXP2_POLYNOMIAL = (1.326472727e-3, 9.671513054e-3, 5.550733747e-2, 0.2402224208, 0.6931469776)
_NEGLIGIBLE = -100.0  # in powers of two; products of smaller values would leave float32's range


def exp2(x: Array) -> Array:
    """2ˣ for x ≤ 0. On a CPU this takes half the time of XLA's, which guards a wider range."""
    if x.dtype != jnp.float32 or not on_cpu():
        return jnp.exp2(x)
    whole = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    value = _horner(_EXP2_POLYNOMIAL, x - whole) * (x - whole)
    # Adding 1.5·2²³ leaves the integer in the low bits, and is cheaper than a saturating cast.
    exponent = lax.bitcast_convert_type(whole + 12582912.0, jnp.int32) << 23
    bits = lax.bitcast_convert_type(1 + value, jnp.int32) + exponent
    return jnp.where(x < _NEGLIGIBLE, 0, lax.bitcast_convert_type(bits, jnp.float32))


def in_parts(total: Callable[..., Array], *arrays: Array) -> Array:
    """`total(*arrays)`, a sum over their last axis. XLA adds term after term, and in a long sum
    of tied values every rounding leans the same way. So each part is summed on its own.
    """
    n = arrays[0].shape[-1]
    if not on_cpu() or n <= _LONG:
        return total(*arrays)
    heads = (a[..., : n - n % _PART].reshape(*a.shape[:-1], n // _PART, _PART) for a in arrays)
    parts = lax.optimization_barrier(jax.vmap(total, -2)(*heads))  # or XLA joins the two sums
    return parts.sum(0) + total(*(a[..., n - n % _PART :] for a in arrays))


def great_circles(X: Array) -> Callable[[Array, Array], Array]:
    """`haversine.squared` from queries to the rows, by polynomials, which XLA vectorises.

    The result takes the queries, and a tolerance in km². Chords are quicker than angles, but
    their ends are rounded by a metre or two.
    """

    def on_earth(points: Array, values: Array) -> Array:
        return jnp.where(abs(points[:, 0]) <= 90, values, jnp.nan)

    def cosines(points: Array) -> Array:
        return on_earth(points, jnp.cos(jnp.radians(points[:, 0])))

    def halved(points: Array) -> Array:
        return on_earth(points, haversine.coordinates(points).T) / (2 * EARTH_RADIUS_KM)

    def hav(degrees: Array) -> Array:
        return degrees**2 * _horner(_HAVERSINE, degrees**2)

    def squared_arc(half: Any) -> Array:
        return half * _horner(_ARC, safe_sqrt(1 - half))

    angles, row_cosines, ends = X.T, cosines(X), halved(X)

    def by_angles(queries: Array) -> Array:
        rise, turn = (angles[i] - queries[:, i, None] for i in range(2))
        turn -= 360 * lax.round(turn * (1 / 360), lax.RoundingMethod.TO_NEAREST_EVEN)
        return squared_arc(hav(rise) + cosines(queries)[:, None] * row_cosines * hav(turn))

    def by_chords(queries: Array) -> Array:
        return squared_arc(sum((a - b[:, None]) ** 2 for a, b in zip(ends, halved(queries))))

    return lambda queries, tolerance: lax.cond(
        anywhere(tolerance < 1), by_angles, by_chords, queries
    )


def _interpolant(function: Callable[[Any], Any], degree: int, end: float) -> list[float]:
    """The coefficients, highest first, of a polynomial that is near `function` from 0 to `end`."""
    series = np.polynomial.Chebyshev.interpolate(function, degree, (0, end))
    return series.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()


_HAVERSINE = _interpolant(
    lambda square: np.sin(np.radians(square**0.5) / 2) ** 2 / square, 5, 180**2
)
_ARC = _interpolant(lambda c: (2 * EARTH_RADIUS_KM * np.arccos(c)) ** 2 / (1 - c**2), 9, 1)


def _horner(coefficients: Sequence[float], x: Any) -> Any:
    return functools.reduce(lambda value, each: value * x + each, coefficients[1:], coefficients[0])


def lapack(routine: Callable[..., Any], *matrices: Any) -> Any:
    """`routine(*matrices)`, with no gradient.

    On a CPU a batched LAPACK call waits for XLA's thread pool from inside it. Python threads, or
    devices that share the pool, can fill it with such waits and hang. One at a time is as quick.
    """
    matrices = lax.stop_gradient(matrices)
    if on_cpu():
        return jax.custom_batching.sequential_vmap(lambda each: routine(*each))(matrices)
    return routine(*matrices)


def ranks_roughly(m: int, n: int, k: int) -> bool:
    """Whether `roughly_smallest` is quicker. A CPU's `top_k` keeps a heap, on one core."""
    return on_cpu() and m >= 32 and n <= 2**15 and 16 <= k <= NETWORK // 4


def roughly_smallest(scores: Array, k: int) -> tuple[Array, Array]:
    """`smallest` for scores that are not negative, where those within 0.003% count as tied."""
    (m, n), stack = scores.shape, NETWORK // k
    if n <= NETWORK:
        return _by_network(scores, k)
    stacks = jnp.pad(scores, ((0, 0), (0, -n % stack)), constant_values=jnp.inf).reshape(
        m, stack, -1
    )
    _, chosen = roughly_smallest(jax.tree.reduce(jnp.minimum, list(stacks.swapaxes(0, 1))), k)
    places = (
        chosen[:, None] + stacks.shape[2] * np.arange(stack, dtype=np.int32)[:, None]
    ).reshape(m, -1)
    values, place = _by_network(_picked(stacks.reshape(m, -1), places), k)
    return values, _picked(places, place)


def _by_network(scores: Array, k: int) -> tuple[Array, Array]:
    """A bitonic sort of all the rows at once. Each score carries its place in its lowest bits."""
    n = scores.shape[1]
    place = np.arange(2 ** (n - 1).bit_length(), dtype=np.int32)
    stages = [(2 << i, 1 << j) for i in range((n - 1).bit_length()) for j in range(i, -1, -1)]
    partners = np.array([place ^ gap for _, gap in stages])
    lower = np.array([(place & gap == 0) == (place & run == 0) for run, gap in stages])

    def exchange(keys: Array, stage: tuple[Any, Any]) -> tuple[Array, None]:
        other = keys.at[stage[0]].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jnp.where(
            stage[1][:, None], jnp.minimum(keys, other), jnp.maximum(keys, other)
        ), None

    padded = jnp.pad(
        scores.astype(jnp.float32), ((0, 0), (0, len(place) - n)), constant_values=jnp.inf
    )
    keys = lax.bitcast_convert_type(padded, jnp.int32) & -NETWORK | place
    keys = lax.scan(exchange, keys.T, (partners, lower))[0][:k].T
    return lax.bitcast_convert_type(keys & -NETWORK, jnp.float32), keys & (NETWORK - 1)


def _picked(rows: Array, places: Array) -> Array:
    return jax.vmap(lambda row, i: row.at[i].get(mode="clip", wrap_negative_indices=False))(
        rows, places
    )
