"""Names of columns, levels and classes as JSON, in a form that brings back equal values."""

import datetime
import decimal
import importlib
from typing import Any

import numpy as np


def written(value: Any, objects: list[Any] | None) -> Any:
    """`objects`, if given, takes a value of any other type, for pickle to store."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, tuple):
        return [written(each, objects) for each in value]
    if isinstance(value, np.generic) and value.dtype.kind in "biufUS":
        return written(value.item(), objects)
    if kind is bytes:
        return {"bytes": value.hex()}
    if kind in (datetime.datetime, datetime.date, datetime.time):
        return {kind.__name__: value.isoformat()}
    if kind is datetime.timedelta:
        return {"microseconds": value // datetime.timedelta(microseconds=1)}
    if kind is decimal.Decimal:
        return {"decimal": str(value)}
    if kind.__module__.startswith("pandas") and kind.__name__ in _PANDAS:
        return {
            "pandas": kind.__name__,
            "arguments": written(_PANDAS[kind.__name__](value), objects),
        }
    if objects is None:
        raise TypeError(
            f"the model has a column, a level or a class named by a {kind.__name__}, {value!r}, "
            "which a file cannot hold; name it by text or a number, or pickle the model"
        )
    objects.append(value)
    return {"object": len(objects) - 1}


def read(node: Any, objects: list[Any]) -> Any:
    match node:
        case list():
            return tuple(read(each, objects) for each in node)
        case {"bytes": text}:
            return bytes.fromhex(text)
        case {"datetime": text} | {"date": text} | {"time": text}:
            return getattr(datetime, next(iter(node))).fromisoformat(text)
        case {"microseconds": count}:
            return datetime.timedelta(microseconds=count)
        case {"decimal": text}:
            return decimal.Decimal(text)
        case {"pandas": name, "arguments": arguments} if name in _PANDAS:
            return getattr(importlib.import_module("pandas"), name)(*read(arguments, objects))
        case {"object": index}:
            return objects[index]
    return node


# The arguments that make each again. `pandas.cut` names its levels by intervals.
_PANDAS: dict[str, Any] = {
    "Interval": lambda value: (value.left, value.right, value.closed),
    "Period": lambda value: (str(value), value.freqstr),
    "Timestamp": lambda value: (value.isoformat(),),
    "Timedelta": lambda value: (value.isoformat(),),
}
