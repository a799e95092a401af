"""Flags that say why a result should not be trusted."""

import enum

from jax import Array
from jax.typing import ArrayLike

from jkr._core.numerics import namespace


class Status(enum.IntFlag):
    """What went wrong at a query; 0 is good. Results hold these bits in an int32 array.

    Example:
        >>> fit = jkr.local_fit([0, 1], [3, 5], [0.0, 9.0], 0.5, kernel=jkr.kernels.box)
        >>> print(fit.status, jkr.Status(int(fit.status[1])).name)
        [0 1] EMPTY_BALL
    """

    EMPTY_BALL = 1
    """No row is in reach, so the estimate is the mean of y. Widen the bandwidth."""
    NO_ADMISSIBLE = 2
    """The rule admits no bandwidth here, so the widest was used. It needs more rows."""
    EXTRAPOLATED = 4
    """The query lies well away from the rows, where the data say little."""
    NON_FINITE = 8
    """The query, the data or an option held a bad value, and the result is NaN."""
    LOW_PRECISION = 16
    """Floats are spaced wider than h/100 in X, or sd(y)/100 in y. Subtract an offset first."""


def flags(**conditions: ArrayLike) -> Array:
    """Packs boolean arrays, each named after a member of `Status`, into bits."""
    xp = namespace(*conditions.values())
    bits = (xp.where(held, Status[name].value, 0) for name, held in conditions.items())
    return xp.asarray(sum(bits), xp.int32)
