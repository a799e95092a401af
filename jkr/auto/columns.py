"""Turns the user's table into numeric columns, and queries into the same ones. Host only."""

import dataclasses
import datetime
from typing import Any, NamedTuple

import jax
import narwhals as nw
import numpy as np

from jkr._arrays import is_traced, missing, numeric, require
from jkr._inputs import places

MOST_LEVELS = 100
_DATES = (datetime.date, np.datetime64)
_SPANS = (datetime.timedelta, np.timedelta64)


class Column(NamedTuple):
    kind: str  # "number", "time" (in seconds) or "category" (one indicator for each level)
    levels: tuple[Any, ...] = ()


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


def read(X: Any, weights: Any) -> tuple[Any, Schema]:
    """X as numbers. Rows of weight 0 may hold anything."""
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
    columns = tuple(_describe(*each, counted, name) for each, name in zip(raw, labels))
    array = _encode([values for values, _ in raw], columns, labels, "X", counted)[0]
    plain = all(column.kind == "number" for column in columns)
    return array, Schema(names, None if plain else columns, array.shape[1:])


def read_queries(queries: Any, schema: Schema) -> tuple[Any, Any]:
    """Queries as numbers, and whether each holds a category that X lacked."""
    if (
        schema.names is not None
        and len(schema.names) > 1
        and hasattr(queries, "infer_objects")
        and queries.ndim == 1
    ):
        queries = queries.to_frame().T.infer_objects()  # one row of a pandas table
    names, raw = split_table(queries, always=schema.columns is not None)
    if raw is None:
        return numeric(queries, "queries"), False
    values = [each for each, _ in raw]
    if names is not None and schema.names is not None:
        values, names = [values[i] for i in places(schema.names, names)], schema.names
    columns = schema.columns or (Column("number"),) * len(schema.owners())
    if len(values) != len(columns):
        raise ValueError(f"queries must have the {len(columns)} columns of X; got {len(values)}")
    # As in any array of queries, a NaN among numbers concerns that query alone.
    return _encode(
        values, columns, names or range(len(values)), "queries", np.zeros(len(values[0]), bool)
    )


def split_table(
    table: Any, always: bool = False
) -> tuple[tuple[Any, ...] | None, list[tuple[np.ndarray, bool]] | None]:
    """The names, and each column with whether it was declared categorical; None if numeric."""
    if isinstance(table, np.ndarray) and table.dtype.kind == "f" and not always:
        return None, None  # asking narwhals would take a tenth of a prediction's time
    frame = nw.from_native(table, eager_only=True, allow_series=True, pass_through=True)
    if isinstance(frame, nw.Series):
        return None, [_from_series(frame)]
    if isinstance(frame, nw.DataFrame):
        return tuple(frame.columns), [_from_series(each) for each in frame.iter_columns()]
    if is_traced(*jax.tree.leaves(table)[:1]):
        return None, None
    try:
        array = np.asarray(table)
    except ValueError:  # `numeric` explains ragged rows
        return None, None
    if array.dtype.kind not in "OUSMm" and not always:
        return None, None
    array = np.asarray(table, object) if array.dtype.kind in "US" else array
    array = array.reshape(len(array), -1) if array.ndim else array.reshape(1, 1)
    return None, [(column, False) for column in array.T]


def _from_series(series: nw.Series) -> tuple[np.ndarray, bool]:
    dtype = series.dtype
    if dtype == nw.Datetime and dtype.time_zone is not None:  # type: ignore[attr-defined]
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    if dtype.is_numeric() or dtype.is_temporal():
        return series.to_numpy(), False
    return np.array(series.to_list(), object), dtype in (nw.Categorical, nw.Enum)


def _kind(values: np.ndarray) -> str:
    if values.dtype != object:
        return "time" if values.dtype.kind in "Mm" else "number"
    kinds = {
        "time"
        if isinstance(v, _DATES + _SPANS)
        else "category"
        if isinstance(v, str | bytes)
        else "number"
        for v in values[~missing(values)]
    }
    return "mixed" if len(kinds) > 1 else kinds.pop() if kinds else "number"


def _describe(values: np.ndarray, declared: bool, counted: np.ndarray, name: Any) -> Column:
    values = values[counted & ~missing(values)]
    kind = "category" if declared else _kind(values)
    if kind == "mixed":
        raise TypeError(f"column {name!r} of X mixes text with numbers or dates; give it one type")
    if kind != "category":
        return Column(kind)
    levels = tuple(sorted(set(values), key=str))
    if not declared and sum(_reads_as_number(level) for level in levels) > len(levels) / 2:
        raise TypeError(
            f"column {name!r} of X holds numbers or dates as text, such as {levels[0]!r}; convert "
            "them, or give the column a category dtype if they are labels"
        )
    if len(levels) > MOST_LEVELS:
        raise ValueError(
            f"column {name!r} of X has {len(levels)} categories; the limit is {MOST_LEVELS}. Merge "
            "the rare ones or, if it is an id, drop it or pass it as groups="
        )
    return Column(kind, levels)


def _reads_as_number(text: str | bytes) -> bool:
    return (
        isinstance(text, str)
        and any(c.isdigit() for c in text)
        and set(text) <= set("0123456789+-.,/:eET%$ ")
    )


def _encode(
    values: list[np.ndarray],
    columns: tuple[Column, ...],
    names: Any,
    what: str,
    counted: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    parts, unseen = [], np.zeros(len(counted), bool)
    for each, column, name in zip(values, columns, names):
        absent = missing(each)
        if column.kind == "category":
            place = {level: i for i, level in enumerate(column.levels)}
            codes = np.array(
                [-1 if gone else place.get(v, -1) for v, gone in zip(each, absent)], int
            )
            part, unseen = 1.0 * (codes[:, None] == np.arange(len(place))), unseen | (codes < 0)
        elif _kind(each) != column.kind and not absent.all():
            raise TypeError(
                f"column {name!r} of {what} must hold a {column.kind} in each row, as in X"
            )
        else:
            part = np.zeros((len(each), 1), np.float32 if each.dtype == np.float32 else float)
            part[~absent, 0] = _seconds(each[~absent]) if column.kind == "time" else each[~absent]
        part[absent] = np.nan
        require(
            (np.isfinite(part).all(1) & ~absent) | ~counted,
            each,
            f"column {name!r} of {what}",
            "must have no missing or infinite value",
        )
        parts.append(part)
    return np.concatenate(parts, 1), unseen


def _seconds(times: np.ndarray) -> np.ndarray:
    if times.dtype == object:
        spans = len(times) > 0 and isinstance(times[0], _SPANS)
        times = times.astype("m8[us]" if spans else "M8[us]")
    elapsed = times if times.dtype.kind == "m" else times - np.datetime64(0, "D")
    return elapsed / np.timedelta64(1, "s")


def varying(array: Any, weights: Any) -> tuple[int, ...] | None:
    """The columns that are not constant, if that is known and leaves some out."""
    if is_traced(array, weights):
        return None
    rows = array[weights > 0]
    index = np.flatnonzero((rows != rows[0]).any(0))
    return tuple(index.tolist()) if 0 < len(index) < array.shape[1] else None
