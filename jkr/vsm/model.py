"""The variable kernel: its parameters, its prediction and its leave-one-out loss."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jkr._boundary import inputs, padding
from jkr._boundary.answering import Found, answer
from jkr._boundary.placing import where_the_data_lie
from jkr._core.arrays import count, numeric, positive, require, scalar, to_float
from jkr._core.numerics import namespace, safe_divide, safe_sqrt
from jkr._core.wild import column_moments
from jkr._engine.data import Data
from jkr._engine.leave_out import LeftOut, own_labels
from jkr._engine.nearest import nearest
from jkr._engine.programs import program
from jkr._engine.tiles import map_queries
from jkr.metrics import Scaled, euclidean

NEIGHBORS = 10  # J
STABILIZER = 0.1  # λ
FARTHEST = 1e15  # keeps the square of a wild cell finite
_UNDERFLOW = 80  # exp(−80) is next to nothing in float32
_LEAST_SIGMA = 1e-9  # below it, the gradient of a quotient would overflow
IGNORED = -60.0  # the log weight of a constant column: finite for optax, and 0 once squared


class Params(NamedTuple):
    """What VSM learns.

    Attributes:
        log_weights: `(d,)`, ln wₖ, in the user's units. `metrics.scaled(exp(log_weights))` is the
            metric; wₖ times the column's standard deviation says how much column k matters.
        log_r: `()`, ln r. The kernel's width is r times the mean distance to the nearest M.
    """

    log_weights: Array
    log_r: Array


@where_the_data_lie
def init(X: ArrayLike, *, r: ArrayLike = 0.6, weights: ArrayLike | None = None) -> Params:
    """The starting point: wₖ = 1/sd of column k, without wild cells. A constant column is ignored.

    Example:
        >>> jnp.exp(jkr.vsm.init([[0, 0], [1, 8]]).log_weights).round(2)
        Array([2.  , 0.25], dtype=float32)
    """
    return _init(padding.rows(inputs.rows(X, weights=weights)), scalar(r, "r"))


@where_the_data_lie
def neighbors(
    params: Params,
    X: ArrayLike,
    *,
    num_neighbors: int = NEIGHBORS,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Array:
    """`(n, J)` indices of each row's nearest, leaving out itself or its group; −1 past the last.

    Example:
        >>> X = [0.0, 1.0, 5.0]
        >>> jkr.vsm.neighbors(jkr.vsm.init(X), X, num_neighbors=1).ravel()
        Array([1, 0, 1], dtype=int32)
    """
    data = inputs.rows(X, weights=weights, groups=groups)
    params, k = checked_params(params, data), count(num_neighbors, "num_neighbors")
    return padding.edited(lambda a: a[: len(data.X)], _neighbors(params, padding.rows(data), k=k))


@where_the_data_lie
def loss(
    params: Params,
    X: ArrayLike,
    targets: ArrayLike,
    neighbors: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    anchor: ArrayLike | Params | None = None,
    stabilizer: ArrayLike = STABILIZER,
) -> Array:
    """E/n, with E = Σₜ Σᵢ (sₜᵢ − pₜᵢ)² + λ² Σₖ ln²(wₖ/w⁰ₖ): each row t is predicted from its list.

    It is differentiable in `params`, through σ as well, and in `X` and `targets`.

    Args:
        params: from `init`, or from an optimizer.
        X: `(n, d)`.
        targets: `(n, *output)` floats.
        neighbors: `(n, J)` from `vsm.neighbors`. The first J/2 of a list set σ.
        weights: `(n,)`. They multiply a row's vote, and its error.
        anchor: w⁰, as `(d,)` weights or as `Params`. Without it there is no second term.
        stabilizer: λ.

    Example:
        >>> X, targets = [0.0, 1.0, 5.0], [0.0, 0.0, 3.0]
        >>> float(jkr.vsm.loss(jkr.vsm.init(X), X, targets, [[1], [0], [1]]))
        3.0
    """
    data = inputs.rows(X, float_targets(targets), weights=weights, y_name="targets")
    n, lists = len(data.X), numeric(neighbors, "neighbors")
    if lists.ndim != 2 or len(lists) != n or lists.dtype.kind not in "iu" or lists.size == 0:
        raise ValueError(
            f"neighbors must be integers of shape ({n}, J); got {lists.dtype} {lists.shape}"
        )
    require((lists >= -1) & (lists < n), lists, "neighbors", "must be indices of X, or −1")
    if isinstance(anchor, Params):
        anchor = checked_params(anchor, data).log_weights
    elif anchor is not None:
        anchor = checked_params(
            Params(jnp.log(positive(anchor, "anchor")), jnp.zeros(())), data, "anchor"
        ).log_weights
    stabilizer = scalar(stabilizer, "stabilizer", or_zero=True)
    params, data = checked_params(params, data), padding.rows(data)
    return _loss(params, data, padding.grown(lists, len(data.X)), anchor, stabilizer)


@where_the_data_lie
def predict(
    params: Params,
    X: ArrayLike,
    targets: ArrayLike,
    queries: ArrayLike,
    *,
    num_neighbors: int = NEIGHBORS,
    weights: ArrayLike | None = None,
) -> Array:
    """pᵢ = Σⱼ nⱼsᵢⱼ / Σⱼ nⱼ over the J nearest rows, with nⱼ = exp(−dⱼ²/2σ²): `(*batch, *output)`.

    Example:
        >>> X = [0.0, 2.0]
        >>> jkr.vsm.predict(jkr.vsm.init(X), X, np.eye(2), 1.0)
        Array([0.5, 0.5], dtype=float32)
    """
    data, asked = inputs.rows_and_queries(
        X, float_targets(targets), queries, euclidean, weights, y_name="targets"
    )
    params, k = checked_params(params, data), count(num_neighbors, "num_neighbors")
    return answer(_predict, data, asked, params, k=k)


# Lowe's formulas, for one query and its J neighbours, nearest first.


def _d_squared(params: Params, query: Float[Array, " d"], neighbors: Float[Array, "J d"]) -> Array:
    """dⱼ² = Σₖ wₖ² (xₖ − cⱼₖ)²."""
    gaps = (neighbors - query) * jnp.exp(params.log_weights)
    return (gaps.clip(-FARTHEST, FARTHEST) ** 2).sum(1)


def _sigma(log_r: Array, d_squared: Float[Array, " J"], present: Bool[Array, " J"]) -> Array:
    """σ = (r/M) Σ dₘ over the nearest M = J/2."""
    M = jnp.maximum(present.sum() // 2, 1)
    among_first = present & (jnp.cumsum(present) <= M)
    return jnp.exp(log_r) * jnp.where(among_first, safe_sqrt(d_squared), 0).sum() / M


def _n(d_squared: Float[Array, " J"], sigma: Array, present: Bool[Array, " J"]) -> Array:
    """nⱼ = exp(−dⱼ²/2σ²), over that of the nearest. As σ → 0 only the nearest rows keep a vote."""
    excess = d_squared - lax.stop_gradient(jnp.where(present, d_squared, jnp.inf).min())
    counts = present & (excess <= _UNDERFLOW * 2 * sigma**2)
    sigma = jnp.where(sigma > _LEAST_SIGMA, sigma, 1)
    return counts * jnp.exp(-jnp.where(counts, excess, 0) / (2 * sigma**2))


def variable_kernel(d_squared: Array, weights: Array, log_r: Array) -> tuple[Array, Array]:
    """The shares nⱼ/Σnⱼ, each nⱼ times its row's weight; and σ."""
    sigma = _sigma(log_r, d_squared, weights > 0)
    n = weights * _n(d_squared, sigma, weights > 0)
    return safe_divide(n, n.sum()), sigma


def _p(params: Params, data: Data, query: Array, index: Int[Array, " J"]) -> Float[Array, " k"]:
    """pᵢ = Σⱼ nⱼ sᵢⱼ / Σⱼ nⱼ."""
    d_squared, weights = (
        _d_squared(params, query, data.X[index]),
        data.weights[index] * (index >= 0),
    )
    shares, _ = variable_kernel(d_squared, weights, params.log_r)
    return (shares[:, None] * data.y[index]).sum(0)


def predictions(params: Params, data: Data, queries: Array, lists: Array) -> Array:
    """`(m, k)` predictions."""
    floats = lists.shape[1] * (data.X.shape[1] + data.y.shape[1])
    return map_queries(lambda *each: _p(params, data, *each), queries, lists, floats=floats)


def mean_error(params: Params, data: Data, rows: Array | slice, lists: Array) -> Array:
    """The first term of E/n: Σₜ Σᵢ (sₜᵢ − pₜᵢ)²/n, over some of the rows."""
    errors = ((predictions(params, data, data.X[rows], lists) - data.y[rows]) ** 2).sum(1)
    weights = data.weights[rows] * (lists >= 0).any(1)
    return safe_divide(jnp.where(weights > 0, errors, 0) @ weights, weights.sum())


def stabilizer_term(params: Params, data: Data, anchor: Array, stabilizer: ArrayLike) -> Array:
    """The second term: λ² Σₖ ln²(wₖ/w⁰ₖ)/n."""
    return stabilizer**2 * ((params.log_weights - anchor) ** 2).sum() / data.size


def in_metric_of(params: Params, data: Data) -> Data:
    """Cleaned rows, in the metric of `params`."""
    w = jnp.exp(params.log_weights)
    valid = data.valid & jnp.isfinite(w).all() & jnp.isfinite(params.log_r)
    return dataclasses.replace(data, metric=Scaled(w), valid=valid)


def starting_params(data: Data, r: ArrayLike = 0.6) -> Params:
    _, spread = column_moments(data.X, data.weights)
    log_weights = jnp.where(spread > 0, -jnp.log(jnp.where(spread > 0, spread, 1)), IGNORED)
    return Params(log_weights, jnp.log(jnp.asarray(r, float)))


def own_neighbors(data: Data, k: int) -> Array:
    labels = own_labels(data)
    return nearest(data, data.X, k, LeftOut(labels, labels.T))


def are_probabilities(data: Data) -> Array:
    y = data.y + data.level
    return (y >= -1e-6).all() & (jnp.abs(y.sum(1) - 1) < 1e-2).all()


def float_targets(targets: ArrayLike) -> ArrayLike:
    array = numeric(targets, "targets")
    if array.dtype.kind != "f":
        raise TypeError(
            f"targets must be floats; got {array.dtype}. Averaged labels mean nothing: pass "
            "jax.nn.one_hot(labels, num_classes) for classes, or cast regression outputs to float"
        )
    return array


def checked_params(params: Params, data: Data, name: str = "params") -> Params:
    if not isinstance(params, Params):
        raise TypeError(
            f"{name} must be jkr.vsm.Params; got {type(params).__name__}. "
            "vsm.fit returns (params, losses)"
        )
    log_weights, log_r = (to_float(numeric(leaf, name)) for leaf in params)
    if log_weights.shape != data.X.shape[1:] or log_r.shape != ():
        raise ValueError(
            f"{name} must have one weight a column, and one r; got shapes {log_weights.shape} "
            f"and {log_r.shape} for X of shape {data.X.shape}"
        )
    require(log_weights < float("inf"), log_weights, name, "must have no NaN or infinite weight")
    require(namespace(log_r).isfinite(log_r), log_r, name, "must have a finite log_r")
    return Params(log_weights, log_r)


@program
def _init(data: Data, r: Array) -> Params:
    data = data.cleaned()
    return data.checked(starting_params(data, r))


@program
def _neighbors(params: Params, data: Data, *, k: int) -> Array:
    data = in_metric_of(params, data.cleaned())
    return jnp.where(data.valid, own_neighbors(data, k), -1)


@program
def _loss(
    params: Params, data: Data, lists: Array, anchor: Array | None, stabilizer: Array
) -> Array:
    data = in_metric_of(params, data.cleaned())
    lists = jnp.where(data.weights[lists] > 0, lists.astype(jnp.int32), -1)
    value = mean_error(params, data, slice(None), lists)
    if anchor is not None:
        value += stabilizer_term(params, data, anchor, stabilizer)
    return data.checked(value)


def _predict(data: Data, points: Array, params: Params, *, k: int) -> Found:
    data = in_metric_of(params, data)
    means = predictions(params, data, points, nearest(data, points, k)) + data.level
    return Found(data.checked(data.outputs(means)))
