"""Times, periods and durations, which jkr counts in seconds."""

import datetime
from typing import Any

import numpy as np

KINDS = ("time with no zone", "time with a zone", "duration")


def kind_of(entry: Any) -> str | None:
    """One of `KINDS`, or None. A time of day is the duration since midnight."""
    if isinstance(entry, datetime.timedelta | np.timedelta64 | datetime.time):
        return "duration"
    if isinstance(entry, datetime.date | np.datetime64) or hasattr(entry, "start_time"):
        return "time with a zone" if getattr(entry, "tzinfo", None) else "time with no zone"
    return None


def as_numpy(entry: Any) -> Any:
    """In UTC, if it has a zone. A period stands at its start."""
    entry = getattr(entry, "start_time", entry)
    if hasattr(entry, "to_numpy"):  # pandas' times have nanoseconds, which Python's lack
        return entry.to_numpy()
    if isinstance(entry, datetime.time):
        midnight = datetime.datetime.min
        entry = datetime.datetime.combine(midnight, entry, None) - midnight
    if getattr(entry, "tzinfo", None):
        entry = entry.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.timedelta64(entry) if kind_of(entry) == "duration" else np.datetime64(entry)


def seconds(times: np.ndarray, origin: int = 0) -> np.ndarray:
    start = np.datetime64(origin, "s") if times.dtype.kind == "M" else np.timedelta64(origin, "s")
    return (times - start) / np.timedelta64(1, "s")


def in_seconds(value: Any, name: str, x_has_times: bool = True) -> Any:
    """Of a duration, or of several. Anything else stays as it is."""
    first = value
    while getattr(first, "ndim", isinstance(first, list | tuple)) and len(first):
        if getattr(getattr(first, "dtype", None), "kind", "O") not in "Om":
            return value
        first = next(iter(first))
    if kind_of(first) != "duration":
        return value
    if not x_has_times:
        raise TypeError(f"{name} is a duration, but X holds plain numbers; give it in their units")
    array = np.asarray(value)
    found = [seconds(np.array(as_numpy(each))) for each in array.ravel()]
    return np.reshape(found, array.shape)
