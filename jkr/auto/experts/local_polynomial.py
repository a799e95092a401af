"""Epanechnikov local polynomials of degree 0, 1 and 2, at k-nearest-neighbour bandwidths."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jkr._core.numerics import Array, namespace, safe_divide, scan
from jkr._engine.cpu import monomials
from jkr._engine.stages import stage
from jkr.auto.experts import Estimates
from jkr.auto.neighborhoods import Neighborhood

_QUADRATIC_AXES = 3


def _neighbor_counts(axes: int, on_cells: bool) -> tuple[int, ...]:
    """The k of each bandwidth. In many axes, bandwidths differ too little to need them all."""
    if axes <= 3:
        return (23, 32, 45, 63) if on_cells else (1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 45, 63)
    return (32, 45, 63) if on_cells else (1, 2, 4, 8, 16, 32, 63)


def experts_on_a_level(axes: int) -> int:
    return len(_neighbor_counts(axes, on_cells=True)) * len(set(_exponents(axes).sum(1)))


@stage
def on_sites(sites: Neighborhood) -> Estimates:
    return _at_each_bandwidth(sites, on_cells=False)


@stage
def on_cells(cells: Neighborhood) -> Estimates:
    """The experts of each level in turn."""
    m, levels = cells.indices.shape[:2]
    flat = jax.tree.map(lambda field: field.reshape(m * levels, *field.shape[2:]), cells)
    found = _at_each_bandwidth(flat, on_cells=True)
    return jax.tree.map(lambda field: field.reshape(m, -1, *field.shape[2:]), found)


def _at_each_bandwidth(near: Neighborhood, on_cells: bool) -> Estimates:
    """Every bandwidth at every degree. With no offsets there is only degree 0."""
    xp, (_, distances, offsets, y, weights) = namespace(near.y), near
    counts, exponents = (
        np.array(_neighbor_counts(offsets.shape[2], on_cells)),
        _exponents(offsets.shape[2]),
    )
    last = xp.maximum((near.indices >= 0).sum(1, keepdims=True), 1) - 1
    # A little past the k-th neighbour, so that ties on the rim keep a vote.
    h = 1.001 * xp.take_along_axis(distances, xp.minimum(counts, last), 1)
    widest = h[:, -1:]
    h = h * xp.maximum(1, (counts + 1) / (last + 1)).astype(h.dtype)
    inverse_h = safe_divide(1, h)
    kernel = xp.maximum(1 - (distances[:, None] * inverse_h[..., None]) ** 2, 0) * weights[:, None]

    # All the bandwidths share the widest one's features; `scales` restores each one's own units.
    linear, powers = offsets.swapaxes(1, 2) * safe_divide(1, widest)[..., None], exponents.sum(1)
    narrowing = safe_divide(widest, h, 1).clip(1, 1e6).ravel()
    # A slope from a few rows is held back. The widest fit's is free, so that a line stays a line.
    penalties = np.tile(0.01 * (counts < counts[-1]), len(h)).astype(h.dtype)
    scales = xp.stack([narrowing**power for power in powers.tolist()])
    last_terms = np.flatnonzero(np.diff(powers, append=3))  # of each degree

    def solve(gram: Array) -> Array:
        """From `(P, P, m·H)`, the `(degrees, P, m·H)` coefficients of each fit's weights ℓ."""
        ridge = xp.where(powers[:, None] > 0, penalties + 1e-5 * gram[0, 0], gram[0, 0] == 0)
        eye = np.eye(len(gram), dtype=gram.dtype)[..., None]
        return _first_columns(gram * scales[:, None] * scales + eye * ridge)[last_terms] * scales

    few = len(powers) <= 6 and y.shape[2] <= 2
    means, variances = (_by_moments if few else _by_smoothers)(kernel, linear, y, weights, solve)
    return Estimates(means, variances, xp.tile(h, len(last_terms)))


def _by_smoothers(
    kernel: Array, linear: Array, y: Array, weights: Array, solve: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """The fits' means and variances, from each one's weight on each neighbour."""
    xp, (m, H, J), p = namespace(kernel), kernel.shape, linear.shape[1]
    squares, P = monomials(linear, _exponents(p)[1 + p :]), len(_exponents(p))
    features = xp.hstack([xp.ones_like(kernel[:, :1]), linear, squares])
    weighted = (kernel[:, :, None] * features[:, None]).reshape(m, H * P, J)
    gram = (weighted @ features.swapaxes(1, 2)).reshape(m * H, P * P).T.reshape(P, P, m * H)
    columns = solve(gram).reshape(-1, P, m, H).transpose(2, 0, 3, 1).reshape(m, -1, P)
    smoothers = ((columns @ features).reshape(m, -1, H, J) * kernel[:, None]).reshape(m, -1, J)
    return smoothers @ y, (smoothers**2 @ safe_divide(1, weights)[..., None])[..., 0]


def _by_moments(
    kernel: Array, linear: Array, y: Array, weights: Array, solve: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """The same from one matmul, which is quicker while the terms and the outputs are few."""
    xp, (m, H, J), p, k = namespace(kernel), kernel.shape, linear.shape[1], y.shape[2]
    distinct, place = _moments(p, k)
    products = monomials(linear, distinct[:, :p]) * monomials(y.swapaxes(1, 2), distinct[:, p:])
    again = xp.where(
        np.arange(2)[:, None, None] > 0, (kernel * safe_divide(1, weights)[:, None])[:, None], 1
    )
    sums = (kernel[:, None] * again).reshape(m, 2 * H, J) @ products.swapaxes(1, 2)
    P, sums = len(place), sums.reshape(m, 2, H, -1)
    once, twice = (sums[:, half].reshape(m * H, -1).T[place] for half in range(2))
    # Sums that are written out, term by term, are what XLA vectorises.
    columns = solve(once[:, :P]).swapaxes(0, 1)
    means = sum(column[:, None] * each for column, each in zip(columns, once[:, P:]))
    pairs = zip(*np.triu_indices(P))
    variances = sum((1 + int(i < j)) * columns[i] * columns[j] * twice[i, j] for i, j in pairs)
    variances = xp.maximum(variances, 0).reshape(-1, m, H).swapaxes(0, 1).reshape(m, -1)
    return xp.reshape(means, (-1, k, m, H)).transpose(2, 0, 3, 1).reshape(m, -1, k), variances


@functools.cache
def _exponents(p: int) -> np.ndarray:
    """`(P, p)`: the power of each offset in each term, by rising degree."""
    linear, (i, j) = np.eye(p, dtype=int), np.triu_indices(min(p, _QUADRATIC_AXES))
    return np.vstack([np.zeros((1, p), int), linear, linear[i] + linear[j]])


@functools.cache
def _moments(p: int, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The exponents of the distinct moments of offsets and y; and their places in the equations."""
    terms, outputs = np.pad(_exponents(p), ((0, 0), (0, k))), np.eye(k, p + k, p, int)
    wanted = (terms[:, None] + np.vstack([terms, outputs])).reshape(-1, p + k)
    distinct, place = np.unique(wanted, axis=0, return_inverse=True)
    return distinct, place.reshape(len(terms), -1)


def _first_columns(gram: Float[Array, "P P batch"]) -> Float[Array, "P P batch"]:
    """For each leading block of `gram`, the first column of its inverse.

    One Gauss-Jordan sweep passes through them all, so the three degrees share a factorisation.
    """
    xp, index = namespace(gram), np.arange(len(gram), dtype=np.int32)[:, None]

    def factors(matrix: Array, i: Any) -> tuple[Array, Array]:
        column = xp.where(index == i, -1, matrix[i])
        return column, column / matrix[i, i]

    # The factors pass through the carry: fused into the update, they would stop it vectorising.
    def sweep(state: tuple[Array, Array, Array], i: Array) -> tuple[Any, Array]:
        (matrix, left, right), others = state, (index != i).astype(gram.dtype)
        matrix = matrix * (others[:, None] * others) - left[:, None] * right
        pivots = factors(matrix, xp.minimum(i + 1, len(gram) - 1))
        return (matrix, *pivots), xp.where(index <= i, -matrix[0], 0)

    return scan(sweep, (gram, *factors(gram, 0)), index[:, 0])[1]
