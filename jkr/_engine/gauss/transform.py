"""Tries the grid, and then the band wherever the grid would be off. Neither has a derivative."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jkr._core.numerics import anywhere, unpermute
from jkr._core.wild import mean_and_sd
from jkr._engine import sites
from jkr._engine.backend import on_cpu
from jkr._engine.data import Data
from jkr._engine.gauss import band, grid
from jkr._engine.gauss.nodes import Found
from jkr._engine.leave_out import LeftOut

_FEWEST_QUERIES, _FEWEST_PAIRS = 1024, 2**30  # with fewer, all the pairs are met sooner
_MOST_OUTPUTS = 8
_SORT = 256  # the band takes about as long as this many passes over the rows


def pays(data: Data, m: int, bandwidths: int) -> bool:
    """Its loops are as long as the data make them, and its sums are scatters: a CPU's ways."""
    n, k = data.y.shape
    large = m >= _FEWEST_QUERIES and m * n * bandwidths >= _FEWEST_PAIRS
    return on_cpu() and sites.is_a_line(data) and large and 0 < k <= _MOST_OUTPUTS


def estimates(
    data: Data,
    queries: Float[Array, "m 1"] | None,
    bandwidths: Float[Array, " H"],
    degree: int,
    left_out: LeftOut | None,
    tolerance: float,
    *,
    grid_only: bool = False,
) -> Found:
    """At degree 0 or 1, with a first axis of bandwidths. Without `queries`, at the rows."""
    x, (level, sd) = data.X[:, 0], _level_and_sd(data)
    asked, bandwidths = x if queries is None else queries[:, 0], bandwidths / sites.stretch(data)
    standard = [(data.y[:, j] - level[j]) * (1 / sd[j]) for j in range(len(sd))]
    values = [data.weights, *(data.weights * each for each in standard)]

    def counted() -> Array:
        return jnp.stack([*values, (data.weights > 0).astype(x.dtype)], 1)

    own = jnp.zeros((len(asked), len(values) + 1))
    own = own if left_out is None else sites.left_out_sums(counted(), left_out)
    # Nodes that lie far beyond the rows would cost the rows' variance its digits.
    widths = jnp.minimum(bandwidths, jnp.where(jnp.ptp(x) > 0, jnp.ptp(x) / 6, jnp.inf))

    def on_the_grid(each: tuple[Array, Array]) -> Found:
        return grid.estimates(x, values, asked, list(own.T[:-1]), *each, degree)

    found = lax.map(on_the_grid, (bandwidths, widths))
    passes = len(bandwidths) * (1 + 3 * degree)  # for each query that must meet all the rows
    wanted = (~(found.error < tolerance)).sum(1) > _SORT // passes

    def in_a_band() -> Found:
        line = _line(data, None if queries is None else asked, counted(), own)

        def at(each: tuple[Array, Array, Array, Found]) -> Found:
            h, width, is_wanted, before = each
            return lax.cond(
                is_wanted, lambda: band.estimates(line, h, width, degree), lambda: before
            )

        return lax.map(at, (bandwidths, widths, wanted, found))

    best = found if grid_only else lax.cond(anywhere(wanted), in_a_band, lambda: found)
    return best._replace(mean=level + sd * best.mean, constant=level + sd * best.constant)


def _level_and_sd(data: Data) -> tuple[Array, Array]:
    """Of some of the rows, since they only set the units of the error."""
    some = slice(None, None, -(-len(data.y) // 4096))
    level, sd = mean_and_sd(data.y[some], data.weights[some, None])
    largest = jnp.maximum(data.y.max(0), -data.y.min(0))
    return jnp.nan_to_num(level), jnp.where(sd > 0, sd, jnp.where(largest > 0, largest, 1))


def _line(data: Data, queries: Array | None, counted: Array, own: Array) -> band.Line:
    x, present = sites.present_x(data), data.weights > 0
    line = sites.sites_of(x if queries is None else jnp.append(x, queries))
    sums = line.sums(jnp.pad(counted, ((0, len(line.order) - len(x)), (0, 0))))
    place = unpermute(line.runs, line.order)[-len(own) :]
    if queries is None:  # an absent row is a copy of the first that is present
        place = jnp.where(present, place, place[jnp.argmax(present)])
    gaps, left_in = band.gaps(line.x, sums[:, 0] > 0), sites.less(sums[place], own)
    return band.Line(line.x, list(sums.T[:-1]), gaps, place, list(own.T[:-1]), list(left_in.T))
