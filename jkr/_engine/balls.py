"""Sums over the balls of many radii at once: bin each pair by distance, then accumulate."""

import jax.numpy as jnp
from jax import Array, lax

from jkr._data import Data
from jkr._engine.pairs import LeftOut, View, over_tiles

_CHUNK = 2048  # rows that share a set of bins; longer float32 sums drift
_LANES = 4  # XLA's CPU scatter is serial, but independent ones run side by side
_WHOLE_ROWS = lax.ScatterDimensionNumbers((1,), (0,), (0,))


def ball_sums(
    data: Data, queries: Array, radii: Array, values: Array, left_out: LeftOut | None = None
) -> Array:
    """`(m, H, k)`: the sum of `values`, `(n, k)`, over each closed ball. Radii take any order."""
    radii = lax.stop_gradient(radii)
    order = jnp.argsort(radii)
    ascending, rank = radii[order], jnp.argsort(order)
    (n, k), bins = values.shape, len(radii) + 1
    chunks = -(-n // _CHUNK)

    def scatter(index: Array) -> Array:
        tile = len(index)
        sums = jnp.zeros((tile * chunks * bins, k))
        updates = lax.optimization_barrier(jnp.tile(values, (tile, 1)))
        sums = lax.scatter_add(
            sums, index.reshape(-1, 1), updates, _WHOLE_ROWS, mode="promise_in_bounds"
        )
        return sums.reshape(tile, chunks, bins, k).sum(1)

    def on_tile(view: View) -> Array:
        distances = lax.stop_gradient(view.distances.plain)
        if view.usable is not None:
            distances = jnp.where(view.usable, distances, jnp.inf)
        lanes = jnp.array_split(distances, min(_LANES, len(distances)))
        starts = [
            (jnp.arange(len(d))[:, None] * chunks + jnp.arange(n) // _CHUNK) * bins for d in lanes
        ]
        indices = [
            start + _radii_below(d, ascending) for d, start in zip(lanes, starts, strict=True)
        ]
        sums = jnp.concatenate([scatter(index) for index in indices])
        return jnp.cumsum(sums, 1)[:, rank]

    return over_tiles(
        on_tile, data, queries, left_out=left_out, width=max(1, k // 2, chunks * bins * k // n)
    )


def ball_shares(data: Data, queries: Array, radii: Array, left_out: LeftOut | None = None) -> Array:
    """`(m, H)`: μₙ(B(x, r))."""
    sums = ball_sums(data, queries, radii, data.weights[:, None], left_out)
    return jnp.minimum(sums[..., 0] / data.weights.sum(), 1)


def _radii_below(distances: Array, radii: Array) -> Array:
    """How many of the ascending radii each distance exceeds."""
    count = len(radii)
    if count <= 16:
        return jnp.asarray(sum((distances > radius).astype(jnp.int32) for radius in radii))

    def exceeds(index: Array) -> Array:
        return distances > radii.at[index].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )

    def by_arithmetic() -> Array:
        nearest = jnp.fmax(jnp.fmin((distances - radii[0]) / step + 0.5, count - 1), 0).astype(
            jnp.int32
        )
        return nearest + exceeds(nearest)

    def by_bisection() -> Array:
        index, span = jnp.zeros(distances.shape, jnp.int32), count
        while span > 1:
            half = span // 2
            index, span = jnp.where(exceeds(index + half - 1), index + half, index), span - half
        return index + exceeds(index)

    step = (radii[-1] - radii[0]) / (count - 1)
    evenly_spaced = (jnp.abs(radii - radii[0] - step * jnp.arange(count)) < step / 4).all()
    return lax.cond(evenly_spaced, by_arithmetic, by_bisection)
