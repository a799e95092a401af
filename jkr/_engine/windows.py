"""In a few columns, shows each tile of queries only the rows in its reach.

Rows and queries are sorted into small blocks, each inside a ball. The triangle inequality then
bounds every distance between two blocks. A compact kernel reaches as far as h. A Gaussian reaches
as far as the rest could matter, beside the weight that the nearer blocks are sure to have.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jkr._core.numerics import safe_divide
from jkr._core.wild import mean_and_sd
from jkr._engine.backend import on_cpu
from jkr._engine.data import Data
from jkr._engine.distances import Space
from jkr._engine.ranking import smallest
from jkr._engine.tiles import map_queries, rematerialized

# Given rows and their leave-out labels, a function of a tile.
Against = Callable[[Data, Array | None], Callable[[Any], Any]]


class Reach(NamedTuple):
    """Which rows matter to each query: those within `h`, unless it is a Gaussian's bandwidth."""

    h: Float[Array, " m"]
    negligible: float | None = None  # for a Gaussian, the share of its weight that may be skipped


def pays(data: Data, reach: Reach, width: int) -> bool:
    """Whether skipping can repay the sorts. A group would have to be left out of the far rows."""
    n, m, suits = len(data.X), len(reach.h), data.metric.indexed and data.groups is None
    fewest = 2**35 if not on_cpu() else 2**27 if reach.negligible is None else 2**31
    large = min(n // 2, m) >= 2048 and m * n * width >= fewest
    return suits and large and data.X[0].size <= (4 if reach.negligible is None else 3)


def over_windows(
    against: Against, data: Data, labels: Array | None, queries: Array, reach: Reach, tiled: Any
) -> Any:
    """What `against(data, labels)(tiled)` gives, if rows beyond `reach` get no weight."""
    n, m = len(data.X), len(queries)
    finer = data.X.shape[1] > 2  # a block is wider in more columns, and lets in more far rows
    blocks = _blocks(data.X, max(32, 2 ** round(math.log2(n) / 2 - 3 - finer)))
    X, y = data.X[blocks % n], data.y[blocks % n]
    weights = jnp.where(blocks < n, data.weights[blocks % n], 0)
    centres, radii = _balls(data, X)
    sums = jnp.einsum("bi,biv->bv", blocks < n, data.weighted()[blocks % n])
    level, sd = mean_and_sd(data.y, data.weights[:, None])
    loudness = (weights * (1 + safe_divide(abs(y - level), sd).max(2, initial=0))).sum(1)
    space, dense = Space(centres, data.metric), against(data, labels)

    def through(capacity: int, gaps: Array, farthest: Array, tile: Any) -> Any:
        chosen = smallest(gaps[None], capacity)[1][0]
        # One far row stands for all that are skipped, so that an empty ball still gives the mean.
        rest = jnp.ones(len(blocks)).at[chosen].set(0) @ sums

        def window(values: Array, last: Array) -> Array:
            return jnp.concatenate([lax.collapse(values[chosen], 0, 2), last[None]])

        rows = dataclasses.replace(
            data,
            X=window(X, centres[farthest]),
            y=window(y, safe_divide(rest[1:], rest[0])),
            weights=window(weights, rest[0]),
        )
        if labels is None:
            return against(rows, None)(tile)
        return against(rows, window(labels.T[blocks % n], jnp.full(len(labels), -1)).T)(tile)

    # Shapes are static, so each tile takes the smallest of a few windows that holds its blocks.
    sizes = (16 * 4**i if reach.negligible is None else 32 * 2**i for i in range(16))
    capacities = [size for size in sizes if size <= len(blocks) // 3]
    branches = [functools.partial(through, each) for each in capacities] + [lambda *a: dense(a[-1])]

    def on_tile(each: tuple[Array, Array, Array, Any]) -> Any:
        centre, radius, h, tile = each
        apart, slack = lax.stop_gradient(space.exact(centre[None]).plain[0]), radii + radius
        gaps = apart - 1.001 * slack
        farthest = jnp.argmax(jnp.nan_to_num(gaps, nan=-1))
        if reach.negligible is None:
            gaps -= 1.001 * h.max()
        else:
            # Rows that a query leaves out lie at the query.
            sure = jnp.where((gaps > 0) | (labels is None), sums[:, 0], 0)
            gaps = _beyond(reach.negligible, gaps, apart + slack, sure, loudness, h)
        gaps = jnp.nan_to_num(gaps, nan=-1)
        needed = ((gaps <= 0).sum() > jnp.array(capacities)).sum()
        return lax.switch(needed, branches, gaps, farthest, tile)

    tiles = _blocks(queries, 64 if on_cpu() else 2048) % m
    bounds = *_balls(data, queries[tiles]), lax.stop_gradient(reach.h)[tiles]
    each = *bounds, jax.tree.map(lambda leaf: leaf[tiles], tiled)
    results = lax.map(rematerialized(on_tile), each)
    place = jnp.zeros(m, jnp.int32).at[tiles.ravel()].max(jnp.arange(tiles.size, dtype=jnp.int32))
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[place], results)


def _beyond(
    negligible: float, near: Array, far: Array, weights: Array, loudness: Array, h: Array
) -> Array:
    """By how much each block, whose rows lie between `near` and `far`, is past a Gaussian's reach.

    The blocks that are past it hold, together, a `negligible` share of the weight at each of `h`.
    """
    near, far, weights, loudness = lax.stop_gradient((near.clip(0), far, weights, loudness))
    least = jax.nn.logsumexp(jnp.log(weights) - (far / h.min()) ** 2 / 2)
    logs = jnp.log(loudness) - (near / h.max()) ** 2 / 2 - least - math.log(negligible)
    # The highest of a few levels under which the blocks add up to less than is allowed.
    levels = np.linspace(0, math.log(len(near)), 8)[:, None]
    shares = jnp.where(logs < -levels, jnp.exp(logs.clip(max=0)), 0).sum(1, keepdims=True)
    return -logs - jnp.where(shares <= 1, levels, levels[-1]).min()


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
