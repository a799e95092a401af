"""Local kernel ridge: a small Gaussian process on a query's neighbours, at Lowe's variable width."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jkr._jax import ratio, root
from jkr.auto.candidates import Candidates
from jkr.metrics import MetricLike, euclidean, manhattan

WIDTH_NEIGHBORS = 32


class Shape(NamedTuple):
    """The kernel 1 + a·exp(−b‖Δ‖₁/√d) + (1 − a)·exp(−c‖Δ‖₂²), and its nugget."""

    logit_a: Array
    log_b: Array
    log_c: Array
    log_nugget: Array


def starting_shape() -> Shape:
    return Shape(*jnp.array([0.0, 0.0, 0.0, -2.0]))


def local_ridge(shape: Shape, offsets: Array, y: Array, weights: Array) -> Candidates:
    """One candidate, from neighbours at `offsets`, `(J, d)`, nearest first."""
    present, squares = weights > 0, (offsets**2).sum(1)
    near = present[:WIDTH_NEIGHBORS]
    width = root(ratio((squares[:WIDTH_NEIGHBORS] * near).sum(), near.sum()))
    scale = ratio(0.3, width, 1)
    points, d = (offsets * scale).T, offsets.shape[1]
    a, b, c = jax.nn.sigmoid(shape.logit_a), jnp.exp(shape.log_b) / d**0.5, jnp.exp(shape.log_c)

    def kernel(l1: Array, squared: Array) -> Array:
        return 1 + a * jnp.exp(-b * l1) + (1 - a) * jnp.exp(-c * squared)

    gram = kernel(*_pairwise(points)) * (present[:, None] & present)
    to_query = kernel(jnp.abs(points).sum(0), squares * scale**2) * present
    nugget = jnp.exp(shape.log_nugget) * ratio(1, weights, 1) + 1e-4 + ~present
    smoother = jax.scipy.linalg.solve(gram + jnp.diag(nugget), to_query, assume_a="pos")
    variance = (smoother**2 * ratio(1, weights)).sum()
    return Candidates((smoother[:, None] * y).sum(0)[None], variance[None], width[None])


@jax.custom_jvp
def _pairwise(points: Array) -> tuple[Array, Array]:
    """L1 and squared L2 distances among the columns of `points`, `(d, J)`."""

    def all_pairs(formula: MetricLike) -> Array:
        return jax.vmap(jax.vmap(formula, (None, 1)), (1, None))(points, points)

    return all_pairs(manhattan.distance), all_pairs(euclidean.squared)


@_pairwise.defjvp
def _pairwise_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    # Each is symmetric, so half of the tangent gives the rest: one sum backward instead of two.
    (points,), (moves,) = primals, tangents
    l1 = (jnp.sign(points[:, :, None] - points[:, None]) * moves[:, :, None]).sum(0)
    squared = 2 * ((moves * points).sum(0)[:, None] - moves.T @ points)
    return _pairwise(points), (l1 + l1.T, squared + squared.T)
