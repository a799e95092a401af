"""Kpotufe and Garg's procedure (NIPS 2013, section 3): a bandwidth for each query.

Widen the bandwidth while the intervals Dₕ = fₕ(x) ± √(2σ̂ₕ) have a point in common. A `Rule` from
`jkr.rules` supplies the constants.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jkr._boundary import inputs
from jkr._boundary.answering import Found, answer
from jkr._boundary.padding import Batch
from jkr._boundary.placing import where_the_data_lie
from jkr._core.compiling import own_settings, pytree, static
from jkr._core.numerics import finite_rows, nan_unless, safe_divide
from jkr._engine import estimates
from jkr._engine.data import Data
from jkr._engine.leave_out import LeftOut
from jkr.kernels import Kernel, box
from jkr.metrics import Metric
from jkr.status import flags


@pytree
class Rule:
    """The constants of the procedure. Build one with `jkr.rules`.

    With N(h) = n μₙ(B(x, h)), the variance is σ̂ₕ = `variance` / N(`variance_radius`·h). A bandwidth
    is admissible if h ≥ `narrowest` and N(`count_radius`·h) is positive and at least `least_count`.

    Attributes:
        bandwidths: `(H,)`, ascending.
        widest: no wider bandwidth is admissible, unless it is the first that would be.
        output_scales: multiply the intervals' widths, for outputs with different noise.
        smooth_counts: count rows by the kernel, as n Σ wK / Σ w, instead of in balls.
        inclusive: whether Dₕ itself must meet the narrower intervals.
    """

    bandwidths: Array
    variance: Array
    kernel: Kernel
    metric: Metric
    weights: Array | None = None
    narrowest: ArrayLike = 0.0
    widest: ArrayLike = float("inf")
    least_count: ArrayLike = 0.0
    output_scales: ArrayLike = 1.0
    variance_radius: float = static(default=1.0)
    count_radius: float = static(default=1.0)
    smooth_counts: bool = static(default=False)
    degree: int = static(default=0)
    inclusive: bool = static(default=False)

    @own_settings()
    def half_width(self, sigma_hat: ArrayLike) -> Array:
        """√(2σ̂ₕ), with a last axis for the outputs."""
        return jnp.sqrt(2 * sigma_hat)[..., None] * self.output_scales


class Selection(NamedTuple):
    """The procedure's choice at each query.

    Attributes:
        mean: `(*batch, *output)`, the estimate at ĥ.
        bandwidth: `batch`, ĥ.
        sigma_hat: `batch`, σ̂ at ĥ.
        status: `batch`, bits of `jkr.Status`.
    """

    mean: Array
    bandwidth: Array
    sigma_hat: Array
    status: Array


@where_the_data_lie
def sigma_hat(
    X: ArrayLike, queries: ArrayLike, rule: Rule, *, weights: ArrayLike | None = None
) -> Array:
    """σ̂ₕ, a variance, at each of `rule.bandwidths`: `(*batch, H)`, and inf for an empty ball.

    `weights` default to those that the rule was built with.

    Example:
        >>> rule = jkr.rules.plug_in([0, 1, 2, 3], [0, 0, 4, 4], knots=3)
        >>> jkr.sigma_hat([0, 1, 2, 3], 0.5, rule)
        Array([2.       , 1.3333334, 1.       ], dtype=float32)
    """
    return answer(_sigma_hat_and_admissible, *_prepare(X, None, queries, rule, weights))[0]


@where_the_data_lie
def admissible_bandwidths(
    X: ArrayLike, queries: ArrayLike, rule: Rule, *, weights: ArrayLike | None = None
) -> Array:
    """Ĥₓ as a `(*batch, H)` mask on `rule.bandwidths`. Where σ̂ₕ is NaN, nothing is admissible.

    Example:
        >>> rule = jkr.rules.plug_in([0, 1, 2, 3], [0, 0, 4, 4], knots=3)
        >>> jkr.admissible_bandwidths([0, 1, 2, 3], -1.5, rule)
        Array([False,  True,  True], dtype=bool)
    """
    return answer(_sigma_hat_and_admissible, *_prepare(X, None, queries, rule, weights))[1]


@where_the_data_lie
def select_bandwidth(
    X: ArrayLike,
    y: ArrayLike,
    queries: ArrayLike,
    rule: Rule,
    *,
    weights: ArrayLike | None = None,
    mesh: Mesh | None = None,
) -> Selection:
    """ĥ = max{h ∈ Ĥₓ : the Dₕ′ with h′ ∈ Ĥₓ, h′ < h have a common point}, and the estimate there.

    An inclusive rule reads h′ ≤ h. With several outputs the intervals must meet in each. If Ĥₓ is
    empty, ĥ is the top of the grid and the status has `NO_ADMISSIBLE`. `mesh` splits the
    queries among its devices.

    Example:
        >>> x = np.linspace(0, 1, 1000)
        >>> y = (x > 0.5) + np.random.default_rng(0).normal(0, 0.1, 1000)
        >>> chosen = jkr.select_bandwidth(x, y, [0.1, 0.49], jkr.rules.calibrated(x, y))
        >>> bool(chosen.bandwidth[0] > 5 * chosen.bandwidth[1])
        True
    """
    data, asked, rule = _prepare(X, y, queries, rule, weights)
    if jnp.size(rule.output_scales) not in (1, data.y.shape[1]):
        raise ValueError(
            f"rule is for {jnp.size(rule.output_scales)} outputs, but y has {data.output}"
        )
    return answer(_select, data, asked, rule, mesh=mesh)


# The procedure, for one query. The first axis runs over the bandwidths, from the narrowest.


def _sigma_hat(rule: Rule, counts: Float[Array, " H"]) -> Float[Array, " H"]:
    """σ̂ₕ, from N(`variance_radius`·h)."""
    return safe_divide(rule.variance, counts, jnp.inf)


def _admissible(rule: Rule, counts: Float[Array, " H"]) -> Bool[Array, " H"]:
    """Ĥₓ, from N(`count_radius`·h)."""
    h = rule.bandwidths
    admissible = (h >= rule.narrowest) & (counts > 0) & (counts >= rule.least_count)
    is_first = jnp.arange(len(h)) == jnp.argmax(admissible)
    return admissible & ((h <= rule.widest) | is_first)


def intervals(
    rule: Rule, f: Float[Array, "H k"], sigma_hat: Float[Array, " H"]
) -> tuple[Array, Array]:
    """Dₕ = fₕ(x) ± √(2σ̂ₕ), in each output."""
    return f - rule.half_width(sigma_hat), f + rule.half_width(sigma_hat)


def _h_hat(rule: Rule, f: Array, sigma_hat: Array, admissible: Array) -> Int[Array, ""]:
    """The place of ĥ in the grid: the last that qualifies; or, if none does, the top."""
    qualifies = qualifying(rule, f, sigma_hat, admissible)
    return len(qualifies) - 1 - jnp.argmax(qualifies[::-1])


def qualifying(rule: Rule, f: Array, sigma_hat: Array, admissible: Array) -> Bool[Array, " H"]:
    """The h in Ĥₓ whose narrower Dₕ′, with h′ in Ĥₓ, have a common point."""

    def widen(common: tuple[Array, Array], at_h: Any) -> tuple[tuple[Array, Array], Array]:
        low, high = intervals(rule, *at_h)
        met = jnp.maximum(common[0], low), jnp.minimum(common[1], high)
        low, high = met if rule.inclusive else common
        return met, (low <= high).all(-1)

    line = jnp.full(f.shape[1:], -jnp.inf, f.dtype), jnp.full(f.shape[1:], jnp.inf, f.dtype)
    return admissible & lax.scan(widen, line, (f, jnp.where(admissible, sigma_hat, jnp.inf)))[1]


def _counts(data: Data, points: Array, rule: Rule, radii: set[float]) -> dict[float, Array]:
    """N(radius·h) at each point and bandwidth."""
    kernel = rule.kernel if rule.smooth_counts else box
    rows = dataclasses.replace(data, y=data.y[:, :0])
    paths = {r: estimates.path(rows, points, r * rule.bandwidths, kernel, 0) for r in sorted(radii)}
    return {radius: data.as_counts(kernel, path.mass) for radius, path in paths.items()}


def _bounds(rule: Rule, counts: dict[float, Array]) -> tuple[Array, Array]:
    """σ̂ₕ and Ĥₓ at each point."""
    admissible = jax.vmap(_admissible, (None, 0))(rule, counts[rule.count_radius])
    return _sigma_hat(rule, counts[rule.variance_radius]), admissible


def _prepare(
    X: ArrayLike, y: ArrayLike | None, queries: ArrayLike, rule: Rule, weights: ArrayLike | None
) -> tuple[Data, Batch, Rule]:
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be built by jkr.rules, as in calibrated(X, y); got {rule!r}")
    weights = rule.weights if weights is None else weights
    data, asked = inputs.rows_and_queries(X, y, queries, rule.metric, weights)
    return data, asked, dataclasses.replace(rule, weights=None)


def _unless_bad(rule: Rule, h: Array) -> Array:
    """NaN if the rule was built from bad traced data."""
    return jnp.where(jnp.isfinite(rule.bandwidths).all() & jnp.isfinite(rule.variance), h, jnp.nan)


def _sigma_hat_and_admissible(data: Data, points: Array, rule: Rule) -> Found:
    counts = _counts(data, points, rule, {rule.count_radius, rule.variance_radius})
    (variance, admissible), grid = _bounds(rule, counts), rule.bandwidths
    results = variance, admissible & ~jnp.isnan(variance)
    # A grid may reach below the spacing of floats; only a grid that is mostly there is refused.
    return Found(results, _unless_bad(rule, grid), jnp.isinf(variance), grid[len(grid) // 2])


class Choice(NamedTuple):
    """`Selection` for cleaned rows and flat queries."""

    mean: Array
    bandwidth: Array
    sigma_hat: Array
    mass: Array
    admissible: Array  # whether any bandwidth was


def choose(data: Data, points: Array, rule: Rule, left_out: LeftOut | None = None) -> Choice:
    # The path's own masses give N(h), if the rule counts by its kernel.
    at_hand = {1.0} if rule.smooth_counts or rule.kernel.is_box else set()
    others = _counts(data, points, rule, {rule.count_radius, rule.variance_radius} - at_hand)
    per_mass = data.as_counts(rule.kernel, jnp.ones(()))

    def on_tile(path: estimates.Path, others: dict[float, Array]) -> Choice:
        variances, admissible = _bounds(rule, {1.0: path.mass * per_mass} | others)
        chosen = jax.vmap(_h_hat, (None, 0, 0, 0))(
            rule, *lax.stop_gradient((path.mean, variances)), admissible
        )
        at, h = (jnp.arange(len(chosen)), chosen), rule.bandwidths[chosen]
        return Choice(path.mean[at], h, variances[at], path.mass[at], admissible.any(1))

    return estimates.over_paths(
        on_tile, data, points, rule.bandwidths, rule.kernel, rule.degree, left_out, others
    )


def _select(data: Data, points: Array, rule: Rule) -> Found:
    choice = choose(data, points, rule)
    empty = (choice.mass == 0) & (not rule.kernel.in_logs)
    status = flags(EMPTY_BALL=empty, NO_ADMISSIBLE=~choice.admissible)
    mean = data.outputs(choice.mean + data.level)
    h, variance = nan_unless(finite_rows(mean), (choice.bandwidth, choice.sigma_hat))
    return Found(Selection(mean, h, variance, status), _unless_bad(rule, h), empty)
