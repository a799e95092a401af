"""The few axes along which the local experts work, however many columns there are."""

import numpy as np
from jaxtyping import Float

from jkr._core.numerics import Array, namespace, safe_divide, safe_sqrt, take

MOST = 24
_COLUMNS = 16  # of those are columns themselves
_SAMPLE = 4096
_MOST_FOR_EIGH = 128


def principal(points: Float[Array, "n d"], weights: Array, count: int) -> Float[Array, "d count"]:
    """By falling variance. In many columns, within a subspace that a few power iterations find."""
    xp, d = namespace(points), points.shape[1]
    centred = points - weights @ points / weights.sum()
    centred = safe_divide(centred, abs(points).max()) * xp.sqrt(weights)[:, None]
    if d <= _MOST_FOR_EIGH:
        return xp.linalg.eigh(centred.T @ centred)[1][:, ::-1][:, :count]
    basis = xp.asarray(np.random.default_rng(0).normal(size=(d, 2 * count)), points.dtype)
    for _ in range(3):
        basis = xp.linalg.qr(centred.T @ (centred @ basis))[0]
    return basis @ principal(centred @ basis, xp.ones_like(weights), count)


def of_many_columns(
    points: Float[Array, "n d"], weights: Array, strengths: Float[Array, " d"]
) -> tuple[Float[Array, "d MOST"], Float[Array, " MOST"]]:
    """The strongest columns themselves, then the principal axes of the rest at their strengths.

    Gives the map onto those axes, each with a variance of 1; and their strengths.
    """
    xp, points, weights = namespace(points), points[:_SAMPLE], weights[:_SAMPLE]
    strongest = xp.argsort(-strengths)[:_COLUMNS]
    chosen = (np.arange(len(strengths))[:, None] == strongest).astype(points.dtype)
    rest = strengths * (1 - chosen.sum(1))
    mixed = rest[:, None] * principal(points * rest, weights, MOST - _COLUMNS)
    along = points @ mixed
    sd = safe_sqrt(weights @ (along - weights @ along / weights.sum()) ** 2 / weights.sum())
    sd = xp.where(sd > 1e-3 * strengths.max(), sd, 0)  # the rows may span fewer axes
    basis = xp.hstack([chosen, safe_divide(mixed, sd)])
    return basis, xp.concatenate([take(strengths, strongest), sd])
