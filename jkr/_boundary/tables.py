"""Turns the user's table into numeric columns, and queries into the same ones. Host only."""

import dataclasses
import datetime
from typing import Any, NamedTuple

import jax
import narwhals as nw
import numpy as np

from jkr._boundary.inputs import by_name
from jkr._core.arrays import column_names, missing, numeric, require
from jkr._core.compiling import own_settings
from jkr._core.numerics import is_traced, namespace

MOST_LEVELS = 100
_TIMES = ("time with no zone", "time with a zone", "duration")


class Column(NamedTuple):
    kind: str  # "number", "category" (an indicator for each level), or one of _TIMES (in seconds)
    levels: tuple[Any, ...] = ()
    origin: int = 0  # taken off before a float can round the last digits away


class Values(NamedTuple):
    """One column as it came."""

    array: np.ndarray
    kind: str  # as in `Column`; or "text", or "mixed"


@dataclasses.dataclass(frozen=True)
class Schema:
    """How X was read."""

    names: tuple[Any, ...] | None  # a DataFrame's
    columns: tuple[Column, ...] | None  # None if all are numbers already
    point: tuple[int, ...] = ()
    varying: tuple[int, ...] | None = None  # the encoded columns in use; None for all

    def owners(self) -> np.ndarray:
        """The user's column behind each encoded one."""
        if self.columns is None:
            return np.arange(np.prod(self.point, dtype=int))
        return np.repeat(np.arange(len(self.columns)), [len(c.levels) or 1 for c in self.columns])

    def with_constant_columns(self, values: Any) -> Any:
        """Widens the last axis from the columns in use to all the encoded ones, with zeros."""
        if self.varying is None:
            return values
        xp, places = namespace(values), np.full(len(self.owners()), -1)
        places[list(self.varying)] = range(len(self.varying))
        return xp.concatenate([values, 0 * values[..., :1]], -1)[..., places]

    def origins(self) -> np.ndarray | float:
        """What was taken off each encoded column in use."""
        if self.columns is None:
            return 0.0
        origins = np.array([column.origin for column in self.columns], float)[self.owners()]
        return origins if self.varying is None else origins[list(self.varying)]


def read(X: Any, weights: Any, centre: bool) -> tuple[Any, Schema]:
    """X as numbers, which may be shifted if `centre`. Rows of weight 0 may hold anything."""
    names, raw = split_table(X)
    if raw is None:
        array = numeric(X, "X")
        return array, Schema(None, None, array.shape[1:])
    if not raw:
        raise ValueError("X must have at least one column")
    counted = np.ones(len(raw[0][0]), bool)
    if weights is not None and not is_traced(weights) and np.size(weights) == len(counted):
        counted = np.ravel(weights) != 0
    labels = range(len(raw)) if names is None else names
    columns = tuple(_describe(each, counted, name, centre) for each, name in zip(raw, labels))
    array = _encode(raw, columns, labels, "X", counted)[0]
    plain = all(column == Column("number") for column in columns)
    return array, Schema(names, None if plain else columns, array.shape[1:])


def read_queries(queries: Any, schema: Schema) -> tuple[Any, Any]:
    """Queries as numbers, and whether each holds a category that X lacked."""
    queries = by_name(queries, schema.names)
    if len(schema.names or ()) > 1 and hasattr(queries, "infer_objects") and queries.ndim == 1:
        queries = queries.to_frame().T.infer_objects()  # one row of a pandas table
    names, raw = split_table(queries, always=schema.columns is not None)
    if raw is None:
        array = numeric(queries, "queries")
        if schema.columns is None:
            return array, False
        with own_settings():  # traced queries, whose times are in seconds
            return array - np.array([each.origin for each in schema.columns], float)[
                schema.owners()
            ], False
    columns = schema.columns or (Column("number"),) * len(schema.owners())
    if len(raw) != len(columns):
        raise ValueError(f"queries must have the {len(columns)} columns of X; got {len(raw)}")
    # As in any array of queries, a NaN among numbers concerns that query alone.
    counted = np.zeros(len(raw[0].array), bool)
    return _encode(raw, columns, names or range(len(raw)), "queries", counted)


def split_table(
    table: Any, always: bool = False
) -> tuple[tuple[Any, ...] | None, list[Values] | None]:
    """The names, and the columns; or None for those of an array of numbers, unless `always`."""
    if isinstance(table, np.ndarray) and table.dtype.kind == "f" and not always:
        return None, None  # asking narwhals would take a tenth of a prediction's time
    frame = nw.from_native(table, eager_only=True, allow_series=True, pass_through=True)
    if isinstance(frame, nw.Series):
        return None, [_from_series(frame)]
    if isinstance(frame, nw.DataFrame):
        return tuple(frame.columns), [_from_series(each) for each in frame.iter_columns()]
    if (names := column_names(table)) is not None:  # such as a batch of pyarrow's records
        return tuple(names), [_from_array(np.asarray(table[name])) for name in names]
    if is_traced(*jax.tree.leaves(table)[:1]):
        return None, None
    try:
        array = np.asarray(table)
    except ValueError:  # `numeric` explains ragged rows
        return None, None
    if array.dtype.kind not in "OUSMm" and not always:
        return None, None
    array = np.asarray(table, object) if array.dtype.kind in "US" else array
    if np.ma.is_masked(table):
        gap = np.array("NaT", array.dtype) if array.dtype.kind in "Mm" else np.array(None)
        array = np.where(np.ma.getmaskarray(table), gap, array)
    array = array.reshape(len(array), -1) if array.ndim else array.reshape(1, 1)
    return None, [_from_array(column) for column in array.T]


def _from_series(series: nw.Series) -> Values:
    dtype = series.dtype
    if dtype == nw.Datetime and dtype.time_zone is not None:  # type: ignore[attr-defined]
        in_utc = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        return Values(in_utc.to_numpy(), "time with a zone")
    if dtype.is_numeric() or dtype.is_temporal():
        return _from_array(series.to_numpy())
    entries = np.fromiter(series.to_list(), object)
    return (
        Values(entries, "category") if dtype in (nw.Categorical, nw.Enum) else _from_array(entries)
    )


def _from_array(array: np.ndarray) -> Values:
    if array.dtype != object:
        return Values(
            array, {"M": "time with no zone", "m": "duration"}.get(array.dtype.kind, "number")
        )
    gaps = missing(array)
    kinds = {_kind(entry) for entry in array[~gaps]}
    kind = "mixed" if len(kinds) > 1 else kinds.pop() if kinds else "number"
    if kind in _TIMES:
        times = np.array([_numpy_time(entry) for entry in array[~gaps]])
        array = np.full(len(array), "NaT", times.dtype)
        array[~gaps] = times
    return Values(array, kind)


def _kind(entry: Any) -> str:
    if isinstance(entry, datetime.timedelta | np.timedelta64):
        return "duration"
    if isinstance(entry, datetime.date | np.datetime64):
        return "time with a zone" if getattr(entry, "tzinfo", None) else "time with no zone"
    return "text" if isinstance(entry, str | bytes) else "number"


def _numpy_time(entry: Any) -> Any:
    """In UTC, if it has a zone."""
    if hasattr(entry, "to_numpy"):  # pandas' times have nanoseconds, which Python's lack
        return entry.to_numpy()
    if getattr(entry, "tzinfo", None):
        entry = entry.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.timedelta64(entry) if _kind(entry) == "duration" else np.datetime64(entry)


def _describe(values: Values, counted: np.ndarray, name: Any, centre: bool) -> Column:
    entries = values.array[counted & ~missing(values.array)]
    kind = _from_array(entries).kind if values.kind == "mixed" else values.kind
    if kind == "mixed":
        raise TypeError(
            f"column {name!r} of X mixes text, numbers, durations, or times with and without a "
            "zone; give it one type"
        )
    if kind not in ("text", "category"):
        return Column(kind, origin=_origin(_from_array(entries).array) if centre else 0)
    levels = tuple(sorted(set(entries), key=str))
    if kind == "text" and sum(_reads_as_number(level) for level in levels) > len(levels) / 2:
        raise TypeError(
            f"column {name!r} of X holds numbers or dates as text, such as {levels[0]!r}; convert "
            "them, or give the column a category dtype if they are labels"
        )
    if len(levels) > MOST_LEVELS:
        raise ValueError(
            f"column {name!r} of X has {len(levels)} categories; the limit is {MOST_LEVELS}. Merge "
            "the rare ones or, if it is an id, drop it or pass it as groups="
        )
    return Column("category", levels)


def _origin(entries: np.ndarray) -> int:
    """A whole number amid times or integers, if a float64 would round some of their digits."""
    if entries.dtype.kind not in "Mmiu" or len(entries) == 0:
        return 0
    if entries.dtype.kind in "iu":
        middle = int(np.sort(entries)[len(entries) // 2])
        return middle if abs(middle) > 2**53 else 0
    seconds = _numbers(entries, 0)
    return 0 if (seconds % 1 == 0).all() and np.ptp(seconds) > 0 else int(np.median(seconds))


def _reads_as_number(text: str | bytes) -> bool:
    return (
        isinstance(text, str)
        and any(c.isdigit() for c in text)
        and set(text) <= set("0123456789+-.,/:eET%$ ")
    )


def _encode(
    raw: list[Values], columns: tuple[Column, ...], names: Any, what: str, counted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    parts, unseen = [], np.zeros(len(counted), bool)
    for (each, kind), column, name in zip(raw, columns, names):
        absent = missing(each) | (~counted if what == "X" else False)
        if column.kind == "category":
            place = {level: i for i, level in enumerate(column.levels)}
            codes = np.array(
                [-1 if gone else place.get(v, -1) for v, gone in zip(each, absent)], int
            )
            part, unseen = 1.0 * (codes[:, None] == np.arange(len(place))), unseen | (codes < 0)
        else:
            entries = each[~absent]
            if kind in ("mixed", "category"):
                entries, kind = _from_array(entries)
            # A model of format 1 did not record which kind of time it had.
            fits = kind == column.kind or (column.kind == "time" and kind in _TIMES)
            if not fits and len(entries):
                raise TypeError(
                    f"column {name!r} of {what} must hold a {column.kind} in each row, as in X; "
                    f"got a {kind}"
                )
            part = np.zeros((len(each), 1), np.float32 if each.dtype == np.float32 else float)
            part[~absent, 0] = _numbers(entries, column.origin)
        part[absent] = np.nan
        require(
            (np.isfinite(part).all(1) & ~absent) | ~counted,
            each,
            f"column {name!r} of {what}",
            "must have no missing or infinite value",
        )
        parts.append(part)
    return np.concatenate(parts, 1), unseen


def _numbers(entries: np.ndarray, origin: int) -> np.ndarray:
    """Times become seconds."""
    if entries.dtype.kind in "Mm":
        start = (
            np.datetime64(origin, "s") if entries.dtype.kind == "M" else np.timedelta64(origin, "s")
        )
        return (entries - start) / np.timedelta64(1, "s")
    return entries.astype(object) - origin if origin else entries


def in_seconds(value: Any) -> Any:
    """A duration, as columns of times are read. Anything else stays as it is."""
    return _numbers(np.array(_numpy_time(value)), 0) if _kind(value) == "duration" else value


def varying(array: Any, weights: Any) -> tuple[int, ...] | None:
    """The columns that are not constant, if that is known and leaves some out."""
    if is_traced(array, weights):
        return None
    rows = array[weights > 0]
    index = np.flatnonzero((rows != rows[0]).any(0))
    return tuple(index.tolist()) if 0 < len(index) < array.shape[1] else None
