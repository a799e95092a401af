"""Sums over balls in one column, where a ball is a range of the sorted sites.

A difference of two prefix sums would lose a small ball to rounding. So the sites are halved again
and again, and sums run outward from each cut. Any range is one such sum to the left of a cut, plus
one to its right.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jkr._core import devices
from jkr._core.numerics import unpermute
from jkr._engine import sites
from jkr._engine.backend import on_cpu, tile_size
from jkr._engine.data import Data
from jkr._engine.leave_out import LeftOut
from jkr._engine.tiles import grown, on_one_device

_FEWEST_QUERIES, _FEWEST_PAIRS = 512, 2**24  # with fewer, the sort costs more than it spares
_MOST_FLOATS = 2**28
_STRIDE = 32  # every so many queries are placed first, and bracket those between


def pays(data: Data, m: int) -> bool:
    n, k = data.y.shape
    fits = n * n.bit_length() * (1 + k) <= _MOST_FLOATS
    return sites.is_a_line(data) and fits and m >= _FEWEST_QUERIES and m * n >= _FEWEST_PAIRS


def over_balls(
    on_tile: Callable[..., Any],
    data: Data,
    queries: Float[Array, "m 1"],
    radii: Float[Array, " H"],
    left_out: LeftOut | None,
    *per_query: Any,
) -> Any:
    """As `balls.over_balls`."""
    line, stretch = sites.sites_of(sites.present_x(data)), sites.stretch(data)
    values = data.weighted() if left_out is None else sites.counted(data)
    at_sites, radii = line.sums(values), lax.stop_gradient(radii)
    table = _from_each_cut(at_sites[:, : 1 + data.y.shape[1]])

    def run(tile: tuple[Array, Array | None, Any]) -> Any:
        x, own, extras = tile
        if own is None:
            sums = _between(table, *_ends(line.x, x, stretch, radii))
            everywhere = _between(table, jnp.int32(0), jnp.int32(len(data.X)))
            return on_tile(sums, jnp.tile(everywhere, (len(x), 1, 1)), *extras)
        start, stop = _ends(line.x, x, stretch, jnp.append(radii, jnp.array([jnp.inf, 0])))
        here, past = start[:, -1:], stop[:, -1:]
        rest = sites.less(jnp.where(past > here, at_sites[here[:, 0]], 0), own)[:, None]
        sums = _between(table, start, here) + rest + _between(table, past, stop)
        return on_tile(sums[:, :-2], sums[:, -2:-1], *extras)

    def in_order(share: Any) -> Any:
        order = sites.ascending(share[0])
        tiled = jax.tree.map(lambda leaf: leaf[order], share)
        results = on_one_device(run, tiled, tile_size(len(radii) * (16 + 4 * values.shape[1])))
        return jax.tree.map(lambda leaf: unpermute(leaf, order), results)

    own = None if left_out is None else sites.left_out_sums(values, left_out)
    return devices.split(in_order, (lax.stop_gradient(queries[:, 0]), own, per_query))


def _from_each_cut(values: Float[Array, "n v"]) -> Float[Array, "levels n v"]:
    """Level j cuts each block of 2ʲ⁺¹ sites in half. Entry i sums those between i and the cut."""
    index = jnp.arange(len(values), dtype=jnp.int32)

    def double(halves: tuple[Array, Array], level: Array) -> tuple[tuple[Array, Array], Array]:
        (before, onward), is_right = halves, (index >> level & 1 == 1)[:, None]
        other = onward.at[(index >> level ^ 1) << level].get(mode="fill", fill_value=0)
        wholes = before + jnp.where(is_right, other, 0), onward + jnp.where(is_right, 0, other)
        return wholes, jnp.where(is_right, before, onward)

    levels = jnp.arange(len(values).bit_length(), dtype=jnp.int32)
    return lax.scan(double, (jnp.zeros_like(values), values), levels)[1]


def _between(table: Array, start: Array, stop: Array) -> Array:
    """The sums over the sites start ≤ i < stop."""
    level = 31 - lax.clz((start ^ stop) | 1)
    left, right = (_at(table, (level, each)) for each in (start, stop))
    return jnp.where((stop > start)[..., None], left + right, 0)


def _ends(
    line: Array, x: Float[Array, " m"], stretch: Array, radii: Float[Array, " H"]
) -> tuple[Int[Array, "m H"], Int[Array, "m H"]]:
    """The range of sites in each closed ball about each of the ascending `x`."""
    last = len(line) - 1

    def search(is_before: Callable[[Array], Array]) -> Array:
        def bisect(x: Array, low: Array, steps: Any) -> Array:
            def halve(turn: Array, low: Array) -> Array:
                ahead = jnp.minimum(low + (1 << steps - 1 - turn).astype(jnp.int32), last)
                return jnp.where(is_before((_at(line, ahead - 1) - x) * stretch), ahead, low)

            return lax.fori_loop(0, steps, halve, low)

        groups = grown(x, len(x) + -len(x) % _STRIDE).reshape(-1, _STRIDE, 1)
        first = jnp.vstack([groups[:, 0], x[-1:, None]])
        coarse = bisect(first, jnp.zeros((len(first), len(radii)), jnp.int32), last.bit_length())
        steps = 32 - lax.clz(jnp.diff(coarse, axis=0).max()) if on_cpu() else last.bit_length()
        found = bisect(groups, coarse[:-1, None].repeat(_STRIDE, 1), steps)
        return lax.collapse(found, 0, 2)[: len(x)]

    return search(lambda offset: offset < -radii), search(lambda offset: offset <= radii)


def _at(array: Array, index: Any) -> Array:
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
