"""The experts: linear smoothers, each of which gives a mean, a variance and a bandwidth."""

from typing import NamedTuple

from jaxtyping import Float

from jkr._core.numerics import Array


class Estimates(NamedTuple):
    """What C experts say at m queries."""

    mean: Float[Array, "m C k"]
    variance: Float[Array, "m C"]  # Σ ℓ²/w: the mean's, if a site of weight 1 has variance 1
    bandwidth: Float[Array, "m C"]  # in the metric


def onto_simplex(values: Float[Array, "*batch k"]) -> Float[Array, "*batch k"]:
    """The nearest probabilities along the last axis: Michelot's method, cut short and rescaled."""
    level = values.mean(-1, keepdims=True) - 1 / values.shape[-1]
    for _ in range(4):
        above = (values > level).astype(values.dtype)
        level = ((values * above).sum(-1, keepdims=True) - 1) / above.sum(-1, keepdims=True)
    values = (values - level).clip(0)
    return values / values.sum(-1, keepdims=True)
