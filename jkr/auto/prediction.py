"""`predict` and its companions, as users call them."""

import math
import operator
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jkr._boundary import calling, inputs, precision
from jkr._boundary.padding import Batch, grown
from jkr._boundary.placing import where_the_data_lie
from jkr._core import devices
from jkr._core.arrays import positive, require, scalar, to_float
from jkr._core.compiling import own_settings
from jkr._core.numerics import is_traced, namespace
from jkr._engine import tree
from jkr._engine.segments import segment_sum
from jkr._engine.stages import to_numpy
from jkr.auto import forecast, outputs, reading
from jkr.auto.forecast import Asked
from jkr.auto.model import Fitted, Model, Prediction, Slope
from jkr.status import Status

_ONE_BY_ONE = 32
_MOST_SLOPES = 4096  # columns. A stencil holds five times their square


@where_the_data_lie
def predict(model: Model, queries: Any, *, mesh: Mesh | None = None) -> Prediction:
    """The prediction at `(*batch, *point)` queries, or at a table with the columns of X.

    It is differentiable in the queries. Past the edge of a column, the default method continues the
    trend with a growing `stderr`; where that cannot be trusted, the status has `EXTRAPOLATED`.
    `mesh` splits the queries among its devices.
    """
    return _run(_predictions, model, *reading.queries(_checked(model), queries), mesh=mesh)


@where_the_data_lie
def predict_quantiles(
    model: Model,
    queries: Any,
    levels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    mesh: Mesh | None = None,
) -> Array:
    """`(*batch, L, *output)` quantiles of a new observation, at `(L,)` levels between 0 and 1.

    They follow the local spread and skew of the leave-one-out residuals, never cross, and keep the
    bounds of y. A level under 1/(2n + 2) from either end is more than
    n rows can reach, and gives the bound of y, or an infinity.

    Args:
        model: from `jkr.fit`.
        queries: as in `predict`.
        levels: in any order. One number gives no axis L.
        weights: the new rows' own, a scalar or of shape `batch`, on the scale of the training
            weights. As far as those proved to be inverse variances, they set each row's spread.
        mesh: as in `predict`.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> model = jkr.fit(rng.uniform(size=2000), rng.exponential(size=2000))
        >>> jkr.predict_quantiles(model, 0.5, [0.1, 0.6, 0.87]).round()
        Array([0., 1., 2.], dtype=float32)
    """
    if _checked(model).classes is not None:
        raise TypeError("model is a classifier; predict gives its probabilities")
    levels = positive(levels, "levels")
    if levels.ndim > 1 or levels.size == 0:
        raise ValueError(f"levels must have shape (L,), with L at least 1; got {levels.shape}")
    require(levels < 1, levels, "levels", "must be below 1, as in 0.95")
    _refuse_if_y_is_lost(model)
    asked, batch = reading.queries(model, queries)
    if weights is not None:
        weights = _relative_weights(model, weights, batch)
    return _run(_quantiles, model, asked, batch, levels, per_query=(weights,), mesh=mesh)


@where_the_data_lie
def predict_interval(
    model: Model,
    queries: Any,
    *,
    level: ArrayLike = 0.9,
    weights: ArrayLike | None = None,
    mesh: Mesh | None = None,
) -> tuple[Array, Array]:
    """(lower, upper): a new observation falls between them with probability `level`.

    They are `predict_quantiles` at (1 ∓ level)/2, so each tail holds its share. They are infinite
    if there are too few rows to reach the level: 0.9 needs nine.
    """
    level = scalar(level, "level")
    require(level < 1, level, "level", "must be below 1, as in 0.9")
    levels = namespace(level).stack([1 - level, 1 + level]) / 2
    both = predict_quantiles(model, queries, levels, weights=weights, mesh=mesh)
    axis, both = both.ndim - 1 - len(model.description.output), to_numpy(both)
    return calling.on_device(tuple(namespace(both).moveaxis(both, axis, 0)))


@where_the_data_lie
def predict_slope(model: Model, queries: Any, *, mesh: Mesh | None = None) -> Slope:
    """The gradient of the regression function, with its standard error.

    It is smoothed over the local bandwidth, which `jax.grad` of `predict` is not. Each query costs
    65 predictions on a curve, and 5 for each column of a table. A category gives a slope for each
    of its levels' indicators.

    Example:
        >>> x = np.linspace(0, 3, 300)
        >>> y = x**2 + np.random.default_rng(0).normal(0, 0.1, 300)
        >>> jkr.predict_slope(jkr.fit(x, y), [1.0, 2.0]).mean.round()
        Array([2., 4.], dtype=float32)
    """
    if not _checked(model).metric.has_offsets:
        raise TypeError("model has a metric with no offsets, and so no slope")
    if model.rows.X.shape[1] > _MOST_SLOPES:
        raise ValueError(
            f"predict_slope takes up to {_MOST_SLOPES:,} columns; use jax.grad of predict"
        )
    (asked, batch), schema = reading.queries(model, queries), model.description.schema
    found = to_numpy(_run(_slopes, model, asked, batch, mesh=mesh, fuses=False))

    def in_all_columns(field: Array) -> Array:
        xp = namespace(field)
        field = reading.with_constant_columns(xp.moveaxis(field, len(batch), -1), schema)
        field = xp.moveaxis(field[..., : schema.width], -1, len(batch))
        return field.reshape(batch + schema.point + model.description.output)

    with own_settings():
        mean, stderr = map(in_all_columns, found[:2])
    return calling.on_device(Slope(mean, stderr, found.status))


@where_the_data_lie
def loo_predict(model: Model, *, mesh: Mesh | None = None) -> Prediction:
    """A `Prediction` at each row of X, made without that row, its copies or its group.

    The metric and the prior over the experts are those that were learned from all the rows. In
    discrete data, up to three equal rows are left out too.

    Example:
        >>> x, y = np.arange(100.0), np.random.default_rng(0).normal(size=100)
        >>> residuals = y - jkr.loo_predict(jkr.fit(x, y)).mean
        >>> bool(residuals.std() >= y.std())
        True
    """
    points, codes = to_numpy((_checked(model).rows.X, model.rows.codes))
    asked = forecast.plain(points)._replace(codes=codes)
    return _run(_held_out, model, asked, points.shape[:1], mesh=mesh)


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
    _refuse_if_y_is_lost(_checked(model))
    asked, batch = reading.queries(model, queries)
    if 1 < math.prod(batch) <= _ONE_BY_ONE:
        rows = (operator.itemgetter(slice(i, i + 1)) for i in range(len(asked.points)))
        parts = [_run(_predictions, model, jax.tree.map(row, asked), (1,)) for row in rows]
        prediction = jax.tree.map(
            lambda *a: namespace(*a).concatenate(a).reshape(batch + a[0].shape[1:]),
            *to_numpy(parts),
        )
    else:
        prediction = _run(_predictions, model, asked, batch)
    if is_traced(prediction.mean):
        raise TypeError("predict_labels is host only; under jit, take the argmax of predict's mean")
    finite = np.asarray(prediction.status) & Status.NON_FINITE.value == 0
    message = "and the data must be finite, with no NaN or infinity"
    require(finite, np.full(finite.shape, "NON_FINITE"), "queries", message)
    return prediction


@where_the_data_lie
def feature_importance(model: Model) -> Array:
    """Shares of 1, one for each column of X: how much the model relies on it.

    For the global GP that is how far its mean moves when the column is another row's. For the local
    experts it is how far a standard deviation of the column moves a point in the metric. Each
    counts by its weight in the model. Columns that say the same share the credit.
    """
    if _checked(model).fitted[0].importance is None:
        raise TypeError("model has a metric with no column weights; fit it with metric=None")
    schema = model.description.schema
    owners = schema.owners()
    in_use = np.unique(reading.in_use(owners, schema))
    coded = [i for i, column in enumerate(schema.columns or ()) if column.common is not None]

    def of_block(fitted: Fitted) -> Array:
        shares = to_numpy(cast(Array, fitted.importance)).T[: len(in_use)]  # `vmap` may stack them
        if fitted.level_effects is not None:
            of_levels = to_numpy(fitted.level_effects.importance).T
            shares = namespace(shares).concatenate([shares * (1 - of_levels.sum(0)), of_levels])
        return segment_sum(shares, np.array([*in_use, *coded]), owners.max() + 1).T

    with own_settings():
        blocks = [of_block(each) for each in model.fitted]
        return calling.on_device(namespace(*blocks).stack(blocks).mean(0))


def encode(model: Model, table: Any) -> Array:
    """The numbers that `predict` and its companions take for a table, as under `jit`. Host only.

    A number stays as it is, a gap is NaN, a time becomes seconds, and a category an indicator for
    each level. `model.metric` measures these columns.

    Example:
        >>> import jax
        >>> table = np.array([["red", 1.0], ["blue", 2.0], ["red", None]] * 5, object)
        >>> model = jkr.fit(table, [1.0, 5.0, 2.0] * 5)
        >>> jkr.encode(model, table[1:3])
        Array([[ 1.,  0.,  2.],
               [ 0.,  1., nan]], dtype=float32)
        >>> jax.jit(jkr.predict)(model, jkr.encode(model, table[1:3])).mean.round()
        Array([5., 2.], dtype=float32)
    """
    schema = _checked(model).description.schema
    array = reading.encoded(table, schema)
    inputs.batch_shape(array.shape, schema.point, "n")
    return calling.on_device(to_float(array) if array.dtype.kind == "f" else array)


def _checked(model: Model) -> Model:
    if not isinstance(model, Model):
        raise TypeError(
            f"model must come from jkr.fit or jkr.fit_classifier; got {type(model).__name__}"
        )
    return model


def _refuse_if_y_is_lost(model: Model) -> None:
    for each in model.fitted:
        precision.refuse_if_y_is_lost(each.target.coarseness)


@own_settings()
def _relative_weights(model: Model, weights: ArrayLike, batch: tuple[int, ...]) -> Array:
    """Flat, and over the mean weight of the rows."""
    weights, of_rows = positive(weights, "weights"), to_numpy(model.rows.weights)
    if weights.shape not in ((), batch, (*batch, 1)):
        raise ValueError(
            f"weights must be a scalar or have the batch shape {batch}; got {weights.shape}"
        )
    largest = of_rows.max()
    relative = weights.ravel() / largest / (of_rows / largest).mean(where=of_rows > 0)
    return namespace(relative).broadcast_to(relative, (math.prod(batch),))


def _run(
    job: Callable[..., Any],
    model: Model,
    asked: Asked,
    batch: tuple[int, ...],
    *shared: Any,
    per_query: tuple[Any, ...] = (),
    mesh: Mesh | None = None,
    fuses: bool = True,
) -> Any:
    """One of the jobs below. For a single query it is compiled whole, if it `fuses`."""
    m, mesh = len(asked.points), devices.checked(mesh)
    if m == 0:
        asked = forecast.plain(to_numpy(model.fitted[0].ends.X)[:1])
    arrays = (model.fitted, asked, *shared, *per_query)
    static: dict[str, Any] = {"job": job, "batch": batch, "output": model.description.output}
    if m == 1 and mesh is None and fuses:
        return calling.run_fused(_shaped, arrays, **static)
    is_large = m > 0 and calling.is_for_an_accelerator(max(m, len(model.rows.X)))
    if is_large and not is_traced(*jax.tree.leaves(arrays)):
        padded = Batch(asked.points, batch).padded()
        size = len(padded.points)
        asked, per_query = jax.tree.map(lambda each: grown(each, size), (asked, per_query))
        arrays, static["batch"] = (model.fitted, asked, *shared, *per_query), (size,)
        return padded.restored(calling.run_fused(_shaped, arrays, mesh=mesh, **static))
    with tree.kept_with(model):
        return calling.on_device(calling.run(_shaped, arrays, mesh=mesh, **static))


def _shaped(
    *arrays: Any, job: Callable[..., Any], batch: tuple[int, ...], output: tuple[int, ...]
) -> Any:
    """A result with more axes than the queries' ends in the outputs."""

    def shaped(field: Array) -> Array:
        rest = field.shape[1:-1] + output if field.ndim > 1 else ()
        return field[: math.prod(batch)].reshape(batch + rest)

    return jax.tree.map(shaped, job(*arrays, k=math.prod(output)))


# The jobs. Each puts flat queries to every block of outputs, and joins the answers.

Blocks = tuple[Fitted, ...]


def _predictions(blocks: Blocks, asked: Asked, *, k: int) -> Prediction:
    return outputs.joined(outputs.each(lambda each: forecast.predict(each, asked), blocks), k)


def _held_out(blocks: Blocks, asked: Asked, *, k: int) -> Prediction:
    def without_each_row(fitted: Fitted) -> Prediction:
        m = len(asked.points)
        return forecast.predict(fitted, asked._replace(rows=grown(fitted.places[:m], m)))

    return outputs.joined(outputs.each(without_each_row, blocks), k)


def _slopes(blocks: Blocks, asked: Asked, *, k: int) -> Slope:
    return outputs.joined(outputs.each(lambda each: forecast.slope(each, asked), blocks), k)


def _quantiles(blocks: Blocks, asked: Asked, levels: Array, weights: Any, *, k: int) -> Array:
    xp = namespace(levels)
    flat = xp.where(levels < 1, levels, np.nan).ravel()
    found = outputs.each(lambda each: forecast.quantiles(each, asked, flat, weights), blocks)
    return outputs.side_by_side(found, k).reshape(len(found[0]), *levels.shape, k)
