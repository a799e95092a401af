"""The global GP's kernel, and its training by the marginal likelihood of small random batches.

k = 1 + a·Matérn-3/2(ρ) + b·exp(−cρ²/2), where ρ² sums the squared distances in the blocks of the
embedding, each times exp(t_kind + s_column + o_block) over the number of columns. The gradient is
written out, so that a plain call compiles nothing.
"""

import operator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jkr._core.numerics import (
    Array,
    inverse,
    is_traced,
    namespace,
    safe_argmin,
    safe_divide,
    take,
    whitening,
)
from jkr._engine.batching import map_each
from jkr._engine.copies import mix
from jkr._engine.segments import segment_sum
from jkr._engine.stages import repeat
from jkr.auto.embedding import BINS, KINDS

_SMALL_TABLE = 1008  # sites
_FIRMER_FOR_LABELS = 3.0
_TAIL = 0.6
_PRICE_OF_ROUGHNESS = 0.003  # in log likelihood for each site
# Factors on the rough parts, on b and on c. In the last, the Gaussian term takes over their work.
_VERSIONS = np.array([[1, 1, 1], [0, 1, 1], [0, 2, 1.1]])
_KERNEL_PRECISIONS = np.array([0.25, 0.1, 0.25, 0, 0.1])


class Effort(NamedTuple):
    steps: int
    rate: float
    small_batch: int  # sites, in a small table
    batch: int


class Kernel(NamedTuple):
    matern: Array  # a
    gaussian: Array  # b
    rate: Array  # c
    noise: Array  # the variance at a site of weight 1
    group: Array  # the variance of what the rows of a group share

    def __call__(self, left: Float[Array, "m F"], right: Float[Array, "n F"]) -> Array:
        _, _, matern, gaussian = self.terms(left, right)
        return 1 + matern + gaussian

    def terms(self, left: Array, right: Array) -> tuple[Array, Array, Array, Array]:
        """ρ², a·exp(−√3ρ), and the two terms of the kernel."""
        xp = namespace(left, right, self.rate)
        squares = (-2 * left) @ right.T + (left**2).sum(1)[:, None] + (right**2).sum(1)
        squares = squares.clip(1e-12, 1e6)
        r = xp.minimum(xp.sqrt(3 * squares), 40)  # subnormal numbers would slow every product
        decay = self.matern * xp.exp(-r)
        gaussian = self.gaussian * xp.exp(xp.maximum(-self.rate / 2 * squares, -40))
        return squares, decay, (1 + r) * decay, gaussian

    def rounding(self, points: Array) -> Array:
        """A floor under the noise, well above the error of `terms` at these points."""
        return 1e-5 * (1 + self.matern + self.gaussian) * (2 + (points**2).sum(1))

    def gram(self, sites: "Observed") -> tuple[Array, tuple[Array, ...]]:
        """The covariance of the sites' y, and its `terms`. An absent site stands apart."""
        xp, present = namespace(sites.points), sites.weights > 0
        terms = self.terms(sites.points, sites.points)
        gram = 1 + terms[2] + terms[3]
        if sites.groups is not None:
            gram = gram + self.group * (sites.groups[:, None] == sites.groups)
        gram = gram * (present[:, None] & present)
        return gram + xp.diag(self.variances(sites)), terms

    def variances(self, sites: "Observed") -> Float[Array, " n"]:
        return self.noise * safe_divide(1, sites.weights, 1) + self.rounding(sites.points)


class Observed(NamedTuple):
    """Sites in the embedding, each with the mean of its rows."""

    points: Float[Array, "n F"]
    y: Float[Array, "n ..."]
    weights: Float[Array, " n"]
    groups: Int[Array, " n"] | None


class Params(NamedTuple):
    """All are logarithms."""

    kernel: Float[Array, " 5"]
    kinds: Float[Array, " 3"]  # t
    columns: Float[Array, " d"]  # s
    blocks: Float[Array, "d 3"]  # o

    def scales(self, blocks: Int[Array, " F"]) -> Float[Array, " F"]:
        """Of each coordinate."""
        xp, logs = namespace(self.kinds), self.kinds + self.columns[:, None] + self.blocks
        count = (blocks.max() // len(KINDS) + 1).astype(logs.dtype)
        return take(xp.sqrt(xp.exp(logs.ravel()) / count), blocks)


def _prior_means(d: int, dtype: Any) -> Params:
    """Training starts there."""
    means = [-0.5, -1.5, 0, -1, -2], [-1] * len(KINDS), np.zeros(d), np.zeros((d, len(KINDS)))
    return Params(*(np.asarray(each, dtype) for each in means))


def _prior_gradient(params: Params, means: Params, firmness: Array) -> Params:
    """Of −ln p. Below 0 the weights have Student's tails, so that a useless column can leave."""
    kernel, kinds, *weights = jax.tree.map(operator.sub, params, means)
    pulls = [firmness * each / (1 + (each.clip(max=0) / _TAIL) ** 2) for each in weights]
    return Params(kernel * _KERNEL_PRECISIONS.astype(kernel.dtype), kinds / 9, *pulls)


def _firmness(scores: Float[Array, " n"], batch: Observed) -> Array:
    """The precision of the weights' prior. It grows where a few sites would decide them.

    `scores` are the squared leave-one-out z-scores. Several outputs are mostly one-hot labels.
    """
    count = (batch.weights > 0).sum().astype(scores.dtype)
    kurtosis = safe_divide(count * (scores**2).sum(), scores.sum() ** 2)
    return ((kurtosis - 1) / 2).clip(1) * (1 if batch.y.shape[2] == 1 else _FIRMER_FOR_LABELS)


def gradient(
    params: Params, batch: Observed, blocks: Array, target: Array
) -> tuple[Params, Float[Array, " targets"], Float[Array, " n"]]:
    """Of −ln p(y) for each site and output, at one of the `(n, targets, k)` versions of y.

    Also yᵀK⁻¹y for each version, and each site's squared leave-one-out z-score.
    """
    xp, kernel = namespace(batch.points), Kernel(*namespace(params.kernel).exp(params.kernel))
    z, present = batch.points * params.scales(blocks), (batch.weights > 0).astype(batch.y.dtype)
    gram, (squares, decay, matern, gaussian) = kernel.gram(batch._replace(points=z))
    precision, y = inverse(gram), batch.y * present[:, None, None]
    solved = (precision @ y.reshape(len(y), -1)).reshape(y.shape)

    # The derivatives in each entry of K, and in each ρ².
    alpha = solved[:, target]
    by_entry = precision - (alpha / alpha.shape[1]) @ alpha.T
    by_entry = by_entry * (present[:, None] * (present / (2 * present.sum())))
    by_gaussian = by_entry * gaussian
    by_square = -1.5 * by_entry * decay - kernel.rate / 2 * by_gaussian
    by_coordinate = 2 * ((by_square.sum(1)[:, None] * z - by_square @ z) * z).sum(0)
    by_block = segment_sum(by_coordinate, blocks, params.blocks.size).reshape(params.blocks.shape)
    by_group = 0 * kernel.group
    if batch.groups is not None:
        by_group = kernel.group * (by_entry * (batch.groups[:, None] == batch.groups)).sum()
    by_kernel = Kernel(
        matern=xp.vdot(by_entry, matern),
        gaussian=by_gaussian.sum(),
        rate=-kernel.rate / 2 * xp.vdot(by_gaussian, squares),
        noise=kernel.noise * xp.diagonal(by_entry) @ safe_divide(1, batch.weights),
        group=by_group,
    )
    found = Params(xp.stack(by_kernel), by_block.sum(0), by_block.sum(1), by_block)
    return found, (solved * y).sum((0, 2)), safe_divide((alpha**2).sum(1), xp.diagonal(precision))


class _State(NamedTuple):
    params: Params
    moments: tuple[Params, Params]  # Adam's
    losses: Float[Array, " targets"]  # of late, for each version of y


def train(
    sites: Observed,
    log_slopes: Float[Array, " targets"],
    blocks: Array,
    d: int,
    seed: Array,
    effort: Effort,
) -> tuple[Kernel, Float[Array, " F"], Int[Array, ""]]:
    """The kernel, the scale of each coordinate, and the likeliest version of y.

    `log_slopes` are the mean logarithms of each version's derivative in y.
    """
    xp, n = namespace(sites.points), (sites.weights > 0).sum().astype(sites.y.dtype)
    means = _prior_means(d, sites.y.dtype)
    wanted = xp.where(n <= _SMALL_TABLE, effort.small_batch, effort.batch).clip(1, n.clip(1))
    most = effort.small_batch if len(sites.y) <= _SMALL_TABLE else effort.batch
    size = min(most, len(sites.y)) if is_traced(n) else int(wanted)
    hashes = mix(np.arange(len(sites.y)))

    def one_step(step: Any, state: _State) -> _State:
        keys = mix(hashes ^ mix(step.astype(np.uint32) + 1) ^ mix(seed)) >> 1
        chosen = xp.argsort(xp.where(sites.weights > 0, keys, np.uint32(2**31)))[:size]
        batch = jax.tree.map(lambda field: take(field, chosen), sites)
        batch = batch._replace(weights=batch.weights * (np.arange(size) < wanted))
        grad, squares, scores = gradient(state.params, batch, blocks, safe_argmin(state.losses))
        pull = _prior_gradient(state.params, means, _firmness(scores, batch))
        grad = jax.tree.map(lambda data, prior: xp.nan_to_num(data) + prior / n, grad, pull)
        losses = xp.log(squares + 1e-30) / 2 - log_slopes
        losses = 0.8 * state.losses + 0.2 * (losses - losses[0])
        return _State(*_adam(state, grad, step.astype(n.dtype), effort), losses)

    zeros = jax.tree.map(np.zeros_like, means)
    start = jax.tree.map(xp.asarray, _State(means, (zeros, zeros), log_slopes[0] - log_slopes))
    params, _, losses = repeat(one_step, start, effort.steps, "learning the kernel")
    best = safe_argmin(losses)
    first = jax.tree.map(
        lambda field: field[: 2 * effort.batch], sites._replace(y=sites.y[:, best])
    )
    return *_smooth_if_likelier(params, first, blocks), best


def _smooth_if_likelier(params: Params, sites: Observed, blocks: Array) -> tuple[Kernel, Array]:
    """The prior leaves a trace of the Matérn term and of the bins, which blurs a smooth field."""
    xp = namespace(sites.y)
    kernel, scales = Kernel(*xp.exp(params.kernel)), params.scales(blocks)

    def version(factors: Array) -> tuple[Kernel, Array]:
        shares = xp.where(blocks % len(KINDS) == BINS, factors[0], 1)
        a, b, c = factors * xp.stack(kernel[:3])
        return kernel._replace(matern=a, gaussian=b, rate=c), shares * scales

    def loss(factors: Array) -> Array:
        kernel, scales = version(factors)
        whiten = whitening(kernel.gram(sites._replace(points=sites.points * scales))[0])
        logs = xp.where(sites.weights > 0, xp.log(xp.diagonal(whiten)), 0)
        return ((whiten @ sites.y) ** 2).sum(0).mean() / 2 - logs.sum()

    options = xp.asarray(_VERSIONS, sites.y.dtype)
    prices = _PRICE_OF_ROUGHNESS * options[:, 0] * (sites.weights > 0).sum()
    return version(options[safe_argmin(map_each(loss, options) + prices)])


def _adam(
    state: _State, grad: Params, step: Array, effort: Effort
) -> tuple[Params, tuple[Params, Params]]:
    """As optax's, which cannot run in NumPy. The rate falls to 0 over the second half."""
    first = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, state.moments[0], grad)
    second = jax.tree.map(lambda old, new: 0.98 * old + 0.02 * new**2, state.moments[1], grad)
    rate = effort.rate * (2 - 2 * step / effort.steps).clip(0, 1)
    rate *= (1 - 0.98 ** (step + 1)) ** 0.5 / (1 - 0.9 ** (step + 1))
    moved = jax.tree.map(
        lambda p, m, v: p - rate * m / (v**0.5 + 1e-8), state.params, first, second
    )
    return moved, (first, second)
