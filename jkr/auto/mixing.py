"""Weighs the candidates at each query by their leave-one-out error on the rows around it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkr._jax import ratio, root
from jkr.auto.candidates import Candidates, Guess

SCALES = 3  # the sites, and the first two levels of cells: some 32, 128 and 512 rows
REACH = 48
_TEMPERATURE = 4.0
_EM_ROWS, _EM_STEPS = 8192, 160
STACK_SHARE = 0.75  # labels are too noisy for local evidence to settle more than the rest


class Around(NamedTuple):
    """The sites or cells whose errors count at each query, and how much each counts."""

    indices: Array  # (m, J)
    taper: Array  # (m, J)

    def total(self, table: Array) -> Array:
        """`(m, C)` sums of the table's rows."""
        return jnp.einsum("mj,mjc->mc", self.taper, table[self.indices])

    def share_of(self, own: Array) -> Array:
        """`(m, 1)`: how much each query's `own` site or cell counts."""
        return (self.taper * (self.indices == own[:, None])).sum(1, keepdims=True)


def around(index: Array, distances: Array, reach: int = REACH) -> Around:
    """A taper over the nearest `reach`, so that the mixture is continuous in the query."""
    index, distances = index[:, : reach + 1], distances[:, : reach + 1]
    rim = 1.001 * distances.max(1, keepdims=True)
    taper = (1 - ratio(distances, rim) ** 2) * (index >= 0)
    return Around(index, taper * ratio((index >= 0).sum(1) * 2 / 3, taper.sum(1))[:, None])


def likelihoods(losses: Array, allowed: Array) -> Array:
    """exp(−RSS/4σ²), relative to the best candidate's. `losses` are RSS/σ²."""
    losses = jnp.where(allowed, losses, jnp.inf)
    excess = (losses - lax.stop_gradient(losses).min(-1, keepdims=True)) / _TEMPERATURE
    return jnp.where(excess < 40, jnp.exp(-jnp.minimum(excess, 40)), 0)


def prior(likelihoods: Array, weights: Array, allowed: Array) -> Array:
    """π, by EM on the first of the shuffled rows. Squaring EM's factor halves the steps."""
    likelihoods, weights = likelihoods[:_EM_ROWS], weights[:_EM_ROWS]

    def step(i: Array, shares: Array) -> Array:
        factor = ratio(weights, likelihoods @ shares) @ likelihoods / weights.sum()
        shares = shares * jnp.where(
            i % 4 == 3, factor, jnp.minimum(factor, 2) ** 2
        )  # plain steps damp
        return shares / shares.sum() + 1e-12

    return lax.fori_loop(0, _EM_STEPS, step, allowed / allowed.sum())


def stack(probabilities: Array, truth: Array, weights: Array, allowed: Array) -> Array:
    """The one mixture of the `(n, C, k)` class probabilities with the least log loss."""
    hits = jnp.einsum("nck,nk->nc", probabilities[:_EM_ROWS], truth[:_EM_ROWS])
    return prior((jnp.maximum(hits, 0) + 0.01) * allowed, weights, allowed)


def blend(
    candidates: Candidates, likelihoods: Array, priors: Array, active: Array, stacked: Array | None
) -> Guess:
    """Averages the posteriors of the active scales. `likelihoods` are `(scales, m, C)`."""
    posteriors = likelihoods * priors[:, None]
    posteriors = posteriors / posteriors.sum(2, keepdims=True)
    shares = (posteriors * (active / active.sum())[:, None, None]).sum(0)
    if stacked is not None:
        shares = STACK_SHARE * stacked + (1 - STACK_SHARE) * shares

    def average(values: Array) -> Array:
        return jnp.einsum("mc,mc...->m...", shares, values)

    mean = average(candidates.mean)
    measured = candidates.bandwidth > 0
    log_bandwidth = ratio(
        average(jnp.log(jnp.where(measured, candidates.bandwidth, 1))), average(1.0 * measured)
    )
    return Guess(
        mean=mean,
        variance=average(root(candidates.variance)) ** 2,  # the candidates share most of their rows
        doubt=average((candidates.mean - mean[:, None]) ** 2),
        bandwidth=jnp.exp(log_bandwidth),
        status=jnp.zeros(len(mean), jnp.int32),
    )


def noise_levels(local: Array, losses: Array, evidence: Array) -> Array:
    """σ² at each row, given each row's `local` mean loss under the best candidate there.

    It is the geometric mean of the local and the overall level, since a few rows misjudge noise.
    """
    level = root(local + 1e-3 * ratio(losses.sum(0).min(), evidence.sum()))
    return level * ratio(ratio(losses, level[:, None]).sum(0).min(), evidence.sum()) + 1e-12


def design_effect(residuals: Array, groups: Array, count: int) -> Array:
    """How many rows give one independent row's worth of evidence."""
    sums = jax.ops.segment_sum(residuals, groups, count)
    return jnp.clip(ratio((sums**2).sum(), (residuals**2).sum()), 1, REACH)
