"""The ladder: Epanechnikov local polynomials of degree 0, 1 and 2, at radii that reach k rows."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkr._jax import ratio
from jkr.auto.candidates import Candidates
from jkr.auto.cells import Near

_QUADRATIC_AXES = 3


def rungs(axes: int, on_cells: bool) -> tuple[int, ...]:
    """How many neighbours lie inside each radius. In many axes, radii differ too little for all."""
    if axes <= 3:
        return (23, 32, 45, 63) if on_cells else (1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 45, 63)
    return (32, 45, 63) if on_cells else (1, 2, 4, 8, 16, 32, 63)


def size(axes: int, on_cells: bool) -> int:
    """How many candidates `climb` gives."""
    return len(rungs(axes, on_cells)) * (3 if axes else 1)


def climb(near: Near, on_cells: bool) -> Candidates:
    """Every rung at every degree, as `(m, C, …)`. With no offsets there is only degree 0."""
    _, distances, offsets, y, weights = near
    inside = np.array(rungs(offsets.shape[2], on_cells))
    last = jnp.maximum((near.indices >= 0).sum(1, keepdims=True), 1) - 1
    # A little past the k-th neighbour, so that ties on the rim keep a vote.
    radii = 1.001 * jnp.take_along_axis(distances, jnp.minimum(inside, last), 1)
    radii *= jnp.maximum(1, (inside + 1) / (last + 1))
    reach = ratio(1, radii)
    kernel = jnp.maximum(1 - (distances[:, None] * reach[..., None]) ** 2, 0) * weights[:, None]

    # All the rungs share the widest one's features; `scales` restores each one's own radius.
    linear, exponents = offsets.swapaxes(1, 2) * reach[:, -1:, None], _exponents(offsets.shape[2])
    powers = exponents.sum(1)
    scales = ratio(radii[:, -1:], radii, 1).clip(max=1e6).ravel() ** powers[:, None]
    ends = np.flatnonzero(np.diff(powers, append=3))  # the last term of each degree

    def solve(gram: Array) -> Array:
        """From `(P, P, m·R)`, the `(degrees, P, m·R)` coefficients of each fit's leverage."""
        ridge = jnp.where(powers[:, None] > 0, 0.01 + 1e-5 * gram[0, 0], gram[0, 0] == 0)
        penalised = gram * scales[:, None] * scales + np.eye(len(gram))[..., None] * ridge
        return _first_columns(penalised)[ends] * scales

    few = len(powers) <= 6 and y.shape[2] <= 2
    means, variances = (_by_moments if few else _by_smoothers)(kernel, linear, y, weights, solve)
    return Candidates(means, variances, jnp.tile(radii, len(ends)))


def _by_smoothers(
    kernel: Array, linear: Array, y: Array, weights: Array, solve: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """The fits' means and variances, from each one's weight on each neighbour."""
    (m, R, J), p = kernel.shape, linear.shape[1]
    squares = _monomials(linear, _exponents(p)[1 + p :])
    features, P = jnp.hstack([jnp.ones((m, 1, J)), linear, squares]), len(_exponents(p))
    weighted = (kernel[:, :, None] * features[:, None]).reshape(m, R * P, J)
    gram = (weighted @ features.swapaxes(1, 2)).reshape(m * R, P * P).T.reshape(P, P, m * R)
    columns = solve(gram).reshape(-1, P, m, R).transpose(2, 0, 3, 1).reshape(m, -1, P)
    smoothers = ((columns @ features).reshape(m, -1, R, J) * kernel[:, None]).reshape(m, -1, J)
    return smoothers @ y, jnp.einsum("mcj,mj->mc", smoothers**2, ratio(1, weights))


def _by_moments(
    kernel: Array, linear: Array, y: Array, weights: Array, solve: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """The same from one matmul, which is quicker while the terms and the outputs are few."""
    (m, R, J), p, k = kernel.shape, linear.shape[1], y.shape[2]
    terms, outputs = np.pad(_exponents(p), ((0, 0), (0, k))), np.eye(k, p + k, p, int)
    wanted = (terms[:, None] + np.vstack([terms, outputs])).reshape(-1, p + k)
    distinct, place = np.unique(wanted, axis=0, return_inverse=True)
    products = _monomials(linear, distinct[:, :p]) * _monomials(y.swapaxes(1, 2), distinct[:, p:])
    again = jnp.where(
        np.arange(2)[:, None, None] > 0, (kernel * ratio(1, weights)[:, None])[:, None], 1
    )
    sums = (kernel[:, None] * again).reshape(m, 2 * R, J) @ products.swapaxes(1, 2)
    P, sums = len(terms), sums.reshape(m, 2, R, -1)
    once, twice = (sums[:, half].reshape(m * R, -1).T[place.reshape(P, -1)] for half in range(2))
    # Sums that are written out, term by term, are what XLA vectorises.
    columns = solve(once[:, :P]).swapaxes(0, 1)
    means = sum(column[:, None] * each for column, each in zip(columns, once[:, P:]))
    pairs = zip(*np.triu_indices(P))
    variances = sum((1 + int(i < j)) * columns[i] * columns[j] * twice[i, j] for i, j in pairs)
    variances = jnp.maximum(variances, 0).reshape(-1, m, R).swapaxes(0, 1).reshape(m, -1)
    return jnp.reshape(means, (-1, k, m, R)).transpose(2, 0, 3, 1).reshape(m, -1, k), variances


def _exponents(p: int) -> np.ndarray:
    """`(P, p)`: the power of each offset in each term, by rising degree."""
    linear, (i, j) = np.eye(p, dtype=int), np.triu_indices(min(p, _QUADRATIC_AXES))
    return np.vstack([np.zeros((1, p), int), linear, linear[i] + linear[j]])


def _monomials(values: Array, exponents: np.ndarray) -> Array:
    """`(m, Q, J)` products of `(m, p, J)` values. Selecting vectorises; stacking would not."""
    product = jnp.ones((len(values), len(exponents), values.shape[2]))
    for axis, powers in enumerate(exponents.T):
        for power in range(powers.max(initial=0)):
            product *= jnp.where(powers[:, None] > power, values[:, axis, None], 1)
    return product


def _first_columns(gram: Array) -> Array:
    """For each leading block of `gram`, `(P, P, batch)`, the first column of its inverse.

    One Gauss-Jordan sweep passes through them all, so the three degrees share a factorisation.
    """
    index = jnp.arange(len(gram))[:, None]

    def factors(matrix: Array, i: Array | int) -> tuple[Array, Array]:
        column = jnp.where(index == i, -1, row := lax.dynamic_index_in_dim(matrix, i, 0, False))
        return column, column / lax.dynamic_index_in_dim(row, i, 0, False)

    # The factors pass through the carry: fused into the update, they would stop it vectorising.
    def sweep(state: tuple[Array, Array, Array], i: Array) -> tuple[Any, Array]:
        (matrix, left, right), others = state, 1.0 * (index != i)
        matrix = matrix * (others[:, None] * others) - left[:, None] * right
        return (matrix, *factors(matrix, i + 1)), jnp.where(index <= i, -matrix[0], 0)

    return lax.scan(sweep, (gram, *factors(gram, 0)), index[:, 0])[1]
