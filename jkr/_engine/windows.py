"""Under a compact kernel in a few columns, shows each tile of queries only the rows in its reach.

Rows and queries are sorted into small blocks, each inside a ball. By the triangle inequality, two
blocks whose balls lie more than h apart have no pair in reach.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkr._core.numerics import safe_divide
from jkr._engine.backend import on_cpu
from jkr._engine.data import Data
from jkr._engine.distances import Space
from jkr._engine.ranking import smallest
from jkr._engine.tiles import map_queries, rematerialized

# Given rows and their leave-out labels, a function of a tile.
Against = Callable[[Data, Array | None], Callable[[Any], Any]]


def pays(data: Data, m: int, width: int) -> bool:
    """Whether skipping can repay the sorts. A group would have to be left out of the far rows."""
    n, suits = len(data.X), data.metric.indexed and data.groups is None
    large = min(n // 2, m) >= 2048 and m * n * width >= (2**27 if on_cpu() else 2**35)
    return suits and large and data.X[0].size <= 4


def over_windows(
    against: Against, data: Data, labels: Array | None, queries: Array, reach: Array, tiled: Any
) -> Any:
    """What `against(data, labels)(tiled)` gives, if rows beyond `reach`, `(m,)`, get no weight."""
    n, m = len(data.X), len(queries)
    blocks = _blocks(data.X, max(32, 2 ** round(math.log2(n) / 2 - 3)))
    X, y = data.X[blocks % n], data.y[blocks % n]
    weights = jnp.where(blocks < n, data.weights[blocks % n], 0)
    centres, radii = _balls(data, X)
    sums = jnp.einsum("bi,biv->bv", blocks < n, data.weighted()[blocks % n])
    space, dense = Space(centres, data.metric), against(data, labels)

    def through(capacity: int, gaps: Array, tile: Any) -> Any:
        chosen = smallest(gaps[None], capacity)[1][0]
        # One far row stands for all that are skipped, so that an empty ball still gives the mean.
        rest = jnp.ones(len(blocks)).at[chosen].set(0) @ sums

        def window(values: Array, last: Array) -> Array:
            return jnp.concatenate([lax.collapse(values[chosen], 0, 2), last[None]])

        rows = dataclasses.replace(
            data,
            X=window(X, centres[jnp.argmax(gaps)]),
            y=window(y, safe_divide(rest[1:], rest[0])),
            weights=window(weights, rest[0]),
        )
        if labels is None:
            return against(rows, None)(tile)
        return against(rows, window(labels.T[blocks % n], jnp.full(len(labels), -1)).T)(tile)

    # Shapes are static, so each tile takes the smallest of a few windows that holds its blocks.
    capacities = [size for size in (16 * 4**i for i in range(8)) if size <= len(blocks) // 3]
    branches = [functools.partial(through, each) for each in capacities] + [lambda _, t: dense(t)]

    def on_tile(each: tuple[Array, Array, Any]) -> Any:
        centre, radius, tile = each
        gaps = lax.stop_gradient(space.exact(centre[None]).plain[0]) - 1.001 * (radii + radius)
        gaps = jnp.nan_to_num(gaps, nan=-1)
        return lax.switch(((gaps <= 0).sum() > jnp.array(capacities)).sum(), branches, gaps, tile)

    tiles = _blocks(queries, 64 if on_cpu() else 2048) % m
    middles, spans = _balls(data, queries[tiles])
    spans += lax.stop_gradient(reach)[tiles].max(1)
    each = middles, spans, jax.tree.map(lambda leaf: leaf[tiles], tiled)
    results = lax.map(rematerialized(on_tile), each)
    place = jnp.zeros(m, jnp.int32).at[tiles.ravel()].max(jnp.arange(tiles.size, dtype=jnp.int32))
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[place], results)


def _blocks(points: Array, size: int) -> Array:
    """`(blocks, size)` indices, by slabs along each column in turn. Those past n are copies."""
    (n, d), points = points.shape, lax.stop_gradient(points)
    side = max(1, round((n / size) ** (1 / d)))
    index = jnp.arange(n + -n % (side ** (d - 1) * size), dtype=jnp.int32)
    for axis in range(d):
        index = index.reshape(side**axis, -1)
        index = lax.sort_key_val(points[index % n, axis], index, is_stable=False)[1]
    return index.reshape(-1, size)


def _balls(data: Data, blocks: Array) -> tuple[Array, Array]:
    """The centre and the radius of a ball around each block of points."""
    blocks, space = lax.stop_gradient(blocks), Space(*lax.stop_gradient((data.X, data.metric)))
    centres = blocks.min(1) / 2 + blocks.max(1) / 2
    return centres, map_queries(space.between, centres, blocks, floats=blocks[0].size).max(1)
