"""The k nearest rows in a few columns, by scipy's k-d tree. It runs on the host, so on CPU only."""

import contextlib
import contextvars
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jkr._engine.leave_out import LeftOut, is_left_out
from jkr.metrics import Chebyshev, Haversine, Linear, Manhattan, Metric, Periodic, Scaled

try:  # JAX may move what is experimental; the dense search then serves
    from jax.experimental.buffer_callback import buffer_callback
except ImportError:
    buffer_callback = None  # type: ignore[assignment]

_SMALL = 2**14  # rows × columns
_FEWEST_QUERIES = 512
_BATCH = 2**20  # candidates that are held at once

Query = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]  # distances and indices

_trees_by_owner: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()
_kept: contextvars.ContextVar[dict[Any, Any]] = contextvars.ContextVar("kept")


def pays(X: Array, metric: Metric, m: int) -> bool:
    """Building costs as much as some 500 dense queries, and searching fails in many columns."""
    columns = len(metric.A) if isinstance(metric, Linear) else math.prod(X.shape[1:])
    least = 2**15 if columns == 1 else max(4000, 4**columns // 2)  # a short line sorts quickly
    return (
        buffer_callback is not None and metric.indexed and m >= _FEWEST_QUERIES and len(X) >= least
    )


def pays_uncompiled(X: Array, metric: Metric, m: int) -> bool:
    """Called from Python, it also spares a compilation, which a small table would never repay."""
    is_small_or_a_line = X.size <= _SMALL or (X.shape[1:] == (1,) and m >= 32)
    return metric.indexed and (is_small_or_a_line or pays(X, metric, max(m, _FEWEST_QUERIES)))


def search(
    X: Array, present: Array, metric: Metric, queries: Array, k: int, left_out: LeftOut | None
) -> tuple[Array, Array]:
    """As `nearest.search`, and whether it finished. It gives up where a dense pass is quicker."""
    shapes = jax.ShapeDtypeStruct((len(queries), k), np.int32), jax.ShapeDtypeStruct((), bool)

    def fill(_context: Any, outputs: Any, *buffers: Any) -> None:
        X, present, metric, queries, left_out = jax.tree.map(np.asarray, buffers)
        for output, value in zip(outputs, Tree(X, present, metric).search(queries, k, left_out)):
            np.asarray(output)[...] = value

    # `pure_callback` copies its arguments on XLA's thread pool, and hangs if callbacks fill it.
    call = buffer_callback(fill, shapes, vmap_method="sequential")
    return call(X, present, metric, queries, left_out)


class Tree:
    """An index of the present rows, in NumPy. It is built once, and asked many times."""

    def __init__(self, X: np.ndarray, present: np.ndarray, metric: Metric) -> None:
        self._metric, self._n, self._is_small = metric, len(X), X.size <= _SMALL
        rows = np.flatnonzero(present)
        points = _coordinates(X.take(rows, 0), metric)
        self._rows = np.append(rows, -1).astype(np.int32)
        self._on_line = points.shape[1] == 1 and metric.monotone
        self._query = None
        if len(rows) and np.abs(points).max() < 1e30:
            self._query = _line(points) if self._on_line else _k_d_tree(points, metric)

    def search(self, queries: np.ndarray, k: int, left_out: Any) -> tuple[np.ndarray, bool]:
        """As the function `search`."""
        found, query = np.full((len(queries), k), -1, np.int32), self._query
        asked = _coordinates(queries, self._metric)
        if query is None or not np.abs(asked).max() < 1e30:
            return found, False

        def unsettled(batch: np.ndarray, count: int) -> np.ndarray:
            """Fills in `batch`; returns those whose ties or left-out rows need more candidates."""
            distances, index = query(asked[batch], count)
            distances, index = distances.astype(queries.dtype), self._rows.take(index)
            rim = distances[:, -1].copy()
            if left_out is not None:
                labels = left_out.rows.take(index, 1), left_out.queries[batch].T[..., None]
                _drop(is_left_out(*labels), distances, index)
            _break_ties(distances, index)
            found[batch] = index[:, :k]
            return batch[(distances[:, k - 1] >= rim) & (rim < np.inf)]

        # In this order, queries find their part of the index in the cache.
        pending = np.argsort(asked[:, 0]) if self._on_line else _spatial_order(asked)
        count = k + 1 + (left_out is not None)
        budget = np.inf if self._is_small else len(queries) * max(self._n // 128, 6 * count)
        while len(pending) and (budget := budget - len(pending) * count) >= 0:
            batches = np.array_split(pending, -(-len(pending) * count // _BATCH))
            pending, count = np.concatenate([unsettled(each, count) for each in batches]), 4 * count
        return found, len(pending) == 0


@contextlib.contextmanager
def kept_with(owner: Any) -> Iterator[None]:
    """Inside, `tree_of` keeps its trees for as long as `owner` lives.

    Each search must then be among the first rows of one of the owner's arrays, so that the array
    and the number of rows name a tree.
    """
    token = _kept.set(_trees_by_owner.setdefault(owner, {}))
    try:
        yield
    finally:
        _kept.reset(token)


def tree_of(X: np.ndarray, present: np.ndarray, metric: Metric) -> Tree:
    trees = _kept.get({})
    key = X.ctypes.data, len(X), np.count_nonzero(present)
    if key not in trees:
        trees[key] = Tree(X, present, metric), X  # X is held so that no other takes its address
    return trees[key][0]


def _drop(out: np.ndarray, distances: np.ndarray, index: np.ndarray) -> None:
    distances[out], index[out] = np.inf, -1
    # Mostly the nearest row alone is left out, and a shift spares a sort.
    own = out[:, 0]
    distances[own], index[own] = np.roll(distances[own], -1, 1), np.roll(index[own], -1, 1)


def _break_ties(distances: np.ndarray, index: np.ndarray) -> None:
    """Sorts each list by distance and then by index, if it is not in strict order already."""
    mixed = np.flatnonzero(((distances[:, 1:] <= distances[:, :-1]) & (index[:, 1:] >= 0)).any(1))
    order = mixed[:, None], np.lexsort((index[mixed], distances[mixed]))
    distances[mixed], index[mixed] = distances[order], index[order]


def _k_d_tree(points: np.ndarray, metric: Metric) -> Query:
    from scipy.spatial import KDTree  # here, since it would add a fifth to `import jkr`

    periods = (
        np.broadcast_to(metric.periods, points.shape[1]) if isinstance(metric, Periodic) else None
    )
    tree = KDTree(points, 32, balanced_tree=False, boxsize=periods)
    norm = {Manhattan: 1, Chebyshev: np.inf}.get(type(metric), 2)
    return functools.partial(tree.query, p=norm, workers=-1)


def _spatial_order(points: np.ndarray) -> np.ndarray:
    from scipy.spatial import KDTree

    return KDTree(points, 64, balanced_tree=False).indices


def _line(points: np.ndarray) -> Query:
    """In one column, the nearest rows are a window of the sorted ones."""
    order = np.argsort(points[:, 0])
    ordered = points[order, 0]

    def query(asked: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        extra = max(count - len(order), 0)
        line = np.pad(ordered, (0, extra), constant_values=np.inf)
        rows = np.pad(order, (0, extra), constant_values=len(order))
        starts = np.searchsorted((line[:-count] + line[count:]) / 2, asked[:, 0])
        distances = abs(np.lib.stride_tricks.sliding_window_view(line, count)[starts] - asked)
        places = np.argsort(distances, 1, kind="stable")
        return np.sort(distances, 1), rows.take(starts[:, None] + places)

    return query


@np.errstate(invalid="ignore", over="ignore")
def _coordinates(points: np.ndarray, metric: Metric) -> np.ndarray:
    """Float64 points whose Minkowski distances rank as the metric's do."""
    points = points.astype(float)
    if isinstance(metric, Scaled):
        return points * metric.w
    if isinstance(metric, Linear):
        return points @ metric.A.T
    if isinstance(metric, Periodic):  # twice, since a tiny negative wraps to the period itself
        periods = np.where(metric.periods > 0, metric.periods, np.inf)
        return np.where(metric.periods > 0, points % periods % periods, points)
    if isinstance(metric, Haversine):
        north, east = np.radians(np.where(np.abs(points[:, :1]) <= 90, points, np.nan)).T
        return np.c_[np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)]
    return points
