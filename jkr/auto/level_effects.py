"""A random intercept for each level of a category that has too many for indicators.

A level's effect is Σwr/(Σw + λ), over the residuals r that the method leaves on its held-out rows.
λ is chosen by leave-one-out, and is all but infinite for an id.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jkr._core.numerics import Array, namespace, safe_argmin, safe_divide, safe_sqrt, scan
from jkr._engine import copies
from jkr._engine.batching import map_each
from jkr._engine.segments import segment_sum
from jkr.auto.aggregation import Answer
from jkr.auto.prepare import Rows

_PENALTIES = np.append(2.0 ** np.arange(-6, 8), 1e12)  # λ, in rows
_SWEEPS = 2  # over the columns
_LEAST_GAIN = 8.0  # in rows' worth of squared error; less is luck


class Shifts(NamedTuple):
    """What the levels of m rows add to the mean, and to its variance."""

    mean: Float[Array, "m k"]
    variance: Float[Array, "m k"]

    def added_to(self, answer: Answer) -> Answer:
        between = answer.between_experts + self.variance
        return answer._replace(mean=answer.mean + self.mean, between_experts=between)


class LevelEffects(NamedTuple):
    by_code: Shifts  # (c, n + 1, k). The last place is for a level that no row has
    held_out: Shifts  # at each of the shuffled rows, without it or its group
    importance: Float[Array, " c"]  # the sd of each column's effects, as a share of the whole fit's

    def at(self, codes: Int[Array, "m c"]) -> Shifts:
        xp, (c, size) = namespace(codes, self.by_code.mean), self.by_code.mean.shape[:2]
        places = np.arange(c), xp.where(codes < size, codes, -1)
        return Shifts(*(xp.asarray(each)[places].sum(1) for each in self.by_code))


def fit(codes: Int[Array, "n c"], means: Float[Array, "n k"], rows: Rows) -> LevelEffects:
    """`means` are the method's, at each row without it."""
    xp, (n, c), means = namespace(means), codes.shape, namespace(means).nan_to_num(means)
    weights, index = rows.precision * (rows.inlier_weight > 0), np.arange(n, dtype=np.int32)
    codes, residuals = xp.where(codes < 0, n, codes).T, rows.held_out.y - means
    penalties = xp.asarray(_PENALTIES, residuals.dtype)

    def of_column(code: Array, residuals: Array) -> tuple[Shifts, Shifts]:
        together = (
            index if rows.groups is None else copies.first_equal(weights > 0, code, rows.groups)
        )
        values = weights[:, None] * xp.hstack([xp.ones_like(residuals[:, :1]), residuals])
        totals = segment_sum(values, code, n + 1)
        others = totals[code] - segment_sum(values, together, n)[together]

        def effects(sums: Array, penalty: Array) -> Array:
            return sums[:, 1:] / (sums[:, :1].clip(0) + penalty)

        def risk(penalty: Array) -> Array:
            return weights @ (residuals - effects(others, penalty)) ** 2

        risks = map_each(risk, penalties)
        luck = _LEAST_GAIN * risks[-1].sum() / weights.sum() * (penalties < penalties[-1])
        best = safe_argmin(risks.sum(1) + luck)
        # An effect's variance is σ²/(Σw + λ), and a held-out residual has σ² besides.
        doubts = [1 / (sums[:, :1].clip(0) + penalties[best]) for sums in (totals, others)]
        noise = safe_divide(risks[best], weights @ (1 + doubts[1]))
        by_code, held_out = (effects(sums, penalties[best]) for sums in (totals, others))
        return Shifts(by_code, noise * doubts[0]), Shifts(held_out, noise * doubts[1])

    def one_column(held_out: Array, i: Array) -> tuple[Array, tuple[Shifts, Shifts]]:
        is_it = (np.arange(c) == i)[:, None, None]
        found = of_column(codes[i], residuals - xp.where(is_it, 0, held_out).sum(0))
        return xp.where(is_it, found[1].mean, held_out), found

    order = np.tile(np.arange(c), _SWEEPS if c > 1 else 1)
    by_code, held_out = scan(one_column, xp.zeros((c, *residuals.shape), residuals.dtype), order)[1]
    by_code, held_out = jax.tree.map(lambda sweeps: sweeps[-c:], (by_code, held_out))
    sizes = safe_sqrt((xp.vstack([held_out.mean, means[None]]) ** 2).sum(2) @ weights)
    held_out = Shifts(*(each.sum(0) for each in held_out))
    return LevelEffects(by_code, held_out, safe_divide(sizes[:c], sizes.sum()))
