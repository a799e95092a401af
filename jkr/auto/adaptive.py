"""The default method: fit many candidates, and let each query choose among them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkr._engine.tiles import map_tiles, tile_size
from jkr._jax import along, pytree, ratio
from jkr.auto import cells, ladder, landmarks, mixing, ridge
from jkr.auto.candidates import Candidates, Guess, join, onto_simplex
from jkr.auto.cells import Levels, Near
from jkr.auto.geometry import NEIGHBORS, RIDGE_NEIGHBORS, Asked, Geometry
from jkr.auto.mixing import Around
from jkr.auto.sites import PROBES, Probe, Rows, listed, without_wild
from jkr.metrics import Embedded


@pytree
class Adaptive:
    shape: ridge.Shape | None
    levels: Levels | None
    ridges: landmarks.Ridge | None
    centres: Array | None  # of the ridges' views
    shares: Array | None  # of the classes, about which y is centred
    extent: Array  # the bandwidth that stands for the overall mean
    judging: Array  # (scales − 1,) the levels whose cells gather evidence, as the sites do
    row_weight: Array  # of an average row, in the sites' weights
    mixture: mixing.Mixture | None = None

    def guess(self, geometry: Geometry, asked: Asked) -> Guess:
        def on_tile(candidates: Candidates, around: Around) -> Guess:
            assert self.mixture is not None
            return self.mixture.blend(candidates, around.total(self.mixture.losses))

        located = None if self.levels is None else self.levels.locate(geometry, asked.points)
        return self._map(on_tile, geometry, asked, located)

    def _map(
        self, on_tile: Callable[..., Any], geometry: Geometry, asked: Asked, located: Array | None
    ) -> Any:
        columns = geometry.sites.points[0].size + geometry.sites.y.shape[1]
        floats = 4096 + NEIGHBORS * columns + (0 if self.shape is None else RIDGE_NEIGHBORS**2)
        return map_tiles(
            lambda tile: on_tile(*self._candidates(geometry, *tile)),
            (asked, located),
            tile_size(floats),
        )

    def _candidates(
        self, geometry: Geometry, asked: Asked, located: Array | None
    ) -> tuple[Candidates, Around]:
        """`(m, C, …)` candidates, and the `(m, scales, J)` neighbourhoods that judge them."""
        sites, m = geometry.sites, len(asked.points)
        y, weights = jax.vmap(listed, (None, 0, 0))(sites, asked.sites.indices, asked.probes)
        index, distances, *values = (each[:, :NEIGHBORS] for each in (*asked.sites, y, weights))
        near = Near(index, distances, geometry.main_offsets_to(asked.points, index), *values)
        parts = [ladder.climb(near, on_cells=False)]
        judges = [each[:, None, :NEIGHBORS] for each in asked.judges]
        if self.shape is not None:
            offsets = jax.vmap(geometry.offsets)(asked.points, sites.points[asked.sites.indices])
            local_ridges = jax.vmap(ridge.local_ridge, (None, 0, 0, 0))
            parts.append(local_ridges(self.shape, offsets, y, weights))
        if self.levels is not None and located is not None:
            near = self.levels.near(geometry, asked.points, asked.probes, located)
            judges = [jnp.hstack([a, b[:, self.judging]]) for a, b in zip(judges, near)]
            wide = ladder.climb(jax.tree.map(lambda field: lax.collapse(field, 0, 2), near), True)
            parts.append(jax.tree.map(lambda field: field.reshape(m, -1, *field.shape[2:]), wide))
        if self.ridges is not None and self.centres is not None:
            views = _views(geometry, asked.points, asked.plain) - self.centres[:, None]
            smooth = landmarks.predict(self.ridges, views, asked.probes)
            parts.append(_with_local_bandwidth(smooth, distances, values[1], views.shape[2]))
        candidates = join([*parts, self._overall(geometry, asked.probes)], 1)
        # A candidate that failed becomes the mean of y, so that it cannot spoil the others.
        sound = jnp.isfinite(candidates.mean.sum(2) + candidates.variance + candidates.bandwidth)
        candidates = jax.tree.map(
            lambda each: jnp.where(along(sound, each), each, each[:, -1:]), candidates
        )
        candidates = candidates._replace(variance=candidates.variance * self.row_weight)
        if self.shares is not None:
            mean = onto_simplex(candidates.mean + self.shares) - self.shares
            candidates = candidates._replace(mean=mean)
        around = mixing.around(judges[0], judges[1])
        return candidates, around._replace(
            indices=around.indices + self._starts(geometry)[:-1, None]
        )

    def _overall(self, geometry: Geometry, probes: Probe) -> Candidates:
        """The mean of y, which is 0 until a probe is taken out."""
        mean = -probes.y * ratio(probes.taken, geometry.weight - probes.taken)[:, None]
        ones = jnp.ones((len(mean), 1))
        return Candidates(mean[:, None], ones / geometry.weight, ones * self.extent)

    def _starts(self, geometry: Geometry) -> np.ndarray:
        """Where each scale begins in the table of losses, and where the table ends."""
        sizes = [min(len(geometry.sites.points), PROBES)]
        if self.levels is not None:
            sizes += [min(size, PROBES // 4) for size in self.levels.sizes[: len(self.judging)]]
        return np.cumsum([0, *sizes], dtype=np.int32)

    def _usable(self, geometry: Geometry) -> tuple[Array, Array]:
        """Which candidates and which scales count. Padding can add levels that the rows lack."""
        active = jnp.zeros(0, bool) if self.levels is None else self.levels.active
        narrow, wide = (ladder.size(geometry.p, on_cells) for on_cells in (False, True))
        ends = narrow + (self.shape is not None), 1 + (self.ridges is not None) * landmarks.VIEWS
        allowed = jnp.pad(active[np.arange(len(active)).repeat(wide)], ends, constant_values=True)
        return allowed, jnp.append(True, active[: len(self.judging)])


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
    row_weight = geometry.weight / rows.precision.sum()
    levels, located = cells.coarsen(geometry, rows, asked)
    method = Adaptive(shape, levels, ridges, centres, shares, extent, _judging(levels), row_weight)

    candidates, around = method._map(lambda *both: both, geometry, asked, located)
    homes, starts = asked.probes.site[:, None], method._starts(geometry)
    if located is not None:
        homes = jnp.hstack([homes, jnp.maximum(located[:, method.judging, 0], 0)])
    evidence = mixing.Evidence(around, homes + starts[:-1], int(starts[-1]))
    mixture, totals = mixing.fit(candidates, evidence, rows, *method._usable(geometry), shares)
    return dataclasses.replace(method, mixture=mixture), mixture.blend(candidates, totals)


def _judging(levels: Levels | None) -> Array:
    """The finest levels whose cells hold several probes each."""
    if levels is None:
        return jnp.zeros(0, jnp.int32)
    first = (levels.filled > PROBES // 4).sum() if levels.sizes[0] > PROBES // 4 else 0
    return jnp.arange(min(len(levels.sizes), mixing.SCALES - 1)) + first


def _with_local_bandwidth(
    ridges: Candidates, distances: Array, weights: Array, d: int
) -> Candidates:
    """A ridge can be far narrower than its kernel: report the radius of its effective rows."""
    needed, J = 1.2 * ratio(1, ridges.variance), weights.shape[1]
    held, steps = weights @ np.tri(J).T, jnp.diff(distances, prepend=0).clip(0)
    # Each neighbour widens the radius by its step, or by the part of it that is still needed.
    parts = ratio(needed[..., None] - (held - weights)[:, None], weights[:, None]).clip(0, 1)
    beyond = jnp.maximum(ratio(needed, held[:, -1:]), 1) ** (1 / d)
    radii = jnp.einsum("mvj,mj->mv", parts.at[..., 0].set(1), steps) * beyond
    return ridges._replace(bandwidth=lax.stop_gradient(radii))


def _views(geometry: Geometry, points: Array, plain: Array) -> Array:
    """Two ridges work in the learned metric. The third does not, in case the learning overfits."""
    flat = geometry.flat(points)
    return jnp.stack([flat, flat, geometry.flat(plain)])
