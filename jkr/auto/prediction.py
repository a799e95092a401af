"""`predict` and its companions, as users call them."""

import functools
import math
import operator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jkr._boundary import calling, inputs, precision, tables
from jkr._core import devices
from jkr._core.arrays import require, scalar, to_float
from jkr._core.compiling import own_settings
from jkr._core.numerics import is_traced, namespace, segment_sum
from jkr._engine import tree
from jkr._engine.backend import to_numpy
from jkr.auto import pipeline
from jkr.auto.model import Model, Prediction
from jkr.auto.pipeline import Asked
from jkr.status import Status

_ONE_BY_ONE = 32


def predict(model: Model, queries: Any, *, mesh: Mesh | None = None) -> Prediction:
    """The prediction at `(*batch, *point)` queries, or at a table with the columns of X.

    It is differentiable in the queries. Beyond the range of a column, the default method holds the
    value at the edge; far from any row, the status has `EXTRAPOLATED`. `mesh` splits the
    queries among its devices.
    """
    return _predict(model, queries, mesh)[0]


@own_settings()
def predict_interval(
    model: Model, queries: Any, *, level: ArrayLike = 0.9, mesh: Mesh | None = None
) -> tuple[Array, Array]:
    """(lower, upper): a new observation falls between them with probability `level`.

    The width follows the local size of the leave-one-out residuals, and is calibrated on them. It
    is infinite if there are too few rows to reach the level: 0.9 needs nine.
    """
    if _checked(model).classes is not None:
        raise TypeError("model is a classifier; predict gives its probabilities")
    level = scalar(level, "level")
    require(level < 1, level, "level", "must be below 1, as in 0.9")
    coarseness, bars = to_numpy((model.fitted.target.coarseness, model.fitted.uncertainty))
    precision.refuse_if_y_is_lost(coarseness)
    (mean, *_), scale = to_numpy(_predict(model, queries, mesh))
    xp = namespace(mean, level)
    multiple = xp.where((level < 1) & (coarseness <= 1), bars.quantile(level), np.nan)
    multiple = multiple.reshape(model.description.output)
    half_width = multiple * xp.where(xp.isinf(multiple), 1, scale)
    return calling.on_device((mean - half_width, mean + half_width))


def predict_labels(model: Model, queries: Any) -> np.ndarray:
    """The most probable class of each query, as it was given. Host only; raises on `NON_FINITE`."""
    classes = _checked(model).classes
    if classes is None:
        raise TypeError("model is a regression; use predict, or fit_classifier")
    return classes[np.asarray(predict_or_raise(model, queries).mean).argmax(-1)]


def predict_or_raise(model: Model, queries: Any) -> Prediction:
    """`predict` on the host, for callers who will see no status.

    A few queries are taken one by one, so that each gets the same bits as it would alone.
    """
    precision.refuse_if_y_is_lost(_checked(model).fitted.target.coarseness)
    prediction = _predict(model, queries, None, one_by_one=True)[0]
    if is_traced(prediction.mean):
        raise TypeError("predict_labels is host only; under jit, take the argmax of predict's mean")
    finite = np.asarray(prediction.status) & Status.NON_FINITE.value == 0
    message = "and the data must be finite, with no NaN or infinity"
    require(finite, np.full(finite.shape, "NON_FINITE"), "queries", message)
    return prediction


def feature_importance(model: Model) -> Array:
    """`(d,)` shares of 1: how far a standard deviation of each column moves a point in the metric.

    The indicators of a categorical column are summed. Columns that say the same share the credit.
    """
    shares, schema = _checked(model).fitted.importance, model.description.schema
    if shares is None:
        raise TypeError("model has a metric with no column weights; fit it with metric=None")
    if schema.columns is None and schema.varying is None:
        return shares
    shares, owners = schema.with_constant_columns(to_numpy(shares)), schema.owners()
    return calling.on_device(segment_sum(shares, owners, owners[-1] + 1))


def _checked(model: Model) -> Model:
    if not isinstance(model, Model):
        raise TypeError(
            f"model must come from jkr.fit or jkr.fit_classifier; got {type(model).__name__}"
        )
    return model


def _predict(
    model: Model, queries: Any, mesh: Mesh | None, one_by_one: bool = False
) -> tuple[Prediction, Array]:
    asked, batch = _read(_checked(model), queries)
    m, mesh, output = len(asked.points), devices.checked(mesh), model.description.output
    if m == 0:
        point = to_numpy(model.fitted.ends.X)[:1]
        asked = Asked(point, np.zeros(1, bool), np.zeros_like(point))
    if m == 1 and mesh is None:
        return calling.run_fused(_predict_shaped, (model.fitted, asked), batch=batch, output=output)
    if one_by_one and 1 < m <= _ONE_BY_ONE:
        each = (jax.tree.map(operator.itemgetter(slice(i, i + 1)), asked) for i in range(m))
        run = functools.partial(calling.run_fused, _predict_shaped, batch=(1,), output=output)
        parts = to_numpy([run((model.fitted, one)) for one in each])
        return jax.tree.map(lambda *a: np.reshape(a, batch + a[0].shape[1:]), *parts)
    with tree.kept_with(model):
        arrays = model.fitted, asked
        results = calling.run(_predict_shaped, arrays, mesh=mesh, batch=batch, output=output)
    return calling.on_device(results)


def _predict_shaped(
    fitted: Any, asked: Asked, *, batch: tuple[int, ...], output: tuple[int, ...]
) -> tuple[Prediction, Array]:
    def shaped(field: Array) -> Array:
        return field[: math.prod(batch)].reshape(batch + output * (field.ndim - 1))

    return jax.tree.map(shaped, pipeline.predict(fitted, asked))


def _read(model: Model, queries: Any) -> tuple[Asked, tuple[int, ...]]:
    """Flat queries in the model's columns, and their batch shape."""
    schema, ends = model.description.schema, model.fitted.ends
    array, unseen = tables.read_queries(queries, schema)
    batch = inputs.batch_shape(array.shape, schema.point, "n")
    m, rounded = math.prod(batch), not inputs.is_exact(array)
    array = array.reshape(m, math.prod(schema.point))
    if schema.varying is not None:
        xp = namespace(array)
        finite = xp.isfinite(array).all(1, keepdims=True)
        array = xp.where(finite, array[:, list(schema.varying)], np.nan)
    points = inputs.about_the_origin(ends, array.reshape(m, *ends.X.shape[1:]))
    origin = np.zeros((), points.dtype)
    if rounded and ends.metric.shift_invariant:
        origin = to_numpy(ends.origin)[0] + to_float(np.asarray(schema.origins()))
    rounded_at = namespace(origin).broadcast_to(origin, points.shape)
    return Asked(points, np.full(m, unseen), rounded_at), batch
