"""Exact nearest neighbours, in any metric."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jkr._boundary import inputs, padding
from jkr._boundary.answering import Found, answer
from jkr._boundary.placing import where_the_data_lie
from jkr._core.arrays import count, numeric, require
from jkr._engine.data import Data
from jkr._engine.distances import Space
from jkr._engine.leave_out import LeftOut
from jkr._engine.nearest import nearest
from jkr._engine.tiles import map_queries
from jkr.metrics import MetricLike, euclidean


@where_the_data_lie
def nearest_neighbors(
    X: ArrayLike,
    queries: ArrayLike,
    num_neighbors: int,
    *,
    metric: MetricLike = euclidean,
    weights: ArrayLike | None = None,
    leave_out: ArrayLike | None = None,
    mesh: Mesh | None = None,
) -> tuple[Array, Array]:
    """The distances to the nearest rows and their indices, nearest first.

    Ties are broken by a fixed shuffle, so sorted files favour no class. Once the rows run out, the
    distance is inf and the index −1. A query that is not finite gets NaN and −1.

    Args:
        X: `(n, *point)` rows.
        queries: `(*batch, *point)`.
        num_neighbors: how many to find; static under `jit`.
        metric: one of `jkr.metrics`, or a function ρ(a, b).
        weights: `(n,)`. Rows of weight 0 are absent; other weights do not matter.
        leave_out: `batch`, the index of a row that each query must not find. Its copies stay.
        mesh: a `jax.sharding.Mesh`, among whose devices the queries are split.

    Returns:
        Two arrays of `(*batch, num_neighbors)`. The distances are differentiable.

    Example:
        >>> jkr.nearest_neighbors([0, 10, 3], 4, 2)
        (Array([1., 4.], dtype=float32), Array([2, 0], dtype=int32))
    """
    data, asked = inputs.rows_and_queries(X, None, queries, metric, weights)
    own = None if leave_out is None else numeric(leave_out, "leave_out")
    if own is not None:
        if own.shape != asked.shape or own.dtype.kind not in "iu":
            raise ValueError(
                f"leave_out must be integers of shape {asked.shape}; got {own.dtype} {own.shape}"
            )
        require((own >= 0) & (own < len(data.X)), own, "leave_out", "must be an index of X")
        own = padding.grown(own.ravel(), len(asked.points))
    k = count(num_neighbors, "num_neighbors")
    return answer(_nearest_neighbors, data, asked, own, mesh=mesh, k=k)


def _nearest_neighbors(data: Data, points: Array, own: Array | None, *, k: int) -> Found:
    left_out = None if own is None else LeftOut(jnp.arange(len(data.X))[None], own[:, None])
    index = nearest(data, points, k, left_out)
    space = Space(data.X, data.metric)

    def measure(query: Array, index: Array) -> Array:
        distances = jnp.select(
            [index == -1, index == -2], [jnp.inf, jnp.nan], space.between(query, data.X[index])
        )
        # Near ties may round the other way here than in the search.
        fixed = jax.lax.stop_gradient(distances)
        return distances + jnp.nan_to_num(jax.lax.cummax(fixed) - fixed, posinf=0)

    distances = map_queries(measure, points, index, floats=k * data.X[0].size)
    return Found((distances, jnp.where(jnp.isnan(distances), -1, index)))
