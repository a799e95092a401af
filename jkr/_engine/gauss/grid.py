"""Cells on a regular grid. It needs no sort, but spans only a thousand bandwidths or so."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkr._engine.gauss import nodes
from jkr._engine.gauss.nodes import COUNT, PLACES, Asked, Found

_CELLS, _BINS = 2048, 256  # bins in a cell
_REACH = 17  # the cells that a node meets on each side, and that lie beyond the rows


def estimates(
    x: Array,
    values: list[Array],
    queries: Array,
    left_out: list[Array],
    h: Array,
    width: Array,
    degree: int,
) -> Found:
    """From each row's w and w·y, in cells of at most this `width`. `left_out` has such sums too."""
    width = jnp.ldexp(0.5, jnp.frexp(width)[1])  # a power of two, so that dividing is exact
    start = jnp.floor(x.min() / width)

    def placed(x: Array) -> tuple[Array, Array]:
        whole = jnp.floor(x * (1 / width))
        return whole - start + _REACH, x * (1 / width) - whole

    def attempt() -> Found:
        sums = _convolved(*_at_nodes(*placed(x), values), width / h, degree)
        cell, t = placed(queries)
        first = cell.clip(0, _CELLS - 1).astype(jnp.int32) * COUNT
        t = jnp.where((cell >= 0) & (cell < _CELLS), t, jnp.nan)
        asked = Asked(first, t, jnp.full(len(t), -1), jnp.zeros_like(t), [-a for a in left_out])
        return nodes.answers(sums, asked, width / h, degree)

    def nothing() -> Found:
        means, unknown = jnp.zeros((len(queries), len(values) - 1)), jnp.full(len(queries), jnp.nan)
        return Found(means, means, unknown, unknown)

    return lax.cond(placed(x.max())[0] < _CELLS - _REACH, attempt, nothing)


def _at_nodes(cell: Array, t: Array, values: list[Array]) -> tuple[Array, Array]:
    """`(v, cells, nodes)` values, through linear binning; and their relative error in each cell."""
    below = jnp.floor(t * _BINS)
    index, above = (cell * _BINS + below).astype(jnp.int32), t * _BINS - below

    edges = nodes.share(np.arange(_BINS + 1)[:, None] / _BINS, np.arange(COUNT))
    edges /= edges.sum(1, keepdims=True)
    level_and_rise = jnp.asarray(np.stack([edges[:-1], np.diff(edges, axis=0)]), t.dtype)
    columns = [*values, (values[0] > 0).astype(t.dtype)]

    def binned(turn: Array) -> tuple[Array, Array]:
        terms = lax.select_n(turn // 2, *columns) * jnp.where(turn % 2 == 1, above, 1)
        bins = jnp.zeros(_CELLS * _BINS, t.dtype).at[index]
        sums = bins.add(terms, mode="promise_in_bounds", wrap_negative_indices=False)
        return sums.reshape(_CELLS, -1) @ level_and_rise[turn % 2], sums.reshape(_CELLS, -1).max(1)

    # One column at a time, since fresh memory costs more than the sums do.
    found, fullest = lax.map(binned, jnp.arange(2 * len(values) + 1, dtype=jnp.int32))
    drift = jnp.finfo(t.dtype).eps / 4 * fullest[-1]  # up to a quarter of a rounding for each term
    return found[:-1:2] + found[1::2], 1 / (8 * _BINS**2) + drift


def _convolved(values: Array, grain: Array, width: Array, degree: int) -> list[Array]:
    """The sums that `nodes.answers` takes. Every cell sees its neighbours at the same offsets."""
    steps = np.arange(-_REACH, _REACH + 1)[:, None, None] + PLACES[:, None] - PLACES
    u, sizes = jnp.asarray(steps, values.dtype) * width, abs(values).max(0)
    K = jnp.exp(-u * u / 2)

    def summed(values: Array, weights: Array) -> Array:
        """`(cells, nodes)` values, under `(neighbours, their nodes, own nodes)` weights."""
        padding = [(_REACH, _REACH)]
        names = ("NWC", "WIO", "NWC")
        return lax.conv_general_dilated(
            values[None], weights, (1,), padding, dimension_numbers=names
        ).ravel()

    sums = [summed(each, K) for each in values]
    if degree:
        sums += [summed(each, K * u) for each in values] + [summed(values[0], K * u * u)]
    error = summed(sizes * grain[:, None], K * (1 + u * u))
    error += summed(sizes, K * nodes.interpolation_error(u))
    unmet = abs(sizes.sum() - summed(sizes, jnp.ones_like(K)))
    return [*sums, error + unmet * jnp.exp(-((_REACH * width) ** 2) / 2)]
