"""Checks training rows and queries against each other, and converts them, once, on entry."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jkr._boundary import columns, tables
from jkr._boundary.padding import Batch, grown
from jkr._core import times
from jkr._core.arrays import column_names, count, numeric, positive, require, to_float, with_gaps
from jkr._core.checks import expect, in_own_program
from jkr._core.compiling import own_settings
from jkr._core.numerics import expand, is_traced, namespace
from jkr._core.wild import GAP
from jkr._engine.backend import or_x64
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
    metric, names = as_metric(metric), (column_names(X), y_name, column_names(y))
    points, described = _points(X, weights, metric)
    data = from_numbers(points, y, metric, weights, groups, names)
    return data if described is None else dataclasses.replace(data, has_times=True)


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
    metric, names = as_metric(metric), (column_names(X), y_name, column_names(y))
    (points, described), queries = _points(X, weights, metric), columns.by_name(queries, names[0])
    if described is None:
        asked = numeric(queries, "queries")
    else:
        asked = _like_the_times(queries, described, points.shape[1:])
    if metric.discrete and asked.dtype.kind == "f" and points.dtype.kind != "f":
        points = points.astype(float)
    # Centring rounded queries would hide how coarse they are.
    data = from_numbers(points, y, metric, weights, groups, names, centre=is_exact(asked))
    data = data if described is None else dataclasses.replace(data, has_times=True)
    shape = batch_shape(asked.shape, data.point, len(data.X))
    batch = Batch(about_the_origin(data, asked.reshape(math.prod(shape), *data.X.shape[1:])), shape)
    return data, batch if is_traced(batch.points, *jax.tree.leaves(data)) else batch.padded()


def _points(X: Any, weights: Any, metric: Metric) -> tuple[Any, tuple[tables.Column, ...] | None]:
    """X as numbers; and if it holds times, how its columns were read."""
    raw = columns.split(X)
    if raw is None or not any(each.kind in times.KINDS for each in raw):
        return numeric(X, "X"), None
    raw = [columns.from_array(each.array) if each.kind == "category" else each for each in raw]
    names, shape = column_names(X), (len(raw[0].array), len(raw))
    weights = row_weights(weights, shape)
    counted = np.ones(shape[0], bool) if is_traced(weights) else weights > 0
    described = tables.describe(raw, names, counted, metric.shift_invariant)
    for name, column in zip(names or range(len(raw)), described):
        if column.is_categorical:
            raise TypeError(
                f"column {name!r} of X holds text; encode it as numbers, or use jkr.fit"
            )
    points = tables.encode(raw, described, names, counted)
    return points[:, 0] if names is None and np.ndim(X) == 1 else points, described


def _like_the_times(queries: Any, described: tuple[tables.Column, ...], point: Any) -> Any:
    """Queries in the columns of an X that holds times, in the shape that they came in."""
    if is_traced(*jax.tree.leaves(queries)[:1]):
        raise TypeError("X holds times, which traced queries cannot; give both as numbers")
    names = column_names(queries)
    shape = (len(queries), len(names)) if names else np.shape(queries)
    if len(shape) != 1 + len(point) and not names:
        batch_shape(shape, point, "n")
        queries = np.ma.asanyarray(queries).reshape(-1, len(described))
    raw = columns.split(queries, always=True) or []
    return tables.encode(raw, described, names).reshape(shape)


def about_the_origin(data: Data, queries: Any) -> Any:
    if data.X.dtype.kind != "f":
        return _codes(queries, "queries")
    if is_exact(queries) and not is_traced(data.origin):
        return to_float(_less(queries, np.asarray(data.origin)))
    head, tail = data.origin if is_traced(data.origin) else np.asarray(data.origin)
    if queries.dtype.kind != "f":
        expect(lambda: _keeps_digits(queries))
    with own_settings():
        return to_float(queries) - head - tail


def bandwidth(h: Any, data: Data, queries: Batch) -> Any:
    """One bandwidth for all the flat queries, or one for each."""
    array = positive(times.in_seconds(h, "h", data.has_times), "h")
    batch, m = queries.shape, len(queries.points)
    if array.shape not in ((), (1,), batch, (*batch, 1)):
        raise ValueError(
            f"h must be a scalar or have the queries' batch shape {batch}; got {array.shape}. "
            "For a bandwidth in each column, pass metric=jkr.metrics.scaled(1 / h) and h=1"
        )
    return array.ravel() if array.size == 1 else grown(array.ravel(), m)


def grid(values: Any, name: str, data: Data, *, or_zero: bool = False) -> Any:
    """Several bandwidths or radii, in any order."""
    array = positive(times.in_seconds(values, name, data.has_times), name, or_zero=or_zero)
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


def outputs(y: Any, name: str, shape: tuple[int, ...]) -> Any:
    """y as numbers, for an X of this shape."""
    if not shape or 0 in shape:
        raise ValueError(f"X must have at least one row and one column; got shape {shape}")
    array = np.zeros((shape[0], 0)) if y is None else numeric(y, name)
    if array.shape[:1] != shape[:1]:
        raise ValueError(
            f"X and {name} must have as many rows; got shapes {shape} and {array.shape}"
        )
    return array


def from_numbers(
    X: Any,
    y: Any,
    metric: Metric,
    weights: Any,
    groups: Any,
    called: tuple[Any, str, Any] = (None, "y", None),
    *,
    centre: bool = True,
) -> Data:
    """`called` is for errors: the names of the columns of X, of y, and of its columns."""
    names, y_name, y_names = called
    y, n, point = outputs(y, y_name, X.shape), len(X), X.shape[1:]
    if metric.columns() not in (None, math.prod(point)):
        raise ValueError(f"metric is for {metric.columns()} columns, but X has shape {X.shape}")
    weights = row_weights(weights, X.shape)
    points = X if isinstance(metric, Custom) else X.reshape(n, -1)
    if metric.discrete and X.dtype.kind != "f":
        points, origin = _codes(points, "X"), to_float(np.zeros((2, 1)))
    else:
        points, origin = _floats(points, weights, "X", names, centre and metric.shift_invariant)
    if not metric.total and (in_own_program() or not is_traced(points, weights)):
        with own_settings():
            counted = namespace(points, weights).where(expand(weights > 0, points), points, 1)
            metric.check(counted, "X")
    values, (level, tail) = _floats(y.reshape(n, y.size // n), weights, y_name, y_names, True)
    return Data(
        X=points,
        y=values,
        weights=weights,
        groups=None if groups is None else _groups(groups, weights, X.shape),
        metric=metric,
        origin=origin,
        level=level + tail,
        point=point,
        output=y.shape[1:],
    )


def is_exact(array: Any) -> bool:
    """Whether `array` holds digits that the cast to float32 would round away."""
    return not is_traced(array) and array.dtype != np.float32


def _keeps_digits(array: Any) -> Any:
    """False at an integer that a float would round. The host takes off an origin first."""
    floats = to_float(array)
    return array.dtype.kind == "f" or abs(floats) < 2 / np.finfo(floats.dtype).eps


def _floats(array: Any, weights: Any, name: str, names: Any, centre: bool) -> tuple[Any, Any]:
    """Checks the rows of non-zero weight; returns them as floats, and the origin taken off."""
    origin = to_float(np.zeros((2, *array.shape[1:])))
    if is_traced(array):
        floats = to_float(array)
        expect(lambda: (jnp.isfinite(floats) & _keeps_digits(array)) | expand(weights == 0, floats))
        return floats, origin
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
    moved = array - head
    moved -= tail
    return moved


def _codes(array: Any, name: str) -> Any:
    """Integer points as int32, so that a − b cannot wrap around. Booleans stay as they are."""
    if array.dtype == bool:
        return array
    wide = np.int64 if to_float(np.zeros(())).dtype == np.float64 else np.int32
    codes = array.astype(wide)
    if array.dtype.itemsize > codes.dtype.itemsize:
        require(codes == array, array, name, f"must fit in int32 under this metric{or_x64()}")
    return codes


def _one_per_row(array: Any, name: str, shape: tuple[int, ...]) -> Any:
    if array.shape not in (shape[:1], (shape[0], 1)):
        raise ValueError(f"{name} must have one entry a row; got {array.shape} for X of {shape}")
    return array.ravel()


def row_weights(weights: Any, shape: tuple[int, ...]) -> Any:
    if weights is None:
        return to_float(np.ones(shape[0]))
    array = _one_per_row(positive(weights, "weights", or_zero=True), "weights", shape)
    require(array.max() > 0, 0, "weights", "must not all be zero")
    return array


def _groups(groups: Any, weights: Any, shape: tuple[int, ...]) -> Any:
    """Ids of any type as codes from 0 to n − 1."""
    if is_traced(groups):
        ids = _one_per_row(groups, "groups", shape)
        expect(lambda: (ids == ids) | (weights == 0))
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
