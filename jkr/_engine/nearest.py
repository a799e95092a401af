"""The k nearest rows, exactly.

On a CPU, one column is searched along a sorted line, and a few by a tree; on an accelerator, by
blocks. Otherwise a matmul proposes a few more candidates than are needed, and differences rank
them. If its rounding could have hidden a nearer row, the tile is searched again by differences.
"""

import functools
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Int, Shaped

from jkr._core import devices
from jkr._core.numerics import anywhere, finite_rows, is_traced, namespace
from jkr._engine import blocks, line, tree
from jkr._engine.backend import fixed_tile, on_cpu, tile_size
from jkr._engine.batching import map_each
from jkr._engine.cpu import NETWORK, ranks_roughly, roughly_smallest
from jkr._engine.data import Data
from jkr._engine.distances import Space
from jkr._engine.leave_out import LeftOut, is_left_out, labels_of, shuffled, with_labels
from jkr._engine.ranking import block_size, in_order, smallest
from jkr._engine.stages import hot
from jkr._engine.tiles import map_tiles, over_queries, where_needed, with_zero_columns
from jkr.metrics import Cosine, Embedded, Euclidean, Metric, euclidean

_FAR = 1e37  # the score of a row that must not be found


def nearest(
    data: Data, queries: Shaped[Array, "m ..."], k: int, left_out: LeftOut | None = None
) -> Int[Array, "m k"]:
    """Indices of cleaned rows, nearest first. Ties go by a fixed shuffle."""
    order = shuffled(data.weights)
    if left_out is not None:
        left_out = LeftOut(left_out.rows[:, order], left_out.queries)
    found = search(data.X[order], data.weights[order] > 0, data.metric, queries, k, left_out)
    return namespace(found).where(found < 0, found, order[found])


def search(
    X: Shaped[Array, "n ..."],
    present: Bool[Array, " n"],
    metric: Metric,
    queries: Shaped[Array, "m ..."],
    k: int,
    left_out: LeftOut | None = None,
    *,
    exact: bool = True,
    dense: bool = False,
) -> Int[Array, "m k"]:
    """`nearest` for rows that are shuffled already.

    A place holds −1 once the rows run out. A query with a NaN distance has −2 throughout. Without
    `exact` the matmul and the nearest blocks are trusted, which is good enough to train on. `dense`
    rules out the tree.
    """
    chex.assert_shape([present, queries], [X.shape[:1], (None, *X.shape[1:])])
    if not is_traced(X, queries):
        return _search_from_python(X, present, metric, queries, k, left_out, exact)
    X, metric, queries = lax.stop_gradient((X, metric, queries))
    if isinstance(metric, Cosine):  # directions rank alike by Euclid, and so by a matmul
        X, queries = (jax.vmap(metric.direction)(each) for each in (X, queries))
        sound = finite_rows(queries) & jnp.isfinite(X).all()
        found = search(
            X, present, euclidean, jnp.nan_to_num(queries), k, left_out, exact=exact, dense=dense
        )
        return jnp.where(sound[:, None], found, -2)

    def among_all(share: tuple[Array, Array | None]) -> Array:
        return _among_all(X, present, metric, share[0], k, with_labels(left_out, share[1]), exact)

    def for_an_accelerator(share: tuple[Array, Array | None]) -> Array:
        if not blocks.pays(X, metric, len(share[0]), k, exact):
            return among_all(share)
        found, is_exact = blocks.search(
            X, present, metric, share[0], k, with_labels(left_out, share[1])
        )
        if not exact:
            return found
        again = where_needed(among_all, share, ~is_exact, traced_tile=1024)
        return jnp.where(is_exact[:, None], found, again)

    def for_a_cpu(share: tuple[Array, Array | None]) -> Array:
        queries, out = share[0], with_labels(left_out, share[1])

        def in_jax() -> Array:
            # One pass of the sorting network is as quick as the line, and compiles sooner.
            one_pass = not exact and len(X) <= NETWORK and ranks_roughly(len(queries), len(X), k)
            if line.pays(X, metric, len(queries), k) and not one_pass:
                return line.search(X, present, queries, k, out)
            return among_all(share)

        def by_tree() -> Array:
            found, finished = tree.search(X, present, metric, queries, k, out)
            return lax.cond(finished, lambda: found, in_jax)

        if not dense and tree.pays(X, metric, len(queries)):
            return lax.platform_dependent(cpu=by_tree, default=in_jax)
        return in_jax()

    labels = labels_of(left_out)
    return devices.split(for_a_cpu if on_cpu() else for_an_accelerator, (queries, labels))


def search_prefixes(
    X: Array, counts: Array, most: tuple[int, ...], metric: Metric, queries: Array, k: int
) -> Int[Array, "m levels k"]:
    """For each i, a rough `search` among the first `counts[i]` rows: at most `most[i]`."""

    def among_first(count: Array, size: int = most[0]) -> Array:
        return search(X[:size], count > np.arange(size), metric, queries, k, exact=False)

    # One program serves every level, unless masking the later rows would cost more than compiling.
    if on_cpu() or not is_traced(X, queries) or most[0] * len(queries) < 2**28:
        return map_each(among_first, counts).swapaxes(0, 1)
    return jnp.stack(list(map(among_first, counts, most)), 1)


def _search_from_python(
    X: Any, present: Any, metric: Metric, queries: Any, k: int, left_out: Any, exact: bool
) -> Any:
    """For the stages of a plain `fit`: a tree needs no compiling, and a dense pass takes tiles."""
    if tree.pays_uncompiled(X, metric, len(queries)):
        found, finished = tree.tree_of(X, present, metric).search(queries, k, left_out)
        if finished:
            return found
    if isinstance(metric, Euclidean):
        X, queries = with_zero_columns(X), with_zero_columns(queries)
    if left_out is None:  # so that one program serves both
        left_out = LeftOut(np.zeros((1, len(X)), np.int32), np.ones((len(queries), 1), np.int32))
    tile = fixed_tile(max(size for size in (32, 256, 1280) if size <= max(32, 2 * len(queries))))
    shared, per_query = (X, present, metric, left_out.rows), (queries, left_out.queries)
    on_tile = functools.partial(_search_a_tile, k=k, exact=exact)
    return over_queries(on_tile, shared, per_query, tile=tile, traced_tile=tile)


@hot
def _search_a_tile(shared: Any, tile: Any, *, k: int, exact: bool) -> Array:
    (X, present, metric, row_labels), (queries, labels) = shared, tile
    return search(
        X, present, metric, queries, k, LeftOut(row_labels, labels), exact=exact, dense=True
    )


def _among_all(
    X: Array,
    present: Array,
    metric: Metric,
    queries: Array,
    k: int,
    left_out: LeftOut | None,
    exact: bool,
) -> Array:
    alone = len(queries) == 1
    by_matmul = isinstance(metric, Embedded) and X.shape[1] > 3 and not alone
    wanted = k + max(2, k // 16, min(X.shape[1] // 12, 8)) if by_matmul and exact else k
    rough = not exact and metric.total and ranks_roughly(len(queries), len(X), k)
    block = 1 if alone else block_size(len(X), wanted)
    padding = max(-len(X) % block, wanted + 1 - len(X))
    X = jnp.concatenate([X, jnp.repeat(X[:1], padding, 0)])
    penalty = jnp.where(jnp.pad(present, (0, padding)), 0, _FAR)
    space = Space(X, metric, penalty, alone)

    def on_tile(tile: tuple[Array, Array | None]) -> Array:
        points, labels = tile

        def masked(scores: Array) -> Array:
            if left_out is None or labels is None:
                return scores
            rows = jnp.pad(left_out.rows, ((0, 0), (0, padding)))
            return jnp.where(is_left_out(rows, labels.T[..., None]), _FAR, scores)

        def ranked(scores: Array, index: Array) -> tuple[Array, Array]:
            squares = jax.vmap(space.squared_between)(points, X[index])
            squares, place = in_order(jnp.where(scores < _FAR / 2, squares, jnp.inf))
            found = jnp.take_along_axis(jnp.where(scores < _FAR / 2, index, -1), place, 1)
            return squares[:, k - 1], found[:, :k]

        def by_differences() -> Array:
            squares = space.exact(points).squared
            scores = masked(jnp.maximum(jnp.minimum(squares, _FAR / 4), penalty))
            values, index = smallest(scores, k, block)
            if scores.dtype == jnp.float32:
                found = jnp.where(values < _FAR / 2, index, -1)
            else:  # float32 ranks float64 scores exactly, once they are taken from near the k-th
                _, index = smallest(scores - values[:, -1:], k, block)
                found = ranked(jnp.take_along_axis(scores, index, 1), index)[1]
            return (
                found if metric.total else jnp.where(jnp.isnan(squares).any(1)[:, None], -2, found)
            )

        if rough:
            squares = (
                space.by_matmul(points) if by_matmul else space.exact(points).squared + penalty
            )
            scores, index = roughly_smallest(masked(jnp.nan_to_num(squares, nan=_FAR)), k)
            return jnp.where(scores < _FAR / 2, index, -1)
        if not by_matmul:
            return by_differences()
        scores, index = smallest(masked(space.by_matmul(points)), wanted, block)
        if not exact:
            return jnp.where(scores < _FAR / 2, index, -1)
        kth, found = ranked(scores, index)
        # No row that was passed over is nearer than `floor`; or it is, but only by a rounding.
        floor = scores[:, -1].astype(kth.dtype) * (1 - 2e-7) - 4 * space.rounding(points)
        settled = (kth * (1 - 200 * jnp.finfo(kth.dtype).eps) <= jnp.maximum(floor, 0)) | (
            floor > _FAR / 2
        )
        unsure = anywhere(~(settled & space.in_range(points)))
        return lax.cond(unsure, by_differences, lambda: found)

    labels = labels_of(left_out)
    return map_tiles(
        on_tile, (queries, labels), tile_size(max(len(X), wanted * X[0].size), least=32)
    )
