"""The local polynomial of one query, by weighted Gram-Schmidt, one degree at a time.

Taking the degrees in turn gives a singular fit its natural answer: two distinct rows in reach
give a line, not one of the many parabolas through them.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float

from jkr._core.numerics import anywhere, safe_divide, safe_sqrt
from jkr._engine.cpu import in_parts, lapack


class Polynomial(NamedTuple):
    value: Float[Array, " k"]  # at the query
    slope: Float[Array, "d k"]  # per offset
    smoother: Float[Array, " n"]  # value = smoother @ y
    residuals: Float[Array, "k n"]


def terms(columns: int, degree: int) -> int:
    """The number of coefficients, less the constant."""
    return (0, columns, columns + columns * (columns + 1) // 2)[degree]


def fit_polynomial(
    shares: Float[Array, " n"], offsets: Float[Array, "d n"], y: Float[Array, "k n"], degree: int
) -> Polynomial:
    """Weighted least squares of `y` on `offsets`. The `shares` sum to 1."""
    d, eps = len(offsets), jnp.finfo(shares.dtype).eps
    value = _mean(shares, y)
    fit = Polynomial(value, jnp.zeros((d, len(y))), shares, y - value[:, None])
    if degree == 0:
        return fit

    centre = _mean(shares, offsets)
    linear = offsets - centre[:, None]
    variances = lax.stop_gradient(_mean(shares, linear**2))
    varies = variances > (256 * eps * centre) ** 2  # less spread than that is rounding
    scale = varies * safe_divide(1, safe_sqrt(jnp.where(varies, variances, 0).max()))
    linear, variances = linear * scale[:, None], variances * scale**2
    # A block's features at the query: their values, then their derivatives in each offset.
    linear_at = jnp.concatenate([(-centre * scale)[:, None], jnp.diag(scale)], 1)
    fit, linear_inverse = _add_block(fit, shares, linear, linear_at, variances)
    if degree == 1:
        return fit

    i, j = np.triu_indices(d)
    reached = jnp.where(shares > 0, linear, 0)
    square = reached[i] * reached[j]
    sizes = lax.stop_gradient((shares * square * square).sum(1))
    square_at = linear_at[i] * linear_at[j, :1] + linear_at[j] * linear_at[i, :1]
    centre = _mean(shares, square)
    square_at = square_at.at[:, 0].set(square_at[:, 0] / 2 - centre)
    square = square - centre[:, None]
    explained = _gram(shares, square, linear) @ linear_inverse
    square, square_at = square - _combine(explained, linear), square_at - explained @ linear_at
    return _add_block(fit, shares, square, square_at, sizes)[0]


def line_by_moments(
    pivot: Array, weights: Array, offsets: Array, y: Array
) -> Callable[[Array], tuple[Array, Array, Array]]:
    """Degree 1 for many bandwidths: a function from a kernel's values to the line's value, the mean
    of y and Σ wK, by one matmul.

    Raw moments cancel unless they are taken about a `pivot` that lies among the heaviest rows.
    """
    d, eps = len(offsets), jnp.finfo(offsets.dtype).eps
    linear = [each - at for each, at in zip(offsets, pivot)]
    pairs = [a * b for a in linear for b in (*linear, *y)]
    products = jnp.stack([weights, *(weights * each for each in (*linear, *y, *pairs))])

    def solve(values: Array) -> tuple[Array, Array, Array]:
        sums = in_parts(jnp.matmul, products, values)
        first, second = jnp.split(safe_divide(sums[1:], sums[0], jnp.nan), [d + len(y)])
        second, centre = second.reshape(d, -1), first[:d] + pivot
        spread, sizes = second - first[:d, None] * first, lax.stop_gradient(jnp.diag(second))
        varies = jnp.diag(spread) > (256 * eps * centre) ** 2
        scale = varies * safe_divide(1, safe_sqrt(jnp.where(varies, sizes, 0).max()))
        inverse = _pseudoinverse(scale[:, None] * spread[:, :d] * scale, sizes * scale**2)
        rise = (centre * scale) @ inverse @ (scale[:, None] * spread[:, d:])
        return first[d:] - rise, first[d:], sums[0]

    return solve


def _add_block(
    fit: Polynomial, shares: Array, features: Array, at_query: Array, sizes: Array
) -> tuple[Polynomial, Array]:
    """Extends a fit by `features`, `(p, n)`, that are orthogonal to those already in it."""
    inverse = _pseudoinverse(_gram(shares, features, features), sizes)
    coefficients = inverse @ _gram(shares, features, fit.residuals)
    gain = at_query.T @ coefficients
    leverage = _combine((inverse @ at_query[:, :1]).T, features)[0]
    residuals = fit.residuals - _combine(coefficients.T, features)
    smoother = fit.smoother + shares * leverage
    return Polynomial(fit.value + gain[0], fit.slope + gain[1:], smoother, residuals), inverse


def _pseudoinverse(gram: Array, sizes: Array) -> Array:
    """The Moore-Penrose inverse, with rank judged against each feature's own mean square.

    `jnp.linalg.pinv` judges against the largest, and would drop a column in small units.
    """
    tolerance = 100 * jnp.finfo(gram.dtype).eps
    if len(gram) == 1:
        return safe_divide(1, jnp.where(gram > tolerance * sizes, gram, 0))
    scale = safe_divide(1, safe_sqrt(sizes), 1)[:, None]
    gram = scale * gram * scale.T
    found = lapack(jnp.linalg.inv, gram)
    # The inverse's norm bounds the least eigenvalue. Mostly that spares three more factorisations.
    may_be_singular = anywhere(~(jnp.linalg.norm(found) * tolerance < 1))
    return lax.cond(
        may_be_singular,
        lambda: _without_flat_directions(gram, scale, tolerance),
        lambda: scale * _known_inverse(gram, found) * scale.T,
    )


def _without_flat_directions(gram: Array, scale: Array, tolerance: float) -> Array:
    values, vectors = lapack(jnp.linalg.eigh, gram)
    flat = values < tolerance
    filled = gram + (vectors * flat) @ vectors.T
    inverse = _known_inverse(filled, lapack(jnp.linalg.inv, filled))
    # The flat directions sort first, so they lead the QR. Its own gradient would use TF32; one
    # Newton step toward an orthonormal basis has the same.
    basis, eye = jnp.where(flat, scale * (inverse @ vectors), vectors), jnp.eye(len(gram))
    null = basis @ lapack(_orthonormaliser, basis) * flat
    spread = (eye - null @ (2 * eye - null.T @ null) @ null.T) * scale.T
    return spread @ inverse @ spread.T


def _orthonormaliser(basis: Array) -> Array:
    return solve_triangular(jnp.linalg.qr(basis, mode="r"), jnp.eye(len(basis)))


@jax.custom_jvp
def _known_inverse(matrix: Array, inverse: Array) -> Array:
    """`inverse`, with its derivative in `matrix`."""
    return inverse


_known_inverse.defjvps(
    lambda change, z, *_: -jnp.einsum("ij,jk,kl->il", z, change, z, precision="highest"), None
)


# For a few features, plain sums written out run many times faster than XLA's thin batched products.


def _mean(shares: Array, values: Array) -> Array:
    if 0 < len(values) <= 4:
        return jnp.stack([in_parts(jnp.sum, shares * row) for row in values])
    return in_parts(jnp.matmul, values, shares)


def _gram(shares: Array, left: Array, right: Array) -> Array:
    if len(left) <= 2:
        return jnp.stack([_mean(shares * row, right) for row in left])
    return in_parts(jnp.inner, shares * left, right)


def _combine(coefficients: Array, features: Array) -> Array:
    if len(features) > 8:
        return coefficients @ features
    return jax.tree.reduce(jnp.add, [coefficients[:, i, None] * f for i, f in enumerate(features)])
