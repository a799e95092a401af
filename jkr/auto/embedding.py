"""The coordinates in which the global GP measures distance: a few blocks for each column.

A number gives a *smooth* block, 4·asinh(z/4), and a block of *bins*, a thermometer code whose
squared distance is about the distance in ranks, which is what trees see. A category, a column of
two values and the gaps of a column give a block of *indicators*. Each block has a variance of 1.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jkr._core.numerics import Array, namespace, safe_divide, safe_sqrt, take
from jkr._core.wild import mean_and_sd
from jkr._engine.segments import segment_sum
from jkr._engine.stages import stage
from jkr.metrics import Metric

KINDS = SMOOTH, BINS, INDICATORS = range(3)
_SAMPLE = 4096  # of the sites, which set the bins and the scales
_RAREST = 0.15  # the variance at which a block of indicators counts, if it has less


class Layout(NamedTuple):
    """How the columns of the points came from the user's."""

    owners: Int[Array, " d"]  # the same for all the indicators of one of the user's columns
    numbers: Int[Array, " b"]  # the columns that are not indicators


class Embedding(NamedTuple):
    metric: Metric | None  # a given one, whose own coordinates are the only block
    binned: Int[Array, " b"] | None  # None for no column, since orbax stores no empty array
    edges: Float[Array, "b bins+1"] | None
    centre: Float[Array, " F"]
    scale: Float[Array, " F"]
    columns: Int[Array, " F"]  # of the points, behind each coordinate
    blocks: Int[Array, " F"]  # 3·owner + kind

    @property
    def owners(self) -> Int[Array, " F"]:
        return self.blocks // len(KINDS)

    def __call__(self, points: Float[Array, "m d"]) -> Float[Array, "m F"]:
        return (_unscaled(self.metric, self.binned, self.edges, points) - self.centre) * self.scale


def _unscaled(metric: Metric | None, binned: Any, edges: Any, points: Array) -> Array:
    if metric is not None:
        return metric.coordinates(points)
    xp = namespace(points, edges)
    smooth = 4 * xp.arcsinh(points / 4)
    if binned is None:
        return smooth
    inverse_widths = safe_divide(1, edges[:, 1:] - edges[:, :-1])
    bins = ((take(points.T, binned).T[..., None] - edges[:, :-1]) * inverse_widths).clip(0, 1)
    return xp.hstack([smooth, bins.reshape(len(points), inverse_widths.size)])


@stage
def of_metric(metric: Metric, points: Array, present: Bool[Array, " n"]) -> Embedding:
    xp = namespace(points)
    centre, sd = mean_and_sd(metric.coordinates(points[:_SAMPLE]), 1.0 * present[:_SAMPLE, None])
    size = sd.max() * safe_sqrt((safe_divide(sd, sd.max()) ** 2).sum())
    zeros, scale = xp.zeros(len(sd), np.int32), 0 * sd + safe_divide(1, size)
    return Embedding(metric, None, None, centre, scale, zeros, zeros)


@stage
def of_columns(layout: Layout, points: Float[Array, "n d"], present: Array) -> Embedding:
    """`points` are standardised. The more numbers there are, the fewer bins each gets."""
    xp, d, b = namespace(points), points.shape[1], len(layout.numbers)
    points, present = points[:_SAMPLE], present[:_SAMPLE, None]
    binned = layout.numbers[: b if b <= 256 else 0]
    numbers = take(points.T, binned).T
    edges = _edges(numbers, present, 16 if b <= 16 else 8 if b <= 40 else 4)
    values = _unscaled(None, binned, edges, points)
    centre, sd = mean_and_sd(values, 1.0 * present)

    # Within a block, an indicator steps by 1, and a bin by the root of its share of the rows.
    smooth = values[:, :d]
    low, high = xp.where(present, smooth, np.inf).min(0), xp.where(present, smooth, -np.inf).max(0)
    is_binary = ((smooth == low) | (smooth == high) | ~present).all(0)
    ranks = (xp.sign(edges - numbers[..., None]) * present[..., None]).sum(0) / (2 * present.sum())
    is_bin = (xp.diff(edges) > 0) & ~is_binary[binned, None]
    shares = (xp.diff(ranks) + safe_divide(0.3, is_bin.sum(1, keepdims=True))) * is_bin
    steps = xp.concatenate([safe_divide(1, high - low), xp.sqrt(shares).ravel()])

    columns = xp.concatenate([xp.arange(d), binned.repeat(shares.shape[1])])
    kinds = xp.concatenate([xp.where(is_binary, INDICATORS, SMOOTH), np.full(shares.size, BINS)])
    blocks = len(KINDS) * take(layout.owners, columns) + kinds
    variances = segment_sum((sd * steps) ** 2, blocks, len(KINDS) * d)[blocks]
    variances = xp.where(kinds == INDICATORS, xp.maximum(variances, _RAREST), variances)
    scale = safe_divide(steps, xp.sqrt(variances))
    found = Embedding(None, binned, edges, centre, scale, columns, blocks)
    return found if len(binned) else found._replace(binned=None, edges=None)


def _edges(values: Float[Array, "n b"], present: Array, count: int) -> Float[Array, "b edges"]:
    """At `count` quantiles of the rows, and half as many of the distinct values."""
    xp = namespace(values)
    ordered = xp.sort(xp.where(present, values, np.inf), 0)
    is_new = xp.vstack([ordered[:1] == ordered[:1], ordered[1:] > ordered[:-1]])
    distinct = xp.sort(xp.where(is_new, ordered, np.inf), 0)

    def quantiles(ordered: Array, parts: int) -> Array:
        last = ((ordered < np.inf).sum(0) - 1).clip(0)
        places = (2 * np.arange(parts + 1)[:, None] * last + parts) // (2 * parts)
        return xp.take_along_axis(ordered, places, 0)

    return xp.sort(
        xp.vstack([quantiles(ordered, count), quantiles(distinct, count // 2)[1:-1]]), 0
    ).T
