"""Distances from a tile of queries to every row: by differences, or by one matmul."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jkr._engine.tiles import map_tiles, tile_size
from jkr._jax import root
from jkr.metrics import Embedded, Euclidean, Metric, Periodic


class Distances(NamedTuple):
    """ρ, and (ρ/unit)². A formula reads the one it needs, and XLA drops the other."""

    plain: Array
    squared: Array


class Space:
    """The rows, laid out once for all the tiles of a pass."""

    def __init__(self, X: Array, metric: Metric, penalty: ArrayLike = 0) -> None:
        """`by_matmul` adds `penalty` to each row's squared distances."""
        self.X, self.metric = X, metric
        # Dividing by a power of two is exact, and keeps squares in range in any units.
        self.unit = _typical_power_of_two(X) if isinstance(metric, Euclidean) else jnp.ones(())
        # What `exact` holds for a query. Its forward pass fuses over columns; a gradient cannot.
        self.floats = max(len(X), X.size // 8)
        self.has_matmul = isinstance(metric, Embedded) and X.shape[1] > 2
        self._columns = jnp.moveaxis(self._in_units(X), 0, -1)
        if isinstance(metric, Embedded):
            self._centre = _robust_centre(lax.stop_gradient(X))
            rows = self._embedded(X)
            norms = (rows**2).sum(1, keepdims=True)
            self._largest, norms = norms.max(), norms + jnp.reshape(penalty, (-1, 1))
            self._factor = jnp.concatenate([-2 * rows, norms, jnp.ones_like(norms)], 1).T

    def exact(self, queries: Array) -> Distances:
        """(tile, n) distances, each as accurate as the metric's own formula."""
        from_squares = isinstance(self.metric, (Embedded, Periodic))
        formula = self.metric.squared if from_squares else self.metric.distance
        pairwise = jax.vmap(jax.vmap(formula, (None, -1)), (0, None))

        def on_tile(tile: Array) -> Array:
            return pairwise(self._in_units(tile), self._columns)

        values = map_tiles(on_tile, queries, tile_size(self.floats))
        if from_squares:
            return Distances(root(values) * self.unit, values)
        return Distances(values, values**2)

    def between(self, query: Array, points: Array) -> Array:
        """Exact distances from one query to a few points."""
        if isinstance(self.metric, Embedded):
            return root(self.squared_between(query, points)) * self.unit
        return jax.vmap(self.metric.distance, (None, 0))(query, points)

    def squared_between(self, query: Array, points: Array) -> Array:
        """(ρ/unit)² from one query to a few points."""
        if isinstance(self.metric, Embedded):
            return (self.metric.embed(self._in_units(points - query)) ** 2).sum(1)
        return jax.vmap(self.metric.squared, (None, 0))(query, points)

    def in_range(self, queries: Array) -> Array:
        """Whether `by_matmul` stays finite, which a wild row or query may prevent."""
        return jnp.maximum(self._largest, (self._embedded(queries) ** 2).sum(1).max()) < 1e35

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
        if not self.has_matmul:
            return self.exact(queries)
        accurate = (self.rounding(queries) <= tolerance).all() & self.in_range(queries)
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
