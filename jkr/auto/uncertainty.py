"""The noise, standard errors and class probabilities, all calibrated on leave-one-out residuals."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from jkr import _dependence as dependence
from jkr._core.numerics import Array, namespace, safe_argmin, safe_divide, safe_sqrt, sum_last, take
from jkr._engine.batching import map_each
from jkr._engine.segments import segment_sum
from jkr._engine.stages import hot, stage
from jkr._engine.tiles import with_zero_rows
from jkr.auto import pools, quantiles
from jkr.auto.aggregation import Answer, window
from jkr.auto.neighborhoods import Index, Nearest
from jkr.auto.prepare import Rows, Sites, Target, validation_part

_WINDOWS = np.array([[1], [12], [63]])
_ENOUGH_ROWS = 24.0  # at the nearest site, for it to tell its own spread
_MOST_SCORES = 8192
_CENSORED = 0.5  # in multiples of s(x)
# Leaving a row out moves the experts by its own residual, so their spread can look like a perfect
# sign of it. At a new row it is not, and so its coefficient has a cap.
_LARGEST_COEFFICIENTS = (np.inf, np.inf, np.inf, np.inf, 2.0)
_EVEN_SHARES = np.array(
    [[1], [0.999], [0.99], [0.9], [0.7], [0.5], [0.3], [0.1], [0.03], [0.01], [0]]
)
_POWERS = 2.0 ** np.arange(-0.5, 1.3, 0.125)
_FLOORS = 10.0 ** np.arange(-4.5, -0.4, 0.5)


class Clusters(NamedTuple):
    """Dependence within `groups`."""

    correlation: Float[Array, " k"]  # of two residuals in one group
    counts: Float[Array, " n"]  # the rows at each site


class Noise(NamedTuple):
    """What is known of a new row's residual at each query."""

    scale: Float[Array, "m k"]  # s(x), its expected absolute value
    typical: Float[Array, " m"]  # the σ² that the weights of the rows around imply
    gain: Float[Array, " m"]  # the fit's variance, over that σ²


class Uncertainty(NamedTuple):
    """The residual scale s(x), and its calibration."""

    residuals: Float[Array, "sites 1+k"]  # each site's rows, and the sum of their |residuals|
    alike: pools.ByMean  # the same, by prediction
    weights: Float[Array, "sites 4"]  # each site's Σ1, Σ ln σ², Σw and Σw²σ²
    even_share: Float[Array, ""]  # t, in a row's σ² ∝ (1 − t)/w + t
    coefficients: Float[Array, "k 5"]  # of `_features` in s(x)
    mean_square: Float[Array, " k"]  # of the scores, which are residual/s
    correlation: Float[Array, ""]  # of the noise along a series
    clusters: Clusters | None
    distribution: quantiles.Distribution | None  # None for classes

    def noise(self, nearest: Nearest, answer: Answer) -> Noise:
        features = _features(self.residuals, self.alike, nearest, answer)
        typical, factor = _local_weights(self.weights, nearest)
        return Noise(sum_last(features * self.coefficients), typical, answer.variance * factor)

    def scale_at(self, noise: Noise, weights: Float[Array, " m"]) -> Float[Array, "m k"]:
        """s(x) for new rows of these weights."""
        return noise.scale * _relative_size(noise, weights, self.even_share)[:, None]

    def stderr(self, sites: Sites, nearest: Nearest, answer: Answer, noise: Noise) -> Array:
        """Noise through the smoother's weights, and the doubt about which expert to trust."""
        of_fit = dependence.variance_of_fit(self.correlation, noise.gain)
        share = of_fit / dependence.residual_variance(self.correlation, noise.gain)
        # Dependent noise has calm spells by chance, and those should not narrow the bars.
        calm = (_overall_size(self.residuals) ** 2 - noise.scale**2).clip(0)
        variance = self.mean_square * (noise.scale**2 + self.correlation * calm) * share[:, None]
        if self.clusters is not None:
            size = _cluster_size(sites, self.clusters.counts, nearest, answer)
            variance = variance * (1 + self.clusters.correlation * (size - 1)[:, None])
        return safe_sqrt(variance + answer.between_experts)

    def effective_neighbors(self, answer: Answer) -> Float[Array, " m"]:
        return safe_divide(1, dependence.variance_of_fit(self.correlation, answer.variance))

    def rows_at(self, sites: Int[Array, " m"]) -> Float[Array, " m"]:
        return take(self.residuals[:, 0], sites)


@stage
def fit(
    index: Index,
    all_rows: Rows,
    nearest: Nearest,
    answer: Answer,
    target: Target,
    correlation: Array,
    *,
    classes: bool,
) -> Uncertainty:
    """`answer` is at the validation rows, each held out."""
    xp, n = namespace(answer.mean), len(answer.mean)
    rows = validation_part(all_rows, answer.mean)
    residuals = xp.nan_to_num(rows.held_out.y - answer.mean)
    counted, site = rows.counted, rows.held_out.site

    # Each residual is put on the scale of a row whose weight is typical of its neighbourhood.
    w = xp.where(rows.evidence > 0, rows.precision, 1).clip(1e-20)
    even_share = _even_share(residuals, answer.variance, w, counted)
    variances = (1 - even_share) / w + even_share
    moments = xp.stack([0 * w + 1, xp.log(variances), w, w * variances * w], 1)
    weights = segment_sum(counted[:, None] * moments, site, n)
    typical, factor = _local_weights(weights, nearest)
    noise = Noise(residuals, typical, answer.variance * factor)
    evened = residuals / _relative_size(noise, w, even_share)[:, None]

    own = counted[:, None] * xp.hstack([0 * evened[:, :1] + 1, abs(evened)])
    table, knots = segment_sum(own, site, n), pools.knots(answer, residuals, counted > 0)
    alike = pools.by_mean(knots, answer.mean, _by_output(own))
    features = _features(table, alike, nearest, answer, (site[:, None], own))
    first = jax.tree.map(lambda field: field[:_MOST_SCORES], (features, abs(evened), counted))
    coefficients = _fit_scale(*with_zero_rows(first))
    scores = safe_divide(xp.stack([residuals, evened]), sum_last(features * coefficients))

    distribution = None
    if not classes:
        # A row at a bound stands for one beyond it, so that similar queries land on the bound too.
        censored = xp.nan_to_num(scores) + _CENSORED * target.at_bounds(rows.held_out.y)
        cells = (
            index.capacities[quantiles.cell_level(len(index.capacities))] if index.capacities else 0
        )
        distribution = quantiles.fit(
            censored.astype(scores.dtype),
            rows.evidence > 0,
            site,
            nearest,
            answer.mean,
            knots,
            cells,
        )
    return Uncertainty(
        residuals=table,
        alike=alike,
        weights=weights,
        even_share=even_share,
        coefficients=coefficients,
        mean_square=safe_divide(counted @ xp.minimum(abs(scores[1]), 8) ** 2, counted.sum()),
        correlation=correlation,
        clusters=None if rows.groups is None else _clusters(residuals, all_rows),
        distribution=distribution,
    )


def _relative_size(noise: Noise, weights: Array, even_share: Array) -> Float[Array, " m"]:
    """Of the residual of a row of this weight, over that of a typical row there."""
    variances = (1 - even_share) / weights + even_share
    return safe_sqrt((variances / noise.typical + noise.gain) / (1 + noise.gain))


def _overall_size(table: Array) -> Float[Array, " k"]:
    sums = sum_last(table.T)
    return safe_divide(sums[1:], sums[0])


def _by_output(own: Float[Array, "m 1+k"]) -> Float[Array, "m k 2"]:
    return namespace(own).stack([own[:, :1] + 0 * own[:, 1:], own[:, 1:]], 2)


def _features(
    table: Array,
    alike: pools.ByMean,
    nearest: Nearest,
    answer: Answer,
    own: tuple[Array, Array] | None = None,
) -> Float[Array, "m k 5"]:
    """The mean |residual| close by, farther out, at like predictions and overall; the spread."""
    xp, overall = namespace(table), _overall_size(table)
    around = window(nearest.validated[:, None], nearest.distances[:, None], _WINDOWS)
    sums = around.total(table) if own is None else around.total_without_own(table, *own).clip(0)
    means = (sums[..., 1:] + 0.01 * overall) / (sums[..., :1] + 0.01)
    trust = (sums[:, 0, :1] / _ENOUGH_ROWS).clip(0, 1) ** 2
    close = trust * means[:, 0] + (1 - trust) * means[:, 1]
    sums = alike.total(answer.mean, None if own is None else _by_output(own[1])).clip(0)
    at_like = (sums[..., 1] + overall) / (sums[..., 0] + 1)
    spread = safe_sqrt(answer.between_experts)
    return xp.stack([close, means[:, 2], at_like, 0 * at_like + overall, spread], 2)


@hot
def _fit_scale(features: Array, sizes: Array, weights: Array) -> Float[Array, "k 5"]:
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

    return lax.fori_loop(0, 100, step, jnp.full(features.shape[1:], 0.2))


def _even_share(residuals: Array, gains: Array, w: Array, counted: Array) -> Array:
    """The t that makes the residuals likeliest, if each row's σ² ∝ (1 − t)/w + t.

    It is 0 for inverse variances, 1 for survey weights, and between them if the fit has a bias.
    """
    xp, even = namespace(w), _EVEN_SHARES.astype(w.dtype)
    variances = (1 - even) / w + even
    of_fit = safe_divide((w * variances * w) @ counted, w @ counted)[:, None] * gains
    sd, shares = safe_sqrt(variances + of_fit), safe_divide(counted, counted.sum())
    scale = (shares / sd) @ abs(residuals) + 1e-30
    laplace_loss = xp.log(scale).mean(1) + xp.log(sd) @ shares
    are_equal = xp.where(counted > 0, abs(w - 1), 0).max() < 1e-3  # and so say nothing of t
    return xp.asarray(even)[safe_argmin(laplace_loss), 0] * ~are_equal


def _local_weights(table: Array, nearest: Nearest) -> tuple[Array, Array]:
    """The typical σ² around each query, and what turns Σℓ²/w into Σℓ²σ² over that σ²."""
    xp = namespace(table)
    sums = window(nearest.validated[:, None], nearest.distances[:, None]).total(table)[:, 0]
    count, logs, weight, squares = xp.where(sums[:, :1] > 0, sums, sum_last(table.T)).T
    typical = xp.exp(safe_divide(logs, count))
    return typical, safe_divide(squares, weight, 1) / typical


def _clusters(residuals: Array, all_rows: Rows) -> Clusters:
    rows, n = validation_part(all_rows, residuals), len(all_rows.evidence)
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
    first = jax.tree.map(
        lambda field: field[: len(answer.mean)][:_MOST_SCORES], (rows, answer.mean)
    )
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
    return trials[jnp.argmin(map_each(log_loss, trials))]
