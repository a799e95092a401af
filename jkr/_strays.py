"""Strays: the few rows with a wild cell, which are set aside before anything is tuned."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkr._data import Data
from jkr._wild import before_the_gap, evenly_spread, inliers

# A high y may be a true peak. Only one whose square would hide all other errors in float32 is wild.
_GAP_IN_Y = 1e4
_RARE = 12  # so few wild cells in a column cannot be fitted on their own


def inlier_rows(data: Data) -> Array:
    """`(n,)`: the rows whose distance from a central row, in the data's metric, is not wild."""
    X, metric, present = lax.stop_gradient((data.X, data.metric, data.weights > 0))
    sample = X[evenly_spread(present, 16)]
    to_each = jax.vmap(metric.distance, (None, 0))
    among = jax.vmap(to_each, (0, None))(sample, sample)
    medoid = sample[jnp.argmin(jnp.minimum(among, 1e30).sum(1))]
    return before_the_gap(to_each(medoid, X)[:, None], present)[:, 0]


def without_strays(data: Data, are_inliers: Array) -> Data:
    """Makes the rows with a rare wild cell absent, unless that would cost over a tenth of them."""
    wild = ~are_inliers & (data.weights > 0)[:, None]
    strays = (wild & (wild.sum(0) <= _RARE)).any(1)
    weights = jnp.where(strays & (strays.sum() <= data.size / 10), 0, data.weights)
    return dataclasses.replace(
        dataclasses.replace(data, weights=weights).cleaned(), valid=data.valid
    )


def inliers_of_y(data: Data) -> Array:
    return inliers(data.y, data.weights > 0, _GAP_IN_Y)


def for_tuning(data: Data) -> Data:
    """The cleaned rows, without those that would decide a bandwidth or a constant on their own."""
    data = lax.stop_gradient(data.cleaned())
    return without_strays(data, jnp.hstack([inlier_rows(data)[:, None], inliers_of_y(data)]))
