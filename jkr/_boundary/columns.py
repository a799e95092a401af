"""Splits the user's table into its columns, and tells what each holds. Host only."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import narwhals as nw
import numpy as np

from jkr._core import times
from jkr._core.arrays import column_names, missing
from jkr._core.numerics import is_traced


class Values(NamedTuple):
    """One column as it came."""

    array: np.ndarray
    kind: str  # "number", "text", "category", one of `times.KINDS`, or the types that it holds
    gaps: np.ndarray


def by_name(queries: Any, names: Sequence[Any] | None) -> Any:
    """A table's columns, or the entries of a pandas row, in the order of the `names` of X."""
    if names is None:
        return queries
    present = column_names(queries)
    is_series = present is None and hasattr(queries, "to_frame")
    if is_series and len(names) > 1 and set(getattr(queries, "index", ())) & set(names):
        return by_name(queries.to_frame().T, names).iloc[0]
    if present is None or present == list(names):
        return queries
    if lacking := set(names).difference(present):
        name = next(each for each in names if each in lacking)
        raise ValueError(f"queries lack the column {name!r} of X; they have {present}")
    is_arrow = hasattr(type(queries), "column_names")
    return queries.select(list(names)) if is_arrow else queries[list(names)]


def split(table: Any, always: bool = False) -> list[Values] | None:
    """The columns; or None for an array of numbers or a table of floats, unless `always`."""
    if isinstance(table, np.ndarray | jax.Array) and table.dtype.kind in "biuf" and not always:
        return None  # asking narwhals would take a tenth of a prediction's time
    names = column_names(table)
    if names is not None and len(set(names)) < len(names):  # which narwhals refuses
        return split(np.asarray(table), always)
    frame = nw.from_native(table, eager_only=True, allow_series=True, pass_through=True)
    if isinstance(frame, nw.Series):
        return [_from_series(frame)]
    if isinstance(frame, nw.DataFrame):
        if not always and frame.columns and all(each.is_float() for each in frame.schema.dtypes()):
            return None
        return [_from_series(each) for each in frame.iter_columns()]
    if names is not None:  # such as a batch of pyarrow's records
        return [from_array(np.asarray(table[name])) for name in names]
    if is_traced(*jax.tree.leaves(table)[:1]) or hasattr(table, "toarray"):
        return None
    try:
        array = np.asarray(table)
    except (ValueError, jax.errors.TracerArrayConversionError):  # `numeric` deals with these
        return None
    if array.dtype.kind not in "OUSMm" and not always:
        return None
    array = np.asarray(table, object) if array.dtype.kind in "US" else array
    if np.ma.is_masked(table):
        gap = np.array("NaT", array.dtype) if array.dtype.kind in "Mm" else np.array(None)
        array = np.where(np.ma.getmaskarray(table), gap, array)
    array = array.reshape(len(array), -1) if array.ndim else array.reshape(1, 1)
    return [from_array(column) for column in array.T]


def _from_series(series: nw.Series) -> Values:
    dtype = series.dtype
    if isinstance(dtype, nw.Datetime) and dtype.time_zone is not None:
        in_utc = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        return from_array(in_utc.to_numpy())._replace(kind="time with a zone")
    if dtype.is_numeric() or dtype in (nw.Boolean, nw.Datetime, nw.Date, nw.Duration):
        return from_array(series.to_numpy())
    entries = np.fromiter(series.to_list(), object)
    if dtype in (nw.Categorical, nw.Enum):
        return Values(entries, "category", series.is_null().to_numpy())
    return from_array(entries)  # narwhals takes pandas' objects for strings by the first few


def from_array(array: np.ndarray) -> Values:
    gaps = missing(array)
    if array.dtype != object:
        kinds = {"M": "time with no zone", "m": "duration", "c": "complex"}
        return Values(array, kinds.get(array.dtype.kind, "number"), gaps)
    entries = array[~gaps]
    of_each_type = {(type(each), getattr(each, "tzinfo", None) is None): each for each in entries}
    kind = " and ".join(sorted(set(map(_kind, of_each_type.values())))) or "number"
    if kind in times.KINDS:
        found = np.array([times.as_numpy(entry) for entry in entries])
        array = np.full(len(array), "NaT", found.dtype)
        array[~gaps] = found
    return Values(array, kind, gaps)


def _kind(entry: Any) -> str:
    if isinstance(entry, str | bytes):
        return "text"
    is_number = hasattr(entry, "__float__") and np.ndim(entry) == 0 and not np.iscomplexobj(entry)
    return times.kind_of(entry) or ("number" if is_number else type(entry).__name__)
