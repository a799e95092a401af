"""Distances from a tile of queries to every row: by differences, or by one matmul."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Shaped

from jkr._core.compiling import own_settings
from jkr._core.numerics import anywhere, namespace, safe_divide, safe_sqrt, stop_gradient, sum_last
from jkr._engine.backend import on_cpu, tile_size
from jkr._engine.cpu import great_circles
from jkr._engine.stages import hot
from jkr._engine.tiles import map_tiles
from jkr.metrics import Embedded, Euclidean, Haversine, Metric, Periodic

_FEW_COLUMNS = 5  # in which differences are quicker than a matmul


class Distances(NamedTuple):
    """ρ, and (ρ/unit)². A formula reads the one it needs, and XLA drops the other."""

    plain: Array
    squared: Array


class Space:
    """The rows, laid out once for all the tiles of a pass."""

    def __init__(
        self, X: Array, metric: Metric, penalty: ArrayLike = 0, alone: bool = False
    ) -> None:
        """`by_matmul` adds `penalty` to the squares. For a query `alone`, no layout would pay."""
        self.X, self.metric = X, metric
        self._alone = alone and isinstance(metric, Embedded)
        # Dividing by a power of two is exact, and keeps squares in range in any units.
        self.unit = _typical_power_of_two(X) if isinstance(metric, Euclidean) else jnp.ones(())
        # What `exact` holds for a query. Its forward pass fuses over columns; a gradient cannot.
        self.floats = max(len(X), X.size // 8)
        self.has_matmul = isinstance(metric, Embedded) and X.shape[1] > _FEW_COLUMNS and not alone
        self._columns = jnp.moveaxis(self._in_units(X), 0, -1)
        by_polynomials = type(metric) is Haversine and on_cpu() and X.dtype == jnp.float32
        self._great_circles = great_circles(X) if by_polynomials else None
        if isinstance(metric, Embedded):
            self._centre = _robust_centre(lax.stop_gradient(X))
            rows = self._embedded(X)
            norms = (rows**2).sum(1, keepdims=True)
            self._largest, norms = norms.max(), norms + jnp.reshape(penalty, (-1, 1))
            self._right = jnp.concatenate([-2 * rows, norms, jnp.ones_like(norms)], 1).T

    def exact(self, queries: Array) -> Distances:
        """(tile, n) distances, each as accurate as the metric's own formula."""
        if self._alone:
            return self._from_squares(self._fixed_squares(queries), queries, False)
        values = _by_differences(self.metric, self._columns, self._in_units(queries))
        if isinstance(self.metric, (Embedded, Periodic)):
            return Distances(safe_sqrt(values) * self.unit, values)
        return Distances(values, values**2)

    def within(self, queries: Array, tolerance: Array) -> Distances:
        """Distances whose squares are right to `tolerance`: by matmul if that is good enough."""
        if self._great_circles is not None:
            squares = self._great_circles(queries, tolerance)
            return Distances(safe_sqrt(squares), squares)
        if not isinstance(self.metric, Embedded):
            return self.exact(queries)
        error = jnp.where(
            self.in_range(queries), (self.rounding(queries) / tolerance).max(), jnp.inf
        )
        if self.has_matmul:
            left, right, fixed = lax.stop_gradient((self._left(queries), self._right, queries))
            too_coarse = anywhere(~(error <= 1))
            squares = lax.cond(too_coarse, self._fixed_squares, lambda _: left @ right, fixed)
        else:
            squares = self._fixed_squares(queries)
        # A derivative loses digits as |q|/h, and a square as |q|²/h², so it bears far more.
        return self._from_squares(squares, queries, error <= 1000)

    def _fixed_squares(self, queries: Array) -> Array:
        X, metric, columns, queries = lax.stop_gradient(
            (self.X, self.metric, self._columns, queries)
        )
        if self._alone:
            return _from_one(X, metric, queries)
        return _by_differences(metric, columns, self._in_units(queries))

    def _from_squares(self, squares: Array, queries: Array, rough: ArrayLike) -> Distances:
        factors, parts = (
            (self._left(queries), self._right),
            (self.metric, self._columns, self._in_units(queries)),
        )
        squares = _with_derivative(squares, rough, factors, parts)
        return Distances(safe_sqrt(squares) * self.unit, squares)

    def between(self, query: Array, points: Array) -> Array:
        """Exact distances from one query to a few points."""
        if isinstance(self.metric, Embedded):
            return safe_sqrt(self.squared_between(query, points)) * self.unit
        return jax.vmap(self.metric.distance, (None, 0))(query, points)

    def squared_between(self, query: Array, points: Array) -> Array:
        """(ρ/unit)² from one query to a few points."""
        if isinstance(self.metric, Embedded):
            squares = self.metric.embed(self._in_units(points - query)) ** 2
            return sum_last(squares) if squares.shape[1] < 16 else squares.sum(1)
        return jax.vmap(self.metric.squared, (None, 0))(query, points)

    def in_range(self, queries: Array) -> Array:
        """Whether `by_matmul` stays finite, which a wild row or query may prevent."""
        return jnp.maximum(self._largest, (self._embedded(queries) ** 2).sum(1).max()) < 1e35

    def by_matmul(self, queries: Array) -> Float[Array, "m n"]:
        """(ρ/unit)² as |q|² + |x|² − 2q·x, which is wrong by about `rounding`."""
        return self._left(queries) @ self._right

    def _left(self, queries: Array) -> Array:
        points = self._embedded(queries)
        norms = (points**2).sum(1, keepdims=True)
        return jnp.concatenate([points, jnp.ones_like(norms), norms], 1)

    def rounding(self, queries: Array) -> Float[Array, " m"]:
        """The size of `by_matmul`'s error at rows near each query."""
        points = self._embedded(queries)
        return jnp.finfo(points.dtype).eps * (points.shape[1] + 2) ** 0.5 * (points**2).sum(1)

    def _in_units(self, points: Array) -> Array:
        return points * (1 / self.unit) if isinstance(self.metric, Euclidean) else points

    def _embedded(self, points: Array) -> Array:
        assert isinstance(self.metric, Embedded)
        return self.metric.embed(self._in_units(points - self._centre))


def offsets_to(
    metric: Metric, queries: Shaped[Array, "m ..."], points: Shaped[Array, "m J ..."]
) -> Float[Array, "m J d"]:
    """Where each query's own points lie, as seen from it."""
    if isinstance(metric, Embedded):
        return metric.embed(points - queries[:, None])
    return _to_listed(metric, queries, points, formula="offsets")


def distances_to(metric: Metric, queries: Array, points: Array) -> Float[Array, "m J"]:
    """How far they lie."""
    if not isinstance(metric, Embedded):
        return _to_listed(metric, queries, points, formula="distance")
    offsets = offsets_to(metric, queries, points)
    if offsets.shape[2] == 1:
        return abs(offsets[..., 0])
    # In units of a typical offset, squares stay in range whatever the user's units are.
    xp, sample = namespace(offsets), offsets[:, :: -(-offsets.shape[1] // 8)]
    sizes = stop_gradient(abs(sample).max(2))
    logs = xp.log2(xp.where(sizes > 0, sizes, 1).clip(1e-30, 1e30))
    unit = xp.exp2(safe_divide(sum_last(logs), sum_last((sizes > 0).astype(logs.dtype))))[:, None]
    return safe_sqrt(sum_last((offsets * (1 / unit[..., None])) ** 2)) * unit


@hot
def _to_listed(metric: Metric, queries: Array, points: Array, *, formula: str) -> Array:
    return jax.vmap(jax.vmap(getattr(metric, formula), (None, 0)))(queries, points)


def _by_differences(metric: Metric, columns: Array, queries: Array) -> Array:
    """`(m, n)` distances; or their squares, if the metric finds those first."""
    formula = metric.squared if isinstance(metric, (Embedded, Periodic)) else metric.distance
    pairwise = jax.vmap(jax.vmap(formula, (None, -1)), (0, None))
    size = tile_size(max(columns.shape[-1], columns.size // 8))
    return map_tiles(lambda tile: pairwise(tile, columns), queries, size)


@jax.custom_batching.custom_vmap
def _from_one(X: Array, metric: Metric, query: Array) -> Array:
    """`(1, n)` squares, from the rows as they lie."""
    return Space(X, metric).squared_between(query[0], X)[None]


@_from_one.def_vmap
@own_settings()
def _from_many(_: int, batched: Any, *arguments: Any) -> tuple[Array, bool]:
    # Under `vmap` the query is not alone, and `_from_one` would store queries × rows × columns.
    def laid_out(X: Array, metric: Metric, query: Array) -> Array:
        return Space(X, metric).exact(query).squared

    axes = jax.tree.map(lambda each: 0 if each else None, tuple(batched))
    return jax.vmap(laid_out, axes)(*arguments), True


@jax.custom_jvp
def _with_derivative(squares: Array, rough: ArrayLike, factors: Any, parts: Any) -> Array:
    """`squares`, differentiated as the `factors`' product if `rough`, and else by differences."""
    return squares


@_with_derivative.defjvp
@own_settings()
def _with_derivative_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (_, rough, (left, right), parts), (*_, (left_move, right_move), moves) = primals, tangents

    def of_product() -> Array:
        # The barrier keeps the backward matmul in the orientation that is quick.
        return left_move @ right + lax.optimization_barrier(left.T).T @ right_move

    def of_differences() -> Array:
        return jax.jvp(jax.checkpoint(_by_differences), parts, moves)[1]

    return _with_derivative(*primals), lax.cond(rough, of_product, of_differences)


def _typical_power_of_two(X: Array) -> Array:
    sizes = jnp.abs(lax.stop_gradient(_spread_sample(X, 32))).max(1)
    exponent = jnp.frexp(sizes)[1].sum() // jnp.maximum((sizes > 0).sum(), 1)
    return jnp.ldexp(jnp.ones(()), jnp.clip(exponent, -120, 120))


def _robust_centre(X: Array) -> Array:
    """The mean of the rows that are not far out, so that one wild row costs the rest nothing."""
    sample = _spread_sample(X, 512)
    gaps = jnp.abs(sample - sample.mean(0)).sum(1, keepdims=True)
    near = gaps <= 2 * gaps.mean()
    return jnp.where(near, sample, 0).sum(0) / jnp.maximum(near.sum(), 1)


def _spread_sample(X: Array, most: int) -> Array:
    return X[:: -(-len(X) // most)]
