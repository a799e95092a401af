"""Weighs the candidates at each query by their leave-one-out error on the rows around it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkr._engine.tiles import map_tiles, tile_size
from jkr._jax import ratio, root, summed
from jkr.auto.candidates import Candidates, Guess
from jkr.auto.sites import Rows, probed

SCALES = 3  # the sites, and two levels of cells: some 32, 128 and 512 probes
REACH = 48
_TEMPERATURE = 4.0
_EM_ROWS, _EM_STEPS = 8192, 160
_STACK_SHARE = 0.75  # labels are too noisy for local evidence to settle more than the rest


class Around(NamedTuple):
    """The sites or cells whose errors count at each query, and how much each counts."""

    indices: Array  # (m, scales, J), rows of a table
    taper: Array  # (m, scales, J)

    def total(self, table: Array) -> Array:
        """`(m, scales, C)` sums of the table's rows."""

        def on_tile(tile: Around) -> Array:
            rows = table.at[tile.indices].get(mode="clip", wrap_negative_indices=False)
            return jnp.einsum("msj,msjc->msc", tile.taper, rows)

        return map_tiles(on_tile, self, tile_size(self.taper[0].size * table.shape[1]))

    def without(self, totals: Array, homes: Array, own: Array) -> Array:
        """Takes from `totals` each query's `own` values, which lie in the table at its `homes`."""
        share = summed(self.taper * (self.indices == homes[..., None]))
        return jnp.maximum(totals - share[..., None] * own[:, None], 0)


def around(index: Array, distances: Array, reach: np.ndarray | int = REACH) -> Around:
    """A taper over the nearest `reach`, so that the mixture is continuous in the query."""
    if isinstance(reach, int):
        index, distances = index[..., : reach + 1], distances[..., : reach + 1]
    listed = (index >= 0) & (jnp.arange(index.shape[-1]) <= reach)
    rim = 1.001 * (distances * listed).max(-1, keepdims=True)
    taper = jnp.where(listed, 1 - ratio(distances * listed, rim) ** 2, 0)
    scale = ratio(summed(1.0 * listed) * 2 / 3, summed(taper))
    return Around(jnp.broadcast_to(index, taper.shape), taper * scale[..., None])


class Mixture(NamedTuple):
    losses: Array  # RSS/σ² of each site or cell under each of C candidates, scale after scale
    allowed: Array  # (C,)
    priors: Array  # (scales, C)
    votes: Array  # (scales,), which sum to 1
    stacked: Array | None  # (C,), for classes

    def blend(self, candidates: Candidates, totals: Array) -> Guess:
        """Averages the scales' posteriors, given the `(m, scales, C)` losses around each query."""
        posteriors = _likelihoods(totals, self.allowed) * self.priors
        votes = self.votes / summed(posteriors)
        shares = jax.tree.reduce(jnp.add, list((votes[..., None] * posteriors).swapaxes(0, 1)))
        if self.stacked is not None:
            shares = _STACK_SHARE * self.stacked + (1 - _STACK_SHARE) * shares
        mean = summed(shares[:, None] * candidates.mean.swapaxes(1, 2))
        doubt = summed(shares[:, None] * (candidates.mean.swapaxes(1, 2) - mean[..., None]) ** 2)
        measured = candidates.bandwidth > 0
        logs = jnp.log(jnp.where(measured, candidates.bandwidth, 1))
        # Standard deviations are averaged, since the candidates share most of their rows.
        noise, logs, known = summed(shares * jnp.stack([root(candidates.variance), logs, measured]))
        status = jnp.zeros(len(mean), jnp.int32)
        return Guess(mean, noise**2, doubt, jnp.exp(ratio(logs, known)), status)


class Evidence(NamedTuple):
    """Where the probes lie in the table of losses."""

    around: Around
    homes: Array  # (m, scales): each one's own site, and its cells
    size: int

    def table(self, values: Array) -> tuple[Array, Array]:
        """The table of `values`, and its sums around each probe without that probe."""
        table = jnp.zeros((self.size, values.shape[1])).at[self.homes].add(values[:, None])
        return table, self.around.without(self.around.total(table), self.homes, values)


def fit(
    candidates: Candidates,
    evidence: Evidence,
    rows: Rows,
    allowed: Array,
    active: Array,
    shares: Array | None,
) -> tuple[Mixture, Array]:
    """The mixture, and the losses around each probe. `shares` are the classes', if y is one-hot."""
    n, rows = len(rows.tame), probed(rows)
    counted, misses = rows.evidence * (rows.tame > 0), candidates.mean - rows.probes.y[:, None]
    losses = (misses**2).sum(2) * (rows.precision * counted)[:, None]
    losses = jnp.where(allowed, losses, losses[:, :1])
    local = jnp.ones(len(losses))
    if shares is None:  # a class's variance is 0 in pure regions, and tells nothing of noise
        near, homes = jax.tree.map(lambda field: field[:, :1], (evidence.around, evidence.homes))
        finest = Evidence(near, homes, len(losses))
        sums = finest.table(jnp.hstack([counted[:, None], losses]))[1][:, 0]
        local = ratio(sums[:, 1:].min(1), sums[:, 0])
    losses = losses / _noise_levels(local, losses, counted)[:, None]
    if rows.groups is not None:
        best = misses[:, jnp.argmin(losses.sum(0))] * counted[:, None]
        losses /= _design_effect(best, rows.groups, n)
    table, totals = evidence.table(losses)
    likelihoods = _likelihoods(totals[:_EM_ROWS], allowed).swapaxes(0, 1)
    priors = lax.map(lambda each: _prior(each, counted[:_EM_ROWS], allowed), likelihoods)
    stacked = None
    if shares is not None:  # the one mixture with the least log loss
        truth, weights = rows.probes.y + shares, (rows.precision * counted)[:_EM_ROWS]
        hits = jnp.einsum("nck,nk->nc", candidates.mean[:_EM_ROWS] + shares, truth[:_EM_ROWS])
        stacked = _prior((jnp.maximum(hits, 0) + 0.01) * allowed, weights, allowed)
    return Mixture(table, allowed, priors, active / active.sum(), stacked), totals


def _likelihoods(losses: Array, allowed: Array) -> Array:
    """exp(−RSS/4σ²), relative to the best candidate's. `losses` are RSS/σ²."""
    losses = jnp.where(allowed, losses, jnp.inf)
    excess = (losses - lax.stop_gradient(losses).min(-1, keepdims=True)) / _TEMPERATURE
    return jnp.where(excess < 40, jnp.exp(-jnp.minimum(excess, 40)), 0)


def _prior(likelihoods: Array, weights: Array, allowed: Array) -> Array:
    """π, by EM. Squaring EM's factor halves the steps; every fourth, and the last, is plain."""
    # A last row of ones gives the shares' total from the same product.
    likelihoods, weights = (
        jnp.pad(likelihoods, ((0, 1), (0, 0)), constant_values=1),
        jnp.append(weights / weights.sum(), 0),
    )

    def step(i: Array, shares: Array) -> Array:
        fits = likelihoods @ shares
        factor = ratio(weights, fits) @ likelihoods * fits[-1]
        shares = shares / fits[-1] * jnp.where(i % 4 == 3, factor, jnp.minimum(factor, 2) ** 2)
        return shares + 1e-12

    return lax.fori_loop(0, _EM_STEPS, step, 1.0 * allowed)


def _noise_levels(local: Array, losses: Array, counted: Array) -> Array:
    """σ² at each row, given each row's `local` mean loss under the best candidate there.

    It is the geometric mean of the local and the overall level, since a few rows misjudge noise.
    """
    level = root(local + 1e-3 * ratio(summed(losses.T).min(), counted.sum()))
    return level * ratio((ratio(1, level) @ losses).min(), counted.sum()) + 1e-12


def _design_effect(residuals: Array, groups: Array, count: int) -> Array:
    """How many rows give one independent row's worth of evidence."""
    sums = jax.ops.segment_sum(residuals, groups, count)
    return jnp.clip(ratio((sums**2).sum(), (residuals**2).sum()), 1, REACH)
