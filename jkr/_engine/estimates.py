"""Kernel estimates, at one bandwidth for each query or along a path of them: which way to take.

`local_fits` serves any job. On a large one, a shortcut may stand in for it. Each judges its own
error, and leaves to `local_fits` the queries at which that is too large, and every derivative.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Shaped

from jkr._core import devices
from jkr._core.numerics import nan_unless, safe_divide
from jkr._engine import local_fits, planes, ranges
from jkr._engine.backend import fixed_tile
from jkr._engine.balls import over_balls
from jkr._engine.data import Data
from jkr._engine.gauss import transform
from jkr._engine.leave_out import LeftOut, labels_of, with_labels
from jkr._engine.local_fits import Path
from jkr._engine.programs import differentiated_as
from jkr._engine.tiles import mended
from jkr.kernels import Kernel

# In sd(y), the most by which a shortcut may be off. A bandwidth is chosen by a mean over many rows,
# which bears more at the few that lie far out in a tail.
EXACT, FOR_TUNING = 1e-4, 1e-2


def estimate(
    data: Data,
    queries: Shaped[Array, "m ..."],
    h: Float[Array, " #m"],
    kernel: Kernel,
    degree: int,
    fields: tuple[str, ...],
    left_out: LeftOut | None = None,
) -> dict[str, Array]:
    """The named `fields` of `Estimate` at each query, at one bandwidth or each at its own."""
    m, is_the_mean = len(queries), set(fields) == {"mean", "empty"}
    by_ranges = kernel.is_box and degree == 0 and left_out is None and ranges.pays(data, m)
    if is_the_mean and len(h) == 1 and (by_ranges or is_interpolated(data, m, 1, kernel, degree)):
        mean, _, mass = path(data, queries, h, kernel, degree, left_out)
        return {"mean": mean[:, 0], "empty": (mass[:, 0] == 0) & kernel.is_box}
    fit: Any = functools.partial(local_fits.estimate, degree=degree, fields=fields)
    if is_the_mean and kernel.is_gaussian and degree == 1 and planes.pays(data, m):
        fit = differentiated_as(fit, functools.partial(_by_moments, fit))
    return fit(data, queries, jnp.broadcast_to(h, m), kernel, left_out)


def path(
    data: Data,
    queries: Shaped[Array, "m ..."],
    bandwidths: Float[Array, " H"],
    kernel: Kernel,
    degree: int,
    left_out: LeftOut | None = None,
    tolerance: float = EXACT,
) -> Path:
    """The estimates at each query and each of H bandwidths."""
    arguments = data, queries, bandwidths, kernel, degree, left_out
    return over_paths(lambda each: each, *arguments, tolerance=tolerance)


def over_paths(
    on_tile: Callable[..., Any],
    data: Data,
    queries: Shaped[Array, "m ..."],
    bandwidths: Float[Array, " H"],
    kernel: Kernel,
    degree: int,
    left_out: LeftOut | None = None,
    *per_query: Any,
    tolerance: float = EXACT,
) -> Any:
    """`on_tile(path, *per_query)`, for a caller that keeps little of each query's `Path`."""

    def of_balls(sums: Array, everywhere: Array, *per_query: Any) -> Any:
        overall = safe_divide(everywhere[..., 1:], everywhere[..., :1], jnp.nan)
        mean = safe_divide(sums[..., 1:], sums[..., :1], overall)
        return on_tile(Path(mean, mean, sums[..., 0]), *per_query)

    if kernel.is_box and degree == 0:
        return over_balls(of_balls, data, queries, bandwidths, left_out, *per_query)
    fit: Any = functools.partial(local_fits.path, degree=degree)
    if is_interpolated(data, len(queries), len(bandwidths), kernel, degree):
        options = degree, tolerance, queries is data.X
        fit = differentiated_as(fit, functools.partial(_by_interpolation, fit, *options))
    return on_tile(fit(data, queries, bandwidths, kernel, left_out), *per_query)


def on_a_grid(
    data: Data, queries: Array, h: Float[Array, " 1"], degree: int
) -> Float[Array, "m k"]:
    """The first try of a Gaussian estimate that `is_interpolated`; NaN where it will not do."""
    found = transform.estimates(data, queries, h, degree, None, EXACT, grid_only=True)
    return nan_unless(found.error[0] < EXACT, found.mean[0])


def is_interpolated(data: Data, m: int, bandwidths: int, kernel: Kernel, degree: int) -> bool:
    return kernel.is_gaussian and degree <= 1 and transform.pays(data, m, bandwidths)


def _by_interpolation(
    exact: Callable[..., Path],
    degree: int,
    tolerance: float,
    at_the_rows: bool,
    data: Data,
    queries: Array,
    bandwidths: Array,
    kernel: Kernel,
    left_out: LeftOut | None,
) -> Path:
    def again(tile: tuple[Array, Array | None]) -> Path:
        return exact(data, tile[0], bandwidths, kernel, with_labels(left_out, tile[1]))

    def on_device(share: tuple[Array, Array | None]) -> Path:
        points = None if at_the_rows and share[0] is queries else share[0]
        *found, error = transform.estimates(
            data, points, bandwidths, degree, with_labels(left_out, share[1]), tolerance
        )
        rough = Path(*(each.swapaxes(0, 1) for each in found))
        return mended(rough, again, share, ~(error < tolerance).all(0), tile=16)

    return devices.split(on_device, (queries, labels_of(left_out)))


def _by_moments(
    exact: Callable[..., dict[str, Array]],
    data: Data,
    queries: Array,
    h: Array,
    kernel: Kernel,
    left_out: LeftOut | None,
) -> dict[str, Array]:
    def again(tile: tuple[Array, Array, Array | None]) -> dict[str, Array]:
        return exact(data, *tile[:2], kernel, with_labels(left_out, tile[2]))

    def on_device(share: tuple[Array, Array, Array | None]) -> dict[str, Array]:
        mean, error = planes.estimates(data, *share[:2], with_labels(left_out, share[2]))
        rough = {"mean": mean, "empty": jnp.zeros(len(mean), bool)}
        return mended(rough, again, share, ~(error < EXACT), tile=fixed_tile(32))

    return devices.split(on_device, (queries, h, labels_of(left_out)))
