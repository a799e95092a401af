"""Checks training rows and queries against each other, and converts them, once, on entry."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jkr._boundary.padding import Batch, grown
from jkr._core.arrays import column_names, count, numeric, positive, require, to_float, with_gaps
from jkr._core.compiling import own_settings
from jkr._core.numerics import is_traced, namespace
from jkr._core.wild import GAP
from jkr._engine.data import Data
from jkr.metrics import Custom, Metric, MetricLike, as_metric, euclidean


def rows(
    X: Any,
    y: Any = None,
    metric: MetricLike = euclidean,
    weights: Any = None,
    groups: Any = None,
    y_name: str = "y",
) -> Data:
    """Training rows for a function that takes no queries."""
    return _rows(
        numeric(X, "X"), column_names(X), y, as_metric(metric), weights, groups, y_name, centre=True
    )


def rows_and_queries(
    X: Any,
    y: Any,
    queries: Any,
    metric: MetricLike,
    weights: Any = None,
    groups: Any = None,
    y_name: str = "y",
) -> tuple[Data, Batch]:
    """Training rows and queries, in one dtype and about one origin. Concrete queries are padded."""
    names, metric = column_names(X), as_metric(metric)
    points, asked = numeric(X, "X"), numeric(by_name(queries, names), "queries")
    if metric.discrete and asked.dtype.kind == "f" and points.dtype.kind != "f":
        points = points.astype(float)
    # Centring rounded queries would hide how coarse they are.
    data = _rows(points, names, y, metric, weights, groups, y_name, centre=is_exact(asked))
    shape = batch_shape(asked.shape, data.point, len(data.X))
    batch = Batch(about_the_origin(data, asked.reshape(math.prod(shape), *data.X.shape[1:])), shape)
    return data, batch if is_traced(batch.points, *jax.tree.leaves(data)) else batch.padded()


def about_the_origin(data: Data, queries: Any) -> Any:
    if data.X.dtype.kind != "f":
        return _codes(queries, "queries")
    if is_exact(queries) and not is_traced(data.origin):
        return to_float(_less(queries, np.asarray(data.origin)))
    head, tail = data.origin if is_traced(data.origin) else np.asarray(data.origin)
    with own_settings():
        return to_float(queries) - head - tail


def by_name(queries: Any, names: Sequence[Any] | None) -> Any:
    """A table's columns, or the entries of a pandas row, in the order of the `names` of X."""
    if names is None:
        return queries
    present = column_names(queries)
    is_series = present is None and hasattr(queries, "to_frame")
    if is_series and len(names) > 1 and set(getattr(queries, "index", ())) & set(names):
        return by_name(queries.to_frame().T.infer_objects(), names).iloc[0]
    if present is None or present == list(names):
        return queries
    for name in names:
        if name not in present:
            raise ValueError(f"queries lack the column {name!r} of X; they have {present}")
    is_arrow = hasattr(type(queries), "column_names")
    return queries.select(list(names)) if is_arrow else queries[list(names)]


def bandwidth(h: Any, queries: Batch) -> Any:
    """One bandwidth for each of the flat queries."""
    array, batch, m = positive(h, "h"), queries.shape, len(queries.points)
    if array.shape not in ((), (1,), batch, (*batch, 1)):
        raise ValueError(
            f"h must be a scalar or have the queries' batch shape {batch}; got {array.shape}. "
            "For a bandwidth in each column, pass metric=jkr.metrics.scaled(1 / h) and h=1"
        )
    return array.ravel().repeat(m) if array.size == 1 else grown(array.ravel(), m)


def grid(values: Any, name: str, *, or_zero: bool = False) -> Any:
    """Several bandwidths or radii, in any order."""
    array = positive(values, name, or_zero=or_zero)
    if array.ndim != 1 or array.size == 0:
        raise ValueError(f"{name} must have shape (H,), with H at least 1; got {array.shape}")
    return array


def degree(value: Any, metric: Metric) -> int:
    if count(value, "degree", 0) > 2:
        raise ValueError(f"degree must be 0, 1 or 2; got {value}")
    if value and not metric.has_offsets:
        kind = type(metric).__name__.lower()
        raise ValueError(f"degree={value} needs offsets, which a {kind} metric lacks")
    return int(value)


def _rows(
    X: Any,
    names: Any,
    y: Any,
    metric: Metric,
    weights: Any,
    groups: Any,
    y_name: str,
    *,
    centre: bool,
) -> Data:
    if X.ndim == 0 or X.size == 0:
        raise ValueError(f"X must have at least one row and one column; got shape {X.shape}")
    n, point = len(X), X.shape[1:]
    outputs = np.zeros((n, 0)) if y is None else numeric(y, y_name)
    if outputs.shape[:1] != (n,):
        raise ValueError(
            f"X and {y_name} must have as many rows; got shapes {X.shape} and {outputs.shape}"
        )
    if metric.columns() not in (None, math.prod(point)):
        raise ValueError(f"metric is for {metric.columns()} columns, but X has shape {X.shape}")
    weights = _weights(weights, X.shape)
    points = X if isinstance(metric, Custom) else X.reshape(n, -1)
    if metric.discrete and X.dtype.kind != "f":
        points, origin = _codes(points, "X"), to_float(np.zeros((2, 1)))
    else:
        points, origin = _floats(points, weights, "X", names, centre and metric.shift_invariant)
    if not is_traced(points, weights) and not metric.total:
        metric.check(np.where((weights > 0).reshape(n, *[1] * (points.ndim - 1)), points, 1), "X")
    outputs, output = outputs.reshape(n, outputs.size // n), outputs.shape[1:]
    values, (level, tail) = _floats(outputs, weights, y_name, column_names(y), True)
    return Data(
        X=points,
        y=values,
        weights=weights,
        groups=None if groups is None else _groups(groups, weights, X.shape),
        metric=metric,
        origin=origin,
        level=level + tail,
        point=point,
        output=output,
    )


def is_exact(array: Any) -> bool:
    """Whether `array` holds digits that the cast to float32 would round away."""
    return not is_traced(array) and array.dtype != np.float32


def _floats(array: Any, weights: Any, name: str, names: Any, centre: bool) -> tuple[Any, Any]:
    """Checks the rows of non-zero weight; returns them as floats, and the origin taken off."""
    origin = to_float(np.zeros((2, *array.shape[1:])))
    if is_traced(array):
        return to_float(array), origin
    if centre and is_exact(array):
        # With traced weights nobody knows yet which rows are padding.
        known = np.ones(len(array), bool) if is_traced(weights) else weights > 0
        shift = _least_shift(array if known.all() else array[known])
        if shift.any():
            origin[0] = shift
            origin[1] = _less(shift, origin)
            array = _less(array, origin)
    floats = to_float(array)
    if not is_traced(weights) and not np.isfinite(floats).all():
        flat = floats.reshape(len(floats), -1)
        good = np.isfinite(flat) | (weights == 0)[:, None]
        message = f"must be finite in {floats.dtype}, with no missing value"
        if flat.shape[1] == 1 and names is None:
            good, flat = good[:, 0], flat[:, 0]
        require(good, flat, name, message, names)
    return floats, origin


def _least_shift(array: np.ndarray) -> np.ndarray:
    """The point of each column's range nearest to 0. Subtracting it makes no entry larger.

    It stays within reach of the bulk, or a zero among timestamps would undo it.
    """
    sample = np.sort(array[:: 1 + len(array) // 64], 0).astype(np.float64)
    low, high = sample[len(sample) // 4], sample[-1 - len(sample) // 4]
    if ((low <= 0) & (high >= 0)).all():
        return np.zeros(array.shape[1:])
    # NumPy reduces slowly across short rows.
    columns = np.asfortranarray(array) if array[0].size < 16 else array
    with np.errstate(invalid="ignore", over="ignore"):
        least = np.fmax(np.fmin.reduce(columns, 0), low - GAP * (high - low))
        most = np.fmin(np.fmax.reduce(columns, 0), high + GAP * (high - low))
    nearest = np.clip(0, least, most)
    return np.where(np.isfinite(to_float(nearest)), nearest, 0)


def _less(array: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """`array − origin.sum(0)` in float64; exact even for integers that a float64 would round."""
    head, tail = origin.astype(np.float64)
    if array.dtype.kind in "iu" and array.dtype.itemsize == 8:
        last_bits = array & 0xFFF
        return (array - last_bits) - head + last_bits - tail
    return array - head - tail


def _codes(array: Any, name: str) -> Any:
    """Integer points as int32, so that a − b cannot wrap around. Booleans stay as they are."""
    if array.dtype == bool:
        return array
    wide = np.int64 if to_float(np.zeros(())).dtype == np.float64 else np.int32
    codes = array.astype(wide)
    if array.dtype.itemsize > codes.dtype.itemsize:
        require(codes == array, array, name, "must fit in int32 under this metric, or enable x64")
    return codes


def _one_per_row(array: Any, name: str, shape: tuple[int, ...]) -> Any:
    if array.shape not in (shape[:1], (shape[0], 1)):
        raise ValueError(f"{name} must have one entry a row; got {array.shape} for X of {shape}")
    return array.ravel()


def _weights(weights: Any, shape: tuple[int, ...]) -> Any:
    if weights is None:
        return to_float(np.ones(shape[0]))
    array = _one_per_row(positive(weights, "weights", or_zero=True), "weights", shape)
    require(array.max() > 0, 0, "weights", "must not all be zero")
    return array


def _groups(groups: Any, weights: Any, shape: tuple[int, ...]) -> Any:
    """Ids of any type as codes from 0 to n − 1."""
    if is_traced(groups):
        ids = _one_per_row(groups, "groups", shape)
        return namespace(ids).searchsorted(namespace(ids).sort(ids), ids).astype(np.int32)
    ids, gaps = (_one_per_row(each, "groups", shape) for each in with_gaps(groups))
    known = ~gaps
    require(known | (weights == 0), ids, "groups", "must have no missing value")
    codes = np.zeros(len(ids), np.int32)
    codes[known] = np.unique(ids[known], return_inverse=True)[1]
    return codes


def batch_shape(shape: tuple[int, ...], point: tuple[int, ...], n: int | str) -> tuple[int, ...]:
    if point == ():
        return shape[:1] if len(shape) == 2 and shape[1] == 1 else shape
    if shape[-len(point) :] == point:
        return shape[: -len(point)]
    if point == (1,) and len(shape) <= 1:
        return shape
    raise ValueError(
        f"queries must end in the shape of a row of X, {point}; "
        f"got queries of shape {shape} and X of shape {(n, *point)}"
    )
