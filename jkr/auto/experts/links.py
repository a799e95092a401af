"""From the global GP's mean to that of y.

It may fit a logarithm of a long-tailed y, since noise and effects often multiply. It fits classes
by least squares, which are timid, and a softmax makes probabilities of them.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jkr._core.numerics import Array, namespace, safe_argmin, safe_divide
from jkr._core.wild import mean_and_sd
from jkr._engine.batching import map_each

_CURVATURES = np.array([0, 1 / 3, 1, 3, 10, -1 / 3, -1, -3, -10])  # per standard deviation
_SHARES = np.linspace(1, 0, 5)
_SLOPES = 2.0 ** np.arange(1, 5.6, 0.25)
_SOFTMAX_ROWS = 4096


class Warp(NamedTuple):
    """g(y) = ln(1 + κ(y − edge))/κ, standardised. Several stack on a last axis."""

    curvature: Array  # κ; at 0, g is a line
    edge: Array  # the least y; or for a negative κ, the greatest
    mean: Array
    sd: Array

    def __call__(self, y: Array) -> Array:
        bent = safe_divide(self._logarithm(y), self.curvature, y - self.edge)
        return safe_divide(bent - self.mean, self.sd)

    def log_slope(self, y: Array) -> Array:
        return -self._logarithm(y) - namespace(y).log(self.sd + 1e-30)

    def _logarithm(self, y: Array) -> Array:
        return namespace(y, self.edge).log1p((self.curvature * (y - self.edge)).clip(0))


def warps(y: Float[Array, "n 1"], weights: Float[Array, " n"]) -> Warp:
    xp, present = namespace(y), weights[:, None] > 0
    least, most = xp.where(present, y, np.inf).min(), xp.where(present, y, -np.inf).max()
    curvatures = xp.asarray(_CURVATURES, y.dtype)
    raw = Warp(
        curvatures, xp.where(curvatures < 0, most, least), 0 * curvatures, 0 * curvatures + 1
    )
    mean, sd = (each.astype(y.dtype) for each in mean_and_sd(raw(y), weights[:, None]))
    return raw._replace(mean=mean, sd=sd)


class Unwarping(NamedTuple):
    """The mean of y, from the GP's means of g(y) and of y itself."""

    warp: Warp
    highest: Array  # the largest logarithm among the rows, past which exp() is not trusted
    smearing: Array  # Duan's factor, by which a mean exceeds a geometric mean
    share: Array  # of the result that comes from g(y)

    def __call__(self, means: Float[Array, "m 2"]) -> Float[Array, "m 1"]:
        (curvature, edge, *_), plain = self.warp, means[:, 1:]
        unwarped = edge + safe_divide(self.smearing * self._growth(means) - 1, curvature)
        return plain + self.share * (curvature != 0) * (unwarped - plain)

    def _growth(self, means: Array) -> Array:
        xp, (curvature, _, mean, sd) = namespace(means), self.warp
        logarithm = curvature * (mean + sd * means[:, :1])
        return xp.exp(xp.minimum(logarithm, self.highest)) * (
            1 + (logarithm - self.highest).clip(0)
        )


def unwarping(
    warp: Warp, held_out: Float[Array, "n 2"], y: Float[Array, "n 1"], weights: Array
) -> Unwarping:
    """The one with no bias on the held-out rows, and with their least squared error."""
    xp, one = namespace(y), 0 * warp.sd + 1
    growth = xp.where(weights[:, None] > 0, 1 + warp.curvature * (y - warp.edge), 1)
    found = Unwarping(warp, xp.log(growth.max()), one, one)
    smearing = safe_divide(weights @ growth, weights @ found._growth(held_out))[0]
    shares = xp.asarray(_SHARES, y.dtype)
    trials = found._replace(smearing=smearing, share=shares)(held_out)
    return found._replace(smearing=smearing, share=shares[safe_argmin(weights @ (trials - y) ** 2)])


class Softmax(NamedTuple):
    """p ∝ exp(slope·mean + intercepts). Like one-hot y, it is centred on the class shares."""

    slope: Array
    intercepts: Float[Array, " k"]
    class_shares: Float[Array, " k"]

    def __call__(self, means: Float[Array, "m k"]) -> Float[Array, "m k"]:
        return self.probabilities(means) - self.class_shares

    def probabilities(self, means: Array) -> Array:
        logits = self.slope * means + self.intercepts
        odds = namespace(logits).exp((logits - logits.max(1, keepdims=True)).clip(-40))
        return odds / odds.sum(1, keepdims=True)


def softmax(held_out: Array, y: Array, weights: Array, class_shares: Array) -> Softmax:
    """The slope with the least log loss, at intercepts that keep the share of each class."""
    xp, first = namespace(y), slice(_SOFTMAX_ROWS)
    held_out, weights = held_out[first], weights[first]
    # One imagined row of no known class keeps a flawless fit from claiming certainty.
    truth = y[first] + class_shares + safe_divide(1 / y.shape[1], weights.sum())

    def at_slope(slope: Array) -> tuple[Softmax, Array]:
        link = Softmax(slope, xp.log(weights @ truth + 1e-20), class_shares)
        for _ in range(8):
            ratios = safe_divide(weights @ truth, weights @ link.probabilities(held_out), 1)
            link = link._replace(intercepts=link.intercepts + xp.log(ratios.clip(1e-3, 1e3)))
        return link, -weights @ (truth * xp.log(link.probabilities(held_out))).sum(1)

    trials, losses = map_each(at_slope, xp.asarray(_SLOPES, y.dtype))
    return jax.tree.map(lambda field: field[safe_argmin(losses)], trials)
