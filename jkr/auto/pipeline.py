"""The stages of `fit`, in order. No name of a column or a class reaches them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jkr import _dependence as dependence
from jkr._core.numerics import Array, cond, namespace, scan, take, unpermute
from jkr._engine import copies, leave_out
from jkr._engine.data import Data
from jkr._engine.stages import to_numpy
from jkr.auto import (
    adaptive,
    baselines,
    forecast,
    importance,
    level_effects,
    metric_learning,
    neighborhoods,
    outputs,
    prepare,
    robust,
    uncertainty,
)
from jkr.auto.aggregation import Answer, Flattery
from jkr.auto.embedding import Layout
from jkr.auto.experts import global_gp, local_gp
from jkr.auto.metric_learning import LinearMap, mapped
from jkr.auto.model import Fitted, Options, Settings
from jkr.auto.neighborhoods import Queries
from jkr.auto.prepare import Scaling
from jkr.metrics import Linear, Metric, Scaled
from jkr.vsm import training
from jkr.vsm.model import STABILIZER
from jkr.vsm.step import Callback

_WIDE = 16  # columns


class _Task(NamedTuple):
    """All that a fit is given besides its rows."""

    scaling: Scaling | None
    layout: Layout
    settings: Settings
    options: Options
    callback: Callback | None


class _Learned(NamedTuple):
    linear_map: LinearMap | None = None
    hyperparameters: local_gp.Hyperparameters | None = None
    prior: global_gp.Prior | None = None
    log_r: Array | None = None  # VSM's


def fit(
    data: Data, layout: Layout, settings: Settings, *, options: Options, callback: Callback | None
) -> tuple[Fitted, ...]:
    def fit_block(data: Data) -> Fitted:
        data, scaling = prepare.clean(data, given_metric=options.given_metric)
        data, first_copy = copies.merged(data)
        task = _Task(scaling, layout, settings, options, callback)
        fitted = _fit_robustly(data, task) if options.robust else _fit(data, task)
        return fitted._replace(places=fitted.places[first_copy])

    return outputs.each(fit_block, outputs.split(data, options))


def _fit(data: Data, task: _Task) -> Fitted:
    scaling, layout, settings, options, _ = task

    # 1. Standardise, and merge equal rows into sites.
    standard, target, sites, rows = prepare.standardize(data, scaling, classes=options.classes)
    class_shares = target.level + target.mean if options.classes else None

    # 2. Learn the metric.
    learned = _learn(standard, sites, rows, task)
    points = mapped(learned.linear_map, sites.points)

    # 3. Index the sites, and find the neighbours of each validation row.
    is_adaptive = options.method == "adaptive"
    index = neighborhoods.build(
        sites._replace(points=points), data.metric, rows, coarsen=is_adaptive
    )
    held_out = prepare.validation_part(rows.held_out, sites.y)
    own = take(points, held_out.site)
    nearest = neighborhoods.find(
        index, own, held_out, adaptive.neighbors_for(learned.hyperparameters)
    )
    queries = Queries(own, None, held_out, nearest)
    rows = prepare.with_peaks(sites, rows, nearest.sites)

    # 4. Fit the experts, and weigh them by their leave-one-out errors.
    correlation = dependence.correlation(standard, rows.inlier_weight > 0) * (not options.classes)
    method: adaptive.Adaptive | baselines.Baseline
    if is_adaptive:
        known = adaptive.Known(
            learned.hyperparameters, None, class_shares, correlation, settings.min_bandwidth, None
        )
        method, answer = _fit_experts(index, sites, rows, queries, known, learned.prior, task)
    else:
        moved = dataclasses.replace(standard, X=take(points, rows.held_out.site), codes=None)
        method, answer = baselines.fit(
            moved, learned.log_r, settings.min_bandwidth, name=options.method
        )

    # 5. Calibrate the error bars on the same errors.
    def calibrated(answer: Answer) -> dict[str, Any]:
        bars = uncertainty.fit(
            index, rows, nearest, answer, target, correlation, classes=options.classes
        )
        power = uncertainty.calibration(rows, answer, class_shares) if options.classes else None
        return {"held_out_answer": answer, "uncertainty": bars, "calibration": power}

    metric = _on_users_columns(data.metric, scaling, learned.linear_map)
    fitted = Fitted(
        metric=data.checked(metric),
        importance=data.checked(importance.shares(data, metric, layout, method, sites)),
        owners=layout.owners,
        ends=_ends(data),
        scaling=scaling,
        linear_map=learned.linear_map,
        target=target,
        site_index=index,
        method=method,
        level_effects=None,
        reach=_reach(queries, rows),
        held_out=rows.held_out,
        places=_places(data.weights),
        **calibrated(answer),
    )
    if standard.codes is None:
        return fitted

    # 6. Give what is left to the levels of large categories, and calibrate again.
    effects = level_effects.fit(standard.codes, _held_out_means(fitted, data), rows)
    answer = prepare.validation_part(effects.held_out, sites.y).added_to(answer)
    return fitted._replace(level_effects=effects, **calibrated(answer))


def _learn(data: Data, sites: prepare.Sites, rows: prepare.Rows, task: _Task) -> _Learned:
    """One column has nothing to weigh, and needs no local GP."""
    options, seed, metric, d = task.options, task.settings.seed, data.metric, data.X[0].size
    learns_map = d > 1 and not options.given_metric
    if options.method == "vsm" and learns_map:
        params, _ = to_numpy(
            training.fit_rows(data, None, STABILIZER, seed, callback=task.callback)
        )
        stretch = namespace(params.log_r).exp(params.log_weights)
        return _Learned(LinearMap(stretch, None), log_r=params.log_r)
    if options.method != "adaptive" or not metric.has_offsets:
        return _Learned()
    if learns_map:
        prior = global_gp.learn(sites, rows, task.layout, seed)
        local = metric_learning.learn(sites, rows, metric, prior, seed, task.callback)
        return _Learned(*local, prior)
    learned = _Learned()
    if 1 < d <= local_gp.MOST_AXES:
        learned = _Learned(*metric_learning.learn(sites, rows, metric, None, seed, task.callback))
    if metric.has_coordinates:
        learned = learned._replace(prior=global_gp.learn(sites, rows, metric, seed))
    return learned


def _fit_experts(
    index: neighborhoods.Index,
    sites: prepare.Sites,
    rows: prepare.Rows,
    queries: Queries,
    known: adaptive.Known,
    prior: global_gp.Prior | None,
    task: _Task,
) -> tuple[adaptive.Adaptive, Answer]:
    """The global GP works on the `sites` before the learned map, and the others on the `index`."""
    if prior is not None:
        gp, means = global_gp.fit(prior, sites, rows, known.class_shares)
        queries = queries._replace(global_mean=means)
        known = known._replace(global_gp=gp, flattery=_flattery(queries.points, rows, task))
    method, answer = adaptive.fit(index, rows, queries, known)
    if not task.options.given_metric:
        answer = _honest_if_wide(answer, method, sites, rows, task)
    return method, answer


def _flattery(points: Array, rows: prepare.Rows, task: _Task) -> Flattery | None:
    if points.shape[1] == 1:
        return None
    xp, n, learned = namespace(points), (rows.evidence > 0).sum(), not task.options.given_metric
    counts = xp.asarray([points.shape[1], (task.layout.owners.max() + 1) / n], rows.evidence.dtype)
    return Flattery(*(learned * counts))


def _honest_if_wide(
    answer: Answer, method: adaptive.Adaptive, sites: prepare.Sites, rows: prepare.Rows, task: _Task
) -> Answer:
    """With few rows for each column, the learned weights fit the noise of a held-out row too.

    The errors of the global GP, cross-fitted, then stand for those of the whole, if it has a say.
    """
    if sites.points.shape[1] <= max(_WIDE, len(sites.y) // 32):  # spares `jit` a branch
        return answer
    n, columns = (rows.evidence > 0).sum(), task.layout.owners.max() + 1
    is_wide = (columns > _WIDE) & (columns > n / 8) & (n >= 8)

    def cross_fitted() -> Answer:
        seed, class_shares = task.settings.seed, method.experts.class_shares
        return answer._replace(
            mean=global_gp.cross_fitted(sites, rows, task.layout, seed, class_shares)
        )

    has_a_say = method.aggregation.usage[global_gp.PLACE] > 0.25
    return cond(is_wide & has_a_say, cross_fitted, lambda: answer)


def _held_out_means(fitted: Fitted, data: Data) -> Float[Array, "n k"]:
    """At each of the shuffled rows, in standard y."""
    known = fitted.held_out_answer.mean
    if len(known) == len(data.X):
        return known
    xp, target, rest = namespace(known), fitted.target, slice(len(known), None)
    asked = forecast.plain(take(data.X, leave_out.shuffled(data.weights)[rest]))
    found = forecast.forecast(fitted, asked._replace(rows=xp.arange(len(data.X))[rest]))
    shares = 0 if fitted.calibration is None else target.level + target.mean
    return xp.concatenate([known, found.prediction.mean - shares])


def _fit_robustly(data: Data, task: _Task) -> Fitted:
    """Fits the rows that are plainly sound, judges all by that fit, and fits again."""
    standard = prepare.scaled(task.scaling, data.X)

    def one_pass(trusted: Array, judge: Array) -> tuple[Array, Fitted]:
        fitted = _fit(data.reweighted(data.weights * trusted), task)

        def judged() -> Array:
            asked = forecast.plain(data.X)._replace(codes=data.codes, rows=fitted.places)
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
    return Linear(linear_map.mixing.T * (scaling.inverse_sd * linear_map.stretch))


def _places(weights: Array) -> Array:
    xp, order = namespace(weights), leave_out.shuffled(weights)
    return xp.where(weights > 0, unpermute(xp.arange(len(order), dtype=np.int32), order), -1)


def _ends(data: Data) -> Data:
    X = namespace(data.X).stack([data.X.min(0), data.X.max(0)])
    return dataclasses.replace(
        data, X=X, y=data.y[:2], weights=data.weights[:2], groups=None, codes=None
    )


def _reach(queries: Queries, rows: prepare.Rows) -> Array:
    """Three times the distance within which all but one site in a hundred have another."""
    xp, distances = namespace(queries.points), queries.nearest.distances[:4096]
    gaps = xp.where(distances > 0, distances, np.inf).min(1)
    is_first = prepare.first_at_its_site(queries.held_out.site[:4096])
    known = is_first & (rows.evidence[: len(gaps)] > 0) & (gaps < np.inf)
    rank = xp.maximum(known.sum() - 1, 0)
    return 3 * xp.sort(xp.where(known, gaps, 0))[len(gaps) - 1 - rank + 99 * rank // 100]
