"""The k nearest rows in a few columns, by scipy's k-d tree. It runs on the host, so on CPU only."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array

from jkr._engine.leaving import LeftOut, hidden
from jkr.metrics import Chebyshev, Haversine, Linear, Manhattan, Metric, Periodic, Scaled

try:  # JAX may move what is experimental; the dense search then serves
    from jax.experimental.buffer_callback import buffer_callback
except ImportError:
    buffer_callback = None  # type: ignore[assignment]

_BATCH = 2**20  # candidates that are held at once


def pays(X: Array, metric: Metric, m: int) -> bool:
    """Building costs as much as some 500 dense queries, and searching fails in many columns."""
    columns = len(metric.A) if isinstance(metric, Linear) else math.prod(X.shape[1:])
    least = 2**15 if columns == 1 else max(4000, 4**columns // 2)  # a short line sorts quickly
    return buffer_callback is not None and metric.indexed and m >= 512 and len(X) >= least


def search(
    X: Array, present: Array, metric: Metric, queries: Array, k: int, left_out: LeftOut | None
) -> tuple[Array, Array]:
    """As `nearest.search`, and whether it finished. It gives up where a dense pass is quicker."""
    shapes = jax.ShapeDtypeStruct((len(queries), k), np.int32), jax.ShapeDtypeStruct((), bool)

    def fill(_context: Any, outputs: Any, *buffers: Any) -> None:
        for output, value in zip(outputs, _on_host(k, *jax.tree.map(np.asarray, buffers))):
            np.asarray(output)[...] = value

    # `pure_callback` copies its arguments on XLA's thread pool, and hangs if callbacks fill it.
    call = buffer_callback(fill, shapes, vmap_method="sequential")
    return call(X, present, metric, queries, left_out)


def _on_host(
    k: int, X: np.ndarray, present: np.ndarray, metric: Metric, queries: np.ndarray, left_out: Any
) -> tuple[np.ndarray, bool]:
    from scipy.spatial import KDTree  # here, since it would add a fifth to `import jkr`

    found, rows = np.full((len(queries), k), -1, np.int32), np.flatnonzero(present)
    points, asked = (_coordinates(each, metric) for each in (X.take(rows, 0), queries))
    if not (len(rows) and all(np.abs(each).max() < 1e30 for each in (points, asked))):
        return found, False
    periods = np.broadcast_to(metric.periods, X.shape[1]) if isinstance(metric, Periodic) else None
    tree = KDTree(points, 32, balanced_tree=False, boxsize=periods)
    norm, rows = {Manhattan: 1, Chebyshev: np.inf}.get(type(metric), 2), np.append(rows, -1)

    def unsettled(batch: np.ndarray, count: int) -> np.ndarray:
        """Fills in `batch`, and returns those whose ties or left-out rows need more candidates."""
        distances, index = tree.query(asked[batch], count, p=norm, workers=-1)
        distances, index = distances.astype(X.dtype), rows[index]
        rim = distances[:, -1].copy()
        if left_out is not None:
            out = hidden(left_out.rows[:, index], left_out.queries[batch].T[..., None])
            distances[out], index[out] = np.inf, -1
        mixed = np.flatnonzero((distances[:, 1:] <= distances[:, :-1]).any(1))
        order = mixed[:, None], np.lexsort((index[mixed], distances[mixed]))
        distances[mixed], index[mixed] = distances[order], index[order]
        found[batch] = index[:, :k]
        return batch[(distances[:, k - 1] >= rim) & (rim < np.inf)]

    # Queries that are near each other, taken in turn, find their part of the tree in the cache.
    pending, count = KDTree(asked, 64, balanced_tree=False).indices, k + 1 + (left_out is not None)
    budget = len(queries) * max(len(X) // 128, 6 * count)
    while len(pending) and (budget := budget - len(pending) * count) >= 0:
        batches = np.array_split(pending, -(-len(pending) * count // _BATCH))
        pending, count = np.concatenate([unsettled(each, count) for each in batches]), 4 * count
    return found, len(pending) == 0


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
