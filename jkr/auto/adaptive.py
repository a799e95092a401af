"""The default method: fit many candidates, and let each query choose among them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkr._engine.tiles import map_tiles, tile_size
from jkr._jax import pytree, ratio
from jkr.auto import cells, ladder, landmarks, mixing, ridge
from jkr.auto.candidates import Candidates, Guess, join, onto_simplex
from jkr.auto.cells import Level, Near
from jkr.auto.geometry import NEIGHBORS, RIDGE_NEIGHBORS, Asked, Geometry
from jkr.auto.mixing import Around
from jkr.auto.sites import PROBES, Probe, Rows, listed, probed, without_wild
from jkr.metrics import Embedded

_MOST_CELLS = PROBES // 4


@pytree
class Adaptive:
    shape: ridge.Shape | None
    levels: list[Level]
    ridges: landmarks.Ridge | None
    centres: Array | None  # of the ridges' views
    shares: Array | None  # of the classes, about which y is centred
    extent: Array  # the bandwidth that stands for the overall mean
    losses: list[Array]  # at each scale, RSS/σ² of each site or cell under each candidate
    priors: Array | None  # (scales, C)
    stacked: Array | None = None  # (C,), for classes

    def guess(self, geometry: Geometry, asked: Asked) -> Guess:
        assert self.priors is not None
        priors = self.priors

        def on_tile(candidates: Candidates, arounds: list[Around]) -> Guess:
            totals = [each.total(table) for each, table in zip(arounds, self.losses)]
            allowed = self._allowed(geometry)
            return mixing.blend(
                candidates,
                mixing.likelihoods(jnp.stack(totals), allowed),
                priors,
                self._active(),
                self.stacked,
            )

        return self._map_candidates(on_tile, geometry, asked)

    def _map_candidates(self, on_tile: Callable[..., Any], geometry: Geometry, asked: Asked) -> Any:
        columns = geometry.sites.points[0].size + geometry.sites.y.shape[1]
        floats = 4096 + NEIGHBORS * columns + (0 if self.shape is None else RIDGE_NEIGHBORS**2)
        # Outside the tiles, so that an index is built once.
        located = cells.locate(self.levels, geometry, asked.points)
        return map_tiles(
            lambda tile: on_tile(*self._candidates(geometry, *tile)),
            (asked, located),
            tile_size(floats),
        )

    def _candidates(
        self, geometry: Geometry, asked: Asked, located: Array
    ) -> tuple[Candidates, list[Around]]:
        """`(m, C, …)` candidates, and the neighbourhoods that judge them."""
        sites, m = geometry.sites, len(asked.points)
        y, weights = jax.vmap(listed, (None, 0, 0))(sites, asked.sites.indices, asked.probes)
        index, distances, *values = (each[:, :NEIGHBORS] for each in (*asked.sites, y, weights))
        near = Near(index, distances, geometry.main_offsets_to(asked.points, index), *values)
        parts = [ladder.climb(near, on_cells=False)]
        arounds = [mixing.around(*asked.judges)]
        if self.shape is not None:
            offsets = jax.vmap(geometry.offsets)(asked.points, sites.points[asked.sites.indices])
            parts.append(
                jax.vmap(ridge.local_ridge, (None, 0, 0, 0))(self.shape, offsets, y, weights)
            )
        if self.levels:
            near = cells.near(self.levels, geometry, asked.points, asked.probes, located)
            arounds += [
                mixing.around(near.indices[:, i], near.distances[:, i]) for i in self._scales()
            ]
            # The levels join the batch, so that the ladder is compiled once for them all.
            wide = ladder.climb(jax.tree.map(lambda field: lax.collapse(field, 0, 2), near), True)
            parts.append(jax.tree.map(lambda field: field.reshape(m, -1, *field.shape[2:]), wide))
        if self.ridges is not None and self.centres is not None:
            views = _views(geometry, asked.points, asked.plain) - self.centres[:, None]
            smooth = landmarks.predict(self.ridges, views, asked.probes)
            parts.append(_with_local_bandwidth(smooth, distances, values[1], views.shape[2]))
        parts.append(self._overall(geometry, asked.probes))
        candidates = join(parts, 1)
        if self.shares is not None:
            candidates = candidates._replace(
                mean=onto_simplex(candidates.mean + self.shares) - self.shares
            )
        return candidates, arounds

    def _overall(self, geometry: Geometry, probes: Probe) -> Candidates:
        """The mean of y, which is 0 until a probe is taken out."""
        total = geometry.sites.weights.sum()
        mean = -probes.y * ratio(probes.taken, total - probes.taken)[:, None]
        ones = jnp.ones((len(mean), 1))
        return Candidates(mean[:, None], ones / total, ones * self.extent)

    def _allowed(self, geometry: Geometry) -> Array:
        """Padding can add levels that the rows alone would not have had."""
        axes = 0 if geometry.axes is None else geometry.axes.shape[1]
        degrees = 3 if axes else 1
        first = jnp.ones(degrees * len(ladder.rungs(axes, False)) + (self.shape is not None), bool)
        wide = [
            jnp.full(degrees * len(ladder.rungs(axes, True)), level.active) for level in self.levels
        ]
        last = jnp.ones(1 + (0 if self.ridges is None else len(self.ridges.width)), bool)
        return jnp.concatenate([first, *wide, last])

    def _scales(self) -> list[Any]:
        """The levels whose cells gather evidence: the finest that hold several probes each."""
        first = sum(
            each.filled > _MOST_CELLS for each in self.levels if len(each.sums) > _MOST_CELLS
        )
        return [first + i for i in range(min(len(self.levels), mixing.SCALES - 1))]

    def _active(self) -> Array:
        return jnp.array([True] + [level.active for level in self.levels[: mixing.SCALES - 1]])


def fit(
    geometry: Geometry,
    rows: Rows,
    asked: Asked,
    plain: Array,
    shape: ridge.Shape | None,
    shares: Array | None,
) -> tuple[Adaptive, Guess]:
    """The method, and its leave-one-out guess at each probed row. `plain`: the sites, unmapped."""
    sites, ridges, centres = geometry.sites, None, None
    # Leverage can take out a row and its copies, but not a group.
    if isinstance(geometry.metric, Embedded) and rows.groups is None:
        tame = without_wild(sites, rows)
        views = _views(geometry, sites.points, plain)
        centres = ratio(tame.weights @ views, tame.weights.sum())
        ridges = landmarks.fit(views - centres[:, None], tame, shares)
    extent = geometry.distances(sites.points[0], jnp.arange(len(plain))).max()
    levels, homes = cells.coarsen(geometry, rows)
    method = Adaptive(shape, levels, ridges, centres, shares, extent, [], None)
    homes = [rows.probes.site, *(jnp.stack(homes)[i] for i in method._scales())]
    return _judged(method, geometry, rows, asked, [each[:PROBES] for each in homes])


def _judged(
    method: Adaptive, geometry: Geometry, rows: Rows, asked: Asked, homes: list[Array]
) -> tuple[Adaptive, Guess]:
    """Scores the candidates at the probes. `homes` are their sites or cells, at each scale."""
    candidates, arounds = method._map_candidates(lambda *both: both, geometry, asked)
    n, rows, shares = len(rows.tame), probed(rows), method.shares
    allowed, evidence = method._allowed(geometry), rows.evidence * (rows.tame > 0)
    misses = candidates.mean - rows.probes.y[:, None]
    losses = (misses**2).sum(2) * (rows.precision * evidence)[:, None]
    losses = jnp.where(allowed, losses, losses[:, :1])
    sizes = [len(losses)] + [min(len(level.sums), _MOST_CELLS) for level in method.levels]

    def others(scale: int, values: Array) -> tuple[Array, Array]:
        """The table of `values` by site or cell, and its sum around each row without that row."""
        table, near = jax.ops.segment_sum(values, homes[scale], sizes[scale]), arounds[scale]
        total = map_tiles(
            lambda tile: tile.total(table), near, tile_size(mixing.REACH * values.shape[1])
        )
        return table, jnp.maximum(total - near.share_of(homes[scale]) * values, 0)

    local = jnp.ones(len(losses))
    if shares is None:  # a class's variance is 0 in pure regions, and tells nothing of noise
        sums = others(0, jnp.concatenate([evidence[:, None], losses], 1))[1]
        local = ratio(sums[:, 1:].min(1), sums[:, 0])
    losses = losses / mixing.noise_levels(local, losses, evidence)[:, None]
    if rows.groups is not None:
        best = misses[:, jnp.argmin(losses.sum(0))] * evidence[:, None]
        losses /= mixing.design_effect(best, rows.groups, n)
    tables, totals = zip(*(others(scale, losses) for scale in range(len(homes))))
    likelihoods = mixing.likelihoods(jnp.stack(totals), allowed)
    priors = lax.map(lambda each: mixing.prior(each, evidence, allowed), likelihoods)
    stacked = None
    if shares is not None:
        stacked = mixing.stack(
            candidates.mean + shares, rows.probes.y + shares, rows.precision * evidence, allowed
        )
    method = dataclasses.replace(method, losses=list(tables), priors=priors, stacked=stacked)
    return method, mixing.blend(candidates, likelihoods, priors, method._active(), stacked)


def _with_local_bandwidth(
    ridges: Candidates, distances: Array, weights: Array, d: int
) -> Candidates:
    """A ridge can be far narrower than its kernel: report the radius of its effective rows."""
    needed, held = 1.2 * ratio(1, ridges.variance), jnp.cumsum(weights, 1)
    radii = jax.vmap(jnp.interp)(needed, held, lax.cummax(lax.stop_gradient(distances), 1))
    beyond = jnp.maximum(ratio(needed, held[:, -1:]), 1) ** (1 / d)
    return ridges._replace(bandwidth=lax.stop_gradient(radii * beyond))


def _views(geometry: Geometry, points: Array, plain: Array) -> Array:
    """Two ridges work in the learned metric. The third does not, in case the learning overfits."""
    flat = geometry.flat(points)
    return jnp.stack([flat, flat, geometry.flat(plain)])
