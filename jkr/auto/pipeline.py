"""The stages of `fit` and of `predict`, in order. No name of a column or a class reaches them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jkr._boundary import precision
from jkr._core.numerics import (
    Array,
    cond,
    finite_rows,
    namespace,
    nan_unless,
    safe_divide,
    safe_sqrt,
    scan,
    take,
    unpermute,
)
from jkr._core.wild import column_moments
from jkr._engine import leave_out
from jkr._engine.backend import stage, to_numpy
from jkr._engine.data import Data
from jkr._engine.tiles import over_queries
from jkr.auto import (
    adaptive,
    baselines,
    metric_learning,
    neighborhoods,
    prepare,
    robust,
    uncertainty,
)
from jkr.auto.aggregation import Answer
from jkr.auto.experts import local_gp
from jkr.auto.metric_learning import LinearMap, mapped
from jkr.auto.model import Fitted, Options, Prediction
from jkr.auto.neighborhoods import Queries
from jkr.auto.prepare import Scaling
from jkr.metrics import Embedded, Linear, Metric, Scaled
from jkr.status import flags
from jkr.vsm import training
from jkr.vsm.model import STABILIZER
from jkr.vsm.step import Callback


def fit(data: Data, seed: Array, *, options: Options, callback: Callback | None) -> Fitted:
    data, scaling = prepare.clean(data, given_metric=options.given_metric)
    if options.robust:
        return _fit_robustly(data, scaling, seed, options, callback)
    return _fit(data, scaling, seed, options, callback)[0]


def _fit(
    data: Data, scaling: Scaling | None, seed: Array, options: Options, callback: Callback | None
) -> tuple[Fitted, Queries, Answer]:
    """The fit, the validation rows, and its leave-one-out answer at each."""
    # 1. Standardise, and merge equal rows into sites.
    standard, target, sites, rows = prepare.standardize(data, scaling, classes=options.classes)
    class_shares = target.level + target.mean if options.classes else None

    # 2. Learn the metric.
    linear_map, hyperparameters, log_r = _learn(standard, sites, rows, seed, options, callback)
    points = mapped(linear_map, sites.points)

    # 3. Index the sites, and find the neighbours of each validation row.
    is_adaptive = options.method == "adaptive"
    index = neighborhoods.build(
        sites._replace(points=points), data.metric, rows, coarsen=is_adaptive
    )
    held_out = prepare.validation_part(rows.held_out)
    own = take(points, held_out.site)
    nearest = neighborhoods.find(index, own, held_out, _neighbors_for(hyperparameters))
    queries = Queries(own, take(sites.points, held_out.site), held_out, nearest)

    # 4. Fit the experts, and weigh them by their leave-one-out errors.
    method: adaptive.Adaptive | baselines.Baseline
    if is_adaptive:
        method, answer = adaptive.fit(
            index, rows, queries, sites.points, hyperparameters, class_shares
        )
    else:
        standard = dataclasses.replace(standard, X=take(points, rows.held_out.site))
        method, answer = baselines.fit(standard, log_r, name=options.method)

    # 5. Calibrate the error bars on the same errors.
    calibration = uncertainty.calibration(rows, answer, class_shares) if options.classes else None
    metric = _on_users_columns(data.metric, scaling, linear_map)
    fitted = Fitted(
        metric=data.checked(metric),
        importance=data.checked(_importance(data, metric)),
        ends=_ends(data),
        scaling=scaling,
        linear_map=linear_map,
        target=target,
        site_index=index,
        method=method,
        uncertainty=uncertainty.fit(rows, nearest, answer),
        calibration=calibration,
        reach=_reach(queries, rows),
    )
    return fitted, queries, answer


class Asked(NamedTuple):
    """Flat queries, about the origin of X."""

    points: Array
    unseen: Array  # (m,): whether one holds a category that X lacked
    rounded_at: Array  # (m, d): the origin, if it was rounded before that was taken off; or 0


def predict(fitted: Fitted, asked: Asked) -> tuple[Prediction, Array]:
    """Flat results, and the expected absolute residual of a new row."""
    # Enough queries to repay building a tree, and few enough to list their neighbours.
    sizes: dict[str, Any] = {"tile": 2**16, "traced_tile": 2**14, "numpy_below": np.inf}
    return over_queries(_predict_batch, fitted, asked, **sizes)


def _predict_batch(fitted: Fitted, asked: Asked) -> tuple[Prediction, Array]:
    # 1. Move the queries as the rows were moved.
    standard = prepare.scaled(fitted.scaling, _within_the_ends(fitted, asked.points))
    points = mapped(fitted.linear_map, standard)

    # 2. Find their neighbours.
    hyperparameters = (
        fitted.method.experts.local_gp if isinstance(fitted.method, adaptive.Adaptive) else None
    )
    nearest = neighborhoods.find(fitted.site_index, points, None, _neighbors_for(hyperparameters))
    queries = Queries(
        points, standard, prepare.nothing_held_out(len(points), fitted.site_index.sites.y), nearest
    )

    # 3. Ask the experts, and weigh them. 4. Return to the user's units, with error bars and flags.
    def on_tile(
        shared: tuple[Any, Fitted], tile: tuple[Asked, Queries]
    ) -> tuple[Prediction, Array]:
        index, fitted = shared
        return _finish(fitted, *tile, fitted.method.answer(index, tile[1]))

    return neighborhoods.over_tiles(on_tile, (fitted.site_index, fitted), (asked, queries))


@stage
def _finish(
    fitted: Fitted, asked: Asked, queries: Queries, answer: Answer
) -> tuple[Prediction, Array]:
    xp, target, nearest = namespace(answer.mean), fitted.target, queries.nearest
    mean = target.mean + target.sd * answer.mean + target.level
    if fitted.calibration is not None:
        mean = uncertainty.calibrated(mean, *fitted.calibration)
    scale = fitted.uncertainty.scale(nearest, answer)
    stderr = fitted.uncertainty.stderr(fitted.site_index.sites, nearest, answer, scale)
    points, valid = fitted.ends.ask(asked.points)
    results = (
        mean,
        target.sd * stderr,
        target.sd * scale,
        answer.bandwidth,
        safe_divide(1, answer.variance),
    )
    valid = valid & (nearest.sites[:, 0] != -2)
    mean, stderr, scale, h, neighbors = nan_unless(valid, fitted.ends.checked(results))

    unclipped = mapped(fitted.linear_map, prepare.scaled(fitted.scaling, points))
    gap = neighborhoods.distances_at(fitted.site_index, unclipped, nearest.sites[:, :1])[:, 0]
    ends = dataclasses.replace(fitted.ends, metric=fitted.metric)
    spacing, _ = precision.spacing(ends, _within_the_ends(fitted, points) + asked.rounded_at)
    status = answer.status | flags(
        EXTRAPOLATED=(gap > fitted.reach) | asked.unseen,
        LOW_PRECISION=((spacing > 0.01 * h) & (h > 0)) | (target.coarseness > 0.01),
    )
    status = xp.where(finite_rows(mean), status, flags(NON_FINITE=True))
    return Prediction(mean, stderr, h, neighbors, status), scale


def _within_the_ends(fitted: Fitted, points: Array) -> Array:
    """Beyond the data the default holds the value at their edge, as polynomials run away."""
    xp, (low, high), points = namespace(points), fitted.ends.X, fitted.ends.ask(points).points
    if not (isinstance(fitted.method, adaptive.Adaptive) and fitted.ends.metric.monotone):
        return points
    return xp.where(points < low, low, xp.where(points > high, high, points))


def _learn(
    data: Data,
    sites: prepare.Sites,
    rows: prepare.Rows,
    seed: Array,
    options: Options,
    callback: Callback | None,
) -> tuple[LinearMap | None, local_gp.Hyperparameters | None, Array | None]:
    """The map, with the local GP's kernel or with VSM's ln r. One column has nothing to weigh."""
    several = data.X[0].size > 1
    if options.method == "adaptive" and several and data.metric.has_offsets:
        learns_map = not options.given_metric
        return *metric_learning.learn(sites, rows, data.metric, learns_map, seed, callback), None
    if options.method == "vsm" and several and not options.given_metric:
        params, _ = to_numpy(training.fit_rows(data, None, STABILIZER, seed, callback=callback))
        return LinearMap(namespace(params.log_r).exp(params.log_weights), None), None, params.log_r
    return None, None, None


def _neighbors_for(hyperparameters: local_gp.Hyperparameters | None) -> int:
    return neighborhoods.NEIGHBORS if hyperparameters is None else local_gp.NEIGHBORS


def _fit_robustly(
    data: Data, scaling: Scaling | None, seed: Array, options: Options, callback: Callback | None
) -> Fitted:
    """Fits the rows that are plainly sound, judges all by that fit, and fits again."""
    xp, standard = namespace(data.y), prepare.scaled(scaling, data.X)

    def one_pass(trusted: Array, judge: Array) -> tuple[Array, Fitted]:
        kept = data.reweighted(data.weights * trusted)
        fitted, queries, answer = _fit(kept, scaling, seed, options, callback)

        def judged() -> Array:
            found, scale = predict(
                fitted, Asked(data.X, xp.zeros_like(trusted), xp.zeros_like(data.X))
            )
            both = xp.stack([data.y + data.level - found.mean, scale], 1)
            # A row that was fitted is judged by its leave-one-out residual, where there is one.
            left_out = [
                queries.held_out.y - answer.mean,
                fitted.uncertainty.scale(queries.nearest, answer),
            ]
            left_out = fitted.target.sd * xp.stack(left_out, 1)
            order = leave_out.shuffled(kept.weights)
            left_out = unpermute(xp.concatenate([left_out, both[order[len(left_out) :]]]), order)
            residuals, scale = xp.where(trusted[:, None, None], left_out, both).swapaxes(0, 1)
            index = robust.neighbors(data, mapped(fitted.linear_map, standard))
            return robust.confirmed(data, index, trusted, residuals, scale)

        return cond(judge, judged, lambda: trusted), fitted

    sound = robust.within_fences(data, robust.neighbors(data, standard))
    both = scan(one_pass, sound, np.array([True, False]))[1]
    return jax.tree.map(lambda field: field[1], both)


def _on_users_columns(
    metric: Metric, scaling: Scaling | None, linear_map: LinearMap | None
) -> Metric:
    if scaling is None or len(scaling.mean) == 1:
        return metric
    if linear_map is None or linear_map.mixing is None:
        return Scaled(mapped(linear_map, scaling.inverse_sd))
    return Linear(mapped(linear_map, namespace(scaling.mean).diag(scaling.inverse_sd)).T)


def _ends(data: Data) -> Data:
    X = namespace(data.X).stack([data.X.min(0), data.X.max(0)])
    return dataclasses.replace(data, X=X, y=data.y[:2], weights=data.weights[:2], groups=None)


def _importance(data: Data, metric: Metric) -> Array | None:
    """How far one standard deviation of each column moves a point, as shares of 1."""
    if not isinstance(metric, Embedded):
        return None
    moves = metric.embed(namespace(data.X).diag(column_moments(data.X, data.weights)[1]))
    lengths = safe_sqrt((safe_divide(moves, abs(moves).max()) ** 2).sum(1))
    return safe_divide(lengths, lengths.sum())


def _reach(queries: Queries, rows: prepare.Rows) -> Array:
    """Three times the distance within which all but one site in a hundred have another."""
    xp, distances = namespace(queries.points), queries.nearest.distances[:4096]
    gaps = xp.where(distances > 0, distances, np.inf).min(1)
    is_first = prepare.first_at_its_site(queries.held_out.site[:4096])
    known = is_first & (rows.evidence[:4096] > 0) & (gaps < np.inf)
    rank = xp.maximum(known.sum() - 1, 0)
    return 3 * xp.sort(xp.where(known, gaps, 0))[len(gaps) - 1 - rank + 99 * rank // 100]
