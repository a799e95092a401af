"""Strays: the few rows with a wild cell, which are set aside before anything is tuned."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool

from jkr._core.numerics import cond, namespace, stop_gradient
from jkr._core.wild import before_the_gap, evenly_spread, inliers
from jkr._engine.data import Data
from jkr._engine.distances import distances_to

# A high y may be a true peak. Only one whose square would hide all other errors in float32 is wild.
_GAP_IN_Y = 1e4
_RARE = 12  # so few wild cells in a column cannot be fitted on their own


def inlier_rows(data: Data) -> Bool[Array, " n"]:
    """The rows whose distance from a central row, in the data's metric, is not wild."""
    X, metric, present = stop_gradient((data.X, data.metric, data.weights > 0))
    xp, sample = namespace(X), X[evenly_spread(present, 16)]
    among = distances_to(metric, sample, xp.broadcast_to(sample, (len(sample), *sample.shape)))
    medoid = sample[xp.minimum(among, 1e30).sum(1).argmin()]
    return before_the_gap(distances_to(metric, medoid[None], X[None]).T, present)[:, 0]


def are_strays(data: Data, are_inliers: Bool[Array, "n d"]) -> Bool[Array, " n"]:
    """The rows with a rare wild cell; or none, if they would be over a tenth of all."""
    wild = ~are_inliers & (data.weights > 0)[:, None]
    strays = (wild & (wild.sum(0) <= _RARE)).any(1)
    return strays & (strays.sum() <= data.size / 10)


def without_strays(data: Data, are_inliers: Bool[Array, "n d"]) -> Data:
    strays = are_strays(data, are_inliers)
    return cond(strays.any(), lambda: data.reweighted(data.weights * ~strays), lambda: data)


def inliers_of_y(data: Data) -> Array:
    return inliers(data.y, data.weights > 0, _GAP_IN_Y)


def for_tuning(data: Data) -> Data:
    """The cleaned rows, without those that would decide a bandwidth or a constant on their own."""
    data = lax.stop_gradient(data.cleaned())
    return without_strays(data, jnp.hstack([inlier_rows(data)[:, None], inliers_of_y(data)]))
