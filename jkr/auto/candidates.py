"""What every estimator reports at a query."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Candidates(NamedTuple):
    """C linear smoothers at one query."""

    mean: Array  # (C, k)
    variance: Array  # (C,): Σ ℓ²/w, the mean's variance if a row of weight 1 has variance 1
    bandwidth: Array  # (C,), in the metric


class Guess(NamedTuple):
    """A method's answer at m queries, in standardised y."""

    mean: Array  # (m, k)
    variance: Array  # (m,), as in `Candidates`
    doubt: Array  # (m, k): the variance among the candidates that the method could have chosen
    bandwidth: Array  # (m,)
    status: Array  # (m,)


def join(parts: list[Candidates], axis: int = 0) -> Candidates:
    return jax.tree.map(lambda *fields: jnp.concatenate(fields, axis), *parts)


def onto_simplex(values: Array) -> Array:
    """The nearest probabilities along the last axis: Michelot's method, cut short and rescaled."""
    level = values.mean(-1, keepdims=True) - 1 / values.shape[-1]
    for _ in range(4):
        above = values > level
        level = ((values * above).sum(-1, keepdims=True) - 1) / above.sum(-1, keepdims=True)
    values = jnp.maximum(values - level, 0)
    return values / values.sum(-1, keepdims=True)
