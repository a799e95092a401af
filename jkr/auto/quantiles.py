"""The distribution of a new row: mean + s(x)·z, with z like the held-out scores of similar rows.

All the scores together give z's quantile function. Each pool of similar rows says how its own
scores rank among them, which bends the levels: that is the local skew. Bent levels keep their
order, so quantiles never cross.
"""

import itertools
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jkr._core.numerics import Array, cummax, namespace, safe_divide, sum_last
from jkr._engine.segments import segment_sum
from jkr.auto import pools
from jkr.auto.aggregation import Window, window
from jkr.auto.neighborhoods import Nearest

_RANKS = np.array([0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98])
_SITE_WINDOWS, _CELL_WINDOW = np.array([[1], [63]]), 32
_PRIOR_ROWS = 10.0  # imagined in each pool, with the overall distribution
_MOST_ROWS = 8192  # that choose the blend
# The shares that the four pools may have.
_BLENDS = np.array([c for c in itertools.product(range(6), repeat=4) if sum(c) <= 6]) / 5


class Distribution(NamedTuple):
    scores: Float[Array, "2 S k"]  # ascending: as they came, and as at a typical weight
    count: Int[Array, ""]  # of the scores; the rest is padding
    near: Float[Array, "places v"]  # each site's and cell's rows, and their `_excess` at each rank
    alike: pools.ByMean  # the same, by prediction
    blend: Float[Array, "k 4"]

    def local_ranks(self, nearest: Nearest, mean: Array) -> Float[Array, "m k G"]:
        """The chance that a new row's score is below each of the overall `_RANKS`."""
        sums = _windows(nearest, len(self.scores[0]) - 2).total(self.near)
        bends = (_pooled(sums, self.alike.total(mean)) * self.blend[:, None]).sum(-1)
        return cummax((_RANKS.astype(mean.dtype) + bends).clip(0, 1))

    def quantiles(
        self, local_ranks: Float[Array, "m k G"], levels: Float[Array, " L"], weighted: bool
    ) -> Float[Array, "m L k"]:
        """Of z. They are infinite at a level that the rows are too few to reach."""
        xp, n = namespace(local_ranks, levels), self.count.astype(levels.dtype)
        overall = np.r_[0, _RANKS, 1].astype(levels.dtype)
        local = xp.concatenate(
            [0 * local_ranks[..., :1], local_ranks, 0 * local_ranks[..., :1] + 1], 2
        )
        local = (0.98 * local + 0.02 * overall)[:, None]  # so that it rises everywhere
        passed = (levels[:, None, None] - local[..., :-1]) / xp.diff(local)
        place = (passed.clip(0, 1) @ np.diff(overall)) * (n + 1)

        # Each end is the largest |score|. It bounds both tails at once, so it is half a place out.
        place = (place + xp.minimum(place - 1, 0) + xp.maximum(place - n, 0)).clip(0, n + 1)
        below = xp.minimum(xp.nan_to_num(place).astype(np.int32), self.count)
        scores, output = self.scores[int(weighted)], np.arange(self.scores.shape[2])
        low, high = scores[below, output], scores[below + 1, output]
        z = xp.minimum(low + (place - below) * (high - low), high)
        out_of_reach = (xp.minimum(levels, 1 - levels) * (n + 1) < 0.4999)[:, None]
        return xp.where(out_of_reach, xp.where(levels < 0.5, -np.inf, np.inf)[:, None], z)


def fit(
    scores: Float[Array, "2 m k"],
    present: Bool[Array, " m"],
    sites: Int[Array, " m"],
    nearest: Nearest,
    mean: Float[Array, "m k"],
    knots: Array,
    cells: int,
) -> Distribution:
    """From the validation rows, each held out. `cells` is how many `cell_level` has."""
    xp, count, (m, k) = namespace(scores), present.sum(dtype=np.int32), mean.shape
    largest = xp.where(present[:, None], abs(scores), 0).max(1, keepdims=True)
    ordered = xp.sort(xp.where(present[:, None], scores, largest), 1)
    cuts = ordered[1, (_RANKS.astype(mean.dtype) * count).astype(np.int32)].T
    excess = _excess(scores[1][..., None] <= cuts, present.astype(mean.dtype))

    own = xp.concatenate([present.astype(mean.dtype)[:, None], excess.reshape(m, -1)], 1)
    own_alike = xp.concatenate([xp.broadcast_to(own[:, None, :1], (m, k, 1)), excess], 2)
    around = _windows(nearest, m)
    homes = xp.stack([sites, sites, around.indices[:, 2, 0].clip(m)], 1)
    near = sum(segment_sum(own, home, m + cells + 1) for home in homes.T[1:])
    alike = pools.by_mean(knots, mean, own_alike)

    around, homes, own, own_alike, mean, excess = jax.tree.map(
        lambda field: field[:_MOST_ROWS], (around, homes, own, own_alike, mean, excess)
    )
    sums = around.total_without_own(near, homes, own)
    bends = _pooled(sums, alike.total(mean, own_alike)) * own[:, :1, None, None]
    ordered = xp.concatenate([-largest, ordered, largest], 1)
    return Distribution(ordered, count, near, alike, _least_brier_score(bends, excess))


def cell_level(levels: int) -> int:
    """The one whose cells hold some 16 sites, if there are enough sites."""
    return min(1, levels - 1)


def _excess(is_below: Bool[Array, "m k G"], present: Float[Array, " m"]) -> Array:
    """Whether each row's score is below each rank, less the share of all rows whose score is."""
    counted = is_below * present[:, None, None]
    return counted - present[:, None, None] * safe_divide(counted.sum(0), present.sum())


def _windows(nearest: Nearest, sites: int) -> Window:
    """The nearest site, the nearest 63, and the nearest cells. In the table, cells follow sites."""
    xp = namespace(nearest.distances)
    of_sites = window(nearest.validated[:, None], nearest.distances[:, None], _SITE_WINDOWS)
    cells = xp.full_like(nearest.validated, -1)
    if nearest.cells is not None:
        cells = nearest.cells[:, cell_level(nearest.cells.shape[1])]
    order = xp.broadcast_to(np.arange(cells.shape[1], dtype=of_sites.taper.dtype), cells.shape)
    of_cells = window(cells[:, None], order[:, None], np.array([[_CELL_WINDOW]]))
    of_cells = of_cells._replace(indices=of_cells.indices + sites)
    return Window(*(xp.concatenate(fields, 1) for fields in zip(of_sites, of_cells)))


def _pooled(near: Float[Array, "m 3 v"], alike: Float[Array, "m k 1+G"]) -> Float[Array, "m k G 4"]:
    """The mean excess in each pool."""
    xp, (m, k, _) = namespace(near), alike.shape
    of_near = (near[..., 1:] / (near[..., :1] + _PRIOR_ROWS)).swapaxes(1, 2).reshape(m, k, -1, 3)
    of_alike = alike[..., 1:] / (alike[..., :1] + _PRIOR_ROWS)
    return xp.concatenate([of_near, of_alike[..., None]], 3)


def _least_brier_score(bends: Float[Array, "m k G 4"], excess: Float[Array, "m k G"]) -> Array:
    """The blend of the pools that best foretells each held-out row's own excess."""
    xp, k, blends = namespace(bends), bends.shape[1], _BLENDS.astype(bends.dtype)
    evenly = ((_RANKS * (1 - _RANKS)) ** -0.25).astype(bends.dtype)
    design = (bends * evenly[:, None]).swapaxes(0, 1).reshape(k, -1, 4)
    wanted = (excess * evenly).swapaxes(0, 1).reshape(k, 1, -1)
    gram, products = design.swapaxes(1, 2) @ design, wanted @ design
    return xp.asarray(blends)[sum_last((blends @ gram - 2 * products) * blends).argmin(1)]
