"""Where distances are measured: the map from the user's columns, and the sites in its image."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jkr._engine.distances import Space
from jkr._engine.tiles import map_queries
from jkr._jax import pytree, ratio
from jkr.auto.sites import Probe, Rows, Sites, neighbors, no_probe, probed
from jkr.metrics import Embedded, Linear, Metric, Scaled

NEIGHBORS = 64
RIDGE_NEIGHBORS = 96
_MAIN_AXES = 12


class Nearest(NamedTuple):
    """`(m, J)` sites or cells, nearest first."""

    indices: Array  # −1 at an unfilled place
    distances: Array  # 0 there


class Asked(NamedTuple):
    """Queries, or rows as probes, with their nearest sites."""

    points: Array
    plain: Array  # the same before the learned map
    probes: Probe
    sites: Nearest
    judges: Nearest  # among the sites that were probed


@pytree
class Frame:
    """Standardises the columns, then applies a learned map. A given metric has no frame."""

    centre: Array
    scales: Array  # 1/sd, and 0 for a constant column
    stretch: Array  # (d,)
    mixing: Array | None = None  # (d, d)

    def standard(self, points: Array) -> Array:
        return (points - self.centre) * self.scales

    def learned(self, standard: Array) -> Array:
        z = standard * self.stretch
        return z if self.mixing is None else z + z @ self.mixing

    def metric(self) -> Metric:
        """The same distances, on the user's columns."""
        if self.mixing is None:
            return Scaled(self.scales * self.stretch)
        return Linear(self.learned(jnp.diag(self.scales)).T)


@pytree
class Geometry:
    """The sites and their metric."""

    sites: Sites
    metric: Metric
    axes: Array | None  # (d, p): the offsets' main axes; None without offsets
    weight: Array  # of all the sites
    judging: Array | None  # (PROBES,) whether a site holds a probed row; None if all do

    @property
    def p(self) -> int:
        return 0 if self.axes is None else self.axes.shape[1]

    def ask(self, points: Array, plain: Array, probes: Probe | None, with_ridge: bool) -> Asked:
        """Finds the nearest sites."""

        def among(sites: Sites, count: int) -> Nearest:
            index = neighbors(sites, self.metric, points, count, probes)
            return Nearest(index, self.all_distances(points, index))

        judges = nearest = among(self.sites, RIDGE_NEIGHBORS if with_ridge else NEIGHBORS)
        if self.judging is not None:
            first = probed(self.sites)
            judges = among(first._replace(weights=first.weights * self.judging), NEIGHBORS)
        taken = no_probe(len(points), self.sites.y.shape[1]) if probes is None else probes
        return Asked(points, plain, taken, nearest, judges)

    def distances(self, query: Array, index: Array) -> Array:
        """To the listed sites; 0 at an unfilled place."""
        space = Space(self.sites.points, self.metric)
        return jnp.where(index >= 0, space.between(query, self.sites.points[index]), 0)

    def all_distances(self, queries: Array, index: Array) -> Array:
        return map_queries(
            self.distances, queries, index, floats=index.shape[1] * self.sites.points[0].size
        )

    def offsets(self, query: Array, points: Array) -> Array:
        """`(J, d)`, in the metric's own coordinates."""
        return jax.vmap(self.metric.offsets, (None, 0))(query, points)

    def main_offsets(self, query: Array, points: Array) -> Array:
        """`(J, p)`, along the main axes."""
        if self.axes is None:
            return jnp.zeros((len(points), 0))
        return self.offsets(query, points) @ self.axes

    def main_offsets_to(self, queries: Array, index: Array) -> Array:
        """`(m, J, p)`, to the listed sites."""
        return jax.vmap(self.main_offsets)(queries, self.sites.points[index])

    def flat(self, points: Array) -> Array:
        """Euclidean coordinates, if the metric has them."""
        assert isinstance(self.metric, Embedded)
        return self.offsets(self.sites.points[0], points)


def geometry_of(sites: Sites, metric: Metric, rows: Rows) -> Geometry:
    site = probed(rows.probes.site)
    held = None if len(site) == len(sites.points) else jnp.arange(len(site)) <= site.max()
    return Geometry(
        sites,
        metric,
        _main_axes(sites, metric) if metric.has_offsets else None,
        sites.weights.sum(),
        held,
    )


def _main_axes(sites: Sites, metric: Metric) -> Array:
    offsets = jax.vmap(metric.offsets, (None, 0))(sites.points[0], sites.points)
    if offsets.shape[1] <= 2:
        return jnp.eye(offsets.shape[1])
    offsets = ratio(offsets - sites.weights @ offsets / sites.weights.sum(), jnp.abs(offsets).max())
    return jnp.linalg.eigh((offsets.T * sites.weights) @ offsets)[1][:, ::-1][:, :_MAIN_AXES]
