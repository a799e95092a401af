"""Global kernel ridge on a few landmark sites: the candidates for what is smooth everywhere."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkr._jax import ratio, root
from jkr.auto.candidates import Candidates, onto_simplex
from jkr.auto.sites import Probe, Sites

_WIDTHS = (0.5, 1.0, 2.0)  # of the three views, in multiples of their spread
_ROUGH = (False, False, True)  # Gaussian, or Laplace
VIEWS = len(_WIDTHS)
_MOST_SITES = 16384
_PENALTIES = 10.0 ** np.arange(-5, 2.1, 0.5)
_SHARPENINGS = 2.0 ** np.arange(0, 3.1, 0.5)


class Ridge(NamedTuple):
    """A kernel ridge, in the eigenvectors of its features. Several stack on a first axis."""

    width: Array
    rough: Array
    anchors: Array  # (L, d), over the width
    basis: Array  # (L, L), from kernel values to orthogonal features
    values: Array  # (L,), their squared norms
    penalty: Array  # λ
    coefficients: Array  # (L, k)
    sharpening: Array


def fit(views: Array, sites: Sites, shares: Array | None) -> Ridge:
    """A ridge for each of the `(V, n, d)` centred views of the sites, at a multiple of its spread.

    Least squares makes timid class probabilities, so for classes, whose overall `shares` are given,
    leave-one-out also picks a factor that sharpens them.
    """
    y, weights = sites.y[:_MOST_SITES], sites.weights[:_MOST_SITES]
    count = min(512, 32 * views.shape[2] ** 2)
    real = weights[:count] > 0

    def fit_one(view: tuple[Array, Array, Array]) -> Ridge:
        rough = view[2]
        size = jnp.abs(view[0]).max()
        width = view[1] * size * root(weights @ (ratio(view[0], size) ** 2).sum(1) / weights.sum())
        points = ratio(view[0], width)
        anchors = points[:count]
        jitter = jnp.diag(1e-6 * (real.sum() + 10) + ~real)
        factor = jnp.linalg.cholesky(
            _kernel(anchors, anchors, rough) * (real[:, None] & real) + jitter
        )
        whiten = jax.scipy.linalg.solve_triangular(factor, jnp.diag(1.0 * real), lower=True)
        whiten = jnp.nan_to_num(
            whiten, posinf=0, neginf=0
        )  # a failed ridge is only a poor candidate
        features = whiten @ _kernel(anchors, points, rough)
        values, vectors = jnp.linalg.eigh((features * weights) @ features.T)
        values, features = jnp.maximum(values, 0), vectors.T @ features
        projected = features @ (weights[:, None] * y)
        penalties = _PENALTIES + 2e-7 * values[-1]
        shrinks = 1 / (values + penalties[:, None])
        leverages = weights * (shrinks @ features**2)
        fitted = jnp.einsum("gkl,ln->gkn", shrinks[:, None] * projected.T, features)
        guesses = _left_out(fitted, leverages[:, None], y.T)
        best = jnp.nanargmin(((guesses - y.T) ** 2).sum(1) @ weights)
        sharpening = jnp.ones(())
        if shares is not None:
            trials = onto_simplex(shares + _SHARPENINGS[:, None, None] * guesses[best].T) - shares
            sharpening = jnp.asarray(_SHARPENINGS)[jnp.argmin(((trials - y) ** 2).sum(2) @ weights)]
        coefficients = shrinks[best][:, None] * projected
        return Ridge(
            width,
            rough,
            anchors,
            whiten.T @ vectors,
            values,
            penalties[best],
            coefficients,
            sharpening,
        )

    return lax.map(fit_one, (views[:, :_MOST_SITES], jnp.array(_WIDTHS), jnp.array(_ROUGH)))


def predict(ridges: Ridge, views: Array, probes: Probe) -> Candidates:
    """`(m, V, …)` candidates at `(V, m, d)` points, with each probe's rows taken out."""

    def one(ridge: Ridge, points: Array) -> Candidates:
        features = _kernel(ratio(points, ridge.width), ridge.anchors, ridge.rough) @ ridge.basis
        shrink = 1 / (ridge.values + ridge.penalty)
        leverage, variance = (features**2 @ jnp.stack([shrink, ridge.values * shrink**2], 1)).T
        own = leverage * probes.taken * (probes.site < _MOST_SITES)
        mean = ridge.sharpening * _left_out(features @ ridge.coefficients, own[:, None], probes.y)
        return Candidates(mean, variance, jnp.full(len(points), ridge.width))

    return jax.vmap(one, out_axes=1)(ridges, views)


def _left_out(fitted: Array, leverage: Array, y: Array) -> Array:
    """The fit without a row. Near leverage 1 only rounding is left, and the mean stands in."""
    return ratio(fitted - leverage * y, jnp.where(leverage < 0.998, 1 - leverage, 0))


def _kernel(left: Array, right: Array, rough: Array) -> Array:
    squares = (left**2).sum(1)[:, None] + (right**2).sum(1) - 2 * left @ right.T
    squares = jnp.maximum(squares, 0)
    # The rounded tip keeps the error of `squares` from growing under the root.
    return jnp.exp(-jnp.minimum(jnp.where(rough, jnp.sqrt(squares + 1e-4), squares / 2), 40))
