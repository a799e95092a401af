"""`fit` and `fit_classifier`, as users call them: the steps on the host."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jkr import _devices, _inputs, _padding
from jkr._data import Data
from jkr._engine.batching import in_turn
from jkr._jax import compiled_keeping, refuse_gradients
from jkr.auto import columns, fitting
from jkr.auto.fitting import Options
from jkr.auto.labels import MOST_VALUES, encode
from jkr.auto.model import Model
from jkr.metrics import Linear, Metric, MetricLike, Scaled, as_metric, euclidean
from jkr.vsm.loop import Callback

METHODS = ("adaptive", "lepski", "vsm", "global")
MOST_COLUMNS = 4096
_SIZES = (63, 252, 504, 1008, 1512)  # few, since each compiles for seconds; 64 would add a level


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
    mesh: Mesh | None = None,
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
        mesh: a `jax.sharding.Mesh`, among whose devices the left-out rows are split.

    Example:
        >>> x = np.linspace(0, 1, 400)
        >>> y = (x > 0.5) + np.random.default_rng(0).normal(0, 0.05, 400)
        >>> np.abs(jkr.predict(jkr.fit(x, y), [0.48, 0.52]).mean).round()
        array([0., 1.], dtype=float32)
    """
    options = Options(method, False, bool(robust), callback)
    return _fit(X, y, metric, weights, groups, key, mesh, options)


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
    mesh: Mesh | None = None,
) -> Model:
    """`fit` for `(n,)` labels of any type. `predict` then gives calibrated probabilities.

    Their columns follow `model.classes`. Under `jit`, pass integer codes and `num_classes`.

    Example:
        >>> x = np.arange(40.0)
        >>> model = jkr.fit_classifier(x, np.where(x < 20, "low", "high"))
        >>> jkr.predict_labels(model, [3, 33]).tolist()
        ['low', 'high']
    """
    one_hot, classes = encode(labels, num_classes, weights)
    options = Options(method, True, False, callback)
    model = _fit(X, one_hot, metric, weights, groups, key, mesh, options)
    # Datetimes would come back from `tolist` as integers, which their dtype turns back.
    return dataclasses.replace(model, labels=(tuple(classes.tolist()), classes.dtype.str))


def _fit(
    X: Any,
    y: Any,
    metric: MetricLike | None,
    weights: Any,
    groups: Any,
    key: Array | None,
    mesh: Mesh | None,
    options: Options,
) -> Model:
    if options.method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}; got {options.method!r}")
    array, schema = columns.read(X, weights, metric is None or as_metric(metric).shift_invariant)
    if metric is not None and schema.columns is not None and any(c.levels for c in schema.columns):
        raise TypeError("metric needs numeric columns; encode the categories, or pass metric=None")
    data = _inputs.rows(
        array,
        y,
        euclidean if metric is None else metric,
        weights,
        groups,
        "labels" if options.classes else "y",
    )
    if data.X[0].size > MOST_COLUMNS or data.y.size > MOST_VALUES or data.y.size == 0:
        raise ValueError(
            f"fit takes up to {MOST_COLUMNS:,} columns, and 1 to {MOST_VALUES:,} rows × outputs; "
            f"got X of {data.X.shape} and y of {data.y.shape}. Project or subsample them"
        )
    if metric is None:
        schema = dataclasses.replace(schema, varying=columns.varying(data.X, data.weights))
    if schema.varying is not None:
        kept = list(schema.varying)
        data = dataclasses.replace(
            data, X=data.X[:, kept], origin=data.origin[:, kept], point=(len(kept),)
        )
    options = options._replace(given=metric is not None)
    return _fit_rows(
        _padding.rows(data, _SIZES, 4),
        key,
        schema=schema,
        options=options,
        mesh=_devices.checked(mesh),
    )


@compiled_keeping(8, lambda data, _: (data.X.shape, data.y.shape, jax.tree.structure(data)))
def _fit_rows(
    data: Data,
    key: Array | None,
    *,
    schema: columns.Schema,
    options: Options,
    mesh: Mesh | None = None,
) -> Model:
    data = refuse_gradients(data, "fit", "kernel_estimate or vsm.loss")
    model = in_turn(functools.partial(fitting.fit, options))(data, key)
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
