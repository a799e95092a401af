"""The first stage: scale the data, merge equal rows into sites, and say how to hold one row out."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jkr._boundary import precision
from jkr._core.numerics import Array, cummax, namespace, safe_divide, take
from jkr._core.wild import GAP, inliers, mean_and_sd
from jkr._engine import copies, leave_out, strays
from jkr._engine.data import Data
from jkr._engine.segments import segment_sum
from jkr._engine.stages import stage
from jkr.auto import gaps

FOLDS = 16
_HIGHEST_PEAK = 1e6  # in standard deviations of the other y
_FEWEST_AT_A_BOUND = 5  # sites
_WILDEST_Y = 1e9  # in standard deviations; squares must stay finite


class Scaling(NamedTuple):
    """Standardises the columns. A single column keeps the user's units."""

    gaps: gaps.Gaps
    mean: Float[Array, " d"]
    inverse_sd: Float[Array, " d"]  # 0 for a constant column


class Target(NamedTuple):
    """The user's y is `level + mean + sd·(standard y)`. One-hot classes have an sd of 1."""

    level: Float[Array, " k"]
    mean: Float[Array, " k"]
    sd: Float[Array, " k"]
    coarseness: Float[Array, ""]  # the spacing of floats at that level, over the sd
    bounds: Float[Array, "2 k"]  # that y cannot pass, in the user's units; infinite if it has none

    def in_users_units(self, y: Array) -> Array:
        return self.mean + self.sd * y + self.level

    def within_bounds(self, y: Array) -> Array:
        xp, (lower, upper) = namespace(y), self.bounds
        return xp.where(y < lower, lower, xp.where(y > upper, upper, y))

    def at_bounds(self, y: Array) -> Array:
        """For standard y: −1 at the lower bound, 1 at the upper, and 0 between."""
        lower, upper = safe_divide(self.bounds - self.level - self.mean, self.sd)
        return 1.0 * (y >= upper - 1e-4) - 1.0 * (y <= lower + 1e-4)


class Sites(NamedTuple):
    """The distinct points (within each group), in shuffled order, padded to n at weight 0."""

    points: Float[Array, "n ..."]
    y: Float[Array, "n k"]  # the mean of the site's rows
    weights: Float[Array, " n"]  # their sum; 1 on average
    labels: Int[Array, " n"]  # its group, or its own index


class HeldOut(NamedTuple):
    """What must be taken out of the sites to predict each of m rows honestly."""

    site: Int[Array, " m"]
    y: Float[Array, "m k"]
    weight: Float[Array, " m"]  # taken from its site: its own, and that of up to three equal rows
    label: Int[Array, " m"]  # sites with this label are left out whole
    fold: Int[Array, " m"]  # the coarse cells give up this fold


class Rows(NamedTuple):
    """The training rows, in the sites' terms."""

    held_out: HeldOut
    inlier_weight: Float[Array, " n"]  # on the sites' scale; 0 if y is wild
    precision: Float[Array, " n"]  # the weight, 1 on average
    evidence: Float[Array, " n"]  # rows that are held out together share 1; 0 if absent
    groups: Int[Array, " n"] | None

    @property
    def counted(self) -> Float[Array, " n"]:
        """How much each row's residual counts."""
        return self.evidence * (self.inlier_weight > 0)


@stage
def clean(data: Data, *, given_metric: bool) -> tuple[Data, Scaling | None]:
    """Sets aside the few rows with a wild cell, and scales the columns by the others."""
    data = data.cleaned()
    if given_metric:
        return strays.without_strays(data, strays.inlier_rows(data)[:, None]), None
    are_inliers = inliers(data.X, data.weights > 0)
    data = strays.without_strays(data, are_inliers)
    mean, sd = mean_and_sd(data.X, data.weights[:, None] * are_inliers)
    if data.X.shape[1] == 1:
        mean, sd = 0 * mean, 0 * sd + 1
    closing = gaps.find(data.X, are_inliers & (data.weights > 0)[:, None])
    return data, Scaling(closing, mean, safe_divide(1, sd))


def scaled(scaling: Scaling | None, points: Array) -> Array:
    if scaling is None:
        return points
    return (scaling.gaps.closed(points) - scaling.mean) * scaling.inverse_sd


@stage
def standardize(
    data: Data, scaling: Scaling | None, *, classes: bool
) -> tuple[Data, Target, Sites, Rows]:
    """The rows, shuffled and in standard units; and the sites that they merge into."""
    data = leave_out.in_shuffled_order(data)
    is_inlier = data.weights > 0 if classes else _has_inlying_y(data)
    inlying = dataclasses.replace(data, weights=data.weights * is_inlier)
    mean, sd = mean_and_sd(data.y, inlying.weights[:, None])
    sd = 0 * sd + 1 if classes else sd
    y = safe_divide(data.y - mean, sd).clip(-_WILDEST_Y, _WILDEST_Y).astype(data.y.dtype)
    standard = dataclasses.replace(data, X=scaled(scaling, data.X), y=y, level=0 * data.level)
    sites, rows = _merge(standard, is_inlier)
    bounds = _bounds(data, rows.held_out.site)
    target = Target(data.level, mean, sd, precision.of_y(inlying), bounds)
    return standard, target, sites, rows


def _has_inlying_y(data: Data) -> Array:
    """False for rows whose y lies beyond a gap, and which are too few to be a long tail."""
    xp, present = namespace(data.y), data.weights > 0

    def beyond(gap: float, most: Array) -> Array:
        wild = ~inliers(data.y, present, gap).all(1) & present
        return wild & (wild.sum() <= xp.minimum(most, data.size / 10))

    return present & ~beyond(GAP, 3 + data.size / 1000) & ~beyond(100, 12 + data.size / 100)


def with_peaks(sites: Sites, rows: Rows, nearest: Int[Array, "m J"]) -> Rows:
    """Takes back each wild y that one of its nearest sites bears out. A repeated code does not."""
    xp, m, y = namespace(nearest), len(nearest), rows.held_out.y
    is_wild = (inlying_sites(sites, rows).weights == 0) & (sites.weights > 0)
    own, others = y[:m, None], take(sites.y, nearest[:, :2])
    alike = (abs(others - own) < abs(own)) & (others != own) & (abs(own) < _HIGHEST_PEAK)
    is_peak = (take(is_wild, nearest[:, :2]) & alike.any(2)).any(1) & (rows.evidence[:m] > 0)
    is_peak = xp.pad(is_peak & (rows.inlier_weight[:m] == 0), (0, len(y) - m))
    weights = rows.precision * sites.weights.sum() / rows.precision.sum()
    return rows._replace(inlier_weight=xp.where(is_peak, weights, rows.inlier_weight))


def _bounds(data: Data, site: Int[Array, " n"]) -> Float[Array, "2 k"]:
    """0 for a y of one sign, 0 and 1 for shares, or an extreme value at which y piles up."""
    xp, present = namespace(data.y), (data.weights > 0)[:, None]
    extremes = xp.stack([data.y.min(0), data.y.max(0)])
    (least, most), rounding = extremes + data.level, 2e-7 * abs(data.level)
    is_share = (least >= -rounding) & (most <= 1 + rounding)
    lower = xp.where(least >= -rounding, 0, -np.inf)
    upper = xp.where(is_share, 1, xp.where(most <= rounding, 0, np.inf))

    at_extreme = 1.0 * ((data.y[:, None] == extremes) & present[:, None])
    sites = (segment_sum(at_extreme, site, len(site)) > 0).sum(0)
    piles_up = (sites >= _FEWEST_AT_A_BOUND) & (at_extreme.sum(0) >= data.size / 50)
    return xp.where(piles_up, extremes + data.level, xp.stack([lower, upper]))


def _merge(data: Data, is_inlier: Array) -> tuple[Sites, Rows]:
    xp, n, present = namespace(data.X), len(data.X), data.weights > 0
    index = xp.arange(n, dtype=np.int32)
    keys = [data.X] if data.groups is None else [data.X, data.groups]
    leader = copies.first_equal(present, *keys)
    site = ((leader == index).cumsum() - 1)[leader].astype(np.int32)
    heads = segment_sum(xp.where(leader == index, index, 0), site, n)

    site_weights = segment_sum(data.weights, site, n)
    unit = safe_divide((site_weights > 0).sum(), data.weights.sum())
    weights, site_weights = data.weights * unit, site_weights * unit
    # About the first row's y, so that a site of equal rows has exactly their value.
    excess = segment_sum(weights[:, None] * (data.y - data.y[leader]), site, n)
    site_y = data.y[heads] + safe_divide(excess, site_weights[:, None])
    labels = index if data.groups is None else data.groups[heads]

    run = copies.first_equal(present, data.X, data.y, in_runs_of=copies.LEFT_OUT_TOGETHER)
    ones = 1.0 * present
    together = segment_sum(ones, run, n)[run]
    empties_its_site = (together >= segment_sum(ones, site, n)[site]) | (data.groups is not None)
    if data.groups is None:
        fold = run % FOLDS
    else:
        fold = (segment_sum(ones, data.groups, n) > 0).cumsum()[data.groups] % FOLDS
    held_out = HeldOut(
        site=site,
        y=data.y,
        weight=segment_sum(weights, run, n)[run],
        label=xp.where(empties_its_site, labels[site], -1),
        fold=fold.astype(np.int32),
    )
    mean_one = data.weights * safe_divide(data.size, data.weights.sum())
    rows = Rows(held_out, weights * is_inlier, mean_one, safe_divide(ones, together), data.groups)
    return Sites(data.X[heads], site_y, site_weights, labels), rows


def nothing_held_out(m: int, y: Array) -> HeldOut:
    """For queries: a site and a label that no row has, and the sum over all the folds."""
    site, label, fold = (np.full(m, each, np.int32) for each in (-3, -1, FOLDS))
    held_out = HeldOut(site, np.zeros((m, y.shape[1]), y.dtype), np.zeros(m, y.dtype), label, fold)
    return jax.tree.map(namespace(y).asarray, held_out)


def validation_rows(y: Float[Array, "n k"]) -> int:
    """The most rows that are held out in turn. Each keeps k estimates from every expert."""
    return max(2**20 // max(y.shape[1], 16), 1024)


def validation_part[T](rows: T, y: Float[Array, "n k"]) -> T:
    """The first of the shuffled rows; or the first sites, which are theirs."""
    return jax.tree.map(lambda field: field[: validation_rows(y)], rows)


def values_at(
    sites: Sites, index: Int[Array, "m J"], held_out: HeldOut
) -> tuple[Float[Array, "m J k"], Float[Array, "m J"]]:
    """The y and the weights of each query's listed sites, less what is held out."""
    xp, y, weights = (
        namespace(index),
        take(sites.y, index),
        take(sites.weights, index) * (index >= 0),
    )
    taken = (index == held_out.site[:, None]) * held_out.weight[:, None]
    left = xp.where(weights - taken > 1e-6 * weights, weights - taken, 0)
    return y + safe_divide(taken, left)[..., None] * (y - held_out.y[:, None]), left


def inlying_sites(sites: Sites, rows: Rows) -> Sites:
    """With weight 0 at each site that holds a wild y."""
    weights = segment_sum(rows.inlier_weight, rows.held_out.site, len(sites.weights))
    return sites._replace(weights=sites.weights * (weights > 0.9999 * sites.weights))


def first_at_its_site(site: Int[Array, " m"]) -> Any:
    """Sites are numbered in the order of their first rows."""
    return namespace(site).diff(cummax(site), prepend=-1) > 0
