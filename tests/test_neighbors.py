"""`nearest_neighbors` against a brute-force search in float64."""

import jax
import numpy as np
import pytest
import reference
from support import assert_close, assert_gradients, rounded, sample

import jkr
from jkr import metrics

K = 10


def assert_exact(
    X, queries, k=K, metric=metrics.euclidean, by=reference.euclidean, rtol=1e-5, **options
):
    """The rows found are distinct, and lie at the k least distances, whichever way ties fall."""
    distances, index = map(
        np.asarray, jkr.nearest_neighbors(X, queries, k, metric=metric, **options)
    )
    truth = np.array([by.distances(query, X) for query in queries])
    truth[:, np.asarray(options.get("weights", np.ones(len(X)))) == 0] = np.inf
    if "leave_out" in options:
        truth[np.arange(len(queries)), options["leave_out"]] = np.inf
    least = np.sort(truth, 1)[:, :k]
    np.testing.assert_allclose(np.take_along_axis(truth, index, 1), least, rtol)
    np.testing.assert_allclose(distances, least, 10 * rtol)
    assert (np.diff(distances) >= 0).all()
    assert (np.diff(np.sort(index)) > 0).all()
    return index


def wide(rng):
    """Enough columns for the matmul, and rows for blocks, which they do not fill evenly."""
    return rounded(rng.normal(size=(1003, 16))), rounded(rng.normal(size=(40, 16)))


ROWS, _, QUERIES, _ = sample(d=6)
W, A, PERIODS = np.arange(1.0, 7), ROWS[:3], [1, np.inf, 0.5, 2, np.inf, 1]
FIRST = np.arange(6) == 0
METRICS = {
    **{
        name: (getattr(metrics, name), getattr(reference, name))
        for name in ("euclidean", "manhattan", "chebyshev", "cosine", "hamming", "haversine")
    },
    "scaled": (metrics.scaled(W), reference.scaled(W)),
    "linear": (metrics.linear(A), reference.linear(A)),
    "periodic": (metrics.periodic(PERIODS), reference.periodic(PERIODS)),
    "gower": (metrics.gower(ROWS, FIRST), reference.gower(ROWS, FIRST)),
    "function": (lambda a, b: abs(a - b).sum(), reference.manhattan),
}


@pytest.mark.parametrize("name", METRICS)
def test_every_metric(name):
    X, queries = ROWS, QUERIES
    if name == "hamming":
        X, queries = X > 0, queries > 0
    if name == "haversine":
        X, queries = (each[:, :2] * [80, 180] for each in (X, queries))
    assert_exact(X, queries, K, *METRICS[name])


@pytest.mark.parametrize(
    ("n", "m", "d", "k"), [(9001, 701, 16, K), (9001, 701, 2, 1), (1003, 40, 70, 200)]
)
def test_blocks_and_several_tiles(rng, n, m, d, k):
    X = rounded(rng.normal(size=(n, d)))
    own = rng.integers(n, size=m)
    assert_exact(X, X[own], k, leave_out=own, weights=rng.integers(4, size=n))


@pytest.mark.parametrize("change", ["none", "far clusters", "wild row", "wild query", "lattice"])
def test_where_a_matmul_loses_digits(rng, change):
    X, queries = wide(rng)
    if change == "far clusters":
        X[::2, 0] += 1e4
        queries[::2, 0] += 1e4
    elif change == "wild row":
        X[7] = 1e12
    elif change == "wild query":
        queries[7] = 1e12
    elif change == "lattice":
        X, queries = np.sign(X), np.sign(queries)
    assert_exact(np.float32(X), np.float32(queries))


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_units(rng, unit):
    assert_exact(*(unit * each for each in wide(rng)))


def test_timestamps_are_centred_before_the_cast(rng):
    assert_exact(*(1.7e9 + each for each in wide(rng)))


def test_many_copies(rng):
    X, queries = wide(rng)
    X = X[np.arange(len(X)) % 5]
    assert_exact(X, queries)
    assert_exact(X, X[:40])


@pytest.mark.parametrize("d", [1, 16])
def test_ties_favour_no_part_of_a_sorted_file(d):
    X = np.outer(np.arange(1003) % 40, np.ones(d))
    index = assert_exact(X, X[:40])
    assert 0.4 < np.mean(index < 500) < 0.6


def test_leaving_out_a_row_keeps_its_copy(rng):
    X, own = wide(rng)[0], np.arange(40)
    X[40:80] = X[:40]
    index = assert_exact(X, X[own], leave_out=own)
    np.testing.assert_array_equal(index[:, 0], own + 40)


@pytest.mark.parametrize("d", [1, 16])
def test_when_the_rows_run_out(mode, d):
    X, weights = np.outer([0.0, 1, np.nan, 3], np.eye(d)[0]), np.array([1, 1, 0, 1])
    found = mode(jkr.nearest_neighbors)(X, X[0], num_neighbors=6, weights=weights, leave_out=0)
    assert_close(found, ([1, 3, *[np.inf] * 4], [1, 3, *[-1] * 4]))


@pytest.mark.parametrize("d", [2, 16])
def test_x64_tells_near_ties_apart(x64, rng, d):
    X = rng.normal(size=(1003, d))
    X *= (1 + 1e-12 * rng.permutation(len(X)))[:, None] / np.linalg.norm(X, axis=1, keepdims=True)
    assert_exact(X, np.zeros((3, d)), rtol=1e-14)
    X[: K // 2] *= 0.5  # a few clear winners ahead of the ties
    assert_exact(X, np.zeros((3, d)), rtol=1e-14)
    assert_exact(X, rng.normal(size=(3, d)), rtol=1e-14)


def test_distances_are_differentiable(x64):
    def total(X, queries, w):
        return jkr.nearest_neighbors(X, queries, K, metric=metrics.scaled(w))[0].sum()

    assert_gradients(total, ROWS, QUERIES, W)


def test_the_gradient_is_finite_on_a_row():
    gradient = jax.grad(lambda X: jkr.nearest_neighbors(X, X[0], 2)[0].sum())
    assert np.isfinite(jax.jit(gradient)(ROWS)).all()


def test_a_nan_query_finds_nothing():
    distances, index = jkr.nearest_neighbors(ROWS, np.r_[np.nan * QUERIES[:1], QUERIES[1:]], K)
    assert np.isnan(distances[0]).all()
    assert (index[0] == -1).all()
    assert (index[1:] >= 0).all()


def test_integers_do_not_wrap_around():
    found = jkr.nearest_neighbors(np.uint8([0, 255, 3]), np.uint8(4), 3)
    assert_close(found, ([1, 4, 251], [2, 0, 1]))


def test_the_date_line():
    X = np.array([[0, 170], [0, -179.9]])
    found = jkr.nearest_neighbors(X, [0, 179.9], 1, metric=metrics.haversine)
    assert_close(found, ([22.239], [1]), 1e-3)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_neighbors", 0),
        ("num_neighbors", 2.5),
        ("leave_out", 60),
        ("leave_out", -1),
        ("leave_out", 1.0),
        ("leave_out", [1, 2]),
    ],
)
def test_bad_options_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        jkr.nearest_neighbors(ROWS, QUERIES[0], **{"num_neighbors": K, name: value})
