"""Where distances are measured: the map from the user's columns, and the sites in its image."""

import jax
import jax.numpy as jnp
from jax import Array

from jkr._engine.distances import Space
from jkr._engine.tiles import map_queries
from jkr._jax import pytree, ratio
from jkr.auto.sites import Sites
from jkr.metrics import Embedded, Linear, Metric, Scaled

_MAIN_AXES = 12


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


def geometry_of(sites: Sites, metric: Metric) -> Geometry:
    if not metric.has_offsets:
        return Geometry(sites, metric, None)
    offsets = Geometry(sites, metric, None).offsets(sites.points[0], sites.points)
    if offsets.shape[1] <= 2:
        return Geometry(sites, metric, jnp.eye(offsets.shape[1]))
    offsets = ratio(offsets - sites.weights @ offsets / sites.weights.sum(), jnp.abs(offsets).max())
    vectors = jnp.linalg.eigh((offsets.T * sites.weights) @ offsets)[1]
    return Geometry(sites, metric, vectors[:, ::-1][:, :_MAIN_AXES])
