"""`predict` and its companions, as users call them: the steps on the host."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jkr import _devices, _inputs
from jkr._arrays import is_traced, require, scalar, xp
from jkr._engine.batching import in_turn
from jkr._jax import compiled_keeping, finite_rows, on_cpu
from jkr.auto import columns
from jkr.auto import model as models
from jkr.auto.model import Model, Prediction
from jkr.status import Status, flags

_CHUNKS = (1, 32, 512)  # plain calls predict this many at a time, so new sizes compile nothing


def predict(model: Model, queries: Any, *, mesh: Mesh | None = None) -> Prediction:
    """The prediction at `(*batch, *point)` queries, or at a table with the columns of X.

    It is differentiable in the queries. Beyond the range of a column, the default method holds the
    value at the edge; far from any row, the status has `EXTRAPOLATED`. `mesh` splits the
    queries among its devices.
    """
    return _predict(model, queries, np.float32(0.5), mesh)[0]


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
    return _predict(model, queries, level, mesh)[1]


def predict_labels(model: Model, queries: Any) -> np.ndarray:
    """The most probable class of each query, as it was given. Host only; raises on `NON_FINITE`."""
    classes = _checked(model).classes
    if classes is None:
        raise TypeError("model is a regression; use predict, or fit_classifier")
    return classes[np.asarray(predict_or_raise(model, queries).mean).argmax(-1)]


def predict_or_raise(model: Model, queries: Any) -> Prediction:
    """`predict` on the host, for callers who will see no status.

    Small batches all take one program, so a query gets the same bits alone as among a few others.
    """
    prediction = _predict(model, queries, np.float32(0.5), None, _CHUNKS[1:])[0]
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
    model: Model, queries: Any, level: Any, mesh: Mesh | None, chunks: tuple[int, ...] = _CHUNKS
) -> tuple[Prediction, tuple[Array, Array]]:
    schema = _checked(model).schema
    assert schema is not None
    mesh = _devices.checked(mesh)
    array, unseen = columns.read_queries(queries, schema)
    batch, rounded = (
        _inputs.batch_shape(array.shape, schema.point, "n"),
        not _inputs.is_exact(array),
    )
    m = math.prod(batch)
    array = array.reshape(m, *schema.point)
    if schema.varying is not None:
        library, array = xp(array), array.reshape(m, len(schema.owners()))
        finite = library.isfinite(array).all(1, keepdims=True)
        array = library.where(finite, array[:, list(schema.varying)], np.nan)
    points: Any = _inputs.queries_for(model.ends, array).points
    unseen = np.broadcast_to(unseen, m)

    if is_traced(points, level, *jax.tree.leaves(model)):
        results = _predict_points(model, points, unseen, rounded, level, mesh=mesh)
    else:
        if m == 0:
            points, unseen = np.asarray(model.ends.X)[:1], np.zeros(1, bool)
        if len(model.geometry.sites.points) > 2**15 or not on_cpu():  # an index or a GPU to fill
            chunks = (*chunks, 4096)
        devices = 1 if mesh is None else mesh.size
        size = devices * max([chunks[0], *(size for size in chunks if size * devices <= 2 * m)])
        pieces = (
            np.minimum(start + np.arange(size), len(points) - 1)
            for start in range(0, len(points), size)
        )
        parts = [
            _predict_points(model, points[each], unseen[each], rounded, level, mesh=mesh)
            for each in pieces
        ]
        results = jax.tree.map(lambda *fields: xp(*fields).concatenate(fields)[:m], *parts)
    return jax.device_put(
        jax.tree.map(lambda field: field.reshape(batch + field.shape[1:]), results)
    )


@compiled_keeping(16)
def _predict_points(
    model: Model,
    points: Array,
    unseen: ArrayLike,
    rounded: ArrayLike,
    level: Array,
    *,
    mesh: Mesh | None = None,
) -> tuple[Prediction, tuple[Array, Array]]:
    prediction, size = in_turn(models.predict)(model, points, rounded)
    multiple = model.ends.outputs(jnp.where(level < 1, model.errors.quantile(level), jnp.nan))
    half_width = jnp.where(jnp.isinf(multiple), multiple, multiple * size)
    status = prediction.status | flags(EXTRAPOLATED=finite_rows(prediction.mean) & unseen)
    return prediction._replace(status=status), (
        prediction.mean - half_width,
        prediction.mean + half_width,
    )
