"""The Chebyshev nodes of a cell, and the estimates that follow from sums at them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jkr._core.numerics import namespace, safe_divide
from jkr._engine.tiles import on_one_device

COUNT = 8
PLACES = (1 - np.cos(np.pi * (np.arange(COUNT) + 0.5) / COUNT)) / 2  # in a cell from 0 to 1
FAR = 1e15  # in bandwidths. Squares stay in range


class Asked(NamedTuple):
    """Where each query reads its sums."""

    first: Array  # the first point of its cell
    t: Array  # its place in the cell
    rank: Array  # among the cell's sites; −1 if nodes stand in for those
    pivot: Array  # in bandwidths: the sums' offsets run from there, and K is 1 there
    here: list[Array]  # w and w·y at its own x that the sums lack; negative for rows left out


class Found(NamedTuple):
    mean: Float[Array, "m k"]
    constant: Float[Array, "m k"]
    mass: Float[Array, " m"]
    error: Float[Array, " m"]  # about the most by which `mean` is off, in sd(y); or NaN


def share(t: Any, node: Any) -> Any:
    """Lagrange's polynomial for a node at `t`, in barycentric form: divide by its sum over all."""
    xp, place = namespace(t), PLACES[node].astype(t.dtype)
    weight = (-1) ** node * np.sqrt(PLACES[node] * (1 - PLACES[node]))
    return weight.astype(t.dtype) / xp.where(t == place, 1e-10, t - place)


def interpolation_error(u: Array) -> Array:
    """Over K(u). It is 2(1/4)⁸/8! times the eighth derivative, a Hermite polynomial."""
    return 8e-10 * (2 + jnp.minimum(u * u, 1e8)) ** 4


def terms(values: list[Array], offset: Array, degree: int) -> list[Array]:
    """What is summed under the kernel: w and w·y, and for a line their moments."""
    moments = [each * offset for each in values] + [values[0] * offset**2]
    return values + moments if degree else values


def answers(sums: list[Array], asked: Asked, width: Array, degree: int) -> Found:
    """From the sums of `terms` at each point, and last their error. `width` is a cell's, over h."""

    def on_tile(tile: Asked) -> Found:
        parts = [jnp.where(tile.rank < 0, share(tile.t, k), tile.rank == k) for k in range(COUNT)]
        whole = jax.tree.reduce(jnp.add, parts)

        def read(values: Array, parts: list[Array], whole: Array) -> Array:
            at = (values.at[tile.first + k] for k in range(COUNT))
            found = (each.get(mode="promise_in_bounds", wrap_negative_indices=False) for each in at)
            return sum(map(jnp.multiply, found, parts)) / whole

        error = read(sums[-1], [abs(each) for each in parts], abs(whole))
        return _solved([read(each, parts, whole) for each in sums[:-1]], error, tile, width, degree)

    return on_one_device(on_tile, asked, 4096)


def _solved(sums: list[Array], error: Array, asked: Asked, width: Array, degree: int) -> Found:
    v, factor, is_here = len(asked.here), jnp.exp(-(asked.pivot**2) / 2), asked.here[0] > 0
    scale, factor = jnp.where(is_here, factor, 1), jnp.where(is_here, 1, factor)
    mass, *sums = (a * scale + b for a, b in zip(sums, terms(asked.here, -asked.pivot, degree)))
    inverse = jnp.where((mass > 0) & (abs(asked.pivot) < FAR), 1 / mass, jnp.nan)
    means, error = [each * inverse for each in sums], error * scale * inverse
    value = constant = jnp.stack(means[: v - 1])
    if degree:
        first, *products, second = means[v - 1 :]
        centre, variance, eps = first + asked.pivot, second - first**2, jnp.finfo(mass.dtype).eps
        varies = variance > jnp.maximum((256 * eps * centre) ** 2, 100 * eps * second)  # as `solve`
        variance, span = jnp.where(varies, variance, 0), jnp.sqrt(abs(second) + width**2)
        slope = safe_divide(jnp.stack(products) - first * constant, variance)
        value = constant - centre * slope
        # A line that was judged flat may have been so only by the error.
        leverage = 1 + safe_divide(abs(centre) * span, variance, 1e9)
        error *= leverage * (1 + span * abs(slope).max(0))
    return Found(value.T, constant.T, mass * factor, error)
