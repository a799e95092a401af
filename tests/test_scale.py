"""What only large inputs reach: the sorted line, the tree, windows, and fit's subset of probes."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from support import assert_close, rounded

import jkr
from jkr import kernels, metrics
from jkr._core.compiling import own_settings
from jkr._engine import cpu, nearest, tree, windows
from jkr._engine.leave_out import LeftOut

ROOT = Path(jkr.__file__).parents[1]
FEW = slice(0, 2100, 60)  # so few queries that they meet every row


def clusters(rng, n, d):
    centres = np.array([0, 0, 30, -50])[rng.integers(4, size=(n, 1))]
    return rounded(centres + rng.normal(size=(n, d)) * np.where(centres, 0.3, 3))


@pytest.mark.parametrize(
    ("metric", "d"),
    [
        (metrics.euclidean, 1),
        (metrics.euclidean, 3),
        (metrics.manhattan, 2),
        (metrics.chebyshev, 2),
        (metrics.scaled([1, 5]), 2),
        (metrics.linear([[1, 2, 0], [0, 1, -1]]), 3),
        (metrics.periodic([7, np.inf]), 2),
        (metrics.haversine, 2),
    ],
)
def test_an_index_finds_what_the_dense_search_does(rng, metric, d):
    X, queries, weights = clusters(rng, 5000, d), clusters(rng, 2100, d), rng.integers(3, size=5000)
    X[weights == 0], queries[60] = np.nan, np.nan
    many, few = (
        jkr.nearest_neighbors(X, each, 5, metric=metric, weights=weights)
        for each in (queries, queries[FEW])
    )
    np.testing.assert_allclose(many[0][FEW], few[0], 1e-5)
    assert np.mean(many[1][FEW] == few[1]) > 0.98
    # A tree that always gave up would pass the above, through the dense search.
    rows, asked = np.float32(X[weights > 0]), np.float32(queries[:50])
    index = tree.Tree(rows, np.ones(len(rows), bool), jax.device_get(metric))
    found, finished = index.search(asked, 5, None)
    assert finished and np.mean(np.flatnonzero(weights)[found] == many[1][:50]) > 0.98


@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize(
    ("values", "group"), [(40, 1), (2, 1), (1000, 50), (1000, 2500), (9, 4998)]
)
def test_ties_go_by_index_and_groups_stay_out(rng, d, values, group):
    X = np.sort(rng.integers(values, size=(5000, d)), 0).astype(np.float32)
    X[:, -1], labels = rng.permutation(X[:, -1]), np.arange(5000, dtype=np.int32) // group
    left_out, present = LeftOut(labels[None], labels[:600, None]), np.ones(5000, bool)
    search = jax.jit(own_settings()(nearest.search), static_argnums=4)
    distances = np.where(labels[:600, None] == labels, np.inf, cdist(X[:600], X))
    expected = np.argsort(distances, 1, kind="stable")[:, :6]
    expected[np.take_along_axis(distances, expected, 1) == np.inf] = -1
    for each in (search, nearest.search):  # compiled, and from Python
        np.testing.assert_array_equal(
            each(X, present, metrics.euclidean, X[:600], 6, left_out), expected
        )


@pytest.mark.parametrize(("n", "k"), [(65, 64), (257, 32), (3001, 64), (3001, 20)])
def test_the_sorting_network_ranks_as_numpy_does(rng, n, k):
    scores = np.float32(rng.permuted(np.tile(np.arange(n), (5, 1)), axis=1))
    values, places = jax.jit(own_settings()(cpu.roughly_smallest), static_argnums=1)(scores, k)
    assert_close((values, places), (np.sort(scores)[:, :k], np.argsort(scores)[:, :k]), 0)


def test_trees_under_vmap_and_grad(rng):
    X, queries = rounded(rng.normal(size=(2, 5000, 2))), rounded(rng.normal(size=(600, 2)))
    total = jax.value_and_grad(lambda q, X: jkr.nearest_neighbors(X, q, 1)[0].sum())
    sums, slopes = jax.jit(jax.vmap(total, (None, 0)))(queries, X)
    assert_close(sums, [cdist(queries, each).min(1).sum() for each in X])
    assert_close(np.linalg.norm(slopes, axis=2), np.ones((2, 600)))


def test_the_tree_answers_and_keeps_float64(rng, x64):
    X = 1 + 1e-9 * rng.normal(size=(5000, 2))
    search = jax.jit(tree.search, static_argnums=4)
    found, finished = search(X, np.ones(5000, bool), metrics.euclidean, X[:600], 3, None)
    assert finished and (np.array(found) == np.argsort(cdist(X[:600], X), 1)[:, :3]).all()


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_only_a_cpu_calls_the_host(platform):
    def both(X):
        return jkr.nearest_neighbors(X, X, 3), jkr.vsm.fit(X, X[:, 0])

    traced = jax.jit(both).trace(jax.ShapeDtypeStruct((5000, 2), np.float32))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("callback" in text) == (platform == "cpu" == jax.default_backend())


@pytest.fixture
def large(rng, monkeypatch):
    """Bandwidths run from an empty ball to one that holds every row."""
    monkeypatch.setattr(windows, "pays", lambda data, reach, width: len(reach.h) > 2000)
    X, queries, weights = clusters(rng, 7001, 2), clusters(rng, 2100, 2), rng.integers(3, size=7001)
    h = np.where(queries[:, 0] > 4, 90, np.where(queries[:, 1] > 0, 0.05, 0.7))
    return X, np.sin(X[:, 0]) + rng.normal(size=7001), queries, h, 1.0 * weights


@pytest.mark.parametrize("metric", [metrics.scaled([1, 2]), metrics.periodic([7, np.inf])])
def test_windows_give_the_dense_fit(large, metric):
    X, y, queries, h, weights = large
    options = {"kernel": kernels.tricube, "metric": metric, "weights": weights}
    many, few = (
        jkr.local_fit(X, y, queries[each], h[each], **options) for each in (slice(None), FEW)
    )
    assert {0, jkr.Status.EMPTY_BALL} == set(few.status.tolist())
    assert_close(jax.tree.map(lambda field: field[FEW], many), few)


def test_windows_give_the_dense_gradient(large):
    def total(X, y, queries, h, weights, each):
        options = {"kernel": kernels.epanechnikov, "weights": weights}
        return jkr.kernel_estimate(X, y, queries[each], h[each], **options)

    many = jax.grad(lambda *a: total(*a, slice(None))[FEW].sum(), range(4))
    few = jax.grad(lambda *a: total(*a, FEW).sum(), range(4))
    assert_close(jax.jit(many)(*large), jax.jit(few)(*large), 1e-3)


def test_windows_leave_a_row_out_and_count_balls(large):
    X, y, queries, *_ = large
    inside = (cdist(X[FEW], X) <= 0.1) & (np.arange(7001)[FEW, None] != np.arange(7001))
    expected = np.where(
        inside.any(1), inside @ y / inside.sum(1).clip(1), (y.sum() - y[FEW]) / 7000
    )
    assert_close(jkr.loo_estimate(X, y, 0.1, kernel=kernels.box)[FEW], expected)
    counts = (cdist(queries, X)[..., None] <= [0.3, 0.1]).sum(1)
    assert (
        np.mean(np.round(7001 * np.array(jkr.ball_mass(X, queries, [0.3, 0.1]))) == counts) > 0.999
    )


def test_a_window_holds_few_of_the_rows(rng):
    """The kernel reports how many rows each query is shown."""
    pairs = []

    def counted(u):
        jax.debug.callback(lambda values: pairs.append(values.size), jax.numpy.ones(u.shape))
        return 1 - u

    X, kernel = (
        rng.uniform(size=(40_000, 2)),
        kernels.Kernel(jax.tree_util.Partial(counted), compact=True),
    )
    jkr.kernel_estimate(X, X[:, 0], X[:4000], 0.01, kernel=kernel).block_until_ready()
    jax.effects_barrier()
    assert 0 < np.mean(pairs) < 40_000 / 10


def test_threads_do_not_hang_each_other():
    """In a process of its own, since a hang could not be interrupted."""
    program = """
import concurrent.futures, numpy as np, jkr
X = np.random.default_rng(0).normal(size=(4000, 12))
call = lambda _: np.array(jkr.kernel_estimate(X[:300], X[:300, 0], X, 2.0, degree=1))
results = list(concurrent.futures.ThreadPoolExecutor(8).map(call, range(24)))
assert np.allclose(results, X[:, 0], atol=0.01)
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, timeout=200)


def test_rows_past_the_probes_still_count(rng):
    def chirp(x):
        return np.sin(2 / (x + 0.02))

    x, queries = rng.uniform(size=200_000), rng.uniform(size=2000)
    y = chirp(x) + rng.normal(size=len(x))
    model = jkr.fit(x, y)
    found = jkr.predict(model, queries)
    few = jkr.predict(jkr.fit(x, y, weights=np.arange(len(x)) < 60_000), queries)
    assert np.mean((found.mean - chirp(queries)) ** 2) < 0.7 * np.mean(
        (few.mean - chirp(queries)) ** 2
    )
    lower, upper = jkr.predict_interval(model, queries)
    assert_close(np.mean(upper - lower), 2 * 1.645, 0.02)
