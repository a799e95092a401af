"""Pools of held-out rows that resemble a query: those near it, and those with a like prediction."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jkr._core.numerics import Array, namespace, safe_divide, sum_last
from jkr.auto.aggregation import Answer

_KNOTS = np.array([0, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 1])


class ByMean(NamedTuple):
    """Sums over the rows whose predictions lie around each of a few knots."""

    knots: Float[Array, "k B"]
    sums: Float[Array, "k B v"]

    def total(self, mean: Float[Array, "m k"], own: Array | None = None) -> Float[Array, "m k v"]:
        """Less each query's `own` values, if it is one of the rows."""
        hats = _hats(self.knots, mean)
        sums = (hats.swapaxes(0, 1) @ self.sums).swapaxes(0, 1)
        return sums if own is None else sums - sum_last(hats**2)[..., None] * own


def knots(answer: Answer, residuals: Float[Array, "m k"], present: Bool[Array, " m"]) -> Array:
    """Quantiles of the predictions, spread apart by their noise.

    Holding a row out moves its prediction away from it. Among knots that are closer than that, the
    prediction would seem to foretell the residual.
    """
    xp, count = namespace(residuals), present.sum()
    ordered = xp.sort(xp.where(present[:, None], xp.nan_to_num(answer.mean), np.inf), 0)
    quantiles = ordered[(_KNOTS.astype(residuals.dtype) * (count - 1)).astype(np.int32)].T
    gains = xp.where(present, xp.nan_to_num(answer.variance), 0).clip(0, 1) ** 0.5
    noise = safe_divide(gains @ abs(residuals), count)
    return quantiles + noise[:, None] * (np.arange(len(_KNOTS)) - len(_KNOTS) // 2).astype(
        noise.dtype
    )


def by_mean(knots: Array, mean: Float[Array, "m k"], values: Float[Array, "m k v"]) -> ByMean:
    return ByMean(knots, _hats(knots, mean).transpose(1, 2, 0) @ values.swapaxes(0, 1))


def _hats(knots: Float[Array, "k B"], mean: Float[Array, "m k"]) -> Float[Array, "m k B"]:
    """The weights of linear interpolation between the knots."""
    xp = namespace(knots, mean)
    passed = safe_divide(xp.nan_to_num(mean)[..., None] - knots[:, :-1], xp.diff(knots)).clip(0, 1)
    return (1 - abs(sum_last(passed)[..., None] - np.arange(len(_KNOTS), dtype=mean.dtype))).clip(0)
