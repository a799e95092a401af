"""Error bars and class probabilities, calibrated on the leave-one-out guesses at the rows."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkr._jax import pytree, ratio, root, summed
from jkr.auto import mixing
from jkr.auto.candidates import Guess
from jkr.auto.geometry import NEIGHBORS, Asked
from jkr.auto.sites import Rows, Sites, probed

_REACHES = np.array([12, 63])
# Leaving a row out moves the candidates by its own residual, so their spread can look like a
# perfect sign of it. At a new row it is not, and so it may count for no more than this.
_MOST_BLEND = np.array([np.inf, np.inf, np.inf, 2])
_EVEN_SHARES = np.array([1, 0.999, 0.99, 0.9, 0.7, 0.5, 0.3, 0.1, 0.03, 0.01, 0])
_MOST_SCORES = 8192
_POWERS = 2.0 ** np.arange(-0.5, 1.3, 0.125)
_FLOORS = 10.0 ** np.arange(-4.5, -0.4, 0.5)


@pytree
class Errors:
    """How wrong a guess tends to be, from place to place."""

    table: Array  # (P, 1 + k): each site's probed rows, and the sum of their absolute residuals
    weights: (
        Array  # (P, 4): the same rows' Σ1, Σ ln σ², Σw and Σw²σ², with σ² from `_row_variances`
    )
    blend: Array  # (k, 4): how each of `_signs` adds to the expected absolute residual
    scores: Array  # (S, k), ascending: |residual| over its expectation; inf for an absent row
    ranks: Array  # (S, k): the level that each score reaches
    noise: Array  # (k,): the mean square of those scores
    correlation: Array | None  # (k,), of residuals within a group
    counts: Array | None  # (n,), the rows at each site; both are None without groups

    def size(self, asked: Asked, guess: Guess) -> Array:
        """`(m, k)`: the expected absolute residual of a new row."""
        return (_signs(self.table, asked, guess) * self.blend).sum(2)

    def stderr(self, sites: Sites, asked: Asked, guess: Guess) -> Array:
        """Noise through the smoother's weights, and the doubt about which smoother to use."""
        noise = self.noise * self.size(asked, guess) ** 2
        gain = guess.variance * _local_weights(self.weights, asked)[1]
        variance = noise * (gain / (1 + gain))[:, None]  # a residual holds the fit's noise too
        if self.correlation is not None and self.counts is not None:
            variance *= (
                1
                + self.correlation * (_cluster_size(sites, self.counts, asked, guess) - 1)[:, None]
            )
        return root(variance + guess.doubt)

    def quantile(self, level: Array) -> Array:
        """`(k,)`: the conformal multiple of `size`; inf if the rows are too few for this level."""
        return jnp.where(self.ranks >= level, self.scores, jnp.inf).min(0)


def fit(rows: Rows, asked: Asked, guess: Guess) -> Errors:
    """`guess` is at the probed rows."""
    everyone, rows = rows, probed(rows)
    residuals, n = jnp.nan_to_num(rows.probes.y - guess.mean), len(guess.mean)
    counted = rows.evidence * (rows.tame > 0)
    # Each residual is put on the scale of a row whose weight is typical of its neighbourhood.
    w = jnp.where(counted > 0, rows.precision, 1).clip(min=1e-20)
    variances = _row_variances(residuals, guess.variance, w, counted)
    moments = counted[:, None] * jnp.stack(
        [jnp.ones(n), jnp.log(variances), w, w * variances * w], 1
    )
    by_site = jax.ops.segment_sum(moments, rows.probes.site, n)
    typical, factor = _local_weights(by_site, asked)
    gain = guess.variance * factor
    standard = jnp.abs(residuals) * root((1 + gain) / (variances / typical + gain))[:, None]
    own = counted[:, None] * jnp.concatenate([jnp.ones((n, 1)), standard], 1)
    table = jax.ops.segment_sum(own, rows.probes.site, n)
    first = slice(_MOST_SCORES)
    head, head_guess, head_own = jax.tree.map(lambda field: field[first], (asked, guess, own))
    signs, sizes, weights = (
        _signs(table, head, head_guess, head_own),
        standard[first],
        counted[first],
    )

    def improve(_: int, blend: Array) -> Array:
        # A multiplicative step on the Laplace likelihood, which keeps the blend positive.
        inverse = ratio(1, (signs * blend).sum(2))
        pull, push = (
            jnp.einsum("n,nk,nkf->kf", weights, each, signs)
            for each in (sizes * inverse**2, inverse)
        )
        return jnp.minimum(blend * ratio(pull, push, 1), _MOST_BLEND)

    blend = lax.fori_loop(0, 100, improve, jnp.full(signs.shape[1:], 0.25))
    expected = (signs * blend).sum(2)
    noise = ratio(weights @ jnp.minimum(ratio(sizes, expected), 8) ** 2, weights.sum())
    scores = ratio(jnp.abs(residuals[first]), expected)
    present = jnp.broadcast_to(rows.evidence[first, None], scores.shape)
    scores, present = lax.sort_key_val(jnp.where(present > 0, scores, jnp.inf), present, 0)
    ranks = jnp.cumsum(present, 0)
    ranks /= ranks[-1] + 1
    correlation = counts = None
    if rows.groups is not None:
        sound, n = everyone.evidence * (everyone.tame > 0), len(everyone.tame)
        correlation = _correlation(residuals * (counted > 0)[:, None], counted > 0, rows.groups, n)
        counts = jax.ops.segment_sum(sound, everyone.probes.site, n)
    return Errors(table, by_site, blend, scores, ranks, noise, correlation, counts)


def _row_variances(residuals: Array, gains: Array, w: Array, counted: Array) -> Array:
    """Each row's σ² ∝ (1 − t)/w + t, with the t that makes the residuals likeliest.

    It is 0 for inverse variances, 1 for survey weights, and between them if the fit has a bias.
    """
    variances = (1 - _EVEN_SHARES[:, None]) / w + _EVEN_SHARES[:, None]
    of_fit = ratio((w * variances * w) @ counted, w @ counted)[:, None] * gains
    sd, shares = root(variances + of_fit), ratio(counted, counted.sum())
    scale = (shares / sd) @ jnp.abs(residuals) + 1e-30
    return variances[jnp.nanargmin(jnp.log(scale).mean(1) + jnp.log(sd) @ shares)]  # Laplace


def _local_weights(by_site: Array, asked: Asked) -> tuple[Array, Array]:
    """The typical σ² around each query, and what turns Σℓ²/w into Σℓ²σ² over that σ²."""
    near = mixing.around(asked.judges.indices[:, None], asked.judges.distances[:, None])
    sums = near.total(by_site)[:, 0]
    count, logs, weight, squares = jnp.where(sums[:, :1] > 0, sums, by_site.sum(0)).T
    typical = jnp.exp(ratio(logs, count))
    return typical, ratio(squares, weight, 1) / typical


def _signs(table: Array, asked: Asked, guess: Guess, own: Array | None = None) -> Array:
    """`(m, k, 4)`: the mean absolute residual close by, farther out and overall; and the doubt."""
    index, distances = (each[:, None, :NEIGHBORS] for each in asked.judges)
    overall = summed(table.T)
    overall = ratio(overall[1:], overall[0])
    near = mixing.around(index, distances, _REACHES[:, None])
    sums = near.total(table)
    if own is not None:
        sums = near.without(sums, asked.probes.site[:, None], own)
    means = (sums[..., 1:] + 0.01 * overall) / (sums[..., :1] + 0.01)
    overall = jnp.broadcast_to(overall, guess.doubt.shape)
    return jnp.stack([*means.swapaxes(0, 1), overall, root(guess.doubt)], 2)


def _correlation(residuals: Array, present: Array, groups: Array, n: int) -> Array:
    sums, counts = (jax.ops.segment_sum(each, groups, n) for each in (residuals, 1.0 * present))
    squares = (residuals**2).sum(0)
    covariance = ratio((sums**2).sum(0) - squares, (counts * (counts - 1)).sum())
    return jnp.clip(ratio(covariance * counts.sum(), squares), 0, 1)


def _cluster_size(sites: Sites, counts: Array, asked: Asked, guess: Guess) -> Array:
    """How many rows of its own group a row behind each guess has beside it, itself included."""
    index = asked.sites.indices
    counts = counts[index] * (index >= 0)
    counts *= jnp.cumsum(counts, 1) - counts < ratio(1, guess.variance)[:, None] + 1e-3
    labels = sites.labels[index]
    together = jnp.einsum(
        "mi,mij,mj->m", counts, 1.0 * (labels[:, :, None] == labels[:, None]), counts
    )
    return jnp.maximum(ratio(together, counts.sum(1)), 1)


def calibrated(probabilities: Array, power: Array, floor: Array) -> Array:
    """p ∝ (p + ε)^γ, which is never 0."""
    lifted = (jnp.maximum(probabilities, 0) + floor / probabilities.shape[-1]) ** power
    return lifted / lifted.sum(-1, keepdims=True)


def calibration(probabilities: Array, truth: Array, weights: Array) -> Array:
    """The (γ, ε) with the least log loss. A weak prior holds γ at 1 where the rows say little."""
    probabilities, truth, weights = (
        jnp.nan_to_num(each[:_MOST_SCORES]) for each in (probabilities, truth, weights)
    )

    def log_loss(trial: Array) -> Array:
        # One imagined row of no known class keeps a flawless fit from claiming certainty.
        doubted = truth + 1 / (truth.shape[1] * weights.sum())
        return 4 * jnp.log(trial[0]) ** 2 - weights @ (
            doubted * jnp.log(calibrated(probabilities, *trial))
        ).sum(1)

    trials = jnp.stack(jnp.meshgrid(_POWERS, _FLOORS), -1).reshape(-1, 2)
    return trials[jnp.argmin(lax.map(log_loss, trials))]
