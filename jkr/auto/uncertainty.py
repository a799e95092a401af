"""Standard errors, intervals and class probabilities, all calibrated on leave-one-out residuals."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from jkr._core.numerics import (
    Array,
    namespace,
    safe_argmin,
    safe_divide,
    safe_sqrt,
    segment_sum,
    sum_last,
    take,
)
from jkr._engine.backend import hot, stage
from jkr._engine.tiles import with_zero_rows
from jkr.auto.aggregation import Answer, window
from jkr.auto.neighborhoods import Nearest
from jkr.auto.prepare import Rows, Sites, validation_part

_WINDOWS = np.array([[12], [63]])
_MOST_SCORES = 8192
# Leaving a row out moves the experts by its own residual, so their spread can look like a perfect
# sign of it. At a new row it is not, and so its coefficient has a cap.
_LARGEST_COEFFICIENTS = (np.inf, np.inf, np.inf, 2.0)
_EVEN_SHARES = np.array(
    [[1], [0.999], [0.99], [0.9], [0.7], [0.5], [0.3], [0.1], [0.03], [0.01], [0]]
)
_POWERS = 2.0 ** np.arange(-0.5, 1.3, 0.125)
_FLOORS = 10.0 ** np.arange(-4.5, -0.4, 0.5)


class Clusters(NamedTuple):
    """Dependence within `groups`."""

    correlation: Float[Array, " k"]  # of two residuals in one group
    counts: Float[Array, " n"]  # the rows at each site


class Uncertainty(NamedTuple):
    """The residual scale s(x), which is the expected absolute residual, and its calibration."""

    residuals: Float[Array, "sites 1+k"]  # each site's rows, and the sum of their |residuals|
    weights: Float[Array, "sites 4"]  # the same rows' Σ1, Σ ln σ², Σw and Σw²σ²
    coefficients: Float[Array, "k 4"]  # of `_features` in s(x)
    scores: Float[Array, "S k"]  # |residual|/s, ascending; inf for an absent row
    levels: Float[Array, "S k"]  # the coverage that each score reaches
    mean_square: Float[Array, " k"]  # of the scores
    clusters: Clusters | None

    def scale(self, nearest: Nearest, answer: Answer) -> Float[Array, "m k"]:
        return sum_last(_features(self.residuals, nearest, answer) * self.coefficients)

    def stderr(self, sites: Sites, nearest: Nearest, answer: Answer, scale: Array) -> Array:
        """Noise through the smoother's weights, and the doubt about which expert to trust."""
        gain = answer.variance * _local_weights(self.weights, nearest)[1]
        # A residual holds the noise of the fit as well as the row's.
        variance = self.mean_square * scale**2 * (gain / (1 + gain))[:, None]
        if self.clusters is not None:
            size = _cluster_size(sites, self.clusters.counts, nearest, answer)
            variance = variance * (1 + self.clusters.correlation * (size - 1)[:, None])
        return safe_sqrt(variance + answer.between_experts)

    def quantile(self, level: Array) -> Float[Array, " k"]:
        """The conformal multiple of s(x); inf if the rows are too few for this level."""
        xp = namespace(level, self.scores)
        return xp.where(self.levels >= level, self.scores, np.inf).min(0)


@stage
def fit(all_rows: Rows, nearest: Nearest, answer: Answer) -> Uncertainty:
    """`answer` is at the validation rows, each held out."""
    xp, rows, n = namespace(answer.mean), validation_part(all_rows), len(answer.mean)
    residuals, counted, site = (
        xp.nan_to_num(rows.held_out.y - answer.mean),
        rows.counted,
        rows.held_out.site,
    )

    # Each residual is put on the scale of a row whose weight is typical of its neighbourhood.
    w = xp.where(counted > 0, rows.precision, 1).clip(1e-20)
    variances = _row_variances(residuals, answer.variance, w, counted)
    moments = xp.stack([0 * w + 1, xp.log(variances), w, w * variances * w], 1)
    weights = segment_sum(counted[:, None] * moments, site, n)
    typical, factor = _local_weights(weights, nearest)
    gain = answer.variance * factor
    sizes = abs(residuals) * safe_sqrt((1 + gain) / (variances / typical + gain))[:, None]

    own = counted[:, None] * xp.hstack([0 * sizes[:, :1] + 1, sizes])
    table = segment_sum(own, site, n)
    first = (nearest, answer, site[:, None], own, sizes, residuals, counted, rows.evidence)
    nearest, answer, homes, own, sizes, first_residuals, counted, evidence = jax.tree.map(
        lambda field: field[:_MOST_SCORES], first
    )
    features = _features(table, nearest, answer, (homes, own))
    coefficients = _fit_scale(*with_zero_rows((features, sizes, counted)))
    scale = sum_last(features * coefficients)
    squares = xp.minimum(safe_divide(sizes, scale), 8) ** 2
    return Uncertainty(
        table,
        weights,
        coefficients,
        *_conformal(safe_divide(abs(first_residuals), scale), evidence),
        safe_divide(counted @ squares, counted.sum()),
        None if rows.groups is None else _clusters(residuals, all_rows),
    )


def _features(
    table: Array, nearest: Nearest, answer: Answer, own: tuple[Array, Array] | None = None
) -> Float[Array, "m k 4"]:
    """The mean |residual| close by, farther out and overall; and the experts' spread."""
    xp, overall = namespace(table), sum_last(table.T)
    overall = safe_divide(overall[1:], overall[0])
    around = window(nearest.validated[:, None], nearest.distances[:, None], _WINDOWS)
    sums = around.total(table) if own is None else around.total_without_own(table, *own)
    means = (sums[..., 1:] + 0.01 * overall) / (sums[..., :1] + 0.01)
    spread = safe_sqrt(answer.between_experts)
    return xp.stack([means[:, 0], means[:, 1], xp.broadcast_to(overall, spread.shape), spread], 2)


@hot
def _fit_scale(features: Array, sizes: Array, weights: Array) -> Float[Array, "k 4"]:
    """Multiplicative steps on the Laplace likelihood, which keep the coefficients positive."""

    def step(_: int, coefficients: Array) -> Array:
        inverse = safe_divide(1, (features * coefficients).sum(2))
        pull, push = (
            jnp.einsum("n,nk,nkf->kf", weights, each, features)
            for each in (sizes * inverse**2, inverse)
        )
        return jnp.minimum(
            coefficients * safe_divide(pull, push, 1), jnp.array(_LARGEST_COEFFICIENTS)
        )

    return lax.fori_loop(0, 100, step, jnp.full(features.shape[1:], 0.25))


def _conformal(scores: Array, evidence: Array) -> tuple[Array, Array]:
    xp = namespace(scores)
    scores = xp.where(evidence[:, None] > 0, scores, np.inf)
    order = xp.argsort(scores, 0)
    ranks = evidence[order].cumsum(0)
    return xp.take_along_axis(scores, order, 0), ranks / (ranks[-1] + 1)


def _row_variances(residuals: Array, gains: Array, w: Array, counted: Array) -> Array:
    """Each row's σ² ∝ (1 − t)/w + t, with the t that makes the residuals likeliest.

    It is 0 for inverse variances, 1 for survey weights, and between them if the fit has a bias.
    """
    xp, even = namespace(w), _EVEN_SHARES.astype(w.dtype)
    variances = (1 - even) / w + even
    of_fit = safe_divide((w * variances * w) @ counted, w @ counted)[:, None] * gains
    sd, shares = safe_sqrt(variances + of_fit), safe_divide(counted, counted.sum())
    scale = (shares / sd) @ abs(residuals) + 1e-30
    laplace_loss = xp.log(scale).mean(1) + xp.log(sd) @ shares
    return variances[safe_argmin(laplace_loss)]


def _local_weights(table: Array, nearest: Nearest) -> tuple[Array, Array]:
    """The typical σ² around each query, and what turns Σℓ²/w into Σℓ²σ² over that σ²."""
    xp = namespace(table)
    sums = window(nearest.validated[:, None], nearest.distances[:, None]).total(table)[:, 0]
    count, logs, weight, squares = xp.where(sums[:, :1] > 0, sums, sum_last(table.T)).T
    typical = xp.exp(safe_divide(logs, count))
    return typical, safe_divide(squares, weight, 1) / typical


def _clusters(residuals: Array, all_rows: Rows) -> Clusters:
    rows, n = validation_part(all_rows), len(all_rows.evidence)
    present = (rows.counted > 0).astype(residuals.dtype)
    residuals = residuals * present[:, None]
    sums, counts = (segment_sum(each, rows.groups, n) for each in (residuals, present))
    squares = (residuals**2).sum(0)
    covariance = safe_divide((sums**2).sum(0) - squares, (counts * (counts - 1)).sum())
    correlation = safe_divide(covariance * counts.sum(), squares).clip(0, 1)
    return Clusters(correlation, segment_sum(all_rows.counted, all_rows.held_out.site, n))


def _cluster_size(sites: Sites, counts: Array, nearest: Nearest, answer: Answer) -> Array:
    """How many rows of its own group a row behind each answer has beside it, itself included."""
    counts, labels = (
        take(counts, nearest.sites) * (nearest.sites >= 0),
        take(sites.labels, nearest.sites),
    )
    counts = counts * (counts.cumsum(1) - counts < safe_divide(1, answer.variance)[:, None] + 1e-3)
    together = (labels[:, :, None] == labels[:, None]).astype(counts.dtype)
    pairs = sum_last((together @ counts[..., None])[..., 0] * counts)
    return safe_divide(pairs, sum_last(counts)).clip(1)


def calibrated(probabilities: Array, power: Array, floor: Array) -> Array:
    """p ∝ (p + ε)^γ, which is never 0."""
    lifted = (probabilities.clip(0) + floor / probabilities.shape[-1]) ** power
    return lifted / lifted.sum(-1, keepdims=True)


def calibration(rows: Rows, answer: Answer, class_shares: Array) -> Float[Array, " 2"]:
    """The (γ, ε) with the least log loss."""
    first = jax.tree.map(lambda field: field[:_MOST_SCORES], (rows, answer.mean))
    (rows, mean), xp = first, namespace(answer.mean)
    probabilities, truth = xp.nan_to_num(mean + class_shares), rows.held_out.y + class_shares
    return _least_log_loss(*with_zero_rows((probabilities, truth, rows.precision * rows.evidence)))


@hot
def _least_log_loss(probabilities: Array, truth: Array, weights: Array) -> Array:
    # One imagined row of no known class keeps a flawless fit from claiming certainty.
    doubted = truth + 1 / (truth.shape[1] * weights.sum())

    def log_loss(trial: Array) -> Array:
        prior = 4 * jnp.log(trial[0]) ** 2  # holds γ at 1 where the rows say little
        return prior - weights @ (doubted * jnp.log(calibrated(probabilities, *trial))).sum(1)

    trials = jnp.stack(
        jnp.meshgrid(_POWERS.astype(truth.dtype), _FLOORS.astype(truth.dtype)), -1
    ).reshape(-1, 2)
    return trials[jnp.argmin(lax.map(log_loss, trials))]
