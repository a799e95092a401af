"""The ladder: Epanechnikov local polynomials of degree 0, 1 and 2, at radii that reach k neighbours."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkr._jax import ratio
from jkr.auto.candidates import Candidates
from jkr.auto.cells import Near

_QUADRATIC_AXES = 3
SITE_RUNGS = (1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 45, 63)
CELL_RUNGS = (23, 32, 45, 63)


def climb(near: Near, rungs: tuple[int, ...]) -> Candidates:
    """Every rung at every degree, for one query. With no offsets there is only degree 0."""
    _, distances, offsets, y, weights = near
    inside, last = np.array(rungs), jnp.maximum((near.index >= 0).sum(), 1) - 1
    # A little past the k-th neighbour, so that ties on the rim keep a vote.
    radii = 1.001 * distances[jnp.minimum(inside, last)] * jnp.maximum(1, (inside + 1) / (last + 1))
    reach = ratio(1, radii)
    kernel = jnp.maximum(1 - (distances[:, None] * reach) ** 2, 0) * weights[:, None]  # (J, R)

    features, powers = _monomials(offsets * reach[-1])
    scales = ratio(radii[-1], radii, 1).clip(max=1e6) ** powers[:, None]  # (P, R)
    products = (features[:, None] * features).reshape(-1, len(distances))
    gram = (products @ kernel).reshape(len(powers), len(powers), -1) * scales[:, None] * scales
    ridge = jnp.where(powers[:, None] > 0, 0.01 + 1e-5 * gram[0, 0], gram[0, 0] == 0)
    columns = _first_columns(gram + np.eye(len(powers))[..., None] * ridge)
    ends = np.flatnonzero(np.diff(powers, append=3))  # the last term of each degree
    smoothers = jnp.einsum("gpr,pj->grj", columns[ends] * scales, features) * kernel.T
    smoothers = smoothers.reshape(-1, len(distances))
    variances = smoothers**2 @ ratio(1, weights)
    return Candidates(smoothers @ y, variances, jnp.tile(radii, len(ends)))


def _monomials(offsets: Array) -> tuple[Array, np.ndarray]:
    """`(P, J)` features, and the degree of each."""
    linear = offsets.T
    i, j = np.triu_indices(min(len(linear), _QUADRATIC_AXES))
    features = jnp.concatenate([jnp.ones((1, len(offsets))), linear, linear[i] * linear[j]])
    return features, np.repeat([0, 1, 2], [1, len(linear), len(i)])


def _first_columns(gram: Array) -> Array:
    """For each leading block of `gram`, `(P, P, R)`, the first column of its inverse.

    One Gauss-Jordan sweep passes through them all, so the three degrees share a factorisation.
    """
    index = jnp.arange(len(gram))[:, None]

    def sweep(matrix: Array, i: Array) -> tuple[Array, Array]:
        pivot = 1 / matrix[i, i]
        column = jnp.where(index == i, -1, matrix[i])
        cleared = jnp.where((index == i)[:, None] | (index == i), 0, matrix)
        matrix = cleared - column[:, None] * (column * pivot)
        return matrix, jnp.where(index <= i, -matrix[0], 0)

    return lax.scan(sweep, gram, index[:, 0])[1]
