"""Rows in one column, sorted into sites: the distinct values of x."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jkr._core.numerics import anywhere, is_traced, namespace
from jkr._engine.data import Data
from jkr._engine.distances import distances_to
from jkr._engine.leave_out import LeftOut
from jkr._engine.segments import run_sums, segment_sum

_MANY = 2**16


class Sites(NamedTuple):
    x: Float[Array, " n+1"]  # ascending, and then inf
    order: Int[Array, " n"]  # sorts the points
    runs: Int[Array, " n"]  # the site of each sorted point

    def sums(self, values: Float[Array, "n v"]) -> Float[Array, "n+1 v"]:
        """Over the points at each site."""
        return run_sums(values[self.order], self.runs, len(self.x))


def is_a_line(data: Data) -> bool:
    """Whether ρ(a, b) is a multiple of |a − b|, and a query leaves out only rows at its own x."""
    metric = data.metric
    return data.X.shape[1:] == (1,) and metric.indexed and metric.monotone and data.groups is None


def stretch(data: Data) -> Array:
    """ρ(a, b) / |a − b|."""
    distance = distances_to(data.metric, jnp.zeros((1, 1)), jnp.ones((1, 1, 1)))
    return lax.stop_gradient(distance[0, 0])


def present_x(data: Data) -> Float[Array, " n"]:
    """With inf for an absent row."""
    return jnp.where(data.weights > 0, lax.stop_gradient(data.X[:, 0]), jnp.inf)


def ascending(x: Any) -> Any:
    """`argsort`, which XLA would not skip for many values that are in order already."""
    if not is_traced(x) or len(x) <= _MANY:
        return namespace(x).argsort(x)
    return lax.cond(anywhere(x[1:] < x[:-1]), jnp.argsort, lambda x: jnp.arange(len(x)), x)


def in_order(data: Data) -> Data:
    """Many rows on a line, sorted once, for a caller that would sort them again and again."""
    if not is_a_line(data) or len(data.X) <= _MANY:
        return data
    order = ascending(present_x(data))
    return data.map_rows(lambda rows: rows[order])


def sites_of(x: Float[Array, " n"]) -> Sites:
    order = ascending(x)
    x = x[order]
    runs = jnp.cumsum(x != jnp.append(x[:1], x[:-1]), dtype=jnp.int32)
    return Sites(jnp.full(len(x) + 1, jnp.inf, x.dtype).at[runs].set(x), order, runs)


def counted(data: Data) -> Float[Array, "n 2+k"]:
    """w, w·y, and a count of the rows, which shows an empty sum whatever the roundings."""
    return jnp.hstack([data.weighted(), (data.weights > 0).astype(data.y.dtype)[:, None]])


def left_out_sums(values: Float[Array, "n v"], left_out: LeftOut) -> Float[Array, "m v"]:
    """Over the rows that each query leaves out."""
    (rows,), labels = left_out.rows, left_out.queries
    return jnp.where(labels < 0, 0, segment_sum(values, rows, len(rows))[labels[:, 0]])


def less(sums: Float[Array, "m v+1"], left_out: Float[Array, "m v+1"]) -> Float[Array, "m v"]:
    """What is left of `counted` sums."""
    rest = sums - left_out
    return jnp.where((rest[:, :1] > 0) & (rest[:, -1:] > 0.5), rest[:, :-1], 0)
