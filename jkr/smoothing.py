"""The estimate at a given bandwidth. Distances are in the user's units; nothing is rescaled."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jkr._boundary import inputs, padding
from jkr._boundary.answering import Found, answer, first_try
from jkr._boundary.padding import Batch
from jkr._boundary.placing import where_the_data_lie
from jkr._core.numerics import stop_gradient
from jkr._engine import balls, estimates
from jkr._engine.data import Data
from jkr._engine.leave_out import LeftOut, own_labels
from jkr._engine.local_fits import MAX_FLOATS
from jkr.kernels import Kernel, KernelLike, as_kernel, gaussian
from jkr.metrics import MetricLike, euclidean
from jkr.status import flags


class LocalFit(NamedTuple):
    """The whole story of a kernel estimate, at each query.

    Attributes:
        mean: `(*batch, *output)`, the estimate.
        slope: `(*batch, *point, *output)`, the local polynomial's gradient at the query, per unit
            of each column (per km east and north under `haversine`). None at degree 0.
        stderr: `(*batch, *output)`, the sandwich error √Σ(ℓᵢrᵢ)², from the smoother's weights and
            the local residuals. It is blind to bias, and too small with few neighbours.
        mass: `batch`, Σ wK.
        effective_neighbors: `batch`, (Σ wK)² / Σ (wK)².
        status: `batch`, bits of `jkr.Status`.
    """

    mean: Array
    slope: Array | None
    stderr: Array
    mass: Array
    effective_neighbors: Array
    status: Array


@where_the_data_lie
def kernel_estimate(
    X: ArrayLike,
    y: ArrayLike,
    queries: ArrayLike,
    h: ArrayLike,
    *,
    kernel: KernelLike = gaussian,
    metric: MetricLike = euclidean,
    degree: int = 0,
    weights: ArrayLike | None = None,
    mesh: Mesh | None = None,
) -> Array:
    """The kernel estimate Σ wᵢK(ρ(x, Xᵢ)/h) yᵢ / Σ wᵢK(ρ(x, Xᵢ)/h), or a local polynomial's value.

    An empty ball gives the mean of y. `local_fit` says when that happened.

    Args:
        X: `(n, *point)` training points.
        y: `(n, *output)` their outputs.
        queries: `(*batch, *point)`.
        h: the bandwidth: a scalar, or one for each query.
        kernel: one of `jkr.kernels`, or a function K(u).
        metric: one of `jkr.metrics`, or a function ρ(a, b).
        degree: 0, 1 or 2. Directions in which the rows in reach have no spread get no slope.
        weights: `(n,)`, relative. A row of weight 0 is absent, whatever it holds.
        mesh: a `jax.sharding.Mesh`, among whose devices the queries are split.

    Returns:
        `(*batch, *output)`.

    Example:
        >>> x = np.arange(10.0)
        >>> jkr.kernel_estimate(x, 2 * x + 1, [4.5, 100], h=1.0).round(3)
        Array([10., 19.], dtype=float32)
    """
    data, asked = inputs.rows_and_queries(X, y, queries, metric, weights)
    return _one_field(data, asked, h, kernel, degree, "mean", mesh=mesh)


@where_the_data_lie
def local_fit(
    X: ArrayLike,
    y: ArrayLike,
    queries: ArrayLike,
    h: ArrayLike,
    *,
    kernel: KernelLike = gaussian,
    metric: MetricLike = euclidean,
    degree: int = 0,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> LocalFit:
    """`kernel_estimate`, with the slope, the standard error, the mass and a status.

    It takes the same arguments but `mesh`; and `groups`, `(n,)` ids of rows whose noise is
    dependent, by which the standard error is clustered.

    Example:
        >>> x = np.arange(10.0)
        >>> jkr.local_fit(x, 2 * x + 1, 0.0, h=1.0, degree=1).slope.round(3)
        Array(2., dtype=float32)
    """
    data, asked = inputs.rows_and_queries(X, y, queries, metric, weights, groups)
    h, degree = inputs.bandwidth(h, data, asked), inputs.degree(degree, data.metric)
    return answer(_local_fit, data, asked, h, as_kernel(kernel), data.weights.max(), degree=degree)


@where_the_data_lie
def kernel_path(
    X: ArrayLike,
    y: ArrayLike,
    queries: ArrayLike,
    bandwidths: ArrayLike,
    *,
    kernel: KernelLike = gaussian,
    metric: MetricLike = euclidean,
    degree: int = 0,
    weights: ArrayLike | None = None,
) -> Array:
    """`kernel_estimate` at each of `(H,)` bandwidths, in one pass: `(*batch, H, *output)`.

    Example:
        >>> jkr.kernel_path([0, 1, 2], [0, 2, 7], 0, [0.5, 1, 2], kernel=jkr.kernels.box)
        Array([0., 1., 3.], dtype=float32)
    """
    data, asked = inputs.rows_and_queries(X, y, queries, metric, weights)
    grid, degree = inputs.grid(bandwidths, "bandwidths", data), inputs.degree(degree, data.metric)
    return answer(_kernel_path, data, asked, grid, as_kernel(kernel), degree=degree)


@where_the_data_lie
def ball_mass(
    X: ArrayLike,
    queries: ArrayLike,
    radii: ArrayLike,
    *,
    metric: MetricLike = euclidean,
    weights: ArrayLike | None = None,
) -> Array:
    """μₙ(B(x, r)), the share of the rows in the closed ball of each radius: `(*batch, H)`.

    Example:
        >>> jkr.ball_mass([0, 1, 2, 3], 0, [0, 1, 5])
        Array([0.25, 0.5 , 1.  ], dtype=float32)
    """
    data, asked = inputs.rows_and_queries(X, None, queries, metric, weights)
    return answer(_ball_mass, data, asked, inputs.grid(radii, "radii", data, or_zero=True))


@where_the_data_lie
def smoother_weights(
    X: ArrayLike,
    queries: ArrayLike,
    h: ArrayLike,
    *,
    kernel: KernelLike = gaussian,
    metric: MetricLike = euclidean,
    degree: int = 0,
    weights: ArrayLike | None = None,
) -> Array:
    """`(*batch, n)` weights ℓ with `kernel_estimate(X, y, ...) == ℓ @ y` for every y.

    Example:
        >>> jkr.smoother_weights([0, 1, 2], 0, 1.0, kernel=jkr.kernels.box)
        Array([0.5, 0.5, 0. ], dtype=float32)
    """
    data, asked = inputs.rows_and_queries(X, None, queries, metric, weights)
    m, n = math.prod(asked.shape), len(data.X)
    if m * n > MAX_FLOATS:
        raise ValueError(
            f"smoother_weights would return {m:,} × {n:,} numbers; the limit is "
            f"{MAX_FLOATS:,}. Pass fewer queries at a time, or use kernel_estimate"
        )
    found = _one_field(data, asked, h, kernel, degree, "smoother")
    return padding.edited(lambda each: each[..., :n], found)


@where_the_data_lie
def loo_estimate(
    X: ArrayLike,
    y: ArrayLike,
    h: ArrayLike,
    *,
    kernel: KernelLike = gaussian,
    metric: MetricLike = euclidean,
    degree: int = 0,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Array:
    """`kernel_estimate` at each row from the other rows, or the other `groups`: `(n, *output)`.

    A row with no other to learn from gets NaN. So does a padding row that is not finite.

    Example:
        >>> jkr.loo_estimate([0, 1, 2], [0, 2, 8], 1.0, kernel=jkr.kernels.box)
        Array([2., 4., 2.], dtype=float32)
    """
    data = inputs.rows(X, y, metric, weights, groups)
    asked = Batch(padding.rows(data).X, (len(data.X),))
    return _one_field(data, asked, h, kernel, degree, "mean", leave_out=True)


def _one_field(
    data: Data,
    asked: Batch,
    h: ArrayLike,
    kernel: KernelLike,
    degree: int,
    field: str,
    leave_out: bool = False,
    mesh: Mesh | None = None,
) -> Array:
    h, degree = inputs.bandwidth(h, data, asked), inputs.degree(degree, data.metric)
    static: dict[str, Any] = {"degree": degree, "field": field, "leave_out": leave_out}
    kernel, is_one_mean = as_kernel(kernel), len(h) == 1 and field == "mean" and not leave_out

    def in_full(asked: Batch) -> Array:
        return answer(_field, data, asked, h, kernel, mesh=mesh, **static)

    is_interpolated = estimates.is_interpolated(data, len(asked.points), 1, kernel, degree)
    if is_one_mean and is_interpolated and mesh is None:
        return first_try(_mean_on_a_grid, in_full, data, asked, h, degree=degree)
    return in_full(asked)


def _mean_on_a_grid(data: Data, points: Array, h: Array, *, degree: int) -> Found:
    mean = estimates.on_a_grid(data, points, h, degree)
    return Found(data.outputs(mean + data.level), h, jnp.zeros(len(points), bool))


def _field(
    data: Data, points: Array, h: Array, kernel: Kernel, *, degree: int, field: str, leave_out: bool
) -> Found:
    labels = own_labels(data)
    left_out = LeftOut(labels, labels.T) if leave_out else None
    found = estimates.estimate(data, points, _safe(h), kernel, degree, (field, "empty"), left_out)
    result = data.outputs(found[field] + data.level) if field == "mean" else found[field]
    return Found(result, h, found["empty"])


def _local_fit(
    data: Data, points: Array, h: Array, kernel: Kernel, heaviest: Array, *, degree: int
) -> Found:
    fields = ("mean", "slope", "stderr", "mass", "effective_neighbors", "empty")
    found = estimates.estimate(data, points, _safe(h), kernel, degree, fields)
    fit = LocalFit(
        mean=data.outputs(found["mean"] + data.level),
        slope=found["slope"].reshape(len(points), *data.point, *data.output) if degree else None,
        stderr=data.outputs(found["stderr"]),
        mass=found["mass"] * stop_gradient(heaviest),  # cleaning divided the weights by it
        effective_neighbors=found["effective_neighbors"],
        status=flags(EMPTY_BALL=found["empty"]),
    )
    return Found(fit, h, found["empty"])


def _kernel_path(data: Data, points: Array, grid: Array, kernel: Kernel, *, degree: int) -> Found:
    means, _, masses = estimates.path(data, points, _safe(grid), kernel, degree)
    return Found(data.outputs(means + data.level), grid, (masses == 0) & (not kernel.in_logs))


def _ball_mass(data: Data, points: Array, radii: Array) -> Found:
    shares = balls.ball_shares(data, points, jnp.nan_to_num(radii))
    # A radius of 0 asks for exact ties, which any spacing of floats can answer.
    return Found(shares, jnp.where(radii == 0, jnp.inf, radii), shares == 0)


def _safe(h: Array) -> Array:
    """A bad traced bandwidth arrives as NaN. Its results are spoiled afterwards."""
    return jnp.where(h > 0, h, 1)
