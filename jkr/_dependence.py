"""Noise that is correlated from each row of a series to the next, taken to be AR(1).

Held-out error cannot tell such noise from a rough signal. The quiet stretches can, since noise is
everywhere and roughness is local. So the correlation is read from short windows of the sorted rows,
each less a quadratic, and windows that hold much more than the others are passed over.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jkr._core.numerics import Array, namespace, safe_divide, sum_last, take
from jkr._engine.data import Data
from jkr._engine.sites import ascending

_WIDTH, _MOST_WINDOWS = 24, 512
_STRIDES = (1, 3, 5, 11, 23)  # windows of every s-th row see ρˢ, and so resolve a high ρ
_LOUD = 3.5  # times the lower quartile of the windows' energies
_GRID = np.linspace(0, 0.999, 41)
_HIGHEST = 0.98
MARGIN = 1.3  # on each correction of a held-out error, since too little costs more than too much
_FEWEST_IRREGULAR = 400  # rows. With fewer, a fast signal at random places looks like such noise


class _Reading(NamedTuple):
    """The lag-1 autocorrelation of the residuals in quiet windows of one width and stride."""

    r: Array
    error: Array  # its standard error
    quiet_share: Array
    expected: Float[Array, " grid"]  # what r tends to, at each ρ of the grid

    def rho(self, margin: Any = 0) -> Array:
        """The correlation of neighbours in a window, `margin` standard errors on the high side."""
        xp, r = namespace(self.r), self.r.clip(self.expected[0])
        return xp.interp(r + margin * self.error, self.expected, _GRID.astype(r.dtype))

    def excess(self, rho: Any) -> Array:
        """By how many standard errors r exceeds what `rho` would give."""
        xp, grid = namespace(self.r), _GRID.astype(self.r.dtype)
        return (self.r - xp.interp(rho, grid, self.expected)) / self.error


def correlation(data: Data, present: Bool[Array, " n"]) -> Float[Array, ""]:
    """ρ; or 0, if the rows are no series or show none. It errs high, which does far less harm."""
    xp = namespace(data.y)
    if data.X.shape[1:] != (1,) or not data.metric.monotone or data.groups is not None:
        return xp.zeros((), data.y.dtype)
    order = ascending(xp.where(present, data.X[:, 0], np.inf))
    y = safe_divide(data.y, xp.where(present[:, None], abs(data.y), 0).max())
    series = take(data.X[:, 0], order), take(y, order), present.sum()
    (short,), (main, *sparse) = _read(*series, _WIDTH // 2, (1,)), _read(*series, _WIDTH, _STRIDES)

    # Passing over loud windows lowers r a little, which no number of rows cures.
    short, *blurred = (
        each._replace(error=xp.hypot(each.error, 0.035)) for each in (short, *sparse)
    )

    # Signal that is left in a window can only raise r, and far more in a longer one.
    holds_signal = short.excess(main.rho()) < -2
    bounds = [main.rho(1.5), short.rho(xp.where(holds_signal, 0, 2.5))]
    bounds += [each.rho(3) ** (1 / stride) for each, stride in zip(sparse, _STRIDES[1:])]
    # Noise is as loud everywhere, so the more windows are passed over, the more evidence it takes.
    evidence = xp.where(holds_signal, short.excess(0), main.excess(0))
    evidence = evidence - 8 * (0.85 - main.quiet_share).clip(0)
    # No AR(1) process is as smooth as a season, or swings back as a cycle does.
    is_cycle = (main.excess(1) > 1.8) | (short.excess(1) > 3)
    is_cycle |= xp.stack([each.excess(0) for each in blurred]).min() < -3.5
    rho = xp.stack(bounds).min().clip(0, _HIGHEST)
    can_tell = _is_a_series(series[0], series[2])
    return (rho * (evidence - 1.5).clip(0, 1) * (can_tell & ~is_cycle)).astype(y.dtype)


def _is_a_series(x: Array, count: Array) -> Bool[Array, ""]:
    """Whether the first `count` sorted rows are seldom tied, and are evenly spaced or many."""
    gaps = namespace(x).diff(x) * (np.arange(1, len(x)) < count)
    is_regular = (abs(gaps[1:] - gaps[:-1]) < 0.2 * gaps[1:]).sum() > 0.4 * count
    return ((gaps > 0).sum() >= 0.8 * count) & (is_regular | (count >= _FEWEST_IRREGULAR))


def _read(x: Array, y: Array, count: Array, width: int, strides: tuple[int, ...]) -> list[_Reading]:
    """From the first `count` rows, which are sorted. Windows overlap."""
    xp, windows = namespace(x, y), np.arange(min(_MOST_WINDOWS, len(x) // 4 + 1))
    starts = (windows * xp.maximum(4, count / _MOST_WINDOWS)).astype(np.int32)
    starts = starts + (windows // 4 % 4).astype(np.int32)  # or a stride may skip most of the rows
    places = starts[:, None] + np.outer(strides, np.arange(width))[:, None].astype(np.int32)
    rows = places.clip(0, len(x) - 1)
    residuals = _less_a_quadratic(take(x, rows), xp.moveaxis(take(y, rows), -1, 0))
    r, share = _pooled(residuals, places[..., -1] < count)
    error = (share * xp.minimum(count, _MOST_WINDOWS * width / 2) + 1e-3) ** -0.5
    expected = _expected(width).astype(y.dtype)
    return [_Reading(r[i], error[i], share[i], expected) for i in range(len(strides))]


def _less_a_quadratic(x: Float[Array, "... W"], y: Float[Array, "k ... W"]) -> Array:
    """By Gram-Schmidt."""

    def less(values: Array, term: Array) -> Array:
        return values - term * safe_divide(sum_last(values * term), sum_last(term**2))[..., None]

    line = safe_divide(x - x[..., :1], x[..., -1:] - x[..., :1])
    constant = 0 * line + 1
    line = less(line, constant)
    square = less(less(line**2, constant), line)
    return less(less(less(y - y[..., :1], constant), line), square)


def _pooled(residuals: Float[Array, "k S M W"], whole: Bool[Array, "S M"]) -> tuple[Array, Array]:
    """At each stride, the lag-1 autocorrelation in the quiet windows, and their share."""
    xp, energies = namespace(residuals), sum_last(residuals**2).sum(0)
    products = sum_last(residuals[..., 1:] * residuals[..., :-1]).sum(0)
    varies = whole & (energies > 0)
    ordered = xp.sort(xp.where(varies, energies, np.inf), 1)
    quartile = xp.take_along_axis(ordered, varies.sum(1, keepdims=True) // 4, 1)
    quiet = varies & (energies <= _LOUD * quartile)
    r = safe_divide(xp.where(quiet, products, 0).sum(1), xp.where(quiet, energies, 0).sum(1))
    return r, safe_divide(quiet.sum(1), whole.sum(1))


@functools.cache
def _expected(width: int) -> np.ndarray:
    """What `_pooled` tends to, at each ρ of the grid."""
    place = np.arange(width)
    basis = np.linalg.qr(np.vander(place, 3))[0]
    residual = np.eye(width) - basis @ basis.T
    covariances = residual @ _GRID[:, None, None] ** abs(place[:, None] - place) @ residual
    return covariances.trace(1, 1, 2) / covariances.trace(0, 1, 2)


# What follows from ρ. A smoother is taken to be a plain mean of as many rows as give its variance.


def long_run_factor(rho: Array) -> Array:
    """How many rows give one independent row's worth of evidence."""
    return (1 + rho) / (1 - rho)


def interpolation_share(rho: Array) -> Array:
    """The share of a row's noise variance that its two neighbours cannot predict."""
    return (1 - rho**2) / (1 + rho**2)


def covariance_with_fit(rho: Array, variance: Array) -> Array:
    """Σⱼ ℓⱼ ρ^|i − j|: of a held-out row's noise with the fit there, whose Σℓ² is `variance`."""
    a_side = safe_divide(1, 2.4 * variance).clip(1)  # a kernel is 1.2 times higher at its centre
    return rho * (1 - rho**a_side) / ((1 - rho) * a_side)


def variance_of_fit(rho: Array, variance: Array) -> Array:
    """ℓ′Γℓ, for Γᵢⱼ = ρ^|i − j|."""
    rows = safe_divide(1, variance).clip(1)
    return variance * (long_run_factor(rho) - 2 * rho * (1 - rho**rows) / (rows * (1 - rho) ** 2))


def residual_variance(rho: Array, variance: Array) -> Array:
    """Of a held-out row, over that of the noise. It holds the fit's, less what the two share."""
    unshared = 1 + variance_of_fit(rho, variance) - 2 * covariance_with_fit(rho, variance)
    return unshared.clip(interpolation_share(rho))


def optimism(rho: Array, counts: Array) -> Array:
    """A new row's error over a held-out row's, for a kernel that holds `counts` rows."""
    variance = 1 / (1.2 * counts).clip(2)
    return ((1 + variance_of_fit(rho, variance)) / residual_variance(rho, variance)) ** MARGIN
