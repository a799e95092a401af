"""`fit` and `predict`: accuracy against independent yardsticks, and the contract under JAX.

Concrete rows are padded to a few sizes, so tests with 505 to 1,008 rows share a compilation.
"""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, dots, is_full_precision

import jkr
from jkr import Status
from jkr._core.compiling import compiled
from jkr.auto.experts import local_gp, local_polynomial
from jkr.auto.neighborhoods import Neighborhood

GRID = np.linspace(0.01, 0.99, 500)


def steps(x):
    return (x > 0.3) - 2.0 * (x > 0.6) + np.sin(3 * x)


def curve(seed=0, n=1000, noise=0.1, function=steps):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=n)
    return x, function(x) + noise * rng.normal(size=n)


def wave(X):
    return np.sin(3 * X[:, 0]) * np.cos(2 * X[:, 1])


def table(seed=0, n=1000, d=4):
    rng = np.random.default_rng(seed)
    X, queries = rng.uniform(-1, 1, (n, d)), rng.uniform(-1, 1, (500, d))
    return X, wave(X) + 0.1 * rng.normal(size=n), queries


def mean(model, queries):
    return np.asarray(jkr.predict(model, queries).mean)


def error(model, queries, truth):
    return np.mean((mean(model, queries) - truth) ** 2)


def best_single_error(x, y, queries, truth):
    """A Gaussian local mean in NumPy, at the bandwidth that the truth picks."""
    kernels = (
        np.exp(-(((queries[:, None] - x) / h) ** 2) / 2) for h in np.geomspace(1e-3, 0.2, 20)
    )
    return min(np.mean((w @ y / w.sum(1) - truth) ** 2) for w in kernels)


@pytest.fixture(scope="module")
def on_curve():
    return jkr.fit(*curve())


@pytest.fixture(scope="module")
def on_table():
    return jkr.fit(*table()[:2])


def test_it_beats_the_best_single_bandwidth():
    def chirp(x):
        return np.sin(2 / (x + 0.06))

    for seed in range(3):
        x, y = curve(seed, function=chirp)
        ours = error(jkr.fit(x, y), GRID, chirp(GRID))
        assert ours < 0.7 * best_single_error(x, y, GRID, chirp(GRID))


def test_the_bandwidth_narrows_at_a_jump_and_has_the_users_units(on_curve):
    near, far = (
        jkr.predict(on_curve, [0.297, 0.303, 0.597, 0.603]),
        jkr.predict(on_curve, GRID[350:]),
    )
    assert 3 * np.median(near.bandwidth) < np.median(far.bandwidth)
    assert np.median(near.effective_neighbors) < np.median(far.effective_neighbors)
    x, y = curve()
    moved = jkr.predict(jkr.fit(1024 * x + 1.7e9, y), 1024 * GRID[350:] + 1.7e9)
    assert_close(
        (moved.mean, moved.bandwidth / 1024, moved.status),
        (far.mean, far.bandwidth, far.status),
        0.02,
    )


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("outputs", [1, 3])
def test_the_local_polynomials_are_weighted_least_squares(rng, place, outputs):
    offsets, y, w = rng.normal(size=(64, 2)), rng.normal(size=(64, outputs)), rng.uniform(1, 2, 64)
    offsets = offsets[np.argsort((offsets**2).sum(1))]
    distances, rungs = np.linalg.norm(offsets, axis=1), (23, 32, 45, 63)
    near = Neighborhood(
        *(place(each[None, None]) for each in (np.arange(64), distances, offsets, y, w))
    )
    found = np.reshape(local_polynomial.on_cells(near).mean[..., 0], (3, len(rungs)))
    for (degree, rung), value in np.ndenumerate(found):
        a, b = (offsets / (1.001 * distances[rungs[rung]])).T
        design = np.c_[np.ones(64), a, b, a * a, a * b, b * b][:, : (1, 3, 6)[degree]]
        kernel = w * np.maximum(1 - a * a - b * b, 0)
        penalty = (0.01 * (rung < 3) + 1e-5 * kernel.sum()) * np.diag(
            np.arange(design.shape[1]) > 0
        )
        solved = np.linalg.solve(design.T * kernel @ design + penalty, design.T * kernel @ y)
        assert_close(value, solved[0, 0])


def test_the_local_gp_and_its_gradient(rng, x64):
    offsets, y = rng.normal(size=(40, 3)), rng.normal(size=(40, 1))

    def plain(offsets):
        z = np.r_[offsets, np.zeros((1, 3))] * 0.3 / np.sqrt((offsets[:32] ** 2).sum(1).mean())
        gaps = z[:, None] - z
        K = 1 + np.exp(-abs(gaps).sum(2) / 3**0.5) / 2 + np.exp(-(gaps**2).sum(2)) / 2
        return K[-1, :-1] @ np.linalg.solve(K[:-1, :-1] + (np.exp(-2) + 1e-4) * np.eye(40), y[:, 0])

    ours = compiled(
        jax.value_and_grad(
            lambda o: local_gp.posterior_mean(local_gp.initial(3, float), o, y, np.ones(40))[0][0]
        )
    )
    (value, gradient), step = ours(offsets), 1e-6 * rng.normal(size=offsets.shape)
    slope = (plain(offsets + step) - plain(offsets - step)) / 2e-6
    assert_close((value, (gradient * step).sum() / 1e-6), (plain(offsets), slope), 1e-5)


def test_twenty_useless_columns_cost_little_and_have_no_importance():
    errors = np.zeros(2)
    for seed in range(2):
        X, y, queries = table(seed, n=2000, d=22)
        models = {d: jkr.fit(X[:, :d], y) for d in (22, 2)}
        errors += [error(model, queries[:, :d], wave(queries)) for d, model in models.items()]
        importance = np.asarray(jkr.feature_importance(models[22]))
        assert importance[:2].sum() > 0.95 and importance.sum() == pytest.approx(1)
    assert errors[0] < 1.5 * errors[1]


def test_units_and_constant_columns_change_nothing(on_table):
    X, y, queries = table()
    units = np.array([1000, 1, 1e-3, 1])
    scaled = jkr.fit(X * units, y * 1e-4)
    assert_close(mean(scaled, queries * units) * 1e4, mean(on_table, queries), 0.02)
    wider = jkr.fit(np.c_[X, np.full(1000, 7)], y)
    assert_close(mean(wider, np.c_[queries, np.zeros(500)]), mean(on_table, queries))
    assert jkr.feature_importance(wider)[4] == 0
    assert_close(wider.metric([*X[0], 7], [*X[1], 0]), on_table.metric(X[0], X[1]))


def test_the_learned_metric_serves_other_functions(on_table):
    X, y, queries = table()

    def knn_error(metric):
        index = np.asarray(jkr.nearest_neighbors(X, queries, 10, metric=metric)[1])
        return np.mean((y[index].mean(1) - wave(queries)) ** 2)

    assert knn_error(on_table.metric) < knn_error(jkr.metrics.euclidean) / 3


@pytest.mark.parametrize("method", ["lepski", "vsm", "global"])
def test_the_other_methods_are_the_existing_functions(method):
    x, y = curve(n=250)
    model = jkr.fit(x, y, method=method)
    if method == "lepski":
        expected = jkr.select_bandwidth(x, y, GRID, jkr.rules.calibrated(x, y)).mean
    elif method == "vsm":  # at the r with the least leave-one-out loss
        trials = [jkr.vsm.Params(np.zeros(1), log_r) for log_r in np.linspace(-2, 1.5, 15)]
        lists = jkr.vsm.neighbors(trials[0], x)
        expected = jkr.vsm.predict(
            min(trials, key=lambda p: jkr.vsm.loss(p, x, y, lists)), x, y, GRID
        )
    else:  # at the degree with the least leave-one-out error
        trials = [{"h": jkr.cv_bandwidth(x, y, degree=each), "degree": each} for each in (0, 1)]
        best = min(trials, key=lambda each: np.mean((jkr.loo_estimate(x, y, **each) - y) ** 2))
        expected = jkr.kernel_estimate(x, y, GRID, **best)
    assert_close(mean(model, GRID), expected, 2e-3)
    lower, upper = jkr.predict_interval(model, curve(1)[0])
    assert 0.84 < np.mean((lower <= curve(1)[1]) & (curve(1)[1] <= upper)) < 0.96


def test_vsm_learns_its_metric_and_reports_progress():
    X, y, _ = table(n=250)
    reports = []
    model = jax.block_until_ready(jkr.fit(X, y, method="vsm", callback=reports.append))
    jax.effects_barrier()
    assert sum(jkr.feature_importance(model)[:2]) > 0.8
    assert [each.step for each in reports] == list(range(1, len(reports) + 1)) != []


def test_a_given_metric_wraps_and_several_outputs_share_it(rng):
    x = rng.uniform(0, 2 * np.pi, 250)
    y = np.c_[np.sin(x), 100 * np.cos(x)] + [0.05, 5] * rng.normal(size=(250, 2))
    model = jkr.fit(x, y, metric=jkr.metrics.periodic(2 * np.pi))
    assert_close(mean(model, [0, 4 * np.pi]) / [1, 100], [[0, 1], [0, 1]], 0.04)


def test_points_that_are_not_vectors(rng):
    def kendall(a, b):
        return jnp.sum((a[:, None] < a) & (b[:, None] > b))

    rankings = np.array([rng.permutation(5) for _ in range(250)])
    model = jkr.fit(rankings, 1.0 * (rankings[:, 0] < rankings[:, 1]), metric=kendall)
    assert_close(mean(model, [[0, 4, 1, 2, 3], [4, 0, 1, 2, 3]]), [1, 0], 0.1)
    with pytest.raises(TypeError, match="metric"):
        jkr.feature_importance(model)


def test_jit_and_vmap_over_ragged_curves_with_bad_data():
    sizes, queries = (120, 40, 120), GRID[::25]
    x, y = np.full((2, 3, 120), np.nan)
    for i, n in enumerate(sizes):
        x[i, :n], y[i, :n] = curve(i, n)
    weights, y[2, 5] = 1.0 * np.isfinite(x), np.nan
    found = jax.jit(jax.vmap(lambda x, y, w: jkr.predict(jkr.fit(x, y, weights=w), queries)))(
        x, y, weights
    )
    for i in range(2):
        alone = jkr.predict(jkr.fit(*curve(i, sizes[i])), queries)
        assert_close(tuple(each[i] for each in found), tuple(alone), 5e-3)
    assert np.isnan(found.mean[2]).all() and (found.status[2] == Status.NON_FINITE).all()


def test_vmap_over_many_curves_is_bounded_in_memory():
    curves = jax.ShapeDtypeStruct((2000, 200), np.float32)
    many = jax.jit(jax.vmap(lambda x, y: jkr.predict(jkr.fit(x, y), x).mean))
    assert many.lower(curves, curves).compile().memory_analysis().temp_size_in_bytes < 5e8


def test_predict_is_differentiable_in_the_queries():
    model = jkr.fit(*curve(noise=0.003, function=lambda x: np.sin(3 * x)))
    queries = np.r_[GRID[50:450:40], curve()[0][0], 100].astype(np.float32)
    slopes = jax.jit(jax.vmap(jax.grad(lambda q: jkr.predict(model, q).mean)))(queries)
    assert_close(slopes, 3 * np.cos(3 * queries) * (queries < 1), 0.15)


@pytest.mark.parametrize("method", ["adaptive", "vsm", "global"])
def test_gradients_across_tiles_are_the_slopes_of_a_plane(method):
    X, _, queries = table(n=250, d=2)
    model, queries = jkr.fit(X, X @ [2, -1], method=method), np.tile(0.8 * queries, (2, 1))
    slopes = jax.grad(lambda q: jkr.predict(model, q).mean.sum())(queries)
    assert_close(np.mean(slopes, 0), [2, -1], 0.2 if method == "vsm" else 0.02)


def test_every_matmul_has_full_precision():
    X, y, queries = table(n=70)

    def slope(arrays):
        model = jkr.fit(*arrays)
        return jax.grad(lambda q: jkr.predict(model, q).mean.sum())(queries[:2])

    found = dots(slope, (X, y))
    assert found and all(map(is_full_precision, found))


def test_new_data_and_sizes_compile_nothing(on_curve, compilations):
    for m in (1, 20, 500):
        jkr.predict(on_curve, GRID[:m])
    compilations.clear()
    model = jkr.fit(*curve(1, 900))
    for m in (0, 2, 77, 1500):
        assert jkr.predict(model, np.linspace(0, 1, m)).mean.shape == (m,)
    assert not compilations


def test_intervals_under_jit_and_for_one_query(on_curve):
    lower, upper = jkr.predict_interval(on_curve, GRID, level=0.8)
    traced = jax.jit(lambda level: jkr.predict_interval(on_curve, GRID[7], level=level))
    assert_close(traced(0.8), (lower[7], upper[7]))
    assert_close(jkr.predict_interval(on_curve, GRID[7], level=0.8), (lower[7], upper[7]))
    assert np.isnan(traced(1.5)).all()


def test_a_model_pickles_and_fit_is_deterministic(on_table):
    X, y, queries = table()
    for model in (pickle.loads(pickle.dumps(on_table)), jkr.fit(X, y)):
        np.testing.assert_array_equal(mean(model, queries), mean(on_table, queries))


def test_a_query_depends_on_no_other(on_table):
    queries = table()[2]
    crowd = jkr.predict(on_table, np.r_[queries, np.full((1, 4), 1e12), np.full((1, 4), np.nan)])
    assert_close(crowd.mean[0], mean(on_table, queries[0]))
    assert crowd.status[-2:].tolist() == [Status.EXTRAPOLATED, Status.NON_FINITE]
    assert np.isnan(crowd.mean[-1]) and np.mean(crowd.status[:-2] != 0) < 0.01
