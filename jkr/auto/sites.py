"""Merges rows that share a point into sites, so that ties and repeats cost no neighbours."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jkr import _strays
from jkr._data import Data
from jkr._engine import leaving
from jkr._engine.leaving import LeftOut
from jkr._engine.nearest import search
from jkr._jax import ratio
from jkr.metrics import Metric

T = TypeVar("T")

FOLDS = 16
PROBES = 2**16  # the most rows that are predicted from the others, to judge the candidates by
_FENCE = 4.0  # in ranges of the central 98% of y


class Sites(NamedTuple):
    """The distinct points (within each group), in shuffled order, padded to n at weight 0."""

    points: Array
    y: Array  # (n, k), the mean of the site's rows
    weights: Array  # (n,), their sum; 1 on average
    labels: Array  # (n,): its group, or its own index


class Probe(NamedTuple):
    """What must be taken out of the sites to predict one row honestly. Fields may be batched."""

    site: Array
    y: Array
    taken: Array  # from its site: its own weight and its copies'
    label: Array  # sites with this label are hidden whole
    fold: Array  # coarse cells give up this fold


class Rows(NamedTuple):
    """The training rows, in the sites' terms."""

    probes: Probe
    tame: Array  # the weight on the sites' scale, or 0 if y is wild
    precision: Array  # the weight, 1 on average
    evidence: Array  # copies carry one row's worth between them; 0 if absent
    groups: Array | None


def no_probe(m: int, k: int) -> Probe:
    """For queries, from which nothing is hidden."""
    none = jnp.full(m, -1, jnp.int32)
    return Probe(none - 2, jnp.zeros((m, k)), jnp.zeros(m), none, none + 1 + FOLDS)


def merge(data: Data, is_tame: Array) -> tuple[Sites, Rows]:
    """The sites of cleaned, shuffled rows."""
    n, present = len(data.X), data.weights > 0
    keys = [data.X] if data.groups is None else [data.X, data.groups]
    leader, _ = leaving.first_copy(present, *keys)
    site = (jnp.cumsum(leader == jnp.arange(n)) - 1).astype(jnp.int32)[leader]

    def total(values: Array, by: Array = site) -> Array:
        return jax.ops.segment_sum(values, by, n)

    weights = data.weights * ratio((total(data.weights) > 0).sum(), data.weights.sum())
    heads = jnp.zeros(n, jnp.int32).at[site].set(leader)
    labels = jnp.arange(n, dtype=jnp.int32) if data.groups is None else data.groups[heads]
    # About the first row's y, so that a site of equal rows has exactly their value.
    excess = ratio(total(weights[:, None] * (data.y - data.y[leader])), total(weights)[:, None])
    sites = Sites(data.X[heads], data.y[heads] + excess, total(weights), labels)

    chunk, rows = leaving.tuning_labels(data)[0], present.astype(float)
    copies = total(rows, chunk)[chunk]
    hidden = (copies >= total(rows)[site]) | (data.groups is not None)
    if data.groups is None:
        unit = jnp.full(n, n, jnp.int32).at[chunk].min(jnp.arange(n, dtype=jnp.int32))[chunk]
    else:
        unit = jnp.cumsum(total(rows, data.groups) > 0)[data.groups]
    label = jnp.where(hidden, labels[site], -1)
    probes = Probe(
        site, data.y, total(weights, chunk)[chunk], label, (unit % FOLDS).astype(jnp.int32)
    )
    precision = data.weights * ratio(data.size, data.weights.sum())
    return sites, Rows(probes, weights * is_tame, precision, ratio(rows, copies), data.groups)


def probed(rows: T) -> T:
    """The first of the shuffled rows; or the first sites, which are theirs."""
    return jax.tree.map(lambda field: field[:PROBES], rows)


def tame(data: Data) -> Array:
    """The weights, with 0 for a row whose y is so wild that it would swamp any sum it joins."""
    ordered = jnp.sort(jnp.where(data.weights[:, None] > 0, data.y, jnp.inf), 0)
    count = data.size.astype(jnp.int32)
    trim = jnp.where(count >= 20, jnp.maximum(count // 100, 1), 0)
    low, high = ordered[trim], ordered[count - 1 - trim]
    beyond = jnp.maximum(low - data.y, data.y - high) > _FENCE * (high - low)
    weights = _strays.without_strays(data, _strays.inliers_of_y(data)).weights
    return jnp.where((beyond & (high > low)).any(1) | (weights == 0), 0, data.weights)


def neighbors(
    sites: Sites, metric: Metric, queries: Array, k: int, probes: Probe | None, exact: bool = True
) -> Array:
    """`(m, k)` nearest sites."""
    left_out = None if probes is None else LeftOut(sites.labels[None], probes.label[:, None])
    return search(sites.points, sites.weights > 0, metric, queries, k, left_out, exact=exact)


def listed(sites: Sites, index: Array, probe: Probe) -> tuple[Array, Array]:
    """The y and the weights of one query's listed sites, less what its probe takes out."""
    y, weights = sites.y[index], sites.weights[index] * (index >= 0)
    taken = jnp.where(index == probe.site, probe.taken, 0)
    left = jnp.where(weights - taken > 1e-6 * weights, weights - taken, 0)
    return y + ratio(taken, left)[:, None] * (y - probe.y), left


def without_wild(sites: Sites, rows: Rows) -> Sites:
    tame = jax.ops.segment_sum(rows.tame, rows.probes.site, len(rows.tame))
    return sites._replace(weights=jnp.where(tame > 0.9999 * sites.weights, sites.weights, 0))
