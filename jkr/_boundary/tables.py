"""Encodes the columns of a table as numbers, and those of its queries alike. Host only.

A time becomes seconds, a gap NaN, and a category an indicator for each level. Of many levels only
the common ones have indicators, and a last number, the code, says which level it is.
"""

import collections
import dataclasses
import re
from typing import Any, NamedTuple

import numpy as np

from jkr._boundary.columns import Values, from_array
from jkr._core import times

MOST_INDICATORS = 100
_FEWEST_IDS = 12  # distinct values; fewer are levels, even if each is seen once
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_CLOCK = r"\d\d?:\d\d(:\d\d(\.\d+)?)? ?([ap]m|z|utc|[+-]\d\d:?\d\d)?"
_DATE = (
    r"\d{4}[-/](0?[1-9]|1[0-2])([-/]\d\d?)?|\d\d?[-/.]\d\d?[-/.](\d\d){1,2}"
    rf"|(\d\d?[- ])?{_MONTH}[- ](\d\d?,? )?(\d\d){{1,2}}"
)
_NUMBER = r"[+-]?[$€£]?[+-]?(\d+([, .]\d{3})*([.,]\d*)?|\.\d+)(e[+-]?\d+)? ?%?"
_NUMBER_OR_DATE = re.compile(rf"\s*({_NUMBER}|({_DATE})([t ]{_CLOCK})?|{_CLOCK})\s*", re.IGNORECASE)


class Column(NamedTuple):
    kind: str  # "number", one of `times.KINDS`, "category", or "id": a category mostly seen once
    levels: tuple[Any, ...] = ()  # None among them is the gap
    origin: int = 0  # taken off before a float can round the last digits away
    common: int | None = None  # if it has a code: how many levels, the first, have indicators

    @property
    def is_categorical(self) -> bool:
        return self.kind in ("category", "id")

    @property
    def width(self) -> int:
        return (len(self.levels) or 1) if self.common is None else self.common + 1


@dataclasses.dataclass(frozen=True)
class Schema:
    """How X was read. Its points are the encoded columns, then an indicator of each one's gaps."""

    names: tuple[Any, ...] | None  # a DataFrame's
    columns: tuple[Column, ...] | None  # None if all are numbers already
    point: tuple[int, ...] = ()  # the shape of an encoded row
    varying: tuple[int, ...] | None = None  # the columns of the points in use; None for all
    gapped: tuple[int, ...] = ()  # the encoded columns that had gaps
    answers_gaps: bool = False  # in a query, wherever they are

    @property
    def width(self) -> int:
        return int(np.prod(self.point))

    @property
    def has_times(self) -> bool:
        return any(column.kind.startswith(("time", "duration")) for column in self.columns or ())

    def spans(self) -> list[tuple[Column, int, int]]:
        """Each category, with the start and the end of its encoded columns."""
        ends = np.cumsum([column.width for column in self.columns or ()], dtype=int).tolist()
        pairs = zip(self.columns or (), ends)
        return [(each, end - each.width, end) for each, end in pairs if each.is_categorical]

    def owners(self) -> np.ndarray:
        """The user's column behind each column of the points."""
        widths = [each.width for each in self.columns] if self.columns else [1] * self.width
        encoded = np.arange(len(widths), dtype=np.int32).repeat(widths)
        return np.append(encoded, encoded[list(self.gapped)])


def describe(
    raw: list[Values], names: Any, counted: np.ndarray, centre: bool
) -> tuple[Column, ...]:
    """From the `counted` rows; the others may hold anything. Numbers may move if `centre`."""
    raw = [_among(each, counted) for each in raw]
    faults = [
        f"column {name!r} {fault}"
        for name, each in zip(names or range(len(raw)), raw)
        if (fault := _fault(each))
    ]
    if faults:
        raise TypeError("X cannot be read: " + "; ".join(faults))
    return tuple(_describe(each, centre) for each in raw)


def _among(values: Values, rows: np.ndarray) -> Values:
    if rows.all():
        return values
    if values.array.dtype == object and values.kind not in ("text", "category"):
        return from_array(values.array[rows])
    return Values(values.array[rows], values.kind, values.gaps[rows])


def _fault(values: Values) -> str | None:
    if " and " in values.kind:
        return f"mixes {values.kind}: give it one type"
    if values.kind not in ("number", "text", "category", *times.KINDS):
        return f"holds values of type {values.kind}: drop it, or make numbers or labels of them"
    levels = list(dict.fromkeys(values.array[~values.gaps]))[:1000] if values.kind == "text" else []
    parsed = [each for each in levels if isinstance(each, str) and _NUMBER_OR_DATE.fullmatch(each)]
    if len(parsed) > len(levels) / 2:
        return (
            f"holds numbers or dates as text, such as {parsed[0]!r}: convert them, or give it a "
            "category dtype if they are labels"
        )
    return None


def _describe(values: Values, centre: bool) -> Column:
    if values.kind not in ("text", "category"):
        return Column(values.kind, origin=_origin(values.array[~values.gaps]) if centre else 0)
    counts = collections.Counter(np.where(values.gaps, np.array(None), values.array))
    n, once = len(values.array), list(counts.values()).count(1)
    is_id = once > max(n / 2, _FEWEST_IDS)
    if is_id and once == n:
        return Column("id", common=0)
    levels = sorted(counts, key=lambda level: (level is None, str(level)))
    if len(levels) <= MOST_INDICATORS and not is_id:
        return Column("category", tuple(levels))
    levels.sort(key=lambda level: -counts[level])
    common = sum(count >= max(n / MOST_INDICATORS, 5) for count in counts.values())
    return Column("id" if is_id else "category", tuple(levels), common=common)


def _origin(entries: np.ndarray) -> int:
    """A whole number amid times or integers, if floats would round too many of their digits."""
    if entries.dtype.kind not in "Mmiu" or len(entries) == 0:
        return 0
    if entries.dtype.kind in "iu":
        middle = int(np.sort(entries)[len(entries) // 2])
        return middle if abs(middle) > 2**53 else 0
    seconds = times.seconds(np.unique(entries))
    step = np.median(np.diff(seconds)) if len(seconds) > 1 else 0
    return 0 if abs(seconds).max() * 2**-23 < step / 100 else int(np.median(seconds))


def encode(
    raw: list[Values], columns: tuple[Column, ...], names: Any, counted: np.ndarray | None = None
) -> np.ndarray:
    """`(n, width)`, of queries; or of X, where junk in rows not `counted` becomes a gap."""
    if len(raw) != len(columns):
        raise ValueError(f"queries must have the {len(columns)} columns of X; got {len(raw)}")
    parts = []
    for values, column, name in zip(raw, columns, names or range(len(raw))):
        if counted is not None and _fault(values):
            values = values._replace(gaps=values.gaps | ~counted)
        is_categorical = column.is_categorical
        parts.append(_levels(values, column) if is_categorical else _numbers(values, column, name))
    array = np.concatenate(parts, 1, dtype=np.result_type(np.float32, *parts))
    array[are_empty(raw) & (len(raw) > 1 or None not in columns[0].levels)] = np.nan
    return array


def are_empty(raw: list[Values]) -> np.ndarray:
    """The rows that are all gaps."""
    return np.all([each.gaps for each in raw], 0)


def _levels(values: Values, column: Column) -> np.ndarray:
    """A level that X lacked has no indicator, and the code −1."""
    place = {level: i for i, level in enumerate(column.levels)}
    entries = np.where(values.gaps, np.array(None), values.array.astype(object))
    codes = np.fromiter((place.get(each, -1) for each in entries), int, len(entries))[:, None]
    if column.common is None:
        return codes == np.arange(column.width)
    return np.hstack([codes == np.arange(column.common), codes])


def _numbers(values: Values, column: Column, name: Any) -> np.ndarray:
    entries, kind = values.array[~values.gaps], values.kind
    if entries.dtype == object:
        entries, kind, _ = from_array(entries)
    # A model of format 1 did not record which kind of time it had.
    if kind != column.kind and not (column.kind == "time" and kind in times.KINDS) and len(entries):
        raise TypeError(
            f"column {name!r} of queries must hold a {column.kind} in each row, as in X; "
            f"got a {kind}"
        )
    if kind in times.KINDS:
        entries = times.seconds(entries, column.origin)
    elif column.origin:
        entries = entries.astype(object) - column.origin
    part = np.full((len(values.array), 1), np.nan, "f4" if entries.dtype == "f4" else "f8")
    part[~values.gaps, 0] = entries
    return part
