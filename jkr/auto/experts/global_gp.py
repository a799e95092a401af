"""Global Gaussian processes by Nyström's method: the experts for what is smooth everywhere.

Two have Gaussian kernels in the learned metric. The third has a Laplace kernel on the standardised
columns, in case the metric overfits.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jkr._core.numerics import (
    Array,
    namespace,
    safe_argmin,
    safe_divide,
    safe_sqrt,
    stop_gradient,
    whitening,
)
from jkr._dependence import long_run_factor
from jkr._engine.backend import map_each, stage
from jkr.auto.experts import Estimates, onto_simplex
from jkr.auto.neighborhoods import Neighborhood
from jkr.auto.prepare import HeldOut, Sites
from jkr.metrics import Embedded

_WIDTHS = (0.5, 1.0, 2.0)  # in multiples of the points' spread
_IS_LAPLACE = (False, False, True)
_MOST_SITES = 16384
_PENALTIES = 10.0 ** np.arange(-5, 2.1, 0.5)
_SHARPENINGS = 2.0 ** np.arange(0, 3.1, 0.5)


class GlobalGP(NamedTuple):
    """A kernel ridge, in the eigenvectors of its features. The three stack on a first axis."""

    centre: Float[Array, " d"]
    width: Float[Array, ""]
    is_laplace: Bool[Array, ""]
    landmarks: Float[Array, "L d"]  # centred, and over the width
    basis: Float[Array, "L L"]  # from kernel values to orthogonal features
    eigenvalues: Float[Array, " L"]
    penalty: Float[Array, ""]  # λ
    coefficients: Float[Array, "L k"]
    sharpening: Float[Array, ""]


def inputs(metric: Embedded, points: Array, standard: Array) -> Float[Array, "3 m d"]:
    """Each expert's coordinates, from the points after the learned map and before it."""
    return metric.embed(namespace(points).stack([points, points, standard]))


@stage
def fit(
    points: Float[Array, "3 n d"], sites: Sites, class_shares: Array | None, correlation: Array
) -> GlobalGP:
    """Leave-one-out picks λ; and for classes, whose least squares are timid, a sharpening."""
    xp, y, weights = namespace(points), sites.y[:_MOST_SITES], sites.weights[:_MOST_SITES]
    count = min(512, 32 * points.shape[2] ** 2)
    present = weights[:count] > 0

    def fit_one(each: tuple[Array, Array, Array]) -> GlobalGP:
        points, factor, is_laplace = each
        centre = weights @ points / weights.sum()
        size = abs(points - centre).max()
        squares = (safe_divide(points - centre, size) ** 2).sum(1)
        width = factor * size * safe_sqrt(weights @ squares / weights.sum())
        points = safe_divide(points - centre, width)
        cross = _kernel(points[:count], points, is_laplace)
        gram = cross[:, :count] * (present[:, None] & present)
        whiten = whitening(gram + xp.diag(1e-6 * (present.sum() + 10) + ~present)) * present
        features = whiten.astype(y.dtype) @ cross
        eigenvalues, vectors = xp.linalg.eigh((features * weights) @ features.T)
        eigenvalues, features = eigenvalues.clip(0), vectors.T @ features

        projected = features @ (weights[:, None] * y)
        penalties = _PENALTIES.astype(y.dtype) + 2e-7 * eigenvalues[-1]
        shrinks = 1 / (eigenvalues + penalties[:, None])
        leverages = weights * (shrinks @ features**2)
        fitted = (shrinks[:, None] * projected.T).reshape(-1, len(features)) @ features
        guesses = _left_out(fitted.reshape(len(shrinks), *y.T.shape), leverages[:, None], y.T)
        # Under dependent noise, a held-out row's neighbours give some of its noise away.
        optimism = 2 * (long_run_factor(correlation) - 1) * leverages.sum(1) / (weights > 0).sum()
        best = safe_argmin(((guesses - y.T) ** 2).sum(1) @ weights * xp.exp(optimism.clip(0, 20)))
        return GlobalGP(
            centre=centre,
            width=width,
            is_laplace=is_laplace,
            landmarks=points[:count],
            basis=whiten.T.astype(y.dtype) @ vectors,
            eigenvalues=eigenvalues,
            penalty=penalties[best],
            coefficients=shrinks[best][:, None] * projected,
            sharpening=_sharpening(guesses[best].T, y, weights, class_shares),
        )

    kinds = np.array(_WIDTHS, y.dtype), np.array(_IS_LAPLACE)
    return map_each(fit_one, (points[:, :_MOST_SITES], *kinds))


def _sharpening(guesses: Array, y: Array, weights: Array, class_shares: Array | None) -> Array:
    xp = namespace(guesses)
    if class_shares is None:
        return xp.ones((), y.dtype)
    factors = xp.asarray(_SHARPENINGS, y.dtype)
    trials = onto_simplex(class_shares + factors[:, None, None] * guesses) - class_shares
    return factors[safe_argmin(((trials - y) ** 2).sum(2) @ weights)]


def predict(
    gp: GlobalGP, points: Float[Array, "3 m d"], held_out: HeldOut, near: Neighborhood
) -> Estimates:
    """A held-out row is taken out by its leverage."""
    xp = namespace(points)
    points = safe_divide(points - gp.centre[:, None], gp.width[:, None, None])
    features = _kernel(points, gp.landmarks, gp.is_laplace[:, None, None]) @ gp.basis
    shrink = 1 / (gp.eigenvalues + gp.penalty[:, None])
    sums = features**2 @ xp.stack([shrink, gp.eigenvalues * shrink**2], 2)
    leverage = sums[..., :1] * (held_out.weight * (held_out.site < _MOST_SITES))[:, None]
    mean = gp.sharpening[:, None, None] * _left_out(
        features @ gp.coefficients, leverage, held_out.y
    )
    variance = sums[..., 1].T
    return Estimates(mean.swapaxes(0, 1), variance, _radius(variance, near, points.shape[2]))


def _radius(variance: Float[Array, "m C"], near: Neighborhood, d: int) -> Float[Array, "m C"]:
    """A fit can be far narrower than its kernel. Its bandwidth holds its effective rows."""
    xp, needed, weights = namespace(variance), 1.2 * safe_divide(1, variance), near.weights
    held = weights @ np.tri(weights.shape[1], dtype=weights.dtype).T
    steps = xp.diff(near.distances, prepend=0).clip(0).astype(weights.dtype)
    # Each neighbour widens the radius by its step, or by the part of it that is still needed.
    parts = safe_divide(needed[..., None] - (held - weights)[:, None], weights[:, None]).clip(0, 1)
    parts = xp.where(np.arange(weights.shape[1]) == 0, 1, parts)
    beyond = xp.maximum(safe_divide(needed, held[:, -1:]), 1) ** (1 / d)
    return stop_gradient((parts @ steps[..., None])[..., 0] * beyond)


def _left_out(fitted: Array, leverage: Array, y: Array) -> Array:
    """The fit without a row. Near leverage 1 only rounding is left, and the mean stands in."""
    xp = namespace(fitted)
    return safe_divide(fitted - leverage * y, xp.where(leverage < 0.998, 1 - leverage, 0))


def _kernel(left: Array, right: Array, is_laplace: Any) -> Array:
    xp, norms = namespace(left), ((left**2).sum(-1)[..., None], (right**2).sum(-1)[..., None, :])
    squares = xp.maximum(norms[0] + norms[1] - 2 * left @ right.swapaxes(-1, -2), 0)
    # The rounded tip keeps the error of `squares` from growing under the root.
    return xp.exp(-xp.minimum(xp.where(is_laplace, xp.sqrt(squares + 1e-4), squares / 2), 40))
