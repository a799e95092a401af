"""A Gaussian process on a query's neighbours, at Lowe's variable width."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Float

from jkr._core.compiling import own_settings
from jkr._core.numerics import Array, safe_divide, safe_sqrt
from jkr._engine.backend import fixed_tile, on_cpu, tile_size
from jkr._engine.cpu import lapack
from jkr._engine.stages import hot, to_numpy
from jkr._engine.tiles import over_queries, with_zero_columns
from jkr.auto.experts import Estimates
from jkr.auto.neighborhoods import Neighborhood

NEIGHBORS = 96
WIDTH_NEIGHBORS = 32
MOST_AXES = 256  # of a given metric. In more, the global GP does as well at a fraction of the cost


class Hyperparameters(NamedTuple):
    """The kernel 1 + a·exp(−b‖Δ‖₁) + (1 − a)·exp(−c‖Δ‖₂²), and its nugget."""

    logit_a: Array
    log_b: Array
    log_c: Array
    log_nugget: Array


def initial(d: int, dtype: Any) -> Hyperparameters:
    return Hyperparameters(*np.array([0, -np.log(d) / 2, 0, -2], dtype))


def predict(hyperparameters: Hyperparameters, sites: Neighborhood) -> Estimates:
    """Every call runs the same program, whatever the numbers of rows and of queries."""
    per_query = with_zero_columns(to_numpy(sites.offsets)), sites.y, sites.weights
    sizes: dict[str, Any] = {"tile": fixed_tile(128), "traced_tile": tile_size(NEIGHBORS**2)}
    return over_queries(_predict_tile, hyperparameters, per_query, **sizes)


@hot
def _predict_tile(hyperparameters: Hyperparameters, tile: tuple[Array, ...]) -> Estimates:
    found = jax.vmap(posterior_mean, (None, 0, 0, 0))(hyperparameters, *tile)
    return Estimates(*(each[:, None] for each in found))


def posterior_mean(
    hyperparameters: Hyperparameters,
    offsets: Float[Array, "J d"],
    y: Float[Array, "J k"],
    weights: Float[Array, " J"],
) -> tuple[Array, Array, Array]:
    """At one query, whose neighbours come nearest first: the mean, Σ ℓ²/w, and the width."""
    logit_a, log_b, log_c, log_nugget = hyperparameters
    a, b, c = jax.nn.sigmoid(logit_a), jnp.exp(log_b), jnp.exp(log_c)
    present, squares = weights > 0, (offsets**2).sum(1)
    near = present[:WIDTH_NEIGHBORS]
    width = safe_sqrt(safe_divide((squares[:WIDTH_NEIGHBORS] * near).sum(), near.sum()))
    scale = safe_divide(0.3, width, 1)
    points = (offsets * scale).T

    def kernel(l1: Array, squared: Array) -> Array:
        return 1 + a * jnp.exp(-b * l1) + (1 - a) * jnp.exp(-c * squared)

    gram = kernel(*_pairwise(points)) * (present[:, None] & present)
    to_query = kernel(jnp.abs(points).sum(0), squares * scale**2) * present
    nugget = jnp.exp(log_nugget) * safe_divide(1, weights, 1) + 1e-4 + ~present
    smoother = _solve(gram + jnp.eye(len(y)) * nugget, to_query)
    variance = (smoother**2 * safe_divide(1, weights)).sum()
    return (smoother[:, None] * y).sum(0), variance, width


def _solve(matrix: Array, vector: Array) -> Array:
    """For a positive definite matrix."""
    # LAPACK wants columns first. Transposing a symmetric matrix is free, and spares a slow copy.
    factor = lapack(lambda a: lax.linalg.cholesky(a.T, symmetrize_input=False), matrix)

    def solve(_: Any, right: Array) -> Array:
        return lapack(lambda lower, b: cho_solve((lower, True), b), factor, right)

    return lax.custom_linear_solve(lambda x: (matrix * x).sum(1), vector, solve, symmetric=True)


@jax.custom_jvp
def _pairwise(points: Array) -> tuple[Array, Array]:
    """L1 and squared L2 distances among the columns of `points`, `(d, J)`."""

    def add(sums: tuple[Array, Array], chunk: Array) -> tuple[tuple[Array, Array], None]:
        gaps = [column[:, None] - column for column in chunk]
        return (sum(map(jnp.abs, gaps), sums[0]), sum(map(jnp.square, gaps), sums[1])), None

    d, J = points.shape
    zeros = jnp.zeros((J, J)), jnp.zeros((J, J))
    if not on_cpu():
        return add(zeros, points)[0]
    # Several columns at a time, in a real loop: fused with all around it, this does not vectorise.
    passes = max(2, -(-d // 12))
    chunks = jnp.pad(points, ((0, -d % passes), (0, 0))).reshape(passes, -1, J)
    return lax.scan(add, zeros, chunks)[0]


@_pairwise.defjvp
@own_settings()
def _pairwise_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    # Each is symmetric, so half of the tangent gives the rest: one sum backward instead of two.
    (points,), (moves,) = primals, tangents
    # Comparisons, since a fused multiply-add would leave a tie's difference with a sign.
    left, right = points[:, :, None], points[:, None]
    l1 = jnp.einsum(
        "kij,ki->ij", jnp.where(left > right, 1.0, jnp.where(left < right, -1.0, 0)), moves
    )
    squared = 2 * ((moves * points).sum(0)[:, None] - moves.T @ points)
    return _pairwise(points), (l1 + l1.T, squared + squared.T)
