"""Sums over the balls of many radii at once, in one pass over the pairs."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jkr._engine import ranges
from jkr._engine.backend import on_cpu, tile_size
from jkr._engine.data import Data
from jkr._engine.leave_out import LeftOut
from jkr._engine.pairs import View, over_tiles
from jkr._engine.tiles import on_one_device
from jkr._engine.windows import Reach

_CHUNK = 2048  # rows that share a set of bins; longer float32 sums drift
_WHOLE_ROWS = lax.ScatterDimensionNumbers((1,), (0,), (0,))


def over_balls(
    on_tile: Callable[..., Any],
    data: Data,
    queries: Array,
    radii: Float[Array, " H"],
    left_out: LeftOut | None = None,
    *per_query: Any,
) -> Any:
    """`on_tile(sums, everywhere, *per_query)`, with a leading axis of queries.

    Those are Σw and Σw·y: `(m, H, 1+k)` over each closed ball, and `(m, 1, 1+k)` over all the rows.
    Radii take any order.
    """
    if ranges.pays(data, len(queries)):
        return ranges.over_balls(on_tile, data, queries, radii, left_out, *per_query)
    return on_tile(*_over_pairs(data, queries, radii, left_out), *per_query)


def _over_pairs(
    data: Data, queries: Array, radii: Array, left_out: LeftOut | None
) -> tuple[Array, Array]:
    order = jnp.argsort(lax.stop_gradient(radii))
    radii, rank = lax.stop_gradient(radii)[order], jnp.argsort(order)
    k, bins, step = 1 + data.y.shape[1], len(radii) + 1, _step_of(radii)

    def on_tile(rows: Data, view: View) -> tuple[Array, Array]:
        distances, values = lax.stop_gradient(view.distances.plain), rows.weighted()
        if view.usable is not None:
            distances = jnp.where(view.usable, distances, jnp.inf)
        if on_cpu():
            sums = _by_bins(distances, values, radii, step)
        else:
            sums = _by_comparing(distances, values, radii)
        everywhere = sums[:, -1] if view.usable is None else (1.0 * view.usable) @ values
        return sums[:, rank], everywhere[:, None]

    width = (1 if on_cpu() else bins) + bins * k // min(len(data.X), _CHUNK)
    reach = Reach(jnp.full(len(queries), radii[-1]))
    return over_tiles(on_tile, data, queries, left_out=left_out, reach=reach, width=width)


def _by_comparing(distances: Array, values: Array, radii: Array) -> Float[Array, "m H+1 v"]:
    """The sums of `values` within each of the ascending radii, and then over all the rows."""

    def within(some: Array) -> Array:
        return jnp.einsum("hmn,nv->hmv", 1.0 * ~(distances > some[:, None, None]), values)

    sums = on_one_device(within, jnp.append(radii, jnp.inf), tile_size(distances.size))
    return sums.swapaxes(0, 1)


def _by_bins(distances: Array, values: Array, radii: Array, step: Array) -> Float[Array, "m H+1 v"]:
    """The same by a scatter, whose time does not grow with the number of radii."""
    (n, k), bins = values.shape, len(radii) + 1
    chunks, first_bin = -(-n // _CHUNK), jnp.arange(n, dtype=jnp.int32) // _CHUNK * bins

    def scatter(index: Array) -> Array:
        sums = jnp.zeros((chunks * bins, k))
        return lax.scatter_add(sums, index[:, None], values, _WHOLE_ROWS, mode="promise_in_bounds")

    index = lax.cond(
        step > 0,
        lambda: first_bin + _by_arithmetic(distances, radii, step),
        lambda: first_bin + _by_search(distances, radii),
    )
    sums = lax.map(scatter, index)  # twice as fast as with a batch axis
    return jnp.cumsum(sums.reshape(len(index), chunks, bins, k).sum(1), 1)


def ball_shares(data: Data, queries: Array, radii: Array) -> Float[Array, "m H"]:
    """μₙ(B(x, r))."""
    masses = over_balls(lambda sums, _: sums[..., 0], data, queries, radii)
    return jnp.minimum(masses / data.weights.sum(), 1)


def even_radii(first: Array, last: Array, count: int) -> Array:
    """Evenly spaced radii, from `first` to a rounding past `last`, that bin by arithmetic."""
    steps = _steps_near(first, last, count)
    reaches = _knot(first, steps, count - 1) >= last
    step = jnp.where(reaches, steps, steps[-1]).min()
    return _knot(first, step, jnp.arange(count)) if count > 1 else last[None]


def _knot(first: Array, step: Array, index: Array | int) -> Array:
    """first + index·step. The split products are exact, so fusing them changes no bit."""
    info = jnp.finfo(step.dtype)
    head = lax.reduce_precision(step, info.nexp, info.nmant // 2)
    return first + (index * head + index * (step - head))


def _steps_near(first: Array, last: Array, count: int) -> Array:
    step = (last - first) / max(count - 1, 1)
    return step * (1 + jnp.arange(-16, 17) * (jnp.finfo(step.dtype).eps / 2))


def _step_of(radii: Array) -> Array:
    """The step with which `_knot` gives these very radii, or 0 if there is none."""
    steps = _steps_near(radii[0], radii[-1], len(radii))
    exact = (_knot(radii[0], steps[:, None], jnp.arange(len(radii))) == radii).all(1)
    distinct = steps > 16 * jnp.finfo(radii.dtype).eps * radii[-1]
    return jnp.where(exact & distinct & (len(radii) <= 4096), steps, 0).max()


def _by_arithmetic(distances: Array, radii: Array, step: Array) -> Array:
    """How many of the evenly spaced radii each distance exceeds."""
    nearest = jnp.clip(jnp.floor((distances - radii[0]) * (1 / step) + 0.5), 0, len(radii) - 1)
    nearest = jnp.where(nearest >= 0, nearest, 0)  # a NaN distance must still index a bin
    return nearest.astype(jnp.int32) + (distances > _knot(radii[0], step, nearest))


def _by_search(distances: Array, radii: Array) -> Array:
    """How many of the ascending radii each distance exceeds."""
    if len(radii) <= 64:
        return jnp.asarray(sum((distances > radius).astype(jnp.int32) for radius in radii))

    def exceeds(index: Array) -> Array:
        return distances > radii.at[index].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )

    index, span = jnp.zeros(distances.shape, jnp.int32), len(radii)
    while span > 1:
        half = span // 2
        index, span = jnp.where(exceeds(index + half - 1), index + half, index), span - half
    return index + exceeds(index)
