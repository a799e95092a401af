"""Cells along the sorted sites. Only a cell with over eight sites gets nodes, so a gap or a long
tail costs nothing, and sparse rows stay exact. Each point then meets a band of its neighbours.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkr._engine.gauss import nodes
from jkr._engine.gauss.nodes import COUNT, FAR, PLACES, Asked, Found
from jkr._engine.segments import run_sums

_REACH = 10.0  # in bandwidths
_BAND, _TILE = 256, 8192  # the most points that are met on each side; and how many meet at once


class Line(NamedTuple):
    """The sites of the rows and of the queries: all that does not depend on h."""

    x: Array  # ascending, and then inf
    values: list[Array]  # w and w·y at each site
    gaps: Array  # from each site to the nearest other that has rows
    place: Array  # the site of each query
    left_out: list[Array]  # w and w·y that each query leaves out
    left_in: list[Array]  # and the rest of its site's


class _Points(NamedTuple):
    """Nodes, and the sites of the other cells; ascending, and then at inf."""

    origin: Array
    offset: Array  # from the origin, which may be too large to take these digits
    pivot: Array  # a site's gap, in bandwidths; 0 for a node
    grain: Array  # the relative error of a node's values; 0 for a site
    values: list[Array]


def gaps(x: Array, has_rows: Array) -> Array:
    left = jnp.append(-jnp.inf, lax.cummax(jnp.where(has_rows, x, -jnp.inf))[:-1]) - x
    right = jnp.append(lax.cummin(jnp.where(has_rows, x, jnp.inf), reverse=True)[1:], jnp.inf) - x
    nearest = jnp.where(-left < right, left, right)
    return jnp.where(jnp.isfinite(nearest), nearest, 0)


def estimates(line: Line, h: Array, width: Array, degree: int) -> Found:
    """In cells of this `width`."""
    x, size = line.x, len(line.x)
    index, cell = jnp.arange(size, dtype=jnp.int32), jnp.floor(x / width)
    starts = (cell != jnp.roll(cell, 1)) | jnp.isinf(cell) | (index == 0)
    first = lax.cummax(jnp.where(starts, index, 0))
    last = lax.cummin(jnp.where(jnp.roll(starts, -1), index, size), reverse=True)
    crowded, span = last - first >= COUNT, x[last] - x[first]
    t, rank = jnp.where(crowded, (x - x[first]) / span, 0), jnp.where(crowded, -1, index - first)
    pivot = jnp.where(crowded, 0, (line.gaps / h).clip(-FAR, FAR))

    # A crowded cell's nodes take the places of its first eight sites, and the rest are dropped.
    is_kept = (index - first < COUNT) & (x < jnp.inf)
    slots = jnp.cumsum(is_kept, dtype=jnp.int32) - 1
    base, slot = slots[first].clip(0), jnp.where(is_kept, slots, size)
    source = jnp.full(size, size - 1).at[slot].set(index, mode="drop")  # the last site is at inf
    is_node, node = crowded[source], (source - first[source]) % COUNT
    number = (jnp.cumsum(starts & crowded, dtype=jnp.int32) - 1).clip(0)  # among the crowded cells
    whole = sum(nodes.share(t, k) for k in range(COUNT))

    def at_points(values: Array) -> Array:
        scaled = jnp.where(crowded, values / whole, 0)[:, None]
        parts = scaled * nodes.share(t[:, None], np.arange(COUNT))
        at_nodes = run_sums(parts, number, size // COUNT + 1)
        return jnp.where(is_node, at_nodes[number[source], node], values[source])

    points = _Points(
        origin=jnp.where(is_node, x[first[source]], x[source]),
        offset=jnp.where(is_node, span[source] * jnp.asarray(PLACES, x.dtype)[node], 0),
        pivot=pivot[source],
        grain=is_node.astype(x.dtype) * (4 * jnp.finfo(x.dtype).eps),
        values=[at_points(each) for each in line.values],
    )
    at = line.place
    here = [jnp.where(crowded[at], -out, rest) for out, rest in zip(line.left_out, line.left_in)]
    asked = Asked(base[at], t[at], rank[at], pivot[at], here)
    widest = jnp.where(crowded, span, 0).max()
    return nodes.answers(_meet(points, slots[-1] + 1, h, degree), asked, widest / h, degree)


def _meet(points: _Points, count: Array, h: Array, degree: int) -> list[Array]:
    """The sums for `nodes.answers` at the first `count` points. A site skips its own rows."""
    size, v, far = len(points.origin), len(points.values), FAR * h
    total, sides = _largest(points.values).sum(), (_BAND, _BAND + _TILE)
    padded = jax.tree.map(lambda leaf: jnp.pad(leaf, sides), points)
    origin = jnp.pad(points.origin, sides, constant_values=(-jnp.inf, jnp.inf))
    padded = padded._replace(origin=origin)

    def tile_at(start: Array) -> _Points:
        def cut(leaf: Array) -> Array:
            return lax.dynamic_slice(leaf, [_BAND + start], [_TILE], allow_negative_indices=False)

        return jax.tree.map(cut, padded)

    def on_tile(i: Array, wholes: list[Array]) -> list[Array]:
        here = tile_at(i * _TILE)
        is_used = i * _TILE + np.arange(_TILE, dtype=np.int32) < count

        def seen(shift: Array) -> tuple[Any, Array, Array]:
            there = tile_at(i * _TILE + shift)
            u = (there.origin - here.origin + (there.offset - here.offset)).clip(-far, far) / h
            power = jnp.minimum((here.pivot - u) * (here.pivot + u) / 2, 40)
            return there, u, jnp.exp(jnp.where((shift != 0) | (here.grain > 0), power, -jnp.inf))

        def add(shift: Array, sums: list[Array]) -> list[Array]:
            there, u, K = seen(shift)
            grain = jnp.maximum(here.grain, there.grain)
            error = jnp.where(grain > 0, grain * (1 + u * u) + nodes.interpolation_error(u), 0)
            terms = nodes.terms(there.values, u - here.pivot, degree)
            terms = [*terms, error * _largest(there.values)]
            return [each + K * term for each, term in zip(sums, terms)]

        def outermost(step: Array) -> Array:
            return jnp.where(is_used, seen(-step)[2] + seen(step)[2], 0)

        def falls_short(state: tuple[Array, Array]) -> Array:
            return (state[0] < _BAND) & (state[1] > math.exp(-(_REACH**2) / 2)).any()

        start = jnp.int32(0), jnp.ones(_TILE)
        steps, unmet = lax.while_loop(falls_short, lambda a: (a[0] + 4, outermost(a[0] + 4)), start)
        sums = lax.fori_loop(-steps, steps + 1, add, [jnp.zeros(_TILE) for _ in wholes])
        sums[-1] += total * unmet
        return [
            lax.dynamic_update_slice(whole, jnp.where(is_used, each, 0), [i * _TILE])
            for whole, each in zip(wholes, sums)
        ]

    start = [jnp.zeros(size + COUNT + -(size + COUNT) % _TILE)] * (2 * v + 2 if degree else v + 1)
    return lax.fori_loop(0, -(-count // _TILE), on_tile, start)


def _largest(values: list[Array]) -> Array:
    return jax.tree.reduce(jnp.maximum, [abs(each) for each in values])
