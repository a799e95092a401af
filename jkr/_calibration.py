"""Takes the constants of Kpotufe and Garg's procedure from leave-one-out error."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkr import _dependence, cross_validation, lepski
from jkr._core.numerics import safe_divide, safe_sqrt, unpermute
from jkr._engine import ranges, sites, strays
from jkr._engine.batching import map_each
from jkr._engine.data import Data
from jkr._engine.pairs import View, over_pairs
from jkr._engine.programs import program
from jkr._engine.solve import terms
from jkr.cross_validation import HeldOutRows
from jkr.kernels import Kernel, box
from jkr.lepski import Rule

KNOTS = 48
_HELD_OUT = 8192
_WIDTH_FACTORS = [2.0**i for i in range(-3, 6)]  # κ
_STANDARD_ERRORS = 1.0  # by which adapting must win, since it is the best of many tries


@program
def calibrate(
    data: Data, kernel: Kernel = box, *, degree: int = 0, knots: int = KNOTS, inclusive: bool = True
) -> Rule:
    data = sites.in_order(strays.for_tuning(data))
    rows = cross_validation.held_out_rows(data, _HELD_OUT)
    grid = jnp.geomspace(*cross_validation.scales(data, kernel), knots)
    # Neighbours differ by the part of the noise that they do not share, and a mean has more.
    rho = rows.correlation
    noise = _noise_variances(data, rows) / (1 - rho) * _dependence.long_run_factor(rho)
    rule = Rule(
        bandwidths=grid,
        variance=noise.mean(),
        kernel=kernel,
        metric=data.metric,
        least_count=jnp.minimum(terms(data.X[0].size, degree) + 1, data.size / 2)
        if degree
        else 0.0,
        output_scales=safe_sqrt(safe_divide(noise, noise.mean(), 1)),
        smooth_counts=True,
        degree=degree,
        inclusive=inclusive,
    )
    means, _, masses = rows.path(data, grid, kernel, degree)
    means, counts = means.swapaxes(0, 1), data.as_counts(kernel, masses).T
    size = safe_divide(1, safe_sqrt(data.average((data.y - data.average(data.y)) ** 2)))
    errors = (((means - rows.y) * size) ** 2).sum(2)
    errors *= cross_validation.optimism(data, rows, kernel, degree, masses).T

    def errors_by_cap(factor: Array, narrowest: Array) -> Array:
        allowed = (grid >= narrowest)[:, None] & (counts > 0) & (counts >= rule.least_count)
        variances = safe_divide(factor * rule.variance, counts, jnp.inf)
        return _errors_by_cap(rule, means, variances, allowed, errors)

    def best_cap(trial: Array) -> tuple[Array, Array]:
        risks = rows.risk(errors_by_cap(*trial))
        return risks.min(), knots - 1 - jnp.argmin(risks[::-1])

    trials = jnp.stack(jnp.meshgrid(jnp.array(_WIDTH_FACTORS), grid[::2]), -1).reshape(-1, 2)
    risks, caps = map_each(best_cap, trials)
    (factor, narrowest), cap = trials[jnp.argmin(risks)], caps[jnp.argmin(risks)]

    single_errors = map_each(lambda h: errors_by_cap(factor, h)[0], grid)
    single = knots - 1 - jnp.argmin(rows.risk(single_errors)[::-1])
    gains = single_errors[single] - errors_by_cap(factor, narrowest)[cap]
    spread = safe_sqrt(
        rows.risk(rows.weights * (gains - rows.risk(gains)) ** 2) / rows.weights.sum()
    )
    adapt = rows.risk(gains) > _STANDARD_ERRORS * spread
    return dataclasses.replace(
        rule,
        bandwidths=data.checked(grid),
        variance=factor * rule.variance,
        narrowest=jnp.where(adapt, narrowest, grid[single]),
        widest=grid[jnp.where(adapt, cap, single)],
    )


def _errors_by_cap(
    rule: Rule, means: Array, variances: Array, allowed: Array, errors: Array
) -> Array:
    """`(H, rows)`: each held-out row's error if ĥ may be no wider than each bandwidth."""

    # With the rows on a second axis, which `qualifying` takes as it comes.
    qualifies = lepski.qualifying(rule, means, variances, allowed)
    first = jnp.where(allowed, jnp.arange(len(allowed))[:, None], len(allowed) - 1).min(
        0, keepdims=True
    )

    def widen(error: Array, at_h: tuple[Array, Array]) -> tuple[Array, Array]:
        error = jnp.where(*at_h, error)
        return error, error

    return lax.scan(widen, jnp.take_along_axis(errors, first, 0)[0], (qualifies, errors))[1]


def _noise_variances(data: Data, rows: HeldOutRows) -> Array:
    """`(k,)`: half the mean squared difference from the nearest row that is not left out."""
    if ranges.pays(data, len(rows.X)):
        return rows.risk(_squares_on_a_line(data, rows).T / 2)

    def on_query(data: Data, view: View, y: Array) -> Array:
        distances = jnp.where(view.usable, view.distances.plain, jnp.inf)  # type: ignore[arg-type]
        nearest = (distances == distances.min()) * data.weights
        return safe_divide((nearest * (data.y.T - y[:, None]) ** 2).sum(1), nearest.sum())

    halves = (
        over_pairs(on_query, data, rows.X, rows.y, left_out=rows.left_out, width=data.y.shape[1])
        / 2
    )
    return rows.risk(halves.T)


def _squares_on_a_line(data: Data, rows: HeldOutRows) -> Array:
    """The same squares in one column, where the nearest rows are at a row's site or the next."""
    line, values = sites.sites_of(sites.present_x(data)), sites.counted(data)
    sums = line.sums(values)
    weights, means = sums[:, :1], safe_divide(sums[:, 1:-1], sums[:, :1])
    deviations = data.y - means[unpermute(line.runs, line.order)]
    scatters = line.sums(data.weights[:, None] * deviations**2)

    here = jnp.searchsorted(line.x, rows.X[:, 0])
    rest = sites.less(sums[here], sites.left_out_sums(values, rows.left_out))[:, 0]
    three = here[:, None] + np.arange(-1, 2, dtype=np.int32)
    usable = weights[three, 0].at[:, 1].set(rest)  # a row's copies add nothing to the squares
    gaps = jnp.where(usable > 0, abs(line.x[three] - rows.X), jnp.inf)
    nearest = gaps == gaps.min(1, keepdims=True)
    squares = scatters[three] + weights[three] * (means[three] - rows.y[:, None]) ** 2
    total = jnp.where(nearest[..., None], squares, 0).sum(1)
    return safe_divide(total, (nearest * usable).sum(1, keepdims=True))
