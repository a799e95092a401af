"""The steps of `fit`, in compiled code."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkr import _precision, _strays
from jkr._data import Data
from jkr._engine import leaving
from jkr._jax import ratio, root
from jkr._wild import column_moments, inliers, mean_and_sd
from jkr.auto import adaptive, errors, gaps, learning, outliers, papers, ridge, sites
from jkr.auto.geometry import Asked, Frame, geometry_of
from jkr.auto.model import Model, mapped, predict
from jkr.metrics import Embedded, Metric
from jkr.vsm import training
from jkr.vsm.loop import Callback, seed_of
from jkr.vsm.model import STABILIZER

_WILDEST_Y = 1e9  # in standard deviations; squares must stay finite


class Options(NamedTuple):
    method: str
    classes: bool  # y is one-hot
    robust: bool
    callback: Callback | None
    given: bool = False  # the metric is to be used as it is


def fit(options: Options, data: Data, key: Array | None) -> Model:
    data = lax.stop_gradient(data.cleaned())
    present = data.weights > 0
    are_inliers = _strays.inlier_rows(data)[:, None] if options.given else inliers(data.X, present)
    data = _strays.without_strays(data, are_inliers)
    closing = (
        None if options.given else gaps.find(data.X, are_inliers & (data.weights > 0)[:, None])
    )
    # One column has nothing to weigh, and keeps the user's units.
    frame = None if options.given or data.X.shape[1] == 1 else _standard_frame(data)
    steps = functools.partial(_fit, options, closing, frame, key)
    return _fit_robustly(steps, closing, frame, data) if options.robust else steps(data)[0]


def _fit_robustly(
    steps: Callable[[Data], Any], closing: gaps.Gaps | None, frame: Frame | None, data: Data
) -> Model:
    """Fits the rows that are plainly sound, judges all by that fit, and fits again."""

    def one_pass(trusted: Array, judge: Array) -> tuple[Array, Model]:
        kept = dataclasses.replace(data, weights=data.weights * trusted).cleaned()
        model, probed, left_out = steps(dataclasses.replace(kept, valid=data.valid))

        def judged() -> Array:
            found, sizes = predict(model, data.X)
            residuals = data.y + data.level - found.mean.reshape(data.y.shape)
            both = jnp.stack([residuals, sizes.reshape(data.y.shape)])
            both = both.at[:, probed].set(
                jnp.where(trusted[probed, None], left_out, both[:, probed])
            )
            witnesses = outliers.witnesses(data, mapped(closing, model.frame, data.X)[0])
            return outliers.confirmed(data, witnesses, trusted, *both)

        return lax.cond(judge, judged, lambda: trusted), model

    points = mapped(closing, frame, data.X)[0]
    sound = outliers.within_fences(data, outliers.witnesses(data, points))
    models = lax.scan(one_pass, sound, jnp.array([True, False]))[1]
    return jax.tree.map(lambda field: field[1], models)


def _fit(
    options: Options, closing: gaps.Gaps | None, frame: Frame | None, key: Array | None, data: Data
) -> tuple[Model, Array, Array]:
    """The model, the probed rows, and their residuals with the sizes expected of them."""
    order, data = leaving.shuffled(data.weights), leaving.in_shuffled_order(data)
    classes = options.classes
    tame = data if classes else dataclasses.replace(data, weights=sites.tame(data))
    y_centre, y_sd = mean_and_sd(data.y, tame.weights[:, None])
    y_scale = jnp.ones(data.y.shape[1]) if classes else y_sd
    offset = y_centre + data.level
    standard_y = ratio(data.y - y_centre, y_scale).clip(-_WILDEST_Y, _WILDEST_Y)
    work = dataclasses.replace(data, X=mapped(closing, frame, data.X)[0])
    standard = dataclasses.replace(work, y=standard_y, level=0 * data.level)
    plain, rows = sites.merge(standard, tame.weights > 0)

    frame, shape, log_r = _learn(options, work, frame, plain, rows, key)
    points = plain.points if frame is None else frame.learned(plain.points)
    probed = sites.probed(rows)
    geometry = geometry_of(plain._replace(points=points), data.metric, rows)
    site = probed.probes.site
    asked = geometry.ask(points[site], plain.points[site], probed.probes, shape is not None)
    fitted: adaptive.Adaptive | papers.Method
    if options.method == "adaptive":
        shares = offset if classes else None
        fitted, guess = adaptive.fit(geometry, rows, asked, plain.points, shape, shares)
    else:
        standard = dataclasses.replace(standard, X=points[rows.probes.site])
        fitted, guess = papers.fit(options.method, standard, log_r, len(site))

    bars, calibration = errors.fit(rows, asked, guess), None
    if classes:
        truth, weights = probed.probes.y + offset, probed.precision * probed.evidence
        calibration = errors.calibration(guess.mean + offset, truth, weights)
    metric = data.metric if frame is None else frame.metric()
    model = Model(
        metric=data.checked(metric),
        importance=data.checked(_importance(data, metric)),
        ends=_ends(data),
        gaps=closing,
        frame=frame,
        geometry=geometry,
        method=fitted,
        errors=bars,
        y_centre=y_centre,
        y_scale=y_scale,
        y_coarseness=_precision.of_y(tame),
        reach=_reach(asked, rows),
        calibration=calibration,
    )
    left_out = y_scale * jnp.stack([probed.probes.y - guess.mean, bars.size(asked, guess)])
    return model, order[: len(site)], left_out


def _learn(
    options: Options,
    data: Data,
    frame: Frame | None,
    plain: sites.Sites,
    rows: sites.Rows,
    key: Array | None,
) -> tuple[Frame | None, ridge.Shape | None, Array | None]:
    """The frame after learning, with the local ridge's shape or with VSM's ln r."""
    if options.method == "adaptive" and data.metric.has_offsets and data.X.shape[1] > 1:
        return *learning.learn(
            frame, plain, data.metric, rows, seed_of(key), options.callback
        ), None
    if options.method == "vsm" and frame is not None:
        params, _ = training.fit_rows(data, None, STABILIZER, key, callback=options.callback)
        return dataclasses.replace(frame, stretch=jnp.exp(params.log_weights)), None, params.log_r
    return frame, None, None


def _standard_frame(data: Data) -> Frame:
    mean, sd = column_moments(data.X, data.weights)
    return Frame(mean, ratio(1, sd), jnp.ones(data.X.shape[1]))


def _ends(data: Data) -> Data:
    X = jnp.stack([data.X.min(0), data.X.max(0)])
    return dataclasses.replace(data, X=X, y=data.y[:2], weights=data.weights[:2], groups=None)


def _importance(data: Data, metric: Metric) -> Array | None:
    """How far one standard deviation of each column moves a point, as shares of 1."""
    if not isinstance(metric, Embedded):
        return None
    moves = metric.embed(jnp.diag(column_moments(data.X, data.weights)[1]))
    lengths = root((ratio(moves, jnp.abs(moves).max()) ** 2).sum(1))
    return ratio(lengths, lengths.sum())


def _reach(asked: Asked, rows: sites.Rows) -> Array:
    """Three times the distance within which all but one site in a hundred have another."""
    distances = asked.sites.distances[:4096]
    gaps = jnp.where(distances > 0, distances, jnp.inf).min(1)
    site = asked.probes.site[:4096]  # numbered in the order of their first rows
    is_first = jnp.diff(lax.cummax(site), prepend=-1) > 0
    known = is_first & (rows.evidence[:4096] > 0) & (gaps < jnp.inf)
    rank = jnp.maximum(known.sum() - 1, 0)
    return 3 * jnp.sort(jnp.where(known, gaps, 0))[len(gaps) - 1 - rank + 99 * rank // 100]
