"""From the user's table to the points that the stages see, for rows and for queries. Host only.

A gap takes its column's median, and an indicator tells it from that value.
"""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jkr._boundary import calling, columns, inputs, tables
from jkr._boundary.labels import MOST_VALUES
from jkr._boundary.tables import Column, Schema
from jkr._core.arrays import column_names, numeric
from jkr._core.compiling import own_settings
from jkr._core.numerics import Array, finite_rows, is_traced, namespace
from jkr._engine.data import Data
from jkr._engine.stages import to_numpy
from jkr.auto import outputs
from jkr.auto.embedding import Layout
from jkr.auto.forecast import Asked
from jkr.auto.model import Model, Options
from jkr.metrics import Metric

MOST_COLUMNS = 2**17


def rows(
    X: Any, y: Any, metric: Metric, weights: Any, groups: Any, options: Options
) -> tuple[Data, Schema]:
    """A row with no y, or with no X at all, gets the weight 0."""
    names, raw = column_names(X), columns.split(X)
    if raw == []:
        raise ValueError("X must have at least one column")
    X = numeric(X, "X") if raw is None else X
    y_name, y_names = "labels" if options.classes else "y", column_names(y)
    shape = X.shape if raw is None else (len(raw[0].array), len(raw))
    y = inputs.outputs(y, y_name, shape)
    if math.prod(shape[1:]) > MOST_COLUMNS or not 0 < y.size <= MOST_VALUES:
        raise ValueError(
            f"fit takes up to {MOST_COLUMNS:,} columns, and 1 to {MOST_VALUES:,} rows × outputs; "
            f"got X of {shape} and y of {y.shape}. Project or subsample them"
        )
    weights, has_y = inputs.row_weights(weights, shape), None
    takes_gaps = not options.given_metric and not is_traced(weights)
    if takes_gaps and not is_traced(y):
        y, weights, has_y = _without_gaps_in_y(y, weights, options)
    takes_gaps = takes_gaps and (raw is not None or not is_traced(X))
    schema = Schema(None if names is None else tuple(names), None, shape[1:])
    if takes_gaps:
        had_gaps, weights = _without_empty_rows(X, raw, weights)
        schema = dataclasses.replace(schema, answers_gaps=had_gaps or bool(raw or names))
    if raw is not None:
        X, schema = _encoded(raw, schema, weights, metric, options)
    X, codes = _split_codes(X, schema)
    if takes_gaps:
        X, schema = _with_gaps_filled(X, schema, weights > 0)
    labels = None if names is None else [names[i] for i in schema.owners()]
    data = inputs.from_numbers(X, y, metric, weights, groups, (labels, y_name, y_names))
    data = dataclasses.replace(data, codes=codes, has_y=has_y, has_times=schema.has_times)
    return (data, schema) if options.given_metric else _without_constant_columns(data, schema)


def _without_gaps_in_y(y: Any, weights: Any, options: Options) -> tuple[Any, Any, Any]:
    """Also `Data.has_y`. A lacking output takes its median, which no fit will see."""
    if y.dtype.kind != "f" or not np.isnan(y).any():
        return y, weights, None
    flat = y.reshape(len(y), -1)
    known = ~np.isnan(flat) & (weights > 0)[:, None]
    for block in outputs.blocks(flat.shape[1], options):
        if not known[:, block].all(1).any():
            raise ValueError(f"y has a missing value in every row, among the outputs {block}")
    filled = np.where(known, flat, _medians(flat, known)).reshape(y.shape)
    return filled, weights * known.any(1), None if (known == known[:, :1]).all() else known


def _without_empty_rows(X: Any, raw: list[columns.Values] | None, weights: Any) -> tuple[bool, Any]:
    """Whether X has gaps; and the weights. In a lone category a gap is a level like any other."""
    if raw is None:
        gaps = (X != X).reshape(len(X), -1)
    else:
        gaps = np.transpose([each.gaps for each in raw])
        gaps &= len(raw) > 1 or raw[0].kind not in ("text", "category")
    left = weights * ~gaps.all(1)
    if not left.any():
        raise ValueError("X has nothing but missing values in the rows that have a y")
    return bool(gaps.any(1)[weights > 0].any()), left


def _encoded(
    raw: list[columns.Values], schema: Schema, weights: Any, metric: Metric, options: Options
) -> tuple[np.ndarray, Schema]:
    counted = np.ones(len(weights), bool) if is_traced(weights) else weights > 0
    described = tables.describe(raw, schema.names, counted, metric.shift_invariant)
    if options.given_metric and any(column.is_categorical for column in described):
        raise TypeError("metric needs numeric columns; encode the categories, or pass metric=None")
    X = tables.encode(raw, described, schema.names, counted)
    plain = all(column == Column("number") for column in described)
    return X, dataclasses.replace(schema, columns=None if plain else described, point=X.shape[1:])


def _split_codes(array: Any, schema: Schema) -> tuple[Any, Int[Array, "n c"] | None]:
    """Codes are no coordinates, and leave zeros behind."""
    places = [end - 1 for column, _, end in schema.spans() if column.common is not None]
    if not places:
        return array, None
    xp = namespace(array)
    codes = xp.nan_to_num(array[:, places], nan=-1).clip(-1, 2**30).astype(np.int32)
    return xp.where(np.isin(np.arange(schema.width), places), 0 * array, array), codes


def _with_gaps_filled(X: Any, schema: Schema, counted: np.ndarray) -> tuple[Any, Schema]:
    flat = X.reshape(len(X), -1)
    gaps = flat != flat
    gapped = np.flatnonzero(gaps.any(0, where=counted[:, None]))
    if not len(gapped):
        return X, schema
    gaps = gaps[:, gapped] & ~gaps.all(1, keepdims=True)
    filled = np.hstack([flat, gaps])
    medians = _medians(flat[:, gapped], ~gaps & counted[:, None])
    filled[:, gapped] = np.where(gaps, medians, flat[:, gapped])
    return filled, dataclasses.replace(schema, gapped=tuple(gapped.tolist()))


def _medians(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The lower medians, which stay the same once the gaps hold them; 0 for an empty column."""
    ordered = np.sort(np.where(known, values, np.nan), 0)
    return np.nan_to_num(ordered[(known.sum(0) - 1) // 2, np.arange(values.shape[1])])


def _without_constant_columns(data: Data, schema: Schema) -> tuple[Data, Schema]:
    if is_traced(data.X, data.weights):
        return data, schema
    present = data.X[data.weights > 0]
    kept = np.flatnonzero((present != present[0]).any(0))
    if len(kept) in (0, data.X.shape[1]):
        return data, schema
    data = dataclasses.replace(data, X=data.X[:, kept], origin=data.origin[:, kept])
    return data, dataclasses.replace(schema, varying=tuple(kept.tolist()))


def in_use(values: Any, schema: Schema) -> Any:
    """Narrows the last axis from the columns of the points to those that vary."""
    return values if schema.varying is None else values[..., list(schema.varying)]


def with_constant_columns(values: Any, schema: Schema) -> Any:
    """Undoes `in_use`, with zeros."""
    if schema.varying is None:
        return values
    xp, places = namespace(values), np.full(len(schema.owners()), -1)
    places[list(schema.varying)] = range(len(schema.varying))
    return xp.concatenate([values, 0 * values[..., :1]], -1)[..., places]


def layout(schema: Schema) -> Layout:
    owners = schema.owners()
    is_number = np.arange(len(owners)) < schema.width
    for _, start, end in schema.spans():
        is_number[start:end] = False
    owners = np.unique(in_use(owners, schema), return_inverse=True)[1].astype(np.int32)
    return Layout(owners, np.flatnonzero(in_use(is_number, schema)).astype(np.int32))


def stand_ins(data: Data) -> Float[Array, " d"]:
    """What a gap in a query takes: the medians of the rows."""
    X, weights = to_numpy((data.X, data.weights))
    return _medians(X, (weights > 0)[:, None].repeat(X.shape[1], 1))


def answering_gaps(model: Model) -> Model:
    """As if it had been fitted on a table."""
    description = model.description
    if description.options.given_metric or description.schema.answers_gaps:
        return model
    schema = dataclasses.replace(description.schema, answers_gaps=True)
    found = calling.on_device(stand_ins(model.rows))
    return dataclasses.replace(
        model, stand_ins=found, description=description._replace(schema=schema)
    )


def encoded(table: Any, schema: Schema) -> Any:
    """Queries in the encoded columns. JAX's arrays of that width are taken to be so already."""
    described = schema.columns or (Column("number"),) * schema.width
    is_array = isinstance(table, np.ndarray | jax.Array) and table.dtype.kind == "f"
    is_plain = len(described) == schema.width
    if is_array and table.shape[-1:] == (schema.width,) and not is_plain:
        return numeric(table, "queries")
    if isinstance(table, jax.Array) and (is_plain or is_traced(table)):
        return numeric(table, "queries")
    table = columns.by_name(table, schema.names)
    if len(schema.names or ()) > 1 and hasattr(table, "infer_objects") and table.ndim == 1:
        table = table.to_frame().T  # one row of a pandas table
    raw = columns.split(table, always=schema.columns is not None)
    if raw is None:
        return numeric(table, "queries")
    return tables.encode(raw, described, column_names(table))


@own_settings()
def queries(model: Model, table: Any) -> tuple[Asked, tuple[int, ...]]:
    """Flat queries in the model's columns, and their batch shape."""
    schema, ends = model.description.schema, model.fitted[0].ends
    array = encoded(table, schema)
    batch = inputs.batch_shape(array.shape, schema.point, "n")
    xp, m, rounded = namespace(array), math.prod(batch), not inputs.is_exact(array)
    array = array.reshape(m, schema.width)
    unseen = _has_new_level(array, schema)
    array, codes = _split_codes(array, schema)

    gaps = None
    if schema.answers_gaps:
        gaps = xp.isnan(array) & ~xp.isnan(array).all(1, keepdims=True)
        unseen = unseen | (gaps & ~np.isin(np.arange(schema.width), schema.gapped)).any(1)
        array = xp.hstack([xp.where(gaps, 0, array), gaps[:, list(schema.gapped)]])
        gaps = in_use(xp.pad(gaps, ((0, 0), (0, len(schema.gapped)))), schema)
    if schema.varying is not None:
        array = xp.where(xp.isfinite(array).all(1, keepdims=True), in_use(array, schema), np.nan)
    points = inputs.about_the_origin(ends, array.reshape(m, *ends.X.shape[1:]))
    if gaps is not None:
        stand_ins, is_finite = to_numpy(model.stand_ins), finite_rows(points)[:, None]
        points = namespace(points, stand_ins).where(gaps & is_finite, stand_ins, points)

    origin = np.zeros((), points.dtype)
    if rounded and ends.metric.shift_invariant:
        origin = to_numpy(ends.origin)[0]
    rounded_at = namespace(origin).broadcast_to(origin, points.shape)
    return Asked(points, unseen, rounded_at, codes), batch


def _has_new_level(array: Float[Array, "m width"], schema: Schema) -> Bool[Array, " m"]:
    """An id is expected to be new."""
    found = np.zeros(len(array), bool)
    for column, start, end in schema.spans():
        if column.kind == "category":
            part = array[:, start:end]
            found = found | ((part == 0).all(1) if column.common is None else part[:, -1] < 0)
    return found
