"""Metrics: the distance ρ(a, b) between two points.

Any function of two points that JAX can trace serves as a metric, whatever their shape. Local
polynomials (`degree > 0`) are fitted in a metric's offsets, so they need a metric that has some.

| metric | ρ(a, b) | offsets |
|---|---|---|
| `euclidean` | ‖a − b‖₂ | b − a |
| `manhattan`, `chebyshev` | ‖a − b‖₁, ‖a − b‖∞ | b − a |
| `scaled(w)`, `linear(A)` | ‖w(a − b)‖₂, ‖A(a − b)‖₂ | w(b − a), A(b − a) |
| `periodic(periods)` | ‖a − b‖₂, each difference wrapped | wrapped |
| `haversine` | great-circle km between (latitude, longitude) in degrees | km east and north |
| `cosine` | 1 − cos of the angle | none |
| `hamming` | the share of places that differ | none |
| `gower(X, categorical)` | the mean of range-scaled gaps and of mismatches | none |
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jkr._core.arrays import numeric, require
from jkr._core.compiling import as_pytree, compiled, own_settings, pytree
from jkr._core.numerics import namespace, safe_divide, safe_sqrt
from jkr._core.times import in_seconds
from jkr._core.wild import inliers

__all__ = [
    "Metric",
    "chebyshev",
    "cosine",
    "euclidean",
    "gower",
    "hamming",
    "haversine",
    "linear",
    "manhattan",
    "periodic",
    "scaled",
]

EARTH_RADIUS_KM = 6371.0088

MetricLike = Callable[[Array, Array], Array]


class Metric:
    """A metric as a pytree. Calling it gives the distance between two points."""

    shift_invariant: ClassVar[bool] = False  # so inputs can be centred before they are rounded
    has_offsets: ClassVar[bool] = True
    monotone: ClassVar[bool] = False  # in one column ρ grows with |a − b|, so columns have ends
    total: ClassVar[bool] = True  # finite points never give NaN
    discrete: ClassVar[bool] = False  # integers stay integers, and rounding is not judged
    has_coordinates: ClassVar[bool] = False

    @property
    def indexed(self) -> bool:
        """Whether the engine's indexes know this metric, as they cannot know a user's subclass."""
        return self.has_offsets and type(self).__module__ == __name__

    @own_settings()
    def __call__(self, a: ArrayLike, b: ArrayLike) -> Array:
        dtype = None if self.discrete else float
        return self.distance(jnp.asarray(a, dtype).ravel(), jnp.asarray(b, dtype).ravel())

    def distance(self, a: Array, b: Array) -> Array:
        """ρ between two flat points."""
        return safe_sqrt(self.squared(a, b))

    def squared(self, a: Array, b: Array) -> Array:
        """ρ². A subclass defines this or `distance`."""
        return self.distance(a, b) ** 2

    def offsets(self, a: Array, b: Array) -> Array:
        """The coordinates of b as seen from a."""
        return b - a

    def coordinates(self, points: Array) -> Array:
        """Places `(m, d)` points in a Euclidean space, where short distances are the metric's."""
        raise NotImplementedError

    def slope(self, coefficients: Array) -> Array:
        """Turns a slope per offset into a slope per column."""
        return coefficients

    def columns(self) -> int | None:
        """How many columns the points must have, if that is fixed."""
        return None

    def check(self, points: Any, name: str) -> None:
        """Raises if concrete `points` lie outside the metric's domain."""


class Embedded(Metric):
    """A metric that is Euclidean after a linear map, so that a matmul can give its distances."""

    shift_invariant = monotone = has_coordinates = True

    def embed(self, points: Array) -> Array:
        """Applies the map to the last axis."""
        return points

    def coordinates(self, points: Array) -> Array:
        return self.embed(points)

    def offsets(self, a: Array, b: Array) -> Array:
        return self.embed(b - a)


def _fold_columns(join: Callable[..., Array], term: Callable[..., Array], *vectors: Array) -> Array:
    """Joins term(aₖ, bₖ, …) over k, unrolled so that XLA stores no pairs × columns array."""

    def add(total: Array, entries: Any) -> tuple[Array, None]:
        return join(total, term(*entries)), None

    first = term(*(v[0] for v in vectors))
    return lax.scan(add, first, [v[1:] for v in vectors], unroll=128)[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sum_columns(term: Callable[..., Array], *vectors: Array) -> Array:
    return _fold_columns(jnp.add, term, *vectors)


@_sum_columns.defjvp
@own_settings()
def _sum_columns_jvp(term: Callable[..., Array], vectors: Any, tangents: Any) -> Any:
    def total(*vectors: Array) -> Array:
        # Unrolled, the transpose has a reduction for each column: quick, but slow to compile.
        few = len(vectors[0]) <= 8
        return sum(map(term, *vectors), jnp.zeros(())) if few else term(*vectors).sum()

    return _sum_columns(term, *vectors), jax.jvp(total, vectors, tangents)[1]


@jax.custom_jvp
def _gap(a: Array, b: Array) -> Array:
    """|a − b|, with the symmetric gradient 0 at a = b."""
    return jnp.abs(a - b)


_gap.defjvp(lambda at, by: (_gap(*at), (by[0] - by[1]) * jnp.sign(at[0] - at[1])))


def _wrap(difference: Array, period: ArrayLike) -> Array:
    """Into [−period/2, period/2]; a period of 0 means none."""
    return difference - period * jnp.round(difference * safe_divide(1, period))


@pytree
class Euclidean(Embedded):
    def squared(self, a: Array, b: Array) -> Array:
        return _sum_columns(lambda a, b: (a - b) ** 2, a, b)


@pytree
class Scaled(Embedded):
    w: Array

    def squared(self, a: Array, b: Array) -> Array:
        w = jnp.broadcast_to(self.w, a.shape)
        return _sum_columns(lambda a, b, w: (w * (a - b)) ** 2, a, b, w)

    def embed(self, points: Array) -> Array:
        return points * self.w

    def slope(self, coefficients: Array) -> Array:
        return self.w * coefficients

    def columns(self) -> int | None:
        return self.w.size if self.w.ndim else None


@pytree
class Linear(Embedded):
    A: Array

    def squared(self, a: Array, b: Array) -> Array:
        if self.A.size > 36:  # a smaller product is written out, and fuses over the pairs
            return (self.embed(a - b) ** 2).sum()
        parts = (_sum_columns(lambda a, b, w: w * (a - b), a, b, row) for row in self.A)
        return sum(map(jnp.square, parts), jnp.zeros(()))

    def embed(self, points: Array) -> Array:
        return points @ self.A.T

    def slope(self, coefficients: Array) -> Array:
        return coefficients @ self.A

    def columns(self) -> int:
        return self.A.shape[1]


@pytree
class Manhattan(Metric):
    shift_invariant = monotone = True

    def distance(self, a: Array, b: Array) -> Array:
        return _sum_columns(_gap, a, b)


@pytree
class Chebyshev(Metric):
    shift_invariant = monotone = True

    def distance(self, a: Array, b: Array) -> Array:
        return _fold_columns(jnp.maximum, _gap, a, b) if a.size <= 128 else _gap(a, b).max()


@pytree
class Periodic(Metric):
    periods: Array  # 0 where a column has none
    shift_invariant = has_coordinates = True

    def squared(self, a: Array, b: Array) -> Array:
        periods = jnp.broadcast_to(self.periods, a.shape)
        return _sum_columns(lambda a, b, period: _wrap(a - b, period) ** 2, a, b, periods)

    def offsets(self, a: Array, b: Array) -> Array:
        return _wrap(b - a, self.periods)

    def coordinates(self, points: Array) -> Array:
        xp, radii = namespace(points, self.periods), self.periods / (2 * np.pi)
        angles = safe_divide(points, radii)
        along = xp.where(radii > 0, radii * xp.sin(angles), points)
        return xp.hstack([along, radii * xp.cos(angles)])

    def columns(self) -> int | None:
        return self.periods.size if self.periods.ndim else None


@pytree
class Haversine(Metric):
    total = False
    has_coordinates = True

    def distance(self, a: Array, b: Array) -> Array:
        east, north, up = self._frame(a, b)
        angle = jnp.arctan2(safe_sqrt(east**2 + north**2), up)
        on_earth = (jnp.abs(a[0]) <= 90) & (jnp.abs(b[0]) <= 90)
        return jnp.where(on_earth, EARTH_RADIUS_KM * angle, jnp.nan)

    def offsets(self, a: Array, b: Array) -> Array:
        east, north, up = self._frame(a, b)
        sine = safe_sqrt(east**2 + north**2)
        return (
            EARTH_RADIUS_KM * safe_divide(jnp.arctan2(sine, up), sine, 1) * jnp.stack([east, north])
        )

    def coordinates(self, points: Array) -> Array:
        xp = namespace(points)
        (north, east), (flat, ahead) = xp.sin(xp.radians(points.T)), xp.cos(xp.radians(points.T))
        return EARTH_RADIUS_KM * xp.stack([flat * ahead, flat * east, north], 1)

    @staticmethod
    def _frame(a: Array, b: Array) -> tuple[Array, Array, Array]:
        """The unit vector of b in a's east, north and up; accurate when the two are close."""
        rise, turn = jnp.radians(b[0] - a[0]), jnp.radians(_wrap(b[1] - a[1], 360.0))
        here, there = jnp.radians(a[0]), jnp.radians(b[0])
        bend = 2 * jnp.cos(there) * jnp.sin(turn / 2) ** 2
        north, up = jnp.sin(rise) + jnp.sin(here) * bend, jnp.cos(rise) - jnp.cos(here) * bend
        return jnp.cos(there) * jnp.sin(turn), north, up

    def columns(self) -> int:
        return 2

    def check(self, points: Any, name: str) -> None:
        message = "must hold (latitude, longitude) in degrees, with the latitude within ±90"
        require(abs(points[:, 0]) <= 90, points, name, message)


@pytree
class Cosine(Metric):
    has_offsets = False
    total = False

    def distance(self, a: Array, b: Array) -> Array:
        # Half the squared chord equals 1 − cos, and does not cancel at small angles.
        return euclidean.squared(self.direction(a), self.direction(b)) / 2

    @staticmethod
    def direction(point: Array) -> Array:
        point = point / jnp.abs(point).max()
        return point / jnp.linalg.norm(point)

    def check(self, points: Any, name: str) -> None:
        require((points != 0).any(1), points, name, "must have no zero row under cosine")


@pytree
class Hamming(Metric):
    has_offsets = False
    discrete = True

    def distance(self, a: Array, b: Array) -> Array:
        count = _fold_columns(jnp.add, lambda a, b: jnp.where(a != b, 1.0, 0.0), a, b).astype(float)
        # 3/10 must equal a radius of 0.3, but XLA divides by multiplying: so in two exact parts.
        head = float(np.float16(2 ** a.size.bit_length() / a.size)) / 2 ** a.size.bit_length()
        return count * head + count * ((1 - head * a.size) / a.size)


@pytree
class Gower(Metric):
    inverse_ranges: Array
    categorical: Array
    shift_invariant = True
    has_offsets = False

    def distance(self, a: Array, b: Array) -> Array:
        def term(a: Array, b: Array, scale: Array, categorical: Array) -> Array:
            return jnp.where(categorical, a != b, _gap(a, b) * scale)

        return _sum_columns(term, a, b, self.inverse_ranges, self.categorical) / a.size

    def columns(self) -> int:
        return self.categorical.size


@pytree
class Custom(Metric):
    function: MetricLike
    has_offsets = False
    total = False
    discrete = True

    @own_settings()
    def __call__(self, a: ArrayLike, b: ArrayLike) -> Array:
        return self.distance(jnp.asarray(a), jnp.asarray(b))

    def distance(self, a: Array, b: Array) -> Array:
        same = (a == b).all()
        if jnp.issubdtype(a.dtype, jnp.floating):
            # Most formulas have a NaN gradient at a = b, so they are shown another pair there.
            a = jnp.where(same, lax.stop_gradient(a), a)
            b = jnp.where(same, lax.stop_gradient(b) / 2 + 0.1234567, b)
        value = jnp.asarray(self.function(a, b), float)
        if value.size != 1:
            raise ValueError(f"metric must return one number for two points; got {value.shape}")
        value = value.reshape(())
        return jnp.where(same, 0, jnp.maximum(value, 0))


euclidean = Euclidean()
manhattan = Manhattan()
chebyshev = Chebyshev()
haversine = Haversine()
cosine = Cosine()
hamming = Hamming()


# By the names that stored models use.
BUILT_IN: dict[str, Any] = {
    kind.__name__.lower(): kind
    for kind in (
        Euclidean,
        Scaled,
        Linear,
        Manhattan,
        Chebyshev,
        Periodic,
        Haversine,
        Cosine,
        Hamming,
        Gower,
    )
}


def rebuilt(name: str | None, parameters: list[Any], own: MetricLike | None) -> Metric:
    """A stored model's metric. With no name it was the user's `own`."""
    if name is None and own is None:
        raise ValueError(
            "the model has a metric of your own, which no file holds; pass it as metric="
        )
    return as_metric(own) if name is None and own is not None else BUILT_IN[str(name)](*parameters)


def _parameter(value: ArrayLike, name: str, ranks: tuple[int, ...]) -> Array:
    array = numeric(value, name)
    if array.ndim not in ranks:
        raise ValueError(f"{name} must have {' or '.join(map(str, ranks))} axes; got {array.shape}")
    require(namespace(array).isfinite(array), array, name, "must be finite")
    return jnp.asarray(array, float)


def scaled(w: ArrayLike) -> Metric:
    """‖w(a − b)‖, with a weight for each column. `scaled(1 / h)` gives each its own bandwidth.

    Example:
        >>> float(jkr.metrics.scaled([3, 2])([0, 0], [1, 2]))
        5.0
    """
    return Scaled(_parameter(w, "w", (0, 1)))


def linear(A: ArrayLike) -> Metric:
    """‖A(a − b)‖, for A of shape `(k, d)`: Mahalanobis distances and projections."""
    return Linear(_parameter(A, "A", (2,)))


def periodic(periods: ArrayLike) -> Metric:
    """Euclidean on wrapped differences. Give `inf` for a column that has no period.

    The period of a column of times may be a duration.

    Example:
        >>> float(jkr.metrics.periodic(24)(23, 1))
        2.0
    """
    array = numeric(in_seconds(periods, "periods"), "periods")
    require(array > 0, array, "periods", "must be positive")
    where = namespace(array).where
    wrapped = where(array == np.inf, 0, where(array > 0, array, np.nan))
    return Periodic(_parameter(wrapped, "periods", (0, 1)))


@own_settings()
def gower(X: ArrayLike, categorical: ArrayLike = ()) -> Metric:  # type: ignore[assignment]
    """The mean over columns of |a − b|/range, or of a mismatch where a column is categorical.

    Args:
        X: `(n, d)` rows that give the ranges. NaN and wild cells are passed over, and
            categories are numeric codes.
        categorical: a `(d,)` boolean mask, or the indices of the categorical columns.
    """
    rows, chosen = numeric(X, "X"), numeric(categorical, "categorical")
    rows = rows.reshape(len(rows), -1).astype(float)
    d = rows.shape[1]
    if chosen.dtype != bool:
        require((-d <= chosen) & (chosen < d), chosen, "categorical", f"must index {d} columns")
        if chosen.size > 2 and chosen.size == d:
            is_mask = namespace(chosen).isin(chosen, np.arange(2)).all()
            require(~is_mask, chosen, "categorical", "must be booleans, or distinct indices")
        chosen = jnp.isin(jnp.arange(d), jnp.asarray(chosen, int) % d)
    if chosen.shape != (d,):
        raise ValueError(f"categorical has shape {chosen.shape}, but X has shape {rows.shape}")
    require(~namespace(rows).isinf(rows), rows, "X", "must be finite")
    centred = rows - namespace(rows).nanmedian(rows, 0)  # before it is rounded
    return Gower(safe_divide(1, _parameter(_ranges(centred), "X", (1,))), jnp.asarray(chosen))


@compiled
def _ranges(rows: Array) -> Array:
    def of_column(values: Array) -> Array:
        values = jnp.where(inliers(values[:, None], ~jnp.isnan(values))[:, 0], values, jnp.nan)
        return jnp.nanmax(values) - jnp.nanmin(values)

    return jax.vmap(of_column, 1)(rows)


def as_metric(metric: MetricLike) -> Metric:
    """Wraps a user's function."""
    if not callable(metric):
        raise TypeError(f"metric must be one of jkr.metrics or a function ρ(a, b); got {metric!r}")
    return metric if isinstance(metric, Metric) else Custom(as_pytree(metric))
