"""The k nearest rows in one column: sort them, and walk outward from each query."""

import jax.numpy as jnp
from jax import Array, lax

from jkr._engine.backend import tile_size
from jkr._engine.leave_out import LeftOut, is_left_out, labels_of
from jkr._engine.tiles import map_tiles
from jkr.metrics import Metric


def pays(X: Array, metric: Metric, m: int, k: int) -> bool:
    """Whether the sort costs less than ranking every row for each of m queries."""
    on_line = X.shape[1:] == (1,) and metric.indexed and metric.monotone
    return on_line and m * (len(X) + 300 * k) >= 800 * len(X)


def search(X: Array, present: Array, queries: Array, k: int, left_out: LeftOut | None) -> Array:
    """As `nearest.search`."""
    n, signs = len(X), jnp.array([[1.0], [-1.0]])
    # Mirrored for the walk to the left, so that on both sides equal rows come in their own order.
    sides = jnp.pad(
        jnp.where(present, signs * X.T, jnp.inf), ((0, 0), (0, 1)), constant_values=jnp.inf
    )
    sides, order = lax.sort_key_val(sides, lax.broadcasted_iota(jnp.int32, sides.shape, 1))
    values, order = sides.ravel(), jnp.where(sides < jnp.inf, order, -1).ravel()

    def on_tile(tile: tuple[Array, Array | None]) -> Array:
        points, labels = tile
        origins, each = signs * points.T, jnp.arange(len(points))

        def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            heads, count, found = state
            gaps, rows = values[heads] - origins, order[heads]
            leftward = (gaps[1] < gaps[0]) | ((gaps[1] == gaps[0]) & (rows[1] < rows[0]))
            row = jnp.where(leftward, rows[1], rows[0])
            kept = (
                True
                if left_out is None or labels is None
                else (row < 0) | ~is_left_out(left_out.rows[:, row], labels.T)
            )
            found = found.at[count, each].set(row, mode="drop", unique_indices=True)
            return heads + (jnp.stack([~leftward, leftward]) & (row >= 0)), count + kept, found

        below = jnp.searchsorted(sides[0], origins[0]).astype(jnp.int32)
        heads = jnp.stack([below, n + 1 + present.sum(dtype=jnp.int32) - below])
        start = heads, jnp.zeros_like(below), jnp.zeros((k, len(points)), jnp.int32)
        return lax.while_loop(lambda state: state[1].min() < k, step, start)[2].T

    labels = labels_of(left_out)
    return map_tiles(on_tile, (queries, labels), tile_size(256 + 8 * k))
