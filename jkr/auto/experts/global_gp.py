"""The global expert: one Gaussian process on all the sites, in an embedding of the columns.

On a few thousand sites it is exact. On more it is Nyström's approximation, at a cost linear in n.
On a line the local experts see all but the smoothest curves, so there it spends little.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jkr._core.numerics import (
    Array,
    inverse,
    namespace,
    only,
    safe_divide,
    safe_sqrt,
    stop_gradient,
    take,
    whitening,
)
from jkr._engine.backend import tile_size
from jkr._engine.batching import map_each
from jkr._engine.segments import segment_sum
from jkr._engine.tiles import over_queries
from jkr.auto import embedding
from jkr.auto.embedding import Embedding, Layout
from jkr.auto.experts import Estimates, links, marginal_likelihood
from jkr.auto.experts.marginal_likelihood import Effort, Kernel, Observed
from jkr.auto.neighborhoods import Neighborhood
from jkr.auto.prepare import FOLDS, Rows, Sites, validation_part
from jkr.metrics import Metric

PLACE = -2  # among the experts
_MOST_EXACT, _LANDMARKS = 3100, 1024  # sites
_LANDMARKS_ON_A_LINE = 32
_TRAINING_SITES = 8192
_PARTS = 4  # of the rows, in cross-fitting
_WEAKEST = 0.02  # of the strongest column. A weaker one is dropped, as all it adds is noise
_EFFORT = Effort(steps=90, rate=0.1, small_batch=320, batch=512)
_EFFORT_ON_A_LINE = Effort(steps=20, rate=0.4, small_batch=64, batch=96)


class Prior(NamedTuple):
    """What the marginal likelihood chose."""

    embedding: Embedding  # with the learned scales
    kernel: Kernel
    warp: links.Warp | None  # of a single output
    strengths: Float[Array, " d"]  # how far each column spreads the sites in the embedding


class GlobalGP(NamedTuple):
    embedding: Embedding
    kernel: Kernel
    landmarks: Float[Array, "L F"]
    coefficients: Float[Array, "L folds k"]  # under groups, without each fold and then with all
    link: links.Unwarping | links.Softmax | None
    variances: Float[Array, " sites"]  # of the mean at each site without it, over the noise


def learn(sites: Sites, rows: Rows, columns: Layout | Metric, seed: Array) -> Prior:
    """In the user's `columns`, or in the coordinates of a given metric."""
    sites, rows = validation_part((sites, rows), sites.y)
    xp, y, warps, on_a_line = namespace(sites.y), rows.held_out.y, None, sites.points.shape[1] == 1
    versions, log_slopes = _in_one_scale(y, rows.inlier_weight)[:, None], xp.zeros(1, y.dtype)
    if y.shape[1] == 1 and not on_a_line:
        warps = links.warps(y, rows.inlier_weight)
        versions = warps(y)[..., None]
        log_slopes = safe_divide(rows.counted @ warps.log_slope(y), rows.counted.sum())
    observed = _at_sites(sites, rows, versions)
    observed = jax.tree.map(lambda field: field[:_TRAINING_SITES], observed)

    points, present, d = observed.points, observed.weights > 0, 1
    if isinstance(columns, Layout):
        embed, d = embedding.of_columns(columns, points, present), points.shape[1]
    else:
        embed = embedding.of_metric(columns, points, present)
    observed = observed._replace(points=embed(points))
    effort = _EFFORT_ON_A_LINE if on_a_line else _EFFORT
    kernel, scales, best = marginal_likelihood.train(
        observed, log_slopes, embed.blocks, d, seed, effort
    )
    spreads = present.astype(y.dtype) @ observed.points**2 * scales**2
    strengths = safe_sqrt(segment_sum(spreads, embed.columns, d))
    of_owners = segment_sum(spreads, embed.owners, d)
    kept = (of_owners >= _WEAKEST**2 * of_owners.max())[embed.owners]
    warp = jax.tree.map(lambda field: field[best], warps)
    return Prior(embed._replace(scale=embed.scale * scales * kept), kernel, warp, strengths)


def _in_one_scale(y: Array, weights: Array) -> Array:
    """With a variance of 1 on average over the outputs, which one-hot classes lack."""
    return safe_divide(y, safe_sqrt((weights @ y**2).mean() / weights.sum()))


def _at_sites(sites: Sites, rows: Rows, values: Array) -> Observed:
    site, n, shape = rows.held_out.site, len(sites.y), (-1,) + (1,) * (values.ndim - 1)
    weights = segment_sum(rows.inlier_weight, site, n)
    sums = segment_sum(rows.inlier_weight.reshape(shape) * values, site, n)
    groups = None if rows.groups is None else sites.labels
    return Observed(sites.points, safe_divide(sums, weights.reshape(shape)), weights, groups)


def fit(
    prior: Prior, sites: Sites, rows: Rows, class_shares: Array | None
) -> tuple[GlobalGP, Float[Array, "m k"]]:
    """The GP on the validation rows, and its mean at each of them when that is held out."""
    sites, rows = validation_part((sites, rows), sites.y)
    xp, (site, y, weight, label, fold) = namespace(sites.y), rows.held_out
    values = y if prior.warp is None else xp.hstack([prior.warp(y), y])
    observed = _at_sites(sites, rows, values)
    folds = None
    if rows.groups is not None:
        folds = segment_sum(xp.stack([fold, 0 * fold + 1], 1), site, len(sites.y))
        folds = folds[:, 0] // folds[:, 1].clip(1)
    if sites.points.shape[1] == 1:
        solution = _by_landmarks(prior, observed, folds, _LANDMARKS_ON_A_LINE)
    elif len(sites.y) > _MOST_EXACT:
        solution = _by_landmarks(prior, observed, folds, _LANDMARKS)
    else:
        solution = _exactly(prior, observed, folds)
    landmarks, coefficients, means, variances = solution

    # Where a held-out row leaves others at its site, they are observed too.
    total, taken = observed.weights[site], weight * (rows.inlier_weight > 0)
    left = xp.where((label < 0) & (total - taken > 1e-4 * total), total - taken, 0)
    sums = (total[:, None] * observed.y[site] - taken[:, None] * values) * (left > 0)[:, None]
    held_out = (means[site] + variances[site, None] * sums) / (1 + variances[site] * left)[:, None]

    counted = rows.precision * rows.counted
    link: links.Unwarping | links.Softmax | None = None
    if prior.warp is not None:
        link = links.unwarping(prior.warp, held_out, y, counted)
    elif class_shares is not None:
        link = links.softmax(held_out, y, counted, class_shares)
    variances = variances / (1 + variances * observed.weights)
    gp = GlobalGP(*prior[:2], landmarks, coefficients, link, variances)
    return gp, _linked(gp, held_out)


def cross_fitted(
    sites: Sites, rows: Rows, layout: Layout, seed: Array, class_shares: Array | None
) -> Float[Array, "m k"]:
    """The held-out means of `fit`, each under a prior learned without its part of the rows."""
    parts = rows.held_out.fold % _PARTS

    def without(part: Array) -> Array:
        others = rows._replace(inlier_weight=rows.inlier_weight * (parts != part))
        return fit(learn(sites, others, layout, seed), sites, rows, class_shares)[1]

    means = map_each(without, namespace(parts).arange(_PARTS))
    return _of_folds(means.swapaxes(0, 1), parts[: means.shape[1]])


Solution = tuple[Array, Array, Array, Array]  # landmarks, coefficients, held-out means, variances


def _exactly(prior: Prior, sites: Observed, folds: Int[Array, " n"] | None) -> Solution:
    """The inverse's diagonal leaves out a site, and its diagonal blocks a fold."""
    xp, kernel = namespace(sites.y), prior.kernel
    sites = sites._replace(points=prior.embedding(sites.points))
    precision = inverse(kernel.gram(sites)[0])
    alpha, diagonal = precision @ sites.y, xp.diagonal(precision)
    variances, noise = safe_divide(1, diagonal) - kernel.variances(sites), kernel.noise
    if sites.groups is not None:  # what is unknown of the group's intercept is noise too
        mates = (sites.groups[:, None] == sites.groups) @ sites.weights - sites.weights
        variances, noise = variances - 1 / (1 / kernel.group + mates / noise), noise + kernel.group
    variances = variances.clip(0) / (noise + kernel.rounding(sites.points))
    if folds is None:
        residuals, coefficients = safe_divide(alpha, diagonal[:, None], sites.y), alpha[:, None]
    else:
        residuals = inverse(precision * (folds[:, None] == folds)) @ alpha
        by_fold = (folds[:, None] == np.arange(FOLDS + 1))[..., None] * residuals[:, None]
        coefficients = alpha[:, None] - xp.tensordot(precision, by_fold, 1)
    return sites.points, coefficients, sites.y - residuals, variances


def _by_landmarks(prior: Prior, sites: Observed, folds: Array | None, count: int) -> Solution:
    """Ridge regression on features of the first sites. What they miss of k counts as noise."""
    xp, kernel = namespace(sites.y), prior.kernel
    first = jax.tree.map(lambda field: field[:count], sites._replace(groups=None))
    first = first._replace(points=prior.embedding(first.points))
    whiten = whitening(kernel._replace(noise=0 * kernel.noise).gram(first)[0]) * (first.weights > 0)

    def features_of(points: Array) -> Array:
        return kernel(prior.embedding(points), first.points) @ whiten.T

    features = _in_tiles(features_of, sites.points, first.points)
    missed = 1 + kernel.matern + kernel.gaussian - xp.einsum("nl,nl->n", features, features)
    missed = missed.clip(0).mean(where=sites.weights > 0) + kernel.rounding(first.points).mean()
    noise = kernel.noise + (folds is not None) * kernel.group
    roots = xp.sqrt(safe_divide(sites.weights, noise + missed * sites.weights))[:, None]

    def normal_equations(features: Array, roots: Array, y: Array) -> tuple[Array, Array]:
        features = roots * features
        return features.T @ features, features.T @ (roots * y)

    gram, sums = normal_equations(features, roots, sites.y)
    gram = gram + xp.diag(1 + 2e-6 * xp.diagonal(gram))
    covariance = inverse(gram)
    beta = covariance @ sums
    variances = _in_tiles(lambda f: (f @ covariance * f).sum(1).clip(0), features, first.points)
    kept = (1 - roots**2 * variances[:, None]).clip(1e-3)  # 1 − the leverage
    if folds is None:
        means, beta = sites.y - (sites.y - features @ beta) / kept, beta[:, None]
    else:

        def without(fold: Array) -> Array:
            its_gram, its_sums = normal_equations(*only(folds == fold, (features, roots, sites.y)))
            return inverse(gram - its_gram) @ (sums - its_sums)

        beta = xp.vstack([map_each(without, xp.arange(FOLDS)), beta[None]]).swapaxes(0, 1)
        means = _of_folds(xp.tensordot(features, beta, 1), folds)
    variances = variances / kept[:, 0] / (noise + missed)
    return first.points, xp.tensordot(whiten.T, beta, 1), means, variances


def _in_tiles(function: Callable[[Any], Any], per_query: Any, landmarks: Array) -> Any:
    """For a function that compares each query with the `landmarks`."""
    floats = 4 * sum(landmarks.shape)
    sizes: dict[str, Any] = {"tile": 128 + 2**20 // floats, "traced_tile": tile_size(floats)}
    return over_queries(
        lambda _, tile: function(tile), landmarks, per_query, numpy_below=np.inf, **sizes
    )


def _of_folds(values: Float[Array, "m folds k"], folds: Array) -> Float[Array, "m k"]:
    places = folds.clip(0, values.shape[1] - 1)[:, None, None]
    return namespace(values, places).take_along_axis(values, places, 1)[:, 0]


def _linked(gp: GlobalGP, means: Array) -> Array:
    return means if gp.link is None else gp.link(means)


def mean(gp: GlobalGP, points: Float[Array, "m d"], folds: Int[Array, " m"]) -> Float[Array, "m k"]:
    """At standardised points. Under groups, each does without its fold."""

    def on_tile(tile: tuple[Array, Array]) -> Array:
        values = gp.kernel(gp.embedding(tile[0]), gp.landmarks)
        return _of_folds(namespace(values).tensordot(values, gp.coefficients, 1), tile[1])

    return _linked(gp, _in_tiles(on_tile, (points, folds), gp.landmarks))


def sensitivities(gp: GlobalGP, points: Array, weights: Array) -> Float[Array, " d"]:
    """By owner: to first order, how far the mean moves when a column is another site's."""
    xp, z, coefficients = namespace(points), gp.embedding(points), gp.coefficients[:, -1]
    _, decay, _, gaussian = gp.kernel.terms(z, gp.landmarks)
    by_square = -1.5 * decay - gp.kernel.rate / 2 * gaussian
    others = take(z, (np.arange(len(z)) + 1) % xp.maximum((weights > 0).sum(), 1))

    def of_output(alpha: Array) -> Array:
        pulls = by_square * alpha
        changes = 2 * (pulls.sum(1)[:, None] * z - pulls @ gp.landmarks) * (others - z)
        return segment_sum(changes.T, gp.embedding.owners, points.shape[1]) ** 2 @ weights

    outputs = coefficients.T[: 1 if isinstance(gp.link, links.Unwarping) else 16]
    return safe_sqrt(map_each(of_output, outputs).sum(0))


def estimates(means: Array, variance: Float[Array, "m 1"], near: Neighborhood) -> Estimates:
    return Estimates(means[:, None], variance, _radius(variance, near))


def _radius(variance: Float[Array, "m 1"], near: Neighborhood) -> Float[Array, "m 1"]:
    """A fit can be far narrower than its kernel. Its bandwidth holds its effective rows."""
    xp, needed, weights = namespace(variance), 1.2 * safe_divide(1, variance), near.weights
    held = weights @ np.tri(weights.shape[1], dtype=weights.dtype).T
    steps = xp.diff(near.distances, prepend=0).clip(0).astype(weights.dtype)
    # Each neighbour widens the radius by its step, or by the part of it that is still needed.
    parts = safe_divide(needed - (held - weights), weights).clip(0, 1)
    parts = xp.where(np.arange(weights.shape[1]) == 0, 1, parts)
    beyond = xp.maximum(safe_divide(needed, held[:, -1:]), 1) ** (1 / near.offsets.shape[2])
    return stop_gradient((parts * steps).sum(1, keepdims=True) * beyond)
