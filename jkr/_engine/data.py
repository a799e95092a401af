"""Training rows and queries as compiled code sees them, made safe to compute on.

Traced values cannot raise. So bad values are swapped for harmless ones before any arithmetic,
which keeps the other results and their gradients clean, and are turned to NaN at the end.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int, Shaped

from jkr._core.compiling import pytree, static
from jkr._core.numerics import (
    Array,
    expand,
    finite_rows,
    is_traced,
    namespace,
    safe_divide,
    stop_gradient,
)
from jkr.kernels import Kernel
from jkr.metrics import Metric

PER_ROW = ("X", "y", "weights", "groups", "codes", "has_y")


@pytree
class Data:
    """Training rows. The user's X is `X + origin.sum(0)`, and their y is `y + level`."""

    X: Shaped[Array, "n ..."]  # (n, d), but for a user's metric
    y: Float[Array, "n k"]
    weights: Float[Array, " n"]
    groups: Int[Array, " n"] | None  # codes below n
    metric: Metric
    origin: Float[Array, "2 d"]  # a head and a tail, which hold more digits than one float
    level: Float[Array, " k"]
    point: tuple[int, ...] = static()
    output: tuple[int, ...] = static()
    valid: Array | bool = True
    codes: Int[Array, "n c"] | None = None  # the level in each category that has many
    has_y: Bool[Array, "n k"] | None = None  # if some rows lack some outputs
    has_times: bool = static(default=False)  # so a bandwidth may be given as a duration

    def cleaned(self) -> "Data":
        """Absent and bad rows become copies of a good one, and the largest weight becomes 1."""
        xp = namespace(self.X)
        finite = finite_rows(self.X) & finite_rows(self.y) & xp.isfinite(self.weights)
        usable = finite & (self.weights > 0)
        first = xp.argmax(usable)

        def patched(array: Array) -> Array:
            stand_in = xp.nan_to_num(stop_gradient(array[first]))
            return xp.where(expand(usable, array), array, stand_in)

        X, y, weights = patched(self.X), patched(self.y), xp.where(usable, self.weights, 0)
        valid = usable.any() & (usable | (self.weights == 0)).all()
        if is_traced(X):  # concrete parameters of a metric were checked on entry
            valid &= jnp.isfinite(self.metric.distance(X[0], X[0]))
        shift = stop_gradient(xp.clip(0, y.min(0), y.max(0)))
        weights = safe_divide(weights, stop_gradient(weights.max()))
        return dataclasses.replace(
            self, X=X, y=y - shift, level=self.level + shift, weights=weights, valid=valid
        )

    def reweighted(self, weights: Array) -> "Data":
        """Cleaned rows again, with more of them absent."""
        cleaned = dataclasses.replace(self, weights=weights).cleaned()
        return dataclasses.replace(cleaned, valid=self.valid)

    def map_rows(self, function: Callable[[Array], Array]) -> "Data":
        """With `function` applied to each array that has an entry for each row."""
        arrays = {name: getattr(self, name) for name in PER_ROW}
        return dataclasses.replace(self, **jax.tree.map(function, arrays))

    def ask(self, points: Array) -> "SafeQueries":
        """Queries that are not finite become a copy of a row."""
        valid = finite_rows(points)
        points = namespace(valid).where(expand(valid, points), points, stop_gradient(self.X[0]))
        return SafeQueries(points.astype(self.X.dtype), valid)

    @property
    def size(self) -> Array:
        """The number of rows of non-zero weight."""
        return (self.weights > 0).sum().astype(float)

    def as_counts(self, kernel: Kernel, masses: Array) -> Array:
        """Σ wK as a number of rows: n μₙ(B(x, h)) for the box."""
        return masses * safe_divide(self.size, self.weights.sum() * kernel(0.0))

    def weighted(self) -> Float[Array, "n 1+k"]:
        """w and w·y, which one matmul with a kernel's values sums."""
        return self.weights[:, None] * jnp.concatenate([jnp.ones((len(self.y), 1)), self.y], 1)

    def average(self, values: Array) -> Array:
        """The weighted mean over the rows."""
        return safe_divide((expand(self.weights, values) * values).sum(0), self.weights.sum())

    def checked[T](self, results: T) -> T:
        """Makes every float NaN if the data were bad; by a product, so gradients are NaN too."""
        # Not a literal NaN, whose exp() XLA may fold to any number.
        one = namespace(self.valid).asarray(self.valid, self.weights.dtype)
        factor = one / one
        return jax.tree.map(lambda a: a * factor if a.dtype.kind == "f" else a, results)

    def outputs(self, values: Array) -> Array:
        """Gives the last axis the shape of a row of the user's y."""
        return values.reshape(values.shape[:-1] + self.output)


class SafeQueries(NamedTuple):
    """Flat queries, made safe to compute on."""

    points: Shaped[Array, "m ..."]
    valid: Bool[Array, " m"]
