"""Three sets of constants for Kpotufe and Garg's procedure. `calibrated` is the one to use."""

import contextlib
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jkr import _calibration
from jkr._boundary import inputs, padding
from jkr._boundary.placing import where_the_data_lie
from jkr._core.arrays import count, require, scalar
from jkr._core.checks import in_own_program
from jkr._core.compiling import own_settings
from jkr._core.numerics import is_traced
from jkr._engine import strays
from jkr._engine.balls import even_radii
from jkr._engine.data import Data
from jkr._engine.pairs import distance_range
from jkr._engine.programs import program
from jkr.kernels import Kernel, KernelLike, as_kernel, box
from jkr.lepski import Rule
from jkr.metrics import MetricLike, euclidean

__all__ = ["Rule", "calibrated", "plug_in", "theory"]


@where_the_data_lie
def theory(
    X: ArrayLike,
    y: ArrayLike,
    *,
    d0: ArrayLike,
    C0: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    diameter_x: ArrayLike | None = None,
    diameter_y: ArrayLike | None = None,
    log_cover: ArrayLike | None = None,
    kernel: KernelLike = box,
    metric: MetricLike = euclidean,
    weights: ArrayLike | None = None,
    inclusive: bool = False,
) -> Rule:
    """Section 3 of the paper, to the letter. Its constants need some 100,000 rows to adapt.

    With ε = Δ_X/n and L = ln(N(ε/2)/δ):

    - the grid is Δ_X/2ⁱ for i = 0 … ⌈log₂(Δ_X/ε)⌉;
    - Ĥₓ = {h ≥ 16ε : μₙ(B(x, h/32)) ≥ 32L/n};
    - σ̂ₕ = 2Δ_Y²C / (n μₙ(B(x, h/2))), with C = (2K(0)/K(1)) (4L + 9C₀4^d₀).

    Args:
        X: `(n, *point)` training points.
        y: `(n, *output)` their outputs.
        d0: d₀, a bound on the local dimension.
        C0: C₀, the homogeneity constant that goes with it.
        delta: δ, the probability of failure, below 1/e.
        diameter_x: Δ_X. By default the sample's, which past one column takes a pass over all pairs.
        diameter_y: Δ_Y. By default the sample's.
        log_cover: ln N(ε/2), N being the covering number. By default d₀ ln(2n).
        kernel: one with K(1) > 0 and K = 0 beyond 1.
        metric: one of `jkr.metrics`, or a function ρ(a, b).
        weights: `(n,)`. μₙ is then a share of the weight, and n counts rows of non-zero weight.
        inclusive: whether Dₕ itself must meet the narrower intervals. The paper prints False.

    Example:
        >>> jkr.rules.theory(np.arange(9.0), np.arange(9.0), d0=1).bandwidths
        Array([0.5, 1. , 2. , 4. , 8. ], dtype=float32)
    """
    data, kernel = inputs.rows(X, y, metric, weights), as_kernel(kernel)
    given = {"d0": d0, "C0": C0, "delta": delta, "diameter_x": diameter_x}
    constants = {name: scalar(value, name) for name, value in given.items() if value is not None}
    for name, value in {"diameter_y": diameter_y, "log_cover": log_cover}.items():
        if value is not None:
            constants[name] = scalar(value, name, or_zero=True)
    require(constants["delta"] < 1 / math.e, constants["delta"], "delta", "must be below 1/e")
    with contextlib.nullcontext() if in_own_program() else jax.ensure_compile_time_eval():
        sound = _has_edge(kernel)
    require(sound, kernel.name, "kernel", "must have K(1) > 0 and K = 0 beyond 1, as box does")
    # Traced weights hide n. The extra bandwidths that padding adds are never admissible.
    n = len(data.X) if is_traced(data.weights) else np.count_nonzero(data.weights)
    rule = _theory(padding.rows(data), kernel, constants, halvings=math.ceil(math.log2(n)))
    return _finished(rule, data, weights, inclusive)


@where_the_data_lie
def plug_in(
    X: ArrayLike,
    y: ArrayLike,
    *,
    knots: int = 100,
    kernel: KernelLike = box,
    metric: MetricLike = euclidean,
    weights: ArrayLike | None = None,
    inclusive: bool = False,
) -> Rule:
    """The rule of the paper's experiment: σ̂ₕ = var(Y) / (n μₙ(B(x, h))).

    The grid has `knots` equidistant bandwidths, from the smallest positive distance between rows
    to the largest. Any non-empty ball is admissible. The variances of several outputs are summed.
    This takes the signal's variance for noise, so it oversmooths when the noise is low.

    Example:
        >>> jkr.rules.plug_in([0, 1, 5], [0, 0, 1], knots=3).bandwidths
        Array([1., 3., 5.], dtype=float32)
    """
    data = inputs.rows(X, y, metric, weights)
    rule = _plug_in(padding.rows(data), as_kernel(kernel), knots=count(knots, "knots"))
    return _finished(rule, data, weights, inclusive)


@where_the_data_lie
def calibrated(
    X: ArrayLike,
    y: ArrayLike,
    *,
    degree: int = 0,
    knots: int = _calibration.KNOTS,
    kernel: KernelLike = box,
    metric: MetricLike = euclidean,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    inclusive: bool = True,
) -> Rule:
    """The paper's procedure, with its constants taken from the data.

    The grid is geometric, and σ̂ₕ = κs² / (n μₙ(B(x, h))), with s² the noise variance by differences
    between neighbours. Leave-one-out error picks κ and the range of admissible bandwidths. Unless
    adapting clearly beats the best single bandwidth, the range is that one bandwidth.

    Args:
        X: `(n, *point)` training points.
        y: `(n, *output)` their outputs.
        degree: of the local polynomial.
        knots: the number of bandwidths.
        kernel: any. With one other than `box`, rows are counted by their kernel weight.
        metric: one of `jkr.metrics`, or a function ρ(a, b).
        weights: `(n,)`, relative.
        groups: `(n,)` ids of rows whose noise is dependent; they are left out together.
        inclusive: whether Dₕ itself must meet the narrower intervals.

    Example:
        >>> x = np.linspace(0, 1, 100)
        >>> jkr.rules.calibrated(x, np.sin(9 * x), knots=20).bandwidths.shape
        (20,)
    """
    data = inputs.rows(X, y, metric, weights, groups)
    degree, knots = inputs.degree(degree, data.metric), count(knots, "knots", 2)
    rule = _calibration.calibrate(
        padding.rows(data),
        as_kernel(kernel),
        degree=degree,
        knots=knots,
        inclusive=bool(inclusive),
    )
    return _finished(rule, data, weights, inclusive)


def _finished(rule: Rule, data: Data, weights: Any, inclusive: bool) -> Rule:
    kept = None if weights is None else jax.device_put(data.weights)
    return dataclasses.replace(rule, weights=kept, inclusive=bool(inclusive))


@own_settings()
def _has_edge(kernel: Kernel) -> Array:
    values = kernel(np.array([1, 1.001, 1.1, 2, 10]))
    return (values[0] > 0) & (values[1:] == 0).all()


@program
def _theory(data: Data, kernel: Kernel, given: dict[str, Array], *, halvings: int) -> Rule:
    n, data = data.size, strays.for_tuning(data)
    d0, C0, delta = given["d0"], given["C0"], given["delta"]
    diameter_x = given["diameter_x"] if "diameter_x" in given else _extent(data)[1]
    outputs = dataclasses.replace(data, X=data.y, metric=euclidean)
    diameter_y = given["diameter_y"] if "diameter_y" in given else distance_range(outputs)[1]
    L = given.get("log_cover", d0 * jnp.log(2 * n)) - jnp.log(delta)
    C = 2 * kernel(0.0) / kernel(1.0) * (4 * L + 9 * C0 * 4**d0)
    sound = (delta < 1 / math.e) & _has_edge(kernel)
    return Rule(
        bandwidths=data.checked(diameter_x * 2.0 ** np.arange(-halvings, 1)),
        variance=jnp.where(sound, 2 * diameter_y**2 * C, jnp.nan),
        kernel=kernel,
        metric=data.metric,
        narrowest=16 * diameter_x / n,
        least_count=32 * L,
        variance_radius=1 / 2,
        count_radius=1 / 32,
    )


@program
def _plug_in(data: Data, kernel: Kernel, *, knots: int) -> Rule:
    data = strays.for_tuning(data)
    variance = data.average((data.y - data.average(data.y)) ** 2).sum()
    return Rule(*data.checked((even_radii(*_extent(data), knots), variance)), kernel, data.metric)


def _extent(data: Data) -> tuple[Array, Array]:
    """`distance_range`. If all the rows coincide, any bandwidth serves, and 1 stands in."""
    smallest, largest = distance_range(data)
    return jnp.where(largest == 0, 1, smallest), jnp.where(largest == 0, 1, largest)
