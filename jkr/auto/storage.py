"""`save` and `load`: a model as one `.npz` of arrays and a JSON header. See docs/storage.md."""

import copyreg
import dataclasses
import io
import json
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jkr import kernels, lepski, metrics
from jkr._boundary import calling, inputs, literals
from jkr._boundary.tables import Column, Schema
from jkr._core.arrays import to_float
from jkr._core.numerics import is_traced
from jkr._engine.data import PER_ROW, Data
from jkr.auto import (
    adaptive,
    aggregation,
    api,
    baselines,
    embedding,
    format1,
    gaps,
    level_effects,
    metric_learning,
    neighborhoods,
    pools,
    prepare,
    quantiles,
    uncertainty,
)
from jkr.auto.experts import global_gp, links, local_gp, marginal_likelihood
from jkr.auto.model import Description, Fitted, Model, Options, Settings
from jkr.metrics import Metric, MetricLike

FORMAT = 2
ESTIMATOR = 4  # raise it with any change to what `fit` finds; older files are then fitted again

_ROWS = (*PER_ROW, "origin", "level")
PARTS = {
    each.__name__: each
    for each in (
        *(Fitted, Data, gaps.Gaps, prepare.Scaling, prepare.Target, prepare.Sites),
        *(
            prepare.HeldOut,
            aggregation.Answer,
            aggregation.LocalEvidence,
            pools.ByMean,
            quantiles.Distribution,
        ),
        *(metric_learning.LinearMap, neighborhoods.Index, aggregation.Aggregation),
        *(adaptive.Adaptive, adaptive.Experts, global_gp.GlobalGP, local_gp.Hyperparameters),
        *(
            embedding.Embedding,
            marginal_likelihood.Kernel,
            links.Warp,
            links.Unwarping,
            links.Softmax,
        ),
        *(level_effects.LevelEffects, level_effects.Shifts),
        *(baselines.Global, baselines.Lepski, baselines.Vsm, lepski.Rule),
        *(uncertainty.Uncertainty, uncertainty.Clusters, *metrics.BUILT_IN.values()),
    )
}


def save(path: str | os.PathLike[str], model: Model) -> None:
    """Writes `model` to one `.npz` file, with no pickle in it. If this fails, an older file stays.

    A metric of your own is code, which the file cannot hold: give it to `load` again.

    Example:
        >>> import pathlib, tempfile
        >>> path = pathlib.Path(tempfile.mkdtemp(), "line.npz")
        >>> jkr.save(path, jkr.fit(np.arange(20.0), 2 * np.arange(20.0)))
        >>> float(jkr.predict(jkr.load(path), [4.5]).mean[0].round())
        9.0
    """
    if not isinstance(model, Model):
        raise TypeError(
            f"model must be a jkr.Model, as in save(path, model); got {type(model).__name__}"
        )
    contents, target = _pack(model, None), Path(path).resolve()
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            np.savez(file, **contents)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def load(path: Any, *, metric: MetricLike | None = None) -> Any:
    """The `Model` that `save` wrote. It runs no code from the file.

    It also opens a `Model` or a scikit-learn adapter that jkr 0.1 pickled. A model from another
    version of the method, or of another float width, is fitted again from its rows.

    Args:
        path: the file.
        metric: your own metric, if the model was fitted with one.
    """
    # A pickled model is its file's bytes, with the Python objects that a file cannot hold.
    contents, objects = path if isinstance(path, tuple) else (Path(path).read_bytes(), [metric])
    if contents.startswith(b"\x80"):
        return format1.load(contents, metric, _fit_again, load)
    try:
        with np.load(io.BytesIO(contents), allow_pickle=False) as file:
            arrays = dict(file)
        header = json.loads(arrays["jkr"].tobytes())
        version = int(header["format"])
    except (ValueError, TypeError, KeyError, EOFError, OSError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{path} is not a model that jkr.save wrote, or it is cut short"
        ) from error
    if version > FORMAT:
        raise ValueError(f"{path} has format {version}, from a newer jkr; upgrade to open it")
    return _unpack(header, arrays, objects)


def _pack(model: Model, objects: list[Any] | None) -> dict[str, Any]:
    """`objects`, if given, takes what has no form in a file. Its first is the user's metric."""
    if is_traced(*jax.tree.leaves(model)):
        raise TypeError("model is traced; return it from jit or vmap, and store it then")
    given = model.rows.metric
    arrays = {name: getattr(model.rows, name) for name in _ROWS} | model.settings._asdict()
    arrays |= {
        f"metric {i}": leaf
        for i, leaf in enumerate(jax.tree.leaves(given) if _name_of(given) else ())
    }
    header = {
        "format": FORMAT,
        "metric": _name_of(given),
        **written_description(model.description, objects),
        "estimator": ESTIMATOR,
        "fitted": _written((model.metric, model.fitted, model.stand_ins), arrays),
    }
    arrays["jkr"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    return {name: np.asarray(array) for name, array in arrays.items() if array is not None}


def written_description(description: Description, objects: list[Any] | None) -> dict[str, Any]:
    return {
        "options": description.options._asdict(),
        "schema": literals.written(dataclasses.astuple(description.schema), objects),
        "output": description.output,
        "labels": literals.written(description.labels, objects),
    }


def read_description(header: dict[str, Any], objects: list[Any]) -> Description:
    names, columns, *rest = literals.read(header["schema"], objects)
    schema = Schema(names, columns and tuple(Column(*each) for each in columns), *rest)
    labels = literals.read(header["labels"], objects)
    return Description(Options(**header["options"]), schema, tuple(header["output"]), labels)


def _unpack(header: dict[str, Any], arrays: dict[str, Any], objects: list[Any]) -> Model:
    description = read_description(header, objects)
    parameters = [arrays[name] for name in ("metric 0", "metric 1") if name in arrays]
    given = metrics.rebuilt(header["metric"], parameters, objects[0])
    stored = {name: arrays.get(name) for name in _ROWS}
    rows = Data(**stored, metric=given, point=(), output=())  # type: ignore[arg-type]
    settings = Settings(arrays["seed"], to_float(arrays.get("min_bandwidth", 0 * arrays["seed"])))
    if header["estimator"] != ESTIMATOR or rows.y.dtype != to_float(0).dtype:
        return _fit_again(rows, settings, description)
    metric, fitted, stand_ins = _read(header["fitted"], arrays, given)
    rows = dataclasses.replace(rows, valid=np.ones(rows.weights.shape[:-1], bool))
    return Model(*calling.on_device((metric, fitted, stand_ins, rows, settings)), description)


def _fit_again(rows: Data, settings: Settings, description: Description) -> Model:
    if rows.weights.ndim > 1:  # models that `vmap` stacked
        rows = dataclasses.replace(rows, valid=np.ones(len(rows.y), bool))
        each = (jax.tree.map(lambda a, i=i: a[i], (rows, settings)) for i in range(len(rows.y)))
        models = [_fit_again(one, its_settings, description) for one, its_settings in each]
        return calling.on_device(jax.tree.map(lambda *leaves: np.stack(leaves), *models))
    X = rows.X + rows.origin.astype(float).sum(0) if rows.X.dtype.kind == "f" else rows.X
    y = rows.y.astype(float) + rows.level
    data = inputs.rows(X, y, rows.metric, rows.weights, rows.groups)
    data = dataclasses.replace(data, codes=rows.codes, has_y=rows.has_y)
    return api.fit_rows(data, settings, description)


def _name_of(metric: Metric) -> str | None:
    return next((name for name, kind in metrics.BUILT_IN.items() if type(metric) is kind), None)


def _written(part: Any, arrays: dict[str, Any]) -> Any:
    """The fitted parts as JSON. Their arrays go into `arrays`."""
    if isinstance(part, jax.Array | np.ndarray):
        arrays[name := f"fitted {len(arrays)}"] = part
        return {"array": name}
    if isinstance(part, kernels.Kernel) or (isinstance(part, Metric) and not _name_of(part)):
        return {"given": isinstance(part, Metric)}  # a rule's kernel is the box
    if type(part) in PARTS.values():
        fields = part._asdict() if hasattr(part, "_asdict") else vars(part)
        return {
            "part": type(part).__name__,
            "fields": {k: _written(v, arrays) for k, v in fields.items()},
        }
    return [_written(each, arrays) for each in part] if isinstance(part, tuple) else part


def _read(node: Any, arrays: dict[str, Any], given: Metric) -> Any:
    match node:
        case {"array": name}:
            return arrays[name]
        case {"given": is_metric}:
            return given if is_metric else kernels.box
        case {"part": name, "fields": fields}:
            return PARTS[name](**{k: _read(v, arrays, given) for k, v in fields.items()})
        case list():
            return tuple(_read(each, arrays, given) for each in node)
    return node


def _pickled(model: Model) -> tuple[Any, ...]:
    given, file = model.rows.metric, io.BytesIO()
    objects = [None if _name_of(given) else getattr(given, "function", given)]
    np.savez(file, **_pack(model, objects))
    return load, ((file.getvalue(), objects),)


load.__module__ = "jkr"  # the one name that a pickle holds
copyreg.pickle(Model, _pickled)
