"""`robust=True`: finds wild y without mistaking a jump or a peak for one.

A row beside a true jump has neighbours that agree with it. A wild row has none.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jkr._data import Data
from jkr._engine.leaving import LeftOut, tuning_labels
from jkr._engine.nearest import nearest

_WITNESSES = 8
_WILD_RESIDUAL = 5.0  # in expected absolute residuals: four standard deviations of normal noise


def witnesses(data: Data, points: Array) -> Array:
    """`(n, 2·_WITNESSES)` nearest other rows, among `points` in the metric of `data`."""
    labels = tuning_labels(data)
    rows = dataclasses.replace(data, X=points)
    return nearest(rows, points, 2 * _WITNESSES, LeftOut(labels, labels.T))


def _range_of(y: Array, index: Array, trusted: Array, trim: int) -> tuple[Array, Array]:
    """The range of y over each row's nearest trusted witnesses, less `trim` at each end."""
    heard = trusted[index] & (index >= 0)
    heard = (heard & (jnp.cumsum(heard, 1) <= _WITNESSES))[..., None]
    low = jnp.sort(jnp.where(heard, y[index], jnp.inf), 1)[:, trim]
    high = -jnp.sort(jnp.where(heard, -y[index], jnp.inf), 1)[:, trim]
    enough = heard.sum(1) > 2 * trim + 1
    return jnp.where(enough, low, y), jnp.where(enough, high, y)


def within_fences(data: Data, index: Array) -> Array:
    """Whether y lies near its witnesses' range. Each round trusts more, as the wild drop out."""
    present = trusted = data.weights > 0
    for trim in (2, 1, 1):
        low, high = _range_of(data.y, index, trusted, trim)
        usual = jnp.nanmedian(jnp.where(present[:, None], high - low, jnp.nan), 0)
        margin = (high - low + usual) * (2 if trim == 2 else 1)
        trusted = present & (
            (data.y >= low - margin) & (data.y <= high + margin) | (margin == 0)
        ).all(1)
    return trusted


def confirmed(data: Data, index: Array, trusted: Array, residuals: Array, sizes: Array) -> Array:
    """The second look, with a fit at hand: a row stays if the fit or its witnesses bear it out."""
    gaps = jnp.abs(data.y[index] - data.y[:, None])[:, :_WITNESSES]
    heard = (trusted[index] & (index >= 0))[:, :_WITNESSES, None]
    support = (heard & (gaps < jnp.abs(residuals)[:, None] / 3)).sum(1)
    explained = jnp.abs(residuals) <= _WILD_RESIDUAL * sizes
    return (data.weights > 0) & (explained | (support >= 2)).all(1)
