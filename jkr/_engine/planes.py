"""Gaussian estimates at degree 1 in several columns, from moments that all the queries share.

About one centre, the sums of a local plane are a single matmul. They cancel where the rows in reach
have little spread beside their distance from that centre, so each query estimates its own error.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jkr._core.numerics import safe_divide
from jkr._core.wild import column_moments, mean_and_sd
from jkr._engine.cpu import lapack
from jkr._engine.data import Data
from jkr._engine.leave_out import LeftOut
from jkr._engine.pairs import View, over_pairs
from jkr._engine.tiles import map_queries
from jkr._engine.weighing import total
from jkr.kernels import gaussian
from jkr.metrics import Embedded

_FEWEST_TERMS = 2**27  # queries × rows × columns. With fewer, compiling this would not be repaid
_MOST_MOMENTS = 2**26


def pays(data: Data, m: int) -> bool:
    """In fewer than four columns, h is mostly too small beside the spread of the rows."""
    if not isinstance(data.metric, Embedded):
        return False
    (n, k), d = data.y.shape, data.metric.embed(data.X[:1]).shape[1]
    large = m >= 256 and m * n * d >= _FEWEST_TERMS
    return large and d >= 4 and n * (d + 1) * (d // 2 + 1 + k) <= _MOST_MOMENTS


def estimates(
    data: Data, queries: Array, h: Float[Array, " m"], left_out: LeftOut | None
) -> tuple[Float[Array, "m k"], Float[Array, " m"]]:
    """The means; and about the most by which each is off, in sd(y), or NaN."""
    assert isinstance(data.metric, Embedded)
    centre = column_moments(data.X, data.weights)[0]
    rows, asked = (data.metric.embed(each - centre) for each in (data.X, queries))
    spread = column_moments(rows, data.weights)[1]
    level, sd = mean_and_sd(data.y, data.weights[:, None])
    x, y, d = safe_divide(rows, spread), safe_divide(data.y - level, sd), rows.shape[1]
    z = jnp.hstack([jnp.ones((len(x), 1)), x, y])
    i, j = np.triu_indices(1 + d, m=z.shape[1])
    products = data.weights[:, None] * z[:, i] * z[:, j]
    place = np.zeros((1 + d, z.shape[1]), np.int32)  # of each moment among the products
    place[i, j] = np.arange(len(i))
    place[:, : 1 + d] = np.maximum(place[:, : 1 + d], place[:, : 1 + d].T)

    def summed(_: Data, view: View, h: Array) -> Array:
        return total(view.weigh(gaussian, h)[0], products)

    def solved(sums: Array, query: Array) -> tuple[Array, Array]:
        moments = (sums / sums[0])[place]
        means, sizes = moments[0, 1:], jnp.sqrt(jnp.diag(moments)[1:])
        covariances, offset = moments[1:, 1:] - means[:d, None] * means, query - means[:d]
        right = jnp.hstack([offset[:, None], covariances[:, d:]])
        solution = lapack(jnp.linalg.solve, covariances[:, :d], right)
        gains = 1 + jnp.linalg.norm(sizes[:, None] * solution, axis=0)
        condition = gains[0] * (gains[1:] + abs(means[d:])).max(initial=0)
        value = means[d:] + offset @ solution[:, 1:]
        return level + sd * value, 8 * jnp.finfo(sums.dtype).eps * condition

    sums = over_pairs(summed, data, queries, h, left_out=left_out, gaussian_h=h)
    return map_queries(solved, sums, safe_divide(asked, spread), floats=4 * place.size)
