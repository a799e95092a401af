"""The ladder: Epanechnikov local polynomials of degree 0, 1 and 2, at radii that reach k rows."""

from collections.abc import Callable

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
    features, powers = _monomials(offsets.swapaxes(1, 2) * reach[:, -1:, None])
    scales = ratio(radii[:, -1:], radii, 1).clip(max=1e6).ravel() ** powers[:, None]
    ends = np.flatnonzero(np.diff(powers, append=3))  # the last term of each degree

    def solve(gram: Array) -> Array:
        """From `(P, P, m·R)`, the `(degrees, P, m·R)` coefficients of each fit's leverage."""
        ridge = jnp.where(powers[:, None] > 0, 0.01 + 1e-5 * gram[0, 0], gram[0, 0] == 0)
        penalised = gram * scales[:, None] * scales + np.eye(len(gram))[..., None] * ridge
        return _first_columns(penalised)[ends] * scales

    few = len(powers) * (len(powers) + y.shape[2]) <= 48
    means, variances = (_by_moments if few else _by_smoothers)(kernel, features, y, weights, solve)
    return Candidates(means, variances, jnp.tile(radii, len(ends)))


def _by_smoothers(
    kernel: Array, features: Array, y: Array, weights: Array, solve: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """The fits' means and variances, from each one's weight on each neighbour."""
    (m, R, J), P = kernel.shape, features.shape[1]
    weighted = (kernel[:, :, None] * features[:, None]).reshape(m, R * P, J)
    gram = (weighted @ features.swapaxes(1, 2)).reshape(m * R, P * P).T.reshape(P, P, m * R)
    columns = solve(gram).reshape(-1, P, m, R).transpose(2, 0, 3, 1).reshape(m, -1, P)
    smoothers = ((columns @ features).reshape(m, -1, R, J) * kernel[:, None]).reshape(m, -1, J)
    return smoothers @ y, jnp.einsum("mcj,mj->mc", smoothers**2, ratio(1, weights))


def _by_moments(
    kernel: Array, features: Array, y: Array, weights: Array, solve: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """The same from one matmul, which is quicker while the features and the outputs are few."""
    (m, R, J), P = kernel.shape, features.shape[1]
    i, j = np.triu_indices(P)
    pair = np.zeros((P, P), int)
    pair[i, j] = pair[j, i] = np.arange(len(i))
    # Sums written out, term by term, are what XLA vectorises.
    terms, outputs = features.swapaxes(0, 1), y.transpose(2, 0, 1)
    products = [terms[a] * terms[b] for a, b in zip(i, j)] + [t * o for t in terms for o in outputs]
    kernels = jnp.hstack([kernel, kernel**2 * ratio(1, weights)[:, None]])
    sums = (kernels @ jnp.stack(products, 1).swapaxes(1, 2)).reshape(m, 2, R, -1)
    once, twice = (sums[:, half].reshape(m * R, -1).T for half in range(2))
    columns = solve(once[pair]).swapaxes(0, 1)
    means = sum(c[:, None] * s for c, s in zip(columns, once[len(i) :].reshape(P, -1, m * R)))
    variances = sum((1 + (a != b)) * columns[a] * columns[b] * s for a, b, s in zip(i, j, twice))
    variances = jnp.maximum(variances, 0).reshape(-1, m, R).swapaxes(0, 1).reshape(m, -1)
    means = jnp.reshape(means, (-1, len(outputs), m, R)).transpose(2, 0, 3, 1)
    return means.reshape(*variances.shape, -1), variances


def _monomials(linear: Array) -> tuple[Array, np.ndarray]:
    """`(m, P, J)` features of `(m, p, J)` offsets, and the degree of each."""
    m, p, J = linear.shape
    pairs = zip(*np.triu_indices(min(p, _QUADRATIC_AXES)))
    squares = [(linear[:, i] * linear[:, j])[:, None] for i, j in pairs]
    features = jnp.concatenate([jnp.ones((m, 1, J)), linear, *squares], 1)
    return features, np.repeat([0, 1, 2], [1, p, len(squares)])


def _first_columns(gram: Array) -> Array:
    """For each leading block of `gram`, `(P, P, batch)`, the first column of its inverse.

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
