"""`fit`, `predict` and their companions, as users call them."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jkr import _inputs
from jkr._arrays import count, is_traced, missing, numeric, require, scalar, xp
from jkr._data import Data
from jkr._engine.batching import in_turn
from jkr._jax import compiled_keeping
from jkr.auto import columns, fitting
from jkr.auto import model as models
from jkr.auto.model import Model, Prediction
from jkr.metrics import Linear, Metric, MetricLike, Scaled, euclidean
from jkr.status import Status
from jkr.vsm.loop import Callback

METHODS = ("adaptive", "lepski", "vsm", "global")
MOST_COLUMNS = 4096
MOST_VALUES = 2**23  # rows × outputs; each is held for some 80 candidates
_CHUNKS = (1, 32, 512)  # plain calls predict this many at a time, so new sizes compile nothing


def fit(
    X: Any,
    y: ArrayLike,
    *,
    method: str = "adaptive",
    metric: MetricLike | None = None,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    robust: bool = False,
    key: Array | None = None,
    callback: Callback | None = None,
) -> Model:
    """Fits a regression with no settings: learns a metric, then a bandwidth at every query.

    Args:
        X: `(n, *point)` in any units, or a pandas or polars table with numeric, bool, category,
            string and datetime columns.
        y: `(n, *output)`.
        method: "adaptive" (jkr's own), "lepski" (Kpotufe and Garg), "vsm" (Lowe), or "global"
            (one cross-validated bandwidth, at degree 0 or 1).
        metric: used as it is. With None, "adaptive" and "vsm" learn one, and the other two
            standardise the columns.
        weights: `(n,)`, relative. A row of weight 0 is absent, whatever it holds.
        groups: `(n,)` ids of rows whose noise is dependent, such as a subject or `t // block`.
        robust: ignore wild values of y, while keeping true jumps. It takes twice as long.
        key: draws other minibatches. Without it the fit is deterministic.
        callback: called with a `jkr.vsm.Progress` as the metric is learned.

    Example:
        >>> x = np.linspace(0, 1, 400)
        >>> y = (x > 0.5) + np.random.default_rng(0).normal(0, 0.05, 400)
        >>> np.abs(jkr.predict(jkr.fit(x, y), [0.48, 0.52]).mean).round()
        array([0., 1.], dtype=float32)
    """
    return _fit(
        X, y, method, metric, weights, groups, key, callback, robust=bool(robust), classes=False
    )


def fit_classifier(
    X: Any,
    labels: Any,
    *,
    num_classes: int | None = None,
    method: str = "adaptive",
    metric: MetricLike | None = None,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    key: Array | None = None,
    callback: Callback | None = None,
) -> Model:
    """`fit` for `(n,)` labels of any type. `predict` then gives calibrated probabilities.

    Their columns follow `model.classes`. Under `jit`, pass integer codes and `num_classes`.

    Example:
        >>> x = np.arange(40.0)
        >>> model = jkr.fit_classifier(x, np.where(x < 20, "low", "high"))
        >>> jkr.predict_labels(model, [3, 33]).tolist()
        ['low', 'high']
    """
    one_hot, classes = _one_hot(labels, num_classes, weights)
    model = _fit(
        X, one_hot, method, metric, weights, groups, key, callback, robust=False, classes=True
    )
    # Datetimes would come back from `tolist` as integers, which their dtype turns back.
    return dataclasses.replace(model, labels=(tuple(classes.tolist()), classes.dtype.str))


def predict(model: Model, queries: Any) -> Prediction:
    """The prediction at `(*batch, *point)` queries, or at a table with the columns of X.

    It is differentiable in the queries. Beyond the range of a column, the default method holds the
    value at the edge; far from any row, the status has `EXTRAPOLATED`.
    """
    return _predict(model, queries, np.float32(0.5))[0]


def predict_interval(model: Model, queries: Any, *, level: ArrayLike = 0.9) -> tuple[Array, Array]:
    """(lower, upper): a new observation falls between them with probability `level`.

    The width follows the local size of the leave-one-out residuals, and is calibrated on them. It
    is infinite if there are too few rows to reach the level: 0.9 needs nine.
    """
    if _checked(model).labels is not None:
        raise TypeError("model is a classifier; predict gives its probabilities")
    level = scalar(level, "level")
    require(level < 1, level, "level", "must be below 1, as in 0.9")
    return _predict(model, queries, level)[1]


def predict_labels(model: Model, queries: Any) -> np.ndarray:
    """The most probable class of each query, as it was given. Host only; raises on `NON_FINITE`."""
    classes = _checked(model).classes
    if classes is None:
        raise TypeError("model is a regression; use predict, or fit_classifier")
    return classes[np.asarray(predict_or_raise(model, queries).mean).argmax(-1)]


def predict_or_raise(model: Model, queries: Any) -> Prediction:
    """`predict` on the host, for callers who will see no status."""
    prediction = predict(model, queries)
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
    if _checked(model).importance is None:
        raise TypeError("model has a metric with no column weights; fit it with metric=None")
    return jnp.asarray(model.importance)


def _checked(model: Model) -> Model:
    if not isinstance(model, Model):
        raise TypeError(
            f"model must come from jkr.fit or jkr.fit_classifier; got {type(model).__name__}"
        )
    return model


def _fit(
    X: Any,
    y: Any,
    method: str,
    metric: MetricLike | None,
    weights: Any,
    groups: Any,
    key: Array | None,
    callback: Callback | None,
    *,
    robust: bool,
    classes: bool,
) -> Model:
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}; got {method!r}")
    array, schema = columns.read(X, weights)
    if metric is not None and schema.columns is not None and any(c.levels for c in schema.columns):
        raise TypeError("metric needs numeric columns; encode the categories, or pass metric=None")
    data = _inputs.rows(
        array,
        y,
        euclidean if metric is None else metric,
        weights,
        groups,
        "labels" if classes else "y",
    )
    if data.X[0].size > MOST_COLUMNS or data.y.size > MOST_VALUES or data.y.size == 0:
        raise ValueError(
            f"fit takes up to {MOST_COLUMNS:,} columns, and from 1 to {MOST_VALUES:,} rows × outputs "
            f"or classes; got X of {data.X.shape} and y of {data.y.shape}. Project or subsample them"
        )
    if metric is None:
        schema = dataclasses.replace(schema, varying=columns.varying(data.X, data.weights))
    if schema.varying is not None:
        kept = list(schema.varying)
        data = dataclasses.replace(
            data, X=data.X[:, kept], origin=data.origin[kept], point=(len(kept),)
        )
    # One column has nothing to weigh, and keeps the user's units.
    given = metric is not None or data.X.shape[1] == 1
    return _fit_rows(
        _padded(data),
        key,
        schema=schema,
        method=method,
        given=given,
        classes=classes,
        robust=robust,
        callback=callback,
    )


def _padded(data: Data) -> Data:
    """Concrete rows grow to one of a few sizes, at weight 0, so that a new n rarely compiles."""
    if is_traced(*jax.tree.leaves(data)):
        return data
    n = len(data.X)
    step = 63 * 2 ** max(0, (n // 63).bit_length() - 3)
    size = next((size for size in (63, 252, 504, 1008) if n <= size), -(-n // step) * step)

    def pad(rows: Any) -> Any:
        return np.pad(rows, [(0, size - n)] + [(0, 0)] * (rows.ndim - 1))

    X, y, weights, groups = jax.tree.map(pad, (data.X, data.y, data.weights, data.groups))
    return dataclasses.replace(data, X=X, y=y, weights=weights, groups=groups)


@compiled_keeping(8)
def _fit_rows(
    data: Data,
    key: Array | None,
    *,
    schema: columns.Schema,
    method: str,
    given: bool,
    classes: bool,
    robust: bool,
    callback: Callback | None,
) -> Model:
    steps = functools.partial(
        fitting.fit, method=method, given=given, classes=classes, robust=robust, callback=callback
    )
    model = in_turn(steps)(data, key)
    owners = schema.owners()
    kept = np.arange(len(owners)) if schema.varying is None else np.array(schema.varying)
    importance = model.importance
    if importance is not None:
        importance = jax.ops.segment_sum(importance, owners[kept], owners[-1] + 1)
    metric = model.metric if schema.varying is None else _widened(model.metric, kept, len(owners))
    return dataclasses.replace(model, metric=metric, importance=importance, schema=schema)


def _widened(metric: Metric, kept: np.ndarray, d: int) -> Metric:
    """The metric with the constant columns put back, at weight 0."""
    if isinstance(metric, Linear):
        return Linear(jnp.zeros((len(metric.A), d)).at[:, kept].set(metric.A))
    return Scaled(jnp.zeros(d).at[kept].set(metric.w if isinstance(metric, Scaled) else 1))


def _one_hot(labels: Any, num_classes: int | None, weights: Any) -> tuple[Any, np.ndarray]:
    if num_classes is None and is_traced(labels):
        raise TypeError("under jit, labels must be integer codes, and num_classes must be given")
    values = labels if is_traced(labels) else np.asarray(labels)
    if values.shape[1:] not in ((), (1,)) or values.ndim == 0:
        raise ValueError(f"labels must have shape (n,); got {values.shape}")
    values = values.ravel()
    known = weights is not None and not is_traced(weights) and np.size(weights) == len(values)
    absent = np.ravel(weights) == 0 if known else np.zeros(len(values), bool)
    if num_classes is not None:
        classes = np.arange(count(num_classes, "num_classes"))
        one_hot = numeric(values, "labels")[:, None] == classes
        if not is_traced(weights):
            require(
                one_hot.any(1) | absent,
                values,
                "labels",
                f"must be codes from 0 to {num_classes - 1}",
            )
        return xp(one_hot).where(one_hot.any(1, keepdims=True), one_hot, np.nan), classes
    require(~missing(values) | absent, values, "labels", "must have no missing value")
    classes, codes = np.unique(values[~absent], return_inverse=True)
    if len(values) * len(classes) > MOST_VALUES or (
        values.dtype.kind == "f" and len(classes) > max(20, len(values) / 2)
    ):
        raise ValueError(
            f"labels have {len(classes):,} classes in {len(values):,} rows; the limit is "
            f"{MOST_VALUES:,} rows × classes. If they are measurements, use jkr.fit"
        )
    one_hot = np.zeros((len(values), len(classes)), np.float32)
    one_hot[np.flatnonzero(~absent), codes] = 1
    return one_hot, classes


def _predict(model: Model, queries: Any, level: Any) -> tuple[Prediction, tuple[Array, Array]]:
    schema = _checked(model).schema
    assert schema is not None
    array, unseen = columns.read_queries(queries, schema)
    batch = _inputs.batch_shape(array.shape, schema.point, "n")
    array = array.reshape(math.prod(batch), *schema.point)
    finite = True
    if schema.varying is not None:
        array = array.reshape(len(array), len(schema.owners()))
        finite, array = (
            xp(array).isfinite(array).all(1, keepdims=True),
            array[:, list(schema.varying)],
        )
        array = xp(array).where(finite, array, np.nan)
    points = _inputs.queries_for(model.ends, array).points
    flagged = np.broadcast_to(unseen, len(points))

    if is_traced(points, level, *jax.tree.leaves(model)):
        results = _predict_points(model, points, flagged, level)
    else:
        size = max(size for size in _CHUNKS if size <= max(2 * len(points), 1))
        index = (
            np.arange(-(-max(len(points), 1) // size) * size)
            .reshape(-1, size)
            .clip(max=len(points) - 1)
        )
        if len(points) == 0:
            points, flagged = np.asarray(model.ends.X)[:1], np.zeros(1, bool)
        parts = [_predict_points(model, points[each], flagged[each], level) for each in index]
        results = jax.tree.map(
            lambda *fields: xp(*fields).concatenate(fields)[: math.prod(batch)], *parts
        )
    return jax.device_put(
        jax.tree.map(lambda field: field.reshape(batch + field.shape[1:]), results)
    )


@compiled_keeping(16)
def _predict_points(
    model: Model, points: Array, unseen: Array, level: Array
) -> tuple[Prediction, tuple[Array, Array]]:
    prediction, size = in_turn(models.predict)(model, points)
    multiple = model.ends.outputs(jnp.where(level < 1, model.errors.quantile(level), jnp.nan))
    half_width = jnp.where(jnp.isinf(multiple), multiple, multiple * size)
    status = jnp.where(
        unseen & (prediction.status != Status.NON_FINITE.value),
        prediction.status | Status.EXTRAPOLATED.value,
        prediction.status,
    )
    return prediction._replace(status=status), (
        prediction.mean - half_width,
        prediction.mean + half_width,
    )
