"""What every function of rows and queries does around its formula: pad, clean, judge, unpad."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jkr._boundary import padding, precision
from jkr._boundary.padding import Batch
from jkr._core import devices
from jkr._core.numerics import expand, finite_rows, is_traced, is_under_jit, nan_unless
from jkr._engine.data import Data
from jkr._engine.programs import program
from jkr.status import flags


class Found(NamedTuple):
    """What a formula gives at m flat queries."""

    results: Any  # arrays of (m, …); or a named tuple of them, with a `mean` and a `status`
    h: Array | None = None  # (m,) or (H,): the bandwidths behind them; NaN for a bad option
    empty: Array | None = None  # (m,) or (m, H): whether no row was in reach
    refused_at: Array | None = None  # the one bandwidth that floats must resolve, if not all of h


def answer(
    formula: Callable[..., Found],
    data: Data,
    asked: Batch,
    *arrays: Any,
    mesh: Mesh | None = None,
    **static: Hashable,
) -> Any:
    """The results of `formula(data, queries, *arrays, **static)`, in the user's batch shape.

    The formula sees cleaned rows and finite queries. A result that bad input or coarse floats have
    touched is flagged if it has a status. Otherwise it is NaN, and a plain call raises.
    """
    results, coarseness_of_x, coarseness_of_y = _guarded(
        padding.rows(data),
        asked.points,
        arrays,
        formula=formula,
        static=tuple(static.items()),
        mesh=devices.checked(mesh),
    )
    if not hasattr(results, "status"):
        precision.refuse_if_y_is_lost(coarseness_of_y)
        precision.refuse_if_lost(coarseness_of_x)
    return asked.restored(results)


def first_try(
    formula: Callable[..., Found],
    in_full: Callable[[Batch], Array],
    data: Data,
    asked: Batch,
    *arrays: Any,
    **static: Hashable,
) -> Array:
    """`in_full(asked)`. A plain call tries a `formula` that is far quicker to compile, and asks
    `in_full` only where that gave NaN.
    """
    if is_traced(*jax.tree.leaves((data, asked.points, arrays))) or is_under_jit():
        return in_full(asked)
    flat = Batch(asked.points, (math.prod(asked.shape),))
    results = np.array(answer(formula, data, flat, *arrays, mesh=None, **static))
    (failed,) = np.nonzero(~finite_rows(results))
    if len(failed):
        results[failed] = in_full(Batch(asked.points[failed], failed.shape).padded())
    return jax.device_put(results.reshape(asked.shape + results.shape[1:]))


@program
def _guarded(
    data: Data,
    points: Array,
    arrays: tuple[Any, ...],
    *,
    formula: Callable[..., Found],
    static: tuple[Any, ...],
) -> tuple[Any, Array, Array]:
    data = data.cleaned()
    queries = data.ask(points)
    results, h, empty, refused_at = formula(data, queries.points, *arrays, **dict(static))
    of_y = precision.of_y(data)
    of_x, worst = jnp.zeros(len(points)), jnp.zeros(())
    if h is not None and empty is not None:
        of_x, worst = precision.judge(data, queries, h, empty)
    if refused_at is not None:
        worst = precision.typical(data) / refused_at

    results, coarseness = data.checked(results), jnp.maximum(of_x, of_y)
    sound = expand(queries.valid, coarseness) & ~jnp.isnan(coarseness)
    if not hasattr(results, "status"):
        return _spoiled_unless(sound & (coarseness <= 1), data.valid, results), worst, of_y
    results = nan_unless(sound, results)
    status = results.status | flags(LOW_PRECISION=coarseness > 0.01)
    status = jnp.where(finite_rows(results.mean), status, flags(NON_FINITE=True))
    return results._replace(status=status), worst, of_y


def _spoiled_unless(good: Array, valid: Array | bool, results: Any) -> Any:
    """A float becomes NaN, an index −1, and a mask False."""

    def spoil(leaf: Array) -> Array:
        # Bad data have made the floats NaN already, in a way that reaches their gradients.
        if leaf.dtype.kind == "f":
            return nan_unless(good, leaf)
        return jnp.where(expand(good & valid, leaf), leaf, False if leaf.dtype == bool else -1)

    return jax.tree.map(spoil, results)
