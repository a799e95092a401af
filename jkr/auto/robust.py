"""`robust=True`: finds wild y without mistaking a jump or a peak for one.

A row beside a true jump has neighbours that agree with it. A wild row has none.
"""

import dataclasses

import numpy as np
from jaxtyping import Bool, Int

from jkr._core.numerics import Array, namespace
from jkr._engine.data import Data
from jkr._engine.leave_out import LeftOut, tuning_labels
from jkr._engine.nearest import nearest

_NEIGHBORS = 8
_WILD_RESIDUAL = 5.0  # in expected absolute residuals: four standard deviations of normal noise


def neighbors(data: Data, points: Array) -> Int[Array, "n 16"]:
    """The nearest other rows, among `points` in the metric of `data`. Half may prove wild."""
    labels = tuning_labels(data)
    rows = dataclasses.replace(data, X=points)
    return nearest(rows, points, 2 * _NEIGHBORS, LeftOut(labels, labels.T))


def within_fences(data: Data, index: Array) -> Bool[Array, " n"]:
    """Whether y lies near its neighbours' range. Each round trusts more, as the wild drop out."""
    xp = namespace(data.y)
    present = trusted = data.weights > 0
    for trim in (2, 1, 1):
        low, high = _range_of(data.y, index, trusted, trim)
        usual = xp.nanmedian(xp.where(present[:, None], high - low, np.nan), 0)
        margin = (high - low + usual) * (2 if trim == 2 else 1)
        inside = (data.y >= low - margin) & (data.y <= high + margin)
        trusted = present & (inside | (margin == 0)).all(1)
    return trusted


def _range_of(y: Array, index: Array, trusted: Array, trim: int) -> tuple[Array, Array]:
    """The range of y over each row's nearest trusted neighbours, less `trim` at each end."""
    xp, counts = namespace(y), trusted[index] & (index >= 0)
    counts = (counts & (counts.cumsum(1) <= _NEIGHBORS))[..., None]
    low = xp.sort(xp.where(counts, y[index], np.inf), 1)[:, trim]
    high = -xp.sort(xp.where(counts, -y[index], np.inf), 1)[:, trim]
    enough = counts.sum(1) > 2 * trim + 1
    return xp.where(enough, low, y), xp.where(enough, high, y)


def confirmed(data: Data, index: Array, trusted: Array, residuals: Array, scales: Array) -> Array:
    """The second look, with a fit at hand: a row stays if the fit or its neighbours bear it out."""
    gaps = abs(data.y[index] - data.y[:, None])[:, :_NEIGHBORS]
    counts = (trusted[index] & (index >= 0))[:, :_NEIGHBORS, None]
    support = (counts & (gaps < abs(residuals)[:, None] / 3)).sum(1)
    explained = abs(residuals) <= _WILD_RESIDUAL * scales
    return (data.weights > 0) & (explained | (support >= 2)).all(1)
