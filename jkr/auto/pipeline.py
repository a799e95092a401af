"""The stages of `fit`, in order. No name of a column or a class reaches them."""

import dataclasses

import jax
import numpy as np

from jkr import _dependence as dependence
from jkr._core.numerics import Array, cond, namespace, safe_divide, safe_sqrt, scan, take, unpermute
from jkr._core.wild import column_moments
from jkr._engine import copies, leave_out
from jkr._engine.backend import to_numpy
from jkr._engine.data import Data
from jkr.auto import (
    adaptive,
    baselines,
    forecast,
    metric_learning,
    neighborhoods,
    outputs,
    prepare,
    robust,
    uncertainty,
)
from jkr.auto.experts import local_gp
from jkr.auto.metric_learning import LinearMap, mapped
from jkr.auto.model import Fitted, Options, Settings
from jkr.auto.neighborhoods import Queries
from jkr.auto.prepare import Scaling
from jkr.metrics import Embedded, Linear, Metric, Scaled
from jkr.vsm import training
from jkr.vsm.model import STABILIZER
from jkr.vsm.step import Callback


def fit(
    data: Data, settings: Settings, *, options: Options, callback: Callback | None
) -> tuple[Fitted, ...]:
    def fit_block(data: Data) -> Fitted:
        data, scaling = prepare.clean(data, given_metric=options.given_metric)
        data, first_copy = copies.merged(data)
        if options.robust:
            fitted = _fit_robustly(data, scaling, settings, options, callback)
        else:
            fitted, _ = _fit(data, scaling, settings, options, callback)
        return fitted._replace(places=fitted.places[first_copy])

    return outputs.each(fit_block, outputs.split(data, options))


def _fit(
    data: Data,
    scaling: Scaling | None,
    settings: Settings,
    options: Options,
    callback: Callback | None,
) -> tuple[Fitted, Queries]:
    """The fit, and the validation rows."""
    # 1. Standardise, and merge equal rows into sites.
    standard, target, sites, rows = prepare.standardize(data, scaling, classes=options.classes)
    class_shares = target.level + target.mean if options.classes else None

    # 2. Learn the metric.
    linear_map, hyperparameters, log_r = _learn(
        standard, sites, rows, settings.seed, options, callback
    )
    points = mapped(linear_map, sites.points)

    # 3. Index the sites, and find the neighbours of each validation row.
    is_adaptive = options.method == "adaptive"
    index = neighborhoods.build(
        sites._replace(points=points), data.metric, rows, coarsen=is_adaptive
    )
    held_out = prepare.validation_part(rows.held_out)
    own = take(points, held_out.site)
    nearest = neighborhoods.find(index, own, held_out, adaptive.neighbors_for(hyperparameters))
    queries = Queries(own, take(sites.points, held_out.site), held_out, nearest)
    rows = prepare.with_peaks(sites, rows, nearest.sites)

    # 4. Fit the experts, and weigh them by their leave-one-out errors.
    correlation = dependence.correlation(standard, rows.inlier_weight > 0) * (not options.classes)
    method: adaptive.Adaptive | baselines.Baseline
    if is_adaptive:
        known = adaptive.Known(hyperparameters, class_shares, correlation, settings.min_bandwidth)
        method, answer = adaptive.fit(index, rows, queries, sites.points, known)
    else:
        standard = dataclasses.replace(standard, X=take(points, rows.held_out.site))
        method, answer = baselines.fit(standard, log_r, settings.min_bandwidth, name=options.method)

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
        uncertainty=uncertainty.fit(
            index, rows, nearest, answer, target, correlation, classes=options.classes
        ),
        calibration=calibration,
        reach=_reach(queries, rows),
        held_out=rows.held_out,
        held_out_answer=answer,
        places=_places(data.weights),
    )
    return fitted, queries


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


def _fit_robustly(
    data: Data,
    scaling: Scaling | None,
    settings: Settings,
    options: Options,
    callback: Callback | None,
) -> Fitted:
    """Fits the rows that are plainly sound, judges all by that fit, and fits again."""
    standard = prepare.scaled(scaling, data.X)

    def one_pass(trusted: Array, judge: Array) -> tuple[Array, Fitted]:
        kept = data.reweighted(data.weights * trusted)
        fitted, _ = _fit(kept, scaling, settings, options, callback)

        def judged() -> Array:
            asked = forecast.plain(data.X)._replace(rows=fitted.places)
            (found, noise, _), target = forecast.forecast(fitted, asked), fitted.target
            residuals = data.y + (data.level - target.level) - target.mean - target.sd * found.mean
            index = robust.neighbors(data, mapped(fitted.linear_map, standard))
            return robust.confirmed(data, index, trusted, residuals, target.sd * noise.scale)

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


def _places(weights: Array) -> Array:
    xp, order = namespace(weights), leave_out.shuffled(weights)
    return xp.where(weights > 0, unpermute(xp.arange(len(order), dtype=np.int32), order), -1)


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
