"""The k nearest rows in a few columns, by scipy's k-d tree. It runs on the host, so on CPU only."""

import functools
import math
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
_BATCH = 2**20  # candidates that are held at once


def pays(X: Array, metric: Metric, m: int) -> bool:
    """Building costs as much as some 500 dense queries, and searching fails in many columns."""
    columns = len(metric.A) if isinstance(metric, Linear) else math.prod(X.shape[1:])
    least = 2**15 if columns == 1 else max(4000, 4**columns // 2)  # a short line sorts quickly
    return buffer_callback is not None and metric.indexed and m >= 512 and len(X) >= least


def pays_uncompiled(X: Array, metric: Metric, m: int) -> bool:
    """Called from Python, it also spares a compilation, which a small table would never repay."""
    return metric.indexed and (
        X.size <= _SMALL or (X.shape[1:] == (1,) and m >= 32) or pays(X, metric, m)
    )


def search(
    X: Array, present: Array, metric: Metric, queries: Array, k: int, left_out: LeftOut | None
) -> tuple[Array, Array]:
    """As `nearest.search`, and whether it finished. It gives up where a dense pass is quicker."""
    shapes = jax.ShapeDtypeStruct((len(queries), k), np.int32), jax.ShapeDtypeStruct((), bool)

    def fill(_context: Any, outputs: Any, *buffers: Any) -> None:
        for output, value in zip(outputs, search_on_host(k, *jax.tree.map(np.asarray, buffers))):
            np.asarray(output)[...] = value

    # `pure_callback` copies its arguments on XLA's thread pool, and hangs if callbacks fill it.
    call = buffer_callback(fill, shapes, vmap_method="sequential")
    return call(X, present, metric, queries, left_out)


def search_on_host(
    k: int, X: np.ndarray, present: np.ndarray, metric: Metric, queries: np.ndarray, left_out: Any
) -> tuple[np.ndarray, bool]:
    """`search`, in NumPy."""
    found, rows = np.full((len(queries), k), -1, np.int32), np.flatnonzero(present)
    points, asked = (_coordinates(each, metric) for each in (X.take(rows, 0), queries))
    if not (len(rows) and all(np.abs(each).max() < 1e30 for each in (points, asked))):
        return found, False
    on_line = points.shape[1] == 1 and metric.monotone
    query, pending = _line(points, asked) if on_line else _tree(points, asked, metric)
    rows = np.append(rows, -1).astype(np.int32)

    def unsettled(batch: np.ndarray, count: int) -> np.ndarray:
        """Fills in `batch`, and returns those whose ties or left-out rows need more candidates."""
        distances, index = query(asked[batch], count)
        distances, index = distances.astype(X.dtype), rows.take(index)
        rim = distances[:, -1].copy()
        if left_out is not None:
            out = is_left_out(left_out.rows.take(index, 1), left_out.queries[batch].T[..., None])
            distances[out], index[out] = np.inf, -1
            # Mostly the nearest row alone is left out, and a shift spares a sort.
            own = out[:, 0]
            distances[own], index[own] = np.roll(distances[own], -1, 1), np.roll(index[own], -1, 1)
        mixed = np.flatnonzero(
            ((distances[:, 1:] <= distances[:, :-1]) & (index[:, 1:] >= 0)).any(1)
        )
        order = mixed[:, None], np.lexsort((index[mixed], distances[mixed]))
        distances[mixed], index[mixed] = distances[order], index[order]
        found[batch] = index[:, :k]
        return batch[(distances[:, k - 1] >= rim) & (rim < np.inf)]

    count = k + 1 + (left_out is not None)
    budget = np.inf if X.size <= _SMALL else len(queries) * max(len(X) // 128, 6 * count)
    while len(pending) and (budget := budget - len(pending) * count) >= 0:
        batches = np.array_split(pending, -(-len(pending) * count // _BATCH))
        pending, count = np.concatenate([unsettled(each, count) for each in batches]), 4 * count
    return found, len(pending) == 0


def _tree(points: np.ndarray, asked: np.ndarray, metric: Metric) -> tuple[Any, np.ndarray]:
    """`query(asked, count)`, and an order in which queries find their part of it in the cache."""
    from scipy.spatial import KDTree  # here, since it would add a fifth to `import jkr`

    periods = (
        np.broadcast_to(metric.periods, points.shape[1]) if isinstance(metric, Periodic) else None
    )
    tree = KDTree(points, 32, balanced_tree=False, boxsize=periods)
    norm = {Manhattan: 1, Chebyshev: np.inf}.get(type(metric), 2)
    query = functools.partial(tree.query, p=norm, workers=-1)
    return query, KDTree(asked, 64, balanced_tree=False).indices


def _line(points: np.ndarray, asked: np.ndarray) -> tuple[Any, np.ndarray]:
    """The same in one column, where the nearest rows are a window of the sorted ones."""
    order = np.argsort(points[:, 0])

    def query(asked: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        extra = max(count - len(order), 0)
        line = np.pad(points[order, 0], (0, extra), constant_values=np.inf)
        rows = np.pad(order, (0, extra), constant_values=len(order))
        starts = np.searchsorted((line[:-count] + line[count:]) / 2, asked[:, 0])
        distances = abs(np.lib.stride_tricks.sliding_window_view(line, count)[starts] - asked)
        places = np.argsort(distances, 1, kind="stable")
        return np.sort(distances, 1), rows.take(starts[:, None] + places)

    return query, np.argsort(asked[:, 0])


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
