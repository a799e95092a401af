"""Tells `jax.export` how to serialise jkr's pytrees: the results, and a model as an argument."""

import json
from typing import Any

from jax import export

from jkr._boundary import literals
from jkr.auto import storage
from jkr.auto.model import Description, Model, Prediction, Settings, Slope
from jkr.lepski import Selection
from jkr.smoothing import LocalFit
from jkr.vsm import Params


def register() -> None:
    results = Prediction, Slope, LocalFit, Selection, Params
    for kind in (*results, Model, Settings, *storage.PARTS.values()):
        name = f"jkr.{kind.__name__}"
        if issubclass(kind, tuple):
            export.register_namedtuple_serialization(kind, serialized_name=name)
        else:
            export.register_pytree_node_serialization(
                kind, serialized_name=name, serialize_auxdata=_written, deserialize_auxdata=_read
            )


def _written(static_fields: tuple[Any, ...]) -> bytes:
    def field(value: Any) -> Any:
        if isinstance(value, Description):
            return storage.written_description(value, None)
        return [literals.written(value, None)]

    return json.dumps([field(each) for each in static_fields]).encode()


def _read(text: bytes) -> tuple[Any, ...]:
    def field(node: Any) -> Any:
        if isinstance(node, dict):
            return storage.read_description(node, [])
        return literals.read(node[0], [])

    return tuple(field(each) for each in json.loads(text))
