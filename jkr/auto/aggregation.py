"""Exponential weights: at a query, an expert counts by its leave-one-out loss on the rows around.

f̂(x) = Σ w_c(x) f̂_c(x), with w_c(x) ∝ π_c exp(−RSS_c(x)/4σ²), averaged over windows of three scales.
As far as that local evidence proves to be luck, one overall mixture takes its place. In
several columns the global GP stands apart from all this, and is given its share last.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from jkr import _dependence as dependence
from jkr._core.numerics import (
    Array,
    cond,
    namespace,
    safe_divide,
    safe_sqrt,
    stop_gradient,
    sum_last,
)
from jkr._engine.batching import map_each
from jkr._engine.segments import segment_sum
from jkr._engine.stages import hot, stage
from jkr._engine.tiles import over_queries, weighted_rows, with_zero_rows
from jkr.auto.experts import Estimates, global_gp
from jkr.auto.prepare import Rows, validation_part

SCALES = 3  # the sites, and two levels of cells: some 32, 128 and 512 rows
WINDOW = 48
_TEMPERATURE = 4.0
_EM_ROWS, _EM_STEPS = 8192, 160
_GLOBAL_SHARE, _ROWS_FOR_EACH_AXIS = 0.6, 10  # a prior on that share, and its weight
_STACKED_SHARE = 0.75  # labels are too noisy for local evidence to settle more than the rest


class Answer(NamedTuple):
    """What a method says at m queries, in standard y."""

    mean: Float[Array, "m k"]
    variance: Float[Array, " m"]  # Σ ℓ²/w, with the rows' weights 1 on average
    between_experts: Float[Array, "m k"]  # the variance of their means
    bandwidth: Float[Array, " m"]
    status: Int[Array, " m"]


class Flattery(NamedTuple):
    """How much the local experts' metric has learned from the very rows that judge them."""

    axes: Float[Array, ""]
    columns_per_row: Float[Array, ""]


class Window(NamedTuple):
    """The sites or cells whose losses count at each query, and how much each counts."""

    indices: Int[Array, "m scales J"]  # rows of a table
    taper: Float[Array, "m scales J"]

    def total(self, table: Float[Array, "rows C"]) -> Float[Array, "m scales C"]:
        return weighted_rows(table, self.indices, self.taper)

    def total_without_own(self, table: Array, homes: Int[Array, "m scales"], own: Array) -> Array:
        """Less each query's `own` values, which lie in the table at its `homes`."""
        share = sum_last(self.taper * (self.indices == homes[..., None]))
        return self.total(table) - share[..., None] * own[:, None]


def window(indices: Array, distances: Array, size: np.ndarray | int = WINDOW) -> Window:
    """An Epanechnikov taper over the nearest `size`, so that the estimate is continuous."""
    if isinstance(size, int):
        indices, distances = indices[..., : size + 1], distances[..., : size + 1]
    listed = ((indices >= 0) & (np.arange(indices.shape[-1]) <= size)).astype(distances.dtype)
    rim = 1.001 * (distances * listed).max(-1, keepdims=True)
    taper = listed * (1 - (distances * listed * safe_divide(1, rim)) ** 2)
    scale = safe_divide(sum_last(listed) * 2 / 3, sum_last(taper))
    return Window(namespace(indices).broadcast_to(indices, taper.shape), taper * scale[..., None])


class LocalEvidence(NamedTuple):
    losses: Float[Array, "rows C"]  # RSS/σ² in each site and cell, scale after scale
    allowed: Bool[Array, " C"]
    priors: Float[Array, "scales C"]
    votes: Float[Array, " scales"]  # which sum to 1

    def weights(self, losses: Float[Array, "m scales C"]) -> Float[Array, "m C"]:
        posteriors = _likelihoods(losses, self.allowed) * self.priors
        votes = self.votes / sum_last(posteriors)
        return sum(votes[:, i, None] * posteriors[:, i] for i in range(len(self.votes)))


class Aggregation(NamedTuple):
    local: LocalEvidence
    overall: Float[Array, " C"]  # one mixture for all the queries
    overall_share: Float[Array, ""]  # of the weight; the rest goes by local evidence
    offset: Float[Array, " k"]  # what the fit would lose of the mean of y
    usage: Float[Array, " C"]  # each expert's mean weight

    def combine(self, experts: Estimates, local_weights: Float[Array, "m C"]) -> Answer:
        xp = namespace(local_weights)
        weights = self.overall_share * self.overall + (1 - self.overall_share) * local_weights
        means, measured = experts.mean.swapaxes(1, 2), experts.bandwidth > 0
        mean = sum_last(weights[:, None] * means)
        between = sum_last(weights[:, None] * (means - mean[..., None]) ** 2)
        # Standard deviations are averaged, since the experts share most of their rows.
        terms = [
            safe_sqrt(experts.variance),
            xp.log(xp.where(measured, experts.bandwidth, 1)),
            measured,
        ]
        sd, log_h, known = sum_last(weights * xp.stack(terms))
        return Answer(
            mean + self.offset,
            sd**2,
            between,
            xp.exp(safe_divide(log_h, known)),
            xp.zeros(len(mean), np.int32),
        )


@stage
def fit(
    experts: Estimates,
    around: Window,
    homes: Int[Array, "m scales"],
    rows: Rows,
    allowed: Bool[Array, " C"],
    scales: Bool[Array, " scales"],
    class_shares: Array | None,
    correlation: Float[Array, ""],
    flattery: Flattery | None,
    *,
    table_size: int,
) -> tuple[Aggregation, Answer]:
    """From the experts' leave-one-out estimates at the validation rows; and the answer there.

    With `flattery`, the global GP stands apart from the other experts.
    """
    xp, n, rows = namespace(homes), len(rows.evidence), validation_part(rows, rows.held_out.y)
    counted, y, weights = rows.counted, rows.held_out.y, rows.precision * rows.counted
    squares = _in_parts(lambda means, y: sum_last((means - y[:, None]) ** 2), experts.mean, y)
    squares = squares * weights[:, None]
    is_global = np.arange(-len(allowed), 0) == global_gp.PLACE
    if flattery is not None:
        allowed = allowed & ~is_global
    squares = xp.where(allowed, squares, squares[:, -1:])

    # 1. The losses: in units of the local noise, and in total in units of the overall noise.
    # A class's variance is 0 in pure regions, and tells nothing of noise.
    noise = (
        _local_noise(squares, counted, around, homes) if class_shares is None else 0 * counted + 1
    )
    levels, totals = _noise_levels(noise, squares, counted), sum_last(squares.T)
    losses = squares / levels[:, None], totals / (safe_divide(totals.min(), counted.sum()) + 1e-12)
    losses = _for_dependent_noise(*losses, experts.variance, counted, correlation)
    if rows.groups is not None:
        best = (experts.mean[:, losses[0].sum(0).argmin()] - y) * counted[:, None]
        effect = _design_effect(best, rows.groups, n)
        losses = losses[0] / effect, losses[1] / effect

    # 2. The local weights.
    table = sum(segment_sum(losses[0], home, table_size) for home in homes.T)
    in_windows = around.total_without_own(table, homes, losses[0])
    likelihoods = _likelihoods(in_windows[:_EM_ROWS], allowed).swapaxes(0, 1)
    priors = map_each(lambda each: _prior(each, counted[:_EM_ROWS], allowed), likelihoods)
    local = LocalEvidence(table, allowed, priors, (scales / scales.sum()).astype(y.dtype))
    local_weights = _in_parts(local.weights, in_windows)

    # 3. The overall mixture, and its share.
    if class_shares is None:
        overall = _likelihoods(losses[1], allowed)
        overall = overall / overall.sum()
        fits = (local_weights[:, None] @ experts.mean)[:, 0], overall @ experts.mean
        share = 1 - _local_share(*fits, y, weights / levels)
    else:
        truth = y[:_EM_ROWS] + class_shares
        hits = ((experts.mean[:_EM_ROWS] + class_shares) @ truth[..., None])[..., 0]
        overall = _prior((hits.clip(0) + 0.01) * allowed, weights[:_EM_ROWS], allowed)
        share = xp.asarray(_STACKED_SHARE, y.dtype)

    # 4. The global GP's share.
    def mixed() -> Array:
        weights = share * overall + (1 - share) * local_weights
        return (weights[:, None] @ experts.mean)[:, 0]

    if flattery is not None:
        others, gp = mixed(), experts.mean[:, global_gp.PLACE]
        extra = _global_share(gp - others, y - others, weights / levels, flattery)
        overall = (1 - extra) * share * overall + extra * is_global
        share = overall.sum()
        overall = safe_divide(overall, share)

    offset = _offset(y - mixed(), weights, levels) * (class_shares is None)
    usage = share * overall + (1 - share) * safe_divide(counted @ local_weights, counted.sum())
    aggregation = Aggregation(local, overall, share, offset, usage)
    return aggregation, _in_parts(aggregation.combine, experts, local_weights)


def _in_parts(function: Callable[..., Any], *per_row: Any) -> Any:
    """`function(*per_row)`, without NumPy's temporary copies of all the estimates."""
    sizes: dict[str, Any] = {"tile": 1024, "traced_tile": 2**16, "numpy_below": np.inf}
    return over_queries(lambda _, part: function(*part), None, per_row, **sizes)


def _global_share(step: Array, residuals: Array, weights: Array, flattery: Flattery) -> Array:
    """Least squares, drawn to a prior share: the more so, the more they flatter the others."""
    xp, size = namespace(step), weights @ sum_last(step**2)
    pull = weights @ sum_last(step * residuals)
    left = residuals - safe_divide(pull, size).clip(0, 1) * step
    rows = _ROWS_FOR_EACH_AXIS * flattery.axes * xp.maximum(flattery.columns_per_row, 1)
    firmness = rows * (weights * sum_last(left**2)).mean(where=weights > 0)
    prior = _GLOBAL_SHARE + (1 - _GLOBAL_SHARE) * xp.minimum(flattery.columns_per_row, 1)
    return safe_divide(pull + prior * firmness, size + firmness).clip(0, 1)


def _offset(residuals: Array, weights: Array, levels: Array) -> Float[Array, " k"]:
    """The mean residual, unless it would show above the noise of the quietest rows."""
    mean = safe_divide(weights @ residuals, weights.sum())
    quiet = safe_divide(weights.sum(), weights @ (1 / levels))
    return mean * safe_divide(quiet, quiet + 100 * mean**2)


def _local_share(local: Array, overall: Array, y: Array, weights: Array) -> Array:
    """How far to go from the overall mixture to the local ones: least squares, shrunk by its error.

    Under a long tail, local evidence comes from the luck of a few rows, and this is near 0.
    """
    step, weights = local - overall, safe_divide(weights, weights.max())
    size = weights @ sum_last(step**2)
    share = safe_divide(weights @ sum_last(step * (y - overall)), size).clip(0)
    scores = weights * sum_last(step * (y - overall - share * step))
    others = size - weights * sum_last(step**2)  # as in a jackknife, so that one row proves nothing
    variance = (safe_divide(scores, others.clip(1e-3 * size)) ** 2).sum()
    return (share - 2 * safe_divide(variance, share)).clip(0, 1)


def _likelihoods(losses: Array, allowed: Array) -> Array:
    """exp(−RSS/4σ²), relative to the best expert's. `losses` are RSS/σ²."""
    xp = namespace(losses)
    losses = xp.where(allowed, losses, np.inf)
    excess = (losses - stop_gradient(losses).min(-1, keepdims=True)) / _TEMPERATURE
    return xp.exp(-xp.minimum(excess, 40)) * (excess < 40)


def _prior(likelihoods: Float[Array, "m C"], weights: Array, allowed: Array) -> Array:
    """π, the mixture of the experts under which the rows are likeliest."""
    likelihoods, weights = with_zero_rows((likelihoods, weights))
    return _em(likelihoods, weights, allowed)


@hot
def _em(likelihoods: Array, weights: Array, allowed: Array) -> Array:
    """Squaring EM's factor halves the steps; every fourth, and the last, is plain."""
    # A last row of ones gives the total of π from the same product.
    likelihoods = jnp.pad(likelihoods, ((0, 1), (0, 0)), constant_values=1)
    weights = jnp.append(weights / weights.sum(), 0)

    def step(i: Array, prior: Array) -> Array:
        fits = likelihoods @ prior
        factor = safe_divide(weights, fits) @ likelihoods * fits[-1]
        return prior / fits[-1] * jnp.where(i % 4 == 3, factor, jnp.minimum(factor, 2) ** 2) + 1e-12

    return lax.fori_loop(0, _EM_STEPS, step, 1.0 * allowed)


def _local_noise(losses: Array, counted: Array, around: Window, homes: Array) -> Array:
    """The mean loss around each row, under the best expert there."""
    values = namespace(losses).hstack([counted[:, None], losses])
    finest = Window(around.indices[:, :1], around.taper[:, :1])
    sums = finest.total_without_own(
        segment_sum(values, homes[:, 0], len(losses)), homes[:, :1], values
    ).clip(0)
    return safe_divide(sums[:, 0, 1:].min(1), sums[:, 0, 0])


def _noise_levels(local: Array, losses: Array, counted: Array) -> Array:
    """σ² at each row: the geometric mean of the local and the overall, as few rows misjudge it."""
    level = safe_sqrt(local + 1e-3 * safe_divide(sum_last(losses.T).min(), counted.sum()))
    return level * safe_divide((safe_divide(1, level) @ losses).min(), counted.sum()) + 1e-12


def _for_dependent_noise(
    losses: Float[Array, "m C"],
    totals: Float[Array, " C"],
    variances: Array,
    counted: Array,
    rho: Array,
) -> tuple[Array, Array]:
    """Adds back the noise that a row shares with its neighbours (Altman, 1990).

    The losses come in units of the best expert's, which has predicted all the noise that it can.
    """

    def corrected() -> tuple[Array, Array]:
        shared = 2 * dependence.MARGIN * dependence.covariance_with_fit(rho, variances)
        unit, factor = dependence.interpolation_share(rho), dependence.long_run_factor(rho)
        return (
            (losses * unit + counted[:, None] * shared) / factor,
            (totals * unit + counted @ shared) / factor,
        )

    return cond(rho > 0, corrected, lambda: (losses, totals))


def _design_effect(residuals: Array, groups: Array, count: int) -> Array:
    """How many rows give one independent row's worth of evidence."""
    sums = segment_sum(residuals, groups, count)
    return safe_divide((sums**2).sum(), (residuals**2).sum()).clip(1, WINDOW)
