"""`predict` and its companions, as users call them: the steps on the host."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jkr import _devices, _inputs, _padding, _precision
from jkr._arrays import is_traced, require, scalar, xp
from jkr._engine.batching import in_turn
from jkr._jax import compiled, compiled_keeping, on_cpu, own_settings
from jkr.auto import columns
from jkr.auto import model as models
from jkr.auto.errors import Errors
from jkr.auto.model import Model, Prediction
from jkr.status import Status

_CHUNKS = (1, 32, 512)  # plain calls predict this many at a time, so new sizes compile nothing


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
    if _checked(model).labels is not None:
        raise TypeError("model is a classifier; predict gives its probabilities")
    level = scalar(level, "level")
    require(level < 1, level, "level", "must be below 1, as in 0.9")
    _precision.refuse_if_y_is_lost(model.y_coarseness)
    (mean, *_), size = _predict(model, queries, mesh)
    multiple = _multiple(model.errors, level, model.y_coarseness)
    library = xp(mean, multiple)  # NumPy, if it can, since JAX would compile for each new shape
    mean, size, multiple = map(library.asarray, (mean, size, multiple))
    multiple = model.ends.outputs(multiple)
    half_width = multiple * library.where(library.isinf(multiple), 1, size)
    bounds = mean - half_width, mean + half_width
    return bounds if is_traced(*bounds) else jax.device_put(bounds)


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
    _precision.refuse_if_y_is_lost(_checked(model).y_coarseness)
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
    if _checked(model).importance is None:
        raise TypeError("model has a metric with no column weights; fit it with metric=None")
    return jnp.asarray(model.importance)


def _checked(model: Model) -> Model:
    if not isinstance(model, Model):
        raise TypeError(
            f"model must come from jkr.fit or jkr.fit_classifier; got {type(model).__name__}"
        )
    return model


def _predict(
    model: Model, queries: Any, mesh: Mesh | None, one_by_one: bool = False
) -> tuple[Prediction, Array]:
    asked, doubts = _read(_checked(model), queries)
    (m, *_), mesh = asked.points.shape, _devices.checked(mesh)
    if is_traced(asked.points, model.y_centre):
        return asked.restored(_predict_points(model, asked.points, doubts, mesh=mesh))
    size = 1 if one_by_one and m <= _CHUNKS[1] else _chunk(model, m, mesh)
    if m == 0:
        asked, doubts = asked._replace(points=np.asarray(model.ends.X)[:1]), np.zeros(1, np.int32)
    points, doubts = (_padding.grown(a, len(a) + -len(a) % size) for a in (asked.points, doubts))
    parts = [
        _predict_points(model, points[i : i + size], doubts[i : i + size], mesh=mesh)
        for i in range(0, len(points), size)
    ]
    return asked._replace(points=points).restored(*parts)


def _chunk(model: Model, m: int, mesh: Mesh | None) -> int:
    large = len(model.geometry.sites.points) > 2**15 or not on_cpu()  # an index or a GPU to fill
    sizes, devices = (*_CHUNKS, 4096) if large else _CHUNKS, 1 if mesh is None else mesh.size
    return devices * max(size for size in sizes if size == 1 or size * devices <= 2 * m)


@own_settings()
def _read(model: Model, queries: Any) -> tuple[_padding.Batch, np.ndarray]:
    """Flat queries in the model's columns, and the bits of `Status` that reading them suggests."""
    schema = model.schema
    assert schema is not None
    array, unseen = columns.read_queries(queries, schema)
    batch = _inputs.batch_shape(array.shape, schema.point, "n")
    m, rounded = math.prod(batch), not _inputs.is_exact(array)
    array = array.reshape(m, *schema.point)
    if schema.varying is not None:
        library, array = xp(array), array.reshape(m, len(schema.owners()))
        finite = library.isfinite(array).all(1, keepdims=True)
        array = library.where(finite, array[:, list(schema.varying)], np.nan)
    doubts = unseen * Status.EXTRAPOLATED.value + rounded * Status.LOW_PRECISION.value
    points = _inputs.queries_for(model.ends, array).points
    return _padding.Batch(points, batch), np.full(m, doubts, np.int32)


def _kind(model: Model, points: Array, _: Any) -> Any:
    sites = model.geometry.sites
    return points.shape, sites.points.shape, sites.y.shape, type(model.method), model.schema


@compiled_keeping(16, _kind)
def _predict_points(
    model: Model, points: Array, doubts: ArrayLike, *, mesh: Mesh | None = None
) -> tuple[Prediction, Array]:
    return in_turn(models.predict)(model, points, doubts)


@compiled
def _multiple(errors: Errors, level: Array, y_coarseness: Array) -> Array:
    return jnp.where((level < 1) & (y_coarseness <= 1), errors.quantile(level), jnp.nan)
