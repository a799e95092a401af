"""The steps of `fit`, in compiled code."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkr._data import Data
from jkr._engine import leaving
from jkr._engine.leaving import LeftOut
from jkr._jax import ratio, root
from jkr.auto import adaptive, errors, learning, outliers, papers, sites
from jkr.auto.geometry import Frame, geometry_of
from jkr.auto.model import Model, ask, mapped, predict
from jkr.metrics import Embedded, Metric
from jkr.vsm import training
from jkr.vsm.loop import Callback, seed_of
from jkr.vsm.model import STABILIZER


def fit(
    data: Data,
    key: Array | None,
    *,
    method: str,
    given: bool,
    classes: bool,
    robust: bool,
    callback: Callback | None,
) -> Model:
    """`given` says that `data.metric` is to be used as it is."""
    data = lax.stop_gradient(data.cleaned())
    if not robust:
        return _fit(data, key, method, given, classes, callback)[0]

    def without(trusted: Array) -> Data:
        kept = dataclasses.replace(data, weights=data.weights * trusted).cleaned()
        return dataclasses.replace(kept, valid=data.valid)

    def one_pass(trusted: Array, _: None) -> tuple[Array, Model]:
        kept = without(trusted)
        model, residuals, sizes = _fit(kept, key, method, given, classes, callback)
        held_out, held_out_sizes = predict(model, data.X)
        held_out_residuals = data.y + data.level - held_out.mean.reshape(data.y.shape)
        residuals = jnp.where(trusted[:, None], residuals, held_out_residuals)
        sizes = jnp.where(trusted[:, None], sizes, held_out_sizes.reshape(data.y.shape))
        witnesses = outliers.witnesses(data, mapped(model.frame, data.X)[0])
        return outliers.confirmed(data, witnesses, trusted, residuals, sizes), model

    points = mapped(None if given else _standard_frame(data), data.X)[0]
    _, models = lax.scan(
        one_pass, outliers.within_fences(data, outliers.witnesses(data, points)), length=2
    )
    return jax.tree.map(lambda field: field[1], models)


def _fit(
    data: Data,
    key: Array | None,
    method: str,
    given: bool,
    classes: bool,
    callback: Callback | None,
) -> tuple[Model, Array, Array]:
    """The model; and each row's leave-one-out residual, and the size that was expected of it."""
    order = leaving.shuffled(data.weights)
    data = leaving.in_shuffled_order(data)
    ends = dataclasses.replace(
        data,
        X=jnp.stack([data.X.min(0), data.X.max(0)]),
        y=data.y[:2],
        weights=data.weights[:2],
        groups=None,
    )
    tame = dataclasses.replace(data, weights=data.weights if classes else sites.tame(data))
    y_centre, y_scale = (
        tame.average(data.y),
        jnp.ones(data.y.shape[1]) if classes else tame.spread(data.y),
    )
    standard_y = ratio(data.y - y_centre, y_scale)
    frame = None if given else _standard_frame(data)
    work = dataclasses.replace(data, X=mapped(frame, data.X)[0], y=standard_y, level=0 * data.level)
    plain, rows = sites.merge(work, tame.weights > 0)

    shape = log_r = None
    if method == "adaptive" and data.metric.has_offsets and data.X.shape[1] > 1:
        frame, shape = learning.learn(frame, plain, data.metric, rows, seed_of(key), callback)
    elif method == "vsm" and frame is not None:
        lowe = dataclasses.replace(work, y=data.y, level=data.level)
        (log_weights, log_r), _ = training.fit_rows(lowe, None, STABILIZER, key, callback=callback)
        frame = dataclasses.replace(frame, stretch=jnp.exp(log_weights))
    points = plain.points if frame is None else frame.learned(plain.points)
    geometry = geometry_of(plain._replace(points=points), data.metric)
    asked = ask(geometry, points[rows.probes.site], work.X, rows.probes, shape is not None)

    fitted: adaptive.Adaptive | papers.Method
    if method == "adaptive":
        shares = y_centre + data.level if classes else None
        fitted, guess = adaptive.fit(
            geometry, rows, asked, plain.points, shape, shares, data.groups
        )
    else:
        work = dataclasses.replace(work, X=asked.points)
        fitted, labels = papers.fit(method, work, log_r), leaving.tuning_labels(work)
        guess = fitted.guess(work.X, LeftOut(labels, labels.T))

    bars = errors.fit(rows, asked, guess, data.groups)
    offset = y_centre + data.level
    metric = data.metric if frame is None else frame.metric()
    model = Model(
        metric=data.checked(metric),
        importance=data.checked(_importance(data, metric)),
        ends=ends,
        frame=frame,
        geometry=geometry,
        method=fitted,
        errors=bars,
        y_centre=y_centre,
        y_scale=y_scale,
        row_weight=plain.weights.sum() / data.size,
        reach=_reach(asked, rows),
        calibration=errors.calibration(
            guess.mean + offset, standard_y + offset, rows.precision * rows.evidence
        )
        if classes
        else None,
    )
    found = y_scale * jnp.stack([standard_y - guess.mean, bars.size(asked, guess)])
    residuals, sizes = jnp.zeros_like(found).at[:, order].set(found)
    return model, residuals, sizes


def _standard_frame(data: Data) -> Frame:
    return Frame(data.average(data.X), ratio(1, data.spread(data.X)), jnp.ones(data.X.shape[1]))


def _importance(data: Data, metric: Metric) -> Array | None:
    """How far one standard deviation of each column moves a point, as shares of 1."""
    if not isinstance(metric, Embedded):
        return None
    spread = data.spread(data.X)
    moves = metric.embed(jnp.diag(spread))
    lengths = root((ratio(moves, jnp.abs(moves).max()) ** 2).sum(1))
    return ratio(lengths, lengths.sum())


def _reach(asked: adaptive.Asked, rows: sites.Rows) -> Array:
    """Three times the distance within which all but one row in a hundred have another point."""
    gaps = jnp.where(asked.distances > 0, asked.distances, jnp.inf).min(1)[:4096]
    known = (rows.evidence[:4096] > 0) & (gaps < jnp.inf)
    return 3 * jnp.nan_to_num(
        jnp.nanquantile(jnp.where(known, gaps, jnp.nan), 0.99, method="lower")
    )
