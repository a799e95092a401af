"""Epanechnikov local polynomials of degree 0, 1 and 2, at k-nearest-neighbour bandwidths."""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jkr._core.numerics import Array, is_traced, namespace, safe_divide, scan
from jkr._engine.backend import tile_size
from jkr._engine.stages import stage
from jkr._engine.tiles import on_one_device
from jkr.auto.experts import Estimates
from jkr.auto.neighborhoods import Neighborhood

_QUADRATIC_AXES = 3


def _neighbor_counts(axes: int, on_cells: bool) -> tuple[int, ...]:
    """The k of each bandwidth. In many axes, bandwidths differ too little to need them all."""
    if axes <= 3:
        return (23, 32, 45, 63) if on_cells else (1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 45, 63)
    return (32, 45, 63) if on_cells else (1, 2, 4, 8, 16, 32, 63)


def experts_on_a_level(axes: int) -> int:
    return len(_neighbor_counts(axes, on_cells=True)) * len(set(_powers(axes)))


@stage
def on_sites(sites: Neighborhood) -> Estimates:
    return _in_tiles(sites, on_cells=False)


@stage
def on_cells(cells: Neighborhood) -> Estimates:
    """The experts of each level in turn."""
    m, levels = cells.indices.shape[:2]
    flat = jax.tree.map(lambda field: field.reshape(m * levels, *field.shape[2:]), cells)
    found = _in_tiles(flat, on_cells=True)
    return jax.tree.map(lambda field: field.reshape(m, -1, *field.shape[2:]), found)


def _in_tiles(near: Neighborhood, on_cells: bool) -> Estimates:
    on_tile = functools.partial(_at_each_bandwidth, on_cells=on_cells)
    if not is_traced(near.y):
        return on_tile(near)
    _, J, p = near.offsets.shape
    floats = 4 * len(_neighbor_counts(p, on_cells)) * len(_powers(p)) * J
    return on_one_device(on_tile, near, tile_size(floats))


def _at_each_bandwidth(near: Neighborhood, on_cells: bool) -> Estimates:
    """Every bandwidth at every degree. With no offsets there is only degree 0."""
    xp, (_, distances, offsets, y, weights) = namespace(near.y), near
    axes = offsets.shape[2]
    counts, powers = np.array(_neighbor_counts(axes, on_cells)), _powers(axes)
    last = xp.maximum((near.indices >= 0).sum(1, keepdims=True), 1) - 1
    # A little past the k-th neighbour, so that ties on the rim keep a vote.
    h = 1.001 * xp.take_along_axis(distances, xp.minimum(counts, last), 1)
    widest = h[:, -1:]
    h = h * xp.maximum(1, (counts + 1) / (last + 1)).astype(h.dtype)
    inverse_h = safe_divide(1, h)
    kernel = xp.maximum(1 - (distances[:, None] * inverse_h[..., None]) ** 2, 0) * weights[:, None]

    # All the bandwidths share the widest one's features; `scales` restores each one's own units.
    linear = offsets.swapaxes(1, 2) * safe_divide(1, widest)[..., None]
    narrowing = safe_divide(widest, h, 1).clip(1, 1e6).ravel()
    # A slope from a few rows is held back. The widest fit's is free, so that a line stays a line.
    penalties = np.tile(0.01 * (counts < counts[-1]), len(h)).astype(h.dtype)
    scales = xp.stack([narrowing**power for power in powers.tolist()])
    last_terms = np.flatnonzero(np.diff(powers, append=3))  # of each degree

    (m, H, J), P = kernel.shape, len(powers)
    squares = [
        linear[:, i, None] * linear[:, i:_QUADRATIC_AXES] for i in range(min(axes, _QUADRATIC_AXES))
    ]
    features = xp.hstack([xp.ones_like(kernel[:, :1]), linear, *squares])
    weighted = (kernel[:, :, None] * features[:, None]).reshape(m, H * P, J)
    gram = (weighted @ features.swapaxes(1, 2)).reshape(m * H, P * P).T.reshape(P, P, m * H)
    ridge = xp.where(powers[:, None] > 0, penalties + 1e-5 * gram[0, 0], gram[0, 0] == 0)
    gram = gram * scales[:, None] * scales + np.eye(P, dtype=gram.dtype)[..., None] * ridge

    # Each fit weighs the neighbours by its kernel times a polynomial, with these coefficients.
    columns = _first_columns(gram)[last_terms] * scales
    columns = columns.reshape(-1, P, m, H).transpose(2, 0, 3, 1).reshape(m, -1, P)
    smoothers = ((columns @ features).reshape(m, -1, H, J) * kernel[:, None]).reshape(m, -1, J)
    variances = (smoothers**2 @ safe_divide(1, weights)[..., None])[..., 0]
    return Estimates(smoothers @ y, variances, xp.tile(h, len(last_terms)))


def _powers(axes: int) -> np.ndarray:
    """`(P,)`: the degree of each term. Only the first few axes have quadratic ones."""
    squared = min(axes, _QUADRATIC_AXES)
    return np.repeat([0, 1, 2], [1, axes, squared * (squared + 1) // 2])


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
