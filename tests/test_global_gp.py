"""The global expert, against automatic differentiation and plain linear algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from support import assert_close, enable_x64
from test_fit import mean
from test_fit_cases import rms

import jkr
from jkr._core.compiling import own_settings
from jkr.auto import embedding
from jkr.auto.experts import global_gp, marginal_likelihood
from jkr.auto.experts.marginal_likelihood import Kernel, Observed, Params

KERNEL = Kernel(*np.array([0.7, 0.4, 1.3, 0.2, 0.1]))


def plain_kernel(kernel, squares, xp=np):
    r = xp.sqrt(3 * squares + 1e-30)
    matern, gaussian = (1 + r) * xp.exp(-r), xp.exp(-kernel.rate * squares / 2)
    return 1 + kernel.matern * matern + kernel.gaussian * gaussian


def test_the_written_gradient_is_that_of_the_likelihood(rng):
    points, y = rng.normal(size=(30, 5)), rng.normal(size=(30, 1, 2))
    weights, groups = rng.uniform(0.5, 2, 30) * (np.arange(30) < 25), np.arange(30) // 3
    blocks = np.array([0, 1, 1, 5, 3])
    params = Params(np.log(KERNEL), *(rng.normal(size=shape) / 2 for shape in (3, 2, (2, 3))))

    def loss(params):
        kernel = Kernel(*jnp.exp(params.kernel))
        logs = (
            params.kinds[blocks % 3] + params.columns[blocks // 3] + params.blocks.ravel()[blocks]
        )
        squares = (points[:25, None] - points[:25]) ** 2 @ jnp.exp(logs) / 2
        gram = plain_kernel(kernel, squares, jnp) + jnp.diag(kernel.noise / weights[:25])
        gram += kernel.group * (groups[:25, None] == groups[:25])
        return (
            -jax.scipy.stats.multivariate_normal.logpdf(y[:25, 0].T, np.zeros(25), gram).mean() / 25
        )

    found = marginal_likelihood.gradient(params, Observed(points, y, weights, groups), blocks, 0)[0]
    with enable_x64(True), own_settings():
        for ours, expected in zip(found, jax.grad(loss)(params)):
            np.testing.assert_allclose(ours, expected, rtol=0.01, atol=1e-4)


@pytest.mark.parametrize("by_landmarks", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_held_out_mean_is_that_of_a_fit_without_it(rng, by_landmarks, grouped):
    points, y, weights = rng.normal(size=(48, 2)), rng.normal(size=(48, 1)), rng.uniform(1, 2, 48)
    folds = np.arange(48) % 16 if grouped else None
    embed = embedding.of_metric(jkr.metrics.euclidean, points, weights > 0)
    prior = global_gp.Prior(embed, KERNEL._replace(group=0.0), None, None)
    sites = Observed(points, y, weights, None)
    if by_landmarks:  # with every site as a landmark, it is exact
        _, coefficients, means, _ = global_gp._by_landmarks(prior, sites, folds, 48)
    else:
        _, coefficients, means, _ = global_gp._exactly(prior, sites, folds)

    gram = plain_kernel(KERNEL, cdist(points, points, "sqeuclidean") / points.var(0).sum())
    noisy = gram + np.diag(KERNEL.noise / weights)
    assert_close(gram @ coefficients[:, -1], gram @ np.linalg.solve(noisy, y), 0.01)
    for i in range(48):
        kept = folds != folds[i] if grouped else np.arange(48) != i
        expected = gram[i, kept] @ np.linalg.solve(noisy[kept][:, kept], y[kept])
        assert_close(means[i], expected, 0.01)
        if grouped:
            assert_close(gram[i] @ coefficients[:, folds[i]], expected, 0.01)


@pytest.mark.parametrize(
    "metric",
    [jkr.metrics.haversine, jkr.metrics.periodic([np.inf, 360]), jkr.metrics.scaled([1, 3])],
)
def test_coordinates_keep_short_distances(rng, metric):
    a = rng.uniform([-80, 179], [80, 180], (20, 2))
    b = a + rng.uniform(0, 1, (20, 2)) - [0, 360 * (not metric.monotone)]
    metric = jax.tree.map(np.asarray, metric)
    chords = np.linalg.norm(metric.coordinates(a) - metric.coordinates(b), axis=1)
    np.testing.assert_allclose(chords, jax.vmap(metric)(a, b), rtol=2e-3)


def test_bins_measure_about_the_distance_in_ranks(rng):
    x = np.sort(rng.lognormal(0, 2, 1000))[:, None]
    layout = embedding.Layout(np.zeros(1, np.int32), np.zeros(1, np.int32))
    embed = embedding.of_columns(layout, x / x.std(), np.ones(1000, bool))
    bins = embed(x / x.std())[:, embed.blocks == embedding.BINS]
    assert np.corrcoef(((bins - bins[0]) ** 2).sum(1), np.arange(1000))[0, 1] > 0.99
    assert_close(bins.var(0).sum(), 1)


def test_a_smooth_field_on_the_sphere_is_as_good_as_under_a_tuned_gp(rng):
    points = rng.normal(size=(1500, 3))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    f = np.sin(3 * points[:, 0]) * points[:, 1] + np.cos(2 * points[:, 2])
    y, squares = f[:500] + 0.1 * rng.normal(size=500), cdist(points, points[:500], "sqeuclidean")
    best = min(  # tuned on the truth, which no fit can be
        rms(gram[500:] @ np.linalg.solve(gram[:500] + noise * np.eye(500), y) - f[500:])
        for gram in (np.exp(-rate * squares) for rate in (0.25, 0.5, 1, 2))
        for noise in (1e-4, 1e-3, 1e-2, 1e-1)
    )
    X = np.degrees([np.arcsin(points[:, 2]), np.arctan2(points[:, 1], points[:, 0])]).T
    model = jkr.fit(X[:500], y, metric=jkr.metrics.haversine)
    assert rms(mean(model, X[500:]) - f[500:]) < 1.2 * best


def test_groups_keep_the_global_expert_and_their_own_noise_out(rng):
    subjects, (X, queries) = np.arange(1000) // 5, rng.uniform(size=(2, 1000, 5))
    X[:, :3] = X[subjects, :3]
    y = np.sin(3 * X).sum(1) + 0.3 * rng.normal(size=200)[subjects] + 0.1 * rng.normal(size=1000)
    model = jkr.fit(X, y, groups=subjects)
    assert rms(mean(model, queries) - np.sin(3 * queries).sum(1)) < 0.16
    assert rms(jkr.loo_predict(model).mean - y) > 0.3


@pytest.mark.parametrize("sign", [1, -1])
def test_effects_that_multiply_are_fitted_in_logs_without_bias(rng, sign):
    X, queries = rng.normal(size=(2, 1000, 8))
    y = sign * np.exp(X.sum(1) / 3 + 0.3 * rng.normal(size=1000))
    truth = sign * np.exp(queries.sum(1) / 3 + 0.3**2 / 2)
    found = mean(jkr.fit(X, y), queries)
    assert np.median(abs(found / truth - 1)) < 0.07 and abs(found.mean() / truth.mean() - 1) < 0.04
