"""`fit` and `fit_classifier`, as users call them."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jkr._boundary import calling, padding
from jkr._boundary.labels import encode
from jkr._boundary.placing import where_the_data_lie
from jkr._boundary.tables import Schema
from jkr._core import devices
from jkr._core.arrays import scalar
from jkr._core.compiling import own_settings, refuse_gradients
from jkr._core.times import in_seconds
from jkr._engine.data import Data
from jkr._engine.stages import to_numpy
from jkr.auto import outputs, pipeline, reading
from jkr.auto.model import Description, Model, Options, Settings
from jkr.metrics import Linear, Metric, MetricLike, Scaled, as_metric, euclidean
from jkr.vsm.step import Callback, seed_of

METHODS = ("adaptive", "lepski", "vsm", "global")
_SIZES = (63, 252, 504, 630, 756, 1008, 1512)  # of the padded rows; 64 would add a level


@where_the_data_lie
def fit(
    X: Any,
    y: ArrayLike,
    *,
    method: str = "adaptive",
    metric: MetricLike | None = None,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    robust: bool = False,
    min_bandwidth: Any = None,
    progress: bool = False,
    key: Array | None = None,
    callback: Callback | None = None,
    mesh: Mesh | None = None,
) -> Model:
    """Fits a regression with no settings: learns a metric, then a bandwidth at every query.

    Args:
        X: `(n, *point)` in any units, or a pandas, polars or pyarrow table with numeric, bool,
            category, string and time columns. A gap is a value of its own.
        y: `(n, *output)`. A row with no y, or with no X at all, is absent.
        method: "adaptive" (jkr's own), "lepski" (Kpotufe and Garg), "vsm" (Lowe), or "global"
            (one cross-validated bandwidth, at degree 0 or 1).
        metric: used as it is. With None, "adaptive" and "vsm" learn one, and the other two
            standardise the columns.
        weights: `(n,)`, relative. A row of weight 0 is absent, whatever it holds.
        groups: `(n,)` ids of rows whose noise is dependent, such as a subject or `t // block`.
            Without them, noise that is correlated along a single column is found and allowed for.
        robust: ignore wild values of y, while keeping true jumps. It takes twice as long.
        min_bandwidth: nothing narrower is used, which gives the trend under a season. It is in the
            units of `Prediction.bandwidth`, and may be a duration if X is a column of times.
        progress: show a bar for each long stage. It needs a plain call, with no `mesh`.
        key: draws other minibatches. Without it the fit is deterministic.
        callback: called with a `jkr.vsm.Progress` as the metric is learned.
        mesh: a `jax.sharding.Mesh`, among whose devices the left-out rows are split.

    Example:
        >>> x = np.linspace(0, 1, 400)
        >>> y = (x > 0.5) + np.random.default_rng(0).normal(0, 0.05, 400)
        >>> np.abs(jkr.predict(jkr.fit(x, y), [0.48, 0.52]).mean).round()
        array([0., 1.], dtype=float32)
    """
    options = Options(method, False, bool(robust), metric is not None)
    data, description = _read(X, y, metric, weights, groups, options)
    settings = _settings(key, min_bandwidth, method, data)
    return fit_rows(data, settings, description, progress=progress, callback=callback, mesh=mesh)


@where_the_data_lie
def fit_classifier(
    X: Any,
    labels: Any,
    *,
    num_classes: int | None = None,
    method: str = "adaptive",
    metric: MetricLike | None = None,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    min_bandwidth: Any = None,
    progress: bool = False,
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
    options = Options(method, True, False, metric is not None)
    data, description = _read(X, one_hot, metric, weights, groups, options)
    # Datetimes would come back from `tolist` as integers, which their dtype turns back.
    description = description._replace(labels=(tuple(classes.tolist()), classes.dtype.str))
    settings = _settings(key, min_bandwidth, method, data)
    return fit_rows(data, settings, description, progress=progress, callback=callback, mesh=mesh)


def _settings(key: Array | None, min_bandwidth: Any, method: str, data: Data) -> Settings:
    if min_bandwidth is not None and method == "vsm":
        raise ValueError("min_bandwidth needs a method other than 'vsm', whose kernel has ten rows")
    least = (
        0 if min_bandwidth is None else in_seconds(min_bandwidth, "min_bandwidth", data.has_times)
    )
    return Settings(seed_of(key), scalar(least, "min_bandwidth", or_zero=True))


def _read(
    X: Any, y: Any, metric: MetricLike | None, weights: Any, groups: Any, options: Options
) -> tuple[Data, Description]:
    if options.method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}; got {options.method!r}")
    metric = euclidean if metric is None else as_metric(metric)
    data, schema = reading.rows(X, y, metric, weights, groups, options)
    return data, Description(options, schema, data.output, None)


def fit_rows(
    data: Data,
    settings: Settings,
    description: Description,
    *,
    progress: bool = False,
    callback: Callback | None = None,
    mesh: Mesh | None = None,
) -> Model:
    """`fit` from checked rows, which is how `load` fits again."""
    options, schema = description[:2]
    stand_ins = reading.stand_ins(data) if schema.answers_gaps else None
    data, settings = refuse_gradients((data, settings), "fit", "kernel_estimate or vsm.loss")
    data = dataclasses.replace(data, point=(), output=(), has_times=False)  # no stage's concern
    fitted = calling.run(
        pipeline.fit,
        (padding.rows(data, _SIZES, 4), reading.layout(schema), settings),
        mesh=devices.checked(mesh),
        progress=progress,
        size=len(data.X),
        options=options,
        callback=callback,
    )
    # JAX may use a NumPy array in place, and this one may be the user's own.
    data = jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, data)
    with own_settings():
        metrics = to_numpy([each.metric for each in fitted])
        metric = metrics[0] if options.given_metric else outputs.joint_metric(metrics)
        metric = _on_encoded_columns(metric, schema)
    return Model(*calling.on_device((metric, fitted, stand_ins, data, settings)), description)


def _on_encoded_columns(metric: Metric, schema: Schema) -> Metric:
    """Constant columns are put back at weight 0. The indicators of gaps are no columns of X."""
    if schema.varying is None and not schema.gapped:
        return metric
    if isinstance(metric, Linear):
        return Linear(reading.with_constant_columns(metric.A, schema)[..., : schema.width])
    w = metric.w if isinstance(metric, Scaled) else np.ones(1)
    return Scaled(reading.with_constant_columns(w, schema)[..., : schema.width])
