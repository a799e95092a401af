"""Opens format 1: a `Model` or a scikit-learn adapter that jkr 0.1 pickled.

Such a model holds its sites, not its rows, and holds them after the learned map. So the rows are
rebuilt from the sites, and are fitted again under the metric that was learned then.
"""

import codecs
import datetime
import decimal
import importlib
import io
import pickle
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jkr import metrics
from jkr._boundary.tables import Column, Schema
from jkr._core.arrays import to_float
from jkr._core.numerics import unpermute
from jkr._engine.data import Data
from jkr._engine.leave_out import shuffled
from jkr.auto.model import Description, Model, Options, Settings
from jkr.metrics import MetricLike

_ADAPTERS = ("KernelRegressor", "KernelClassifier", "MetricLearner")


class _Record:
    """Stands for any class or function that the file names. It keeps what it is given."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any, **_: Any) -> "_Record":
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


def _jax_array(_function: Any, _arguments: Any, state: Any, _aval: Any) -> np.ndarray:
    array = np.empty(0)
    array.__setstate__(state)
    return array


def _pandas(name: str) -> Callable[..., Any]:
    return lambda *arguments: getattr(importlib.import_module("pandas"), name)(*arguments)


_BUILDERS: dict[tuple[str, str], Any] = {
    ("jax", "_reconstruct_array"): _jax_array,
    ("numpy", "_reconstruct"): lambda *_: np.empty(0),
    ("numpy", "_frombuffer"): lambda data, dtype, shape, order: np.frombuffer(data, dtype).reshape(
        shape, order=order
    ),
    ("numpy", "scalar"): lambda dtype, data: (
        np.frombuffer(data, dtype)[0] if data else dtype.type()
    ),
    ("numpy", "dtype"): np.dtype,
    ("_codecs", "encode"): lambda text, _: codecs.encode(text, "latin1"),
    ("decimal", "Decimal"): decimal.Decimal,
    ("pandas", "Interval"): _pandas("Interval"),
    ("pandas", "_unpickle_timestamp"): lambda value, _, zone, unit: _pandas("Timestamp")(
        np.datetime64(value, ("s", "ms", "us", "ns")[unit - 7]).astype(str)
        + "Z" * (zone is not None)
    ),
} | {
    ("datetime", name): getattr(datetime, name)
    for name in ("date", "datetime", "time", "timedelta", "timezone")
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _BUILDERS.get((module.partition(".")[0], name)) or type(name, (_Record,), {})


def load(
    contents: bytes,
    metric: MetricLike | None,
    fit_again: Callable[..., Model],
    load_newer: Callable[..., Model],
) -> Any:
    try:
        record = _Unpickler(io.BytesIO(contents)).load()
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError("the file is a pickle that is cut short, or holds no jkr model") from error

    def model_of(record: Any) -> Model:
        if type(record).__name__ == "load":  # pickled since, through format 2
            return load_newer((record.arguments[0][0], [metric]))
        if type(record).__name__ != "Model" or not hasattr(record, "geometry"):
            raise ValueError(
                f"the file is a pickle of a {type(record).__name__}, not of a jkr model"
            )
        rows = _rows(record, metric)
        zeros = np.zeros(rows.weights.shape[:-1], np.uint32)
        return fit_again(rows, Settings(zeros, to_float(zeros)), _description(record))

    if type(record).__name__ not in _ADAPTERS:
        return model_of(record)
    adapter = getattr(importlib.import_module("jkr.sklearn"), type(record).__name__)()
    state = {k: v for k, v in vars(record).items() if k not in ("arguments", "_sklearn_version")}
    if "model_" in state:
        state["model_"] = model_of(state["model_"])
    if state.get("metric") is not None:
        state["metric"] = _metric(state["metric"], metric)
    vars(adapter).update(state)
    return adapter


def _description(old: Any) -> Description:
    columns = old.schema.columns and tuple(Column(*each.arguments) for each in old.schema.columns)
    names = [*(old.schema.names or ()), *(old.labels or [()])[0]]
    for name in names + [level for column in columns or () for level in column.levels]:
        if isinstance(name, _Record):
            raise ValueError(
                f"the model has a name of type {type(name).__name__}, which only code could build"
            )
    schema = Schema(old.schema.names, columns, old.schema.point, old.schema.varying)
    options = Options(type(old.method).__name__.lower(), old.labels is not None, False, True)
    return Description(options, schema, old.ends.output, old.labels)


def _metric(record: Any, own: MetricLike | None) -> metrics.Metric:
    name, state = type(record).__name__.lower(), vars(record) if isinstance(record, _Record) else {}
    parameters = [value for value in state.values() if isinstance(value, np.ndarray)]
    return metrics.rebuilt(name if name in metrics.BUILT_IN else None, parameters, own)


def _rows(old: Any, own_metric: MetricLike | None) -> Data:
    """With leading axes, if `vmap` had stacked several models."""
    batch = old.y_centre.shape[:-1]
    each = [_rows_of_one(old, at) for at in np.ndindex(batch)]
    n = max(len(one[0]) for one in each)

    def stacked(*fields: np.ndarray) -> np.ndarray:
        padded = [np.pad(a, [(0, n - len(a))] + [(0, 0)] * (a.ndim - 1)) for a in fields]
        return np.stack(padded).reshape(*batch, *padded[0].shape)

    X, y, weights, groups = jax.tree.map(stacked, *each)
    metric = _metric(old.metric, own_metric)
    if old.schema.varying is not None:
        metric = jax.tree.map(lambda leaf: leaf[..., list(old.schema.varying)], metric)
    origin = np.stack([old.ends.origin, 0 * old.ends.origin], len(batch))
    return Data(X, y, weights, groups, metric, origin, old.ends.level, (), ())


def _rows_of_one(old: Any, at: tuple[int, ...]) -> tuple[Any, ...]:
    if hasattr(old.method, "data"):  # all methods but the default kept their rows
        data = old.method.data
        points, y, weights = data.X[at], data.y[at], data.weights[at]
        groups = None if data.groups is None else data.groups[at]
    else:
        points, y, weights, labels = (field[at] for field in old.geometry.sites.arguments)
        site, y, weights = _split_sites(old, at, y[weights > 0], weights[weights > 0])
        points, groups = points[site], None if old.errors.correlation is None else labels[site]
    if (frame := old.frame) is not None:
        points, scales = points.astype(float), frame.scales[at].astype(float) * frame.stretch[at]
        if frame.mixing is not None:
            points = points @ np.linalg.pinv(np.eye(len(scales)) + frame.mixing[at])
        points = frame.centre[at] + points / np.where(scales == 0, np.inf, scales)
    y = old.y_centre[at] + old.y_scale[at] * y.astype(float)
    order = shuffled(weights)  # undone here, so that `fit` brings the rows into this order again
    return jax.tree.map(lambda rows: unpermute(rows, order), (points, y, weights, groups))


def _split_sites(old: Any, at: tuple[int, ...], y: Any, weights: Any) -> tuple[Any, Any, Any]:
    """Each row's site, y and weight. A site keeps its weight, its mean and its residuals' size."""
    table = old.errors.table[at]  # each site's distinct rows, and the sum of their |residuals|
    table = np.pad(table, ((0, max(len(y) - len(table), 0)), (0, 0)))[: len(y)]
    counts = weights / old.row_weight[at]
    if not np.allclose(counts, counts.round(), 1e-4, 1e-2):  # the rows had weights
        counts = table[:, 0]
    counts = counts.round().clip(1).astype(int)
    if old.labels is not None:
        centre = old.y_centre[at] + old.ends.level[at]
        shares = np.where(y + centre > 1e-4, y + centre, 0)
        sizes = np.where(shares > 0, (counts[:, None] * shares).round().clip(1), 0).astype(int)
        site, label = (each.repeat(sizes[sizes > 0]) for each in np.nonzero(sizes))
        one_hot = np.eye(y.shape[1])[label]
        return site, one_hot - centre, weights[site] * shares[site, label] / sizes[site, label]

    # A site's rows lie evenly about its mean, at the quantiles of all the residuals.
    site = np.arange(len(y)).repeat(counts)
    place = (2 * (np.arange(len(site)) - (counts.cumsum() - counts)[site]) + 1) / counts[site] - 1
    quantiles = [
        np.quantile(each[np.isfinite(each)], abs(place)) for each in old.errors.scores[at].T
    ]
    pattern = np.sign(place)[:, None] * np.transpose(quantiles)
    size = np.add.reduceat(abs(pattern), counts.cumsum() - counts) / counts[:, None]
    wanted = (
        table[:, 1:]
        / table[:, :1].clip(1)
        * (table[:, :1] > 1.01)
        * np.sqrt(1 - 1 / counts)[:, None]
    )
    residuals = pattern * (wanted / np.where(size > 0, size, np.inf))[site]
    return site, y[site] + residuals, (weights / counts)[site]
