"""Distances from a tile of queries to every row: by differences, or by one matmul."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkr._engine.tiles import map_tiles, tile_size
from jkr._jax import root
from jkr.metrics import Embedded, Euclidean, Metric, Periodic


class Distances(NamedTuple):
    """ρ, and (ρ/unit)². A formula reads the one it needs, and XLA drops the other."""

    plain: Array
    squared: Array


class Space:
    """The rows, laid out once for all the tiles of a pass."""

    def __init__(self, X: Array, metric: Metric) -> None:
        self.X, self.metric = X, metric
        # Dividing by a power of two is exact, and keeps squares in range in any units.
        self.unit = _typical_power_of_two(X) if isinstance(metric, Euclidean) else jnp.ones(())
        self._columns = jnp.moveaxis(self._in_units(X), 0, -1)
        if isinstance(metric, Embedded):
            self._centre = _robust_centre(lax.stop_gradient(X))
            rows = self._embedded(X)
            norms = (rows**2).sum(1, keepdims=True)
            self._factor = jnp.concatenate([-2 * rows, norms, jnp.ones_like(norms)], 1).T

    def exact(self, queries: Array) -> Distances:
        """(tile, n) distances, each as accurate as the metric's own formula."""
        from_squares = isinstance(self.metric, (Embedded, Periodic))
        formula = self.metric.squared if from_squares else self.metric.distance
        pairwise = jax.vmap(jax.vmap(formula, (None, -1)), (0, None))

        def on_tile(tile: Array) -> Array:
            return pairwise(self._in_units(tile), self._columns)

        # The forward pass fuses over the columns, but a gradient stores some arrays of them.
        values = map_tiles(on_tile, queries, tile_size(max(len(self.X), self.X.size // 8)))
        if from_squares:
            return Distances(root(values) * self.unit, values)
        return Distances(values, values**2)

    def between(self, query: Array, points: Array) -> Array:
        """Exact distances from one query to a few points."""
        distance = jax.vmap(self.metric.distance, (None, 0))
        return distance(self._in_units(query), self._in_units(points)) * self.unit

    def by_matmul(self, queries: Array) -> Array:
        """(tile, n) of (ρ/unit)² as |q|² + |x|² − 2q·x, which is wrong by about `rounding`."""
        points = self._embedded(queries)
        norms = (points**2).sum(1, keepdims=True)
        return jnp.concatenate([points, jnp.ones_like(norms), norms], 1) @ self._factor

    def rounding(self, queries: Array) -> Array:
        """(tile,) the size of `by_matmul`'s error at rows near each query."""
        points = self._embedded(queries)
        return jnp.finfo(points.dtype).eps * (points.shape[1] + 2) ** 0.5 * (points**2).sum(1)

    def within(self, queries: Array, tolerance: Array) -> Distances:
        """Distances whose squares are right to `tolerance`: by matmul if that is good enough."""
        if not isinstance(self.metric, Embedded) or self.X.shape[1] <= 2:
            return self.exact(queries)
        # The limit keeps squares finite, even beside a wild row.
        accurate = (self.rounding(queries) <= tolerance).all() & (self._factor[-2].max() < 1e36)
        branches = (self.by_matmul, lambda tile: self.exact(tile).squared)
        squared = lax.cond(accurate, *map(jax.checkpoint, branches), queries)
        return Distances(root(squared) * self.unit, squared)

    def _in_units(self, points: Array) -> Array:
        return points * (1 / self.unit) if isinstance(self.metric, Euclidean) else points

    def _embedded(self, points: Array) -> Array:
        assert isinstance(self.metric, Embedded)
        return self.metric.embed(self._in_units(points - self._centre))


def _typical_power_of_two(X: Array) -> Array:
    sizes = jnp.abs(lax.stop_gradient(_spread_sample(X))).max(1)
    exponent = jnp.frexp(sizes)[1].sum() // jnp.maximum((sizes > 0).sum(), 1)
    return jnp.ldexp(jnp.ones(()), jnp.clip(exponent, -120, 120))


def _robust_centre(X: Array) -> Array:
    """The mean of the rows that are not far out, so that one wild row costs the rest nothing."""
    sample = _spread_sample(X)
    gaps = jnp.abs(sample - sample.mean(0)).sum(1, keepdims=True)
    near = gaps <= 2 * gaps.mean()
    return jnp.where(near, sample, 0).sum(0) / jnp.maximum(near.sum(), 1)


def _spread_sample(X: Array) -> Array:
    return X[:: max(1, len(X) // 512)]
