"""Smoothing at a given bandwidth, against the NumPy reference and statsmodels."""

import jax.numpy as jnp
import numpy as np
import pytest
import reference
from support import assert_close, assert_gradients, rounded, sample

import jkr
from jkr import kernels, metrics

X, Y, QUERIES, WEIGHTS = sample()
GROUPS = np.arange(len(X)) % 12 * 7
W, A, PERIODS = np.array([2.0, -0.5]), np.array([[1.0, 0.7]]), np.array([1.25, np.inf])
GRIDS = {
    "even": np.linspace(0.01, 2.5, 24),
    "geometric": np.geomspace(0.01, 2.5, 24),
    "unsorted": np.random.default_rng(0).permutation(np.geomspace(0.01, 2.5, 12).repeat(2)),
}


def unchanged(points):
    return points


def near_the_date_line(points):
    return rounded(np.stack([50 + 20 * points[:, 0], (30 * points[:, 1]) % 360 - 180], 1))


def one_category(points):
    return np.stack([points[:, 0], np.round(points[:, 1])], 1)


# name: (jkr's metric, the reference's, a map of the sample into its domain, h, degree)
METRICS = {
    "manhattan": (metrics.manhattan, reference.manhattan, unchanged, 0.5, 1),
    "chebyshev": (metrics.chebyshev, reference.chebyshev, unchanged, 0.4, 1),
    "scaled": (metrics.scaled(W), reference.scaled(W), unchanged, 0.5, 1),
    "linear": (metrics.linear(A), reference.linear(A), unchanged, 0.4, 1),
    "periodic": (metrics.periodic(PERIODS), reference.periodic(PERIODS), unchanged, 0.4, 1),
    "haversine": (metrics.haversine, reference.haversine, near_the_date_line, 900.0, 1),
    "cosine": (metrics.cosine, reference.cosine, unchanged, 0.2, 0),
    "hamming": (metrics.hamming, reference.hamming, lambda x: np.round(2 * x).astype(int), 0.4, 0),
    "gower": (
        metrics.gower(one_category(X), [False, True]),
        reference.gower(one_category(X), [False, True]),
        one_category,
        0.2,
        0,
    ),
    "function": (lambda a, b: jnp.abs(a - b).sum(), reference.manhattan, unchanged, 0.5, 0),
}


def assert_fit(fit, expected, degree, tolerance=1e-4):
    for field in ("mean", "stderr", "mass", "effective_neighbors"):
        assert_close(getattr(fit, field), getattr(expected, field), tolerance)
    if degree:
        size = np.abs(expected.slope).max()
        assert_close(fit.slope / size, expected.slope / size, tolerance)
    else:
        assert fit.slope is None
    assert not fit.status.any()


@pytest.mark.parametrize(
    ("name", "degree"),
    [*((name, 0) for name in reference.KERNELS), ("gaussian", 1), ("gaussian", 2), ("tricube", 2)],
)
def test_kernels_and_degrees(name, degree):
    kernel, h = getattr(kernels, name), np.linspace(0.8, 1.2, len(QUERIES))
    u = np.array([0, 0.3, 1, 1.001, 4])
    assert_close(kernel(u), reference.kernel_values(name, u), 1e-6)
    fit = jkr.local_fit(X, Y, QUERIES, h, kernel=kernel, degree=degree, weights=WEIGHTS)
    expected = reference.local_fit(X, Y, QUERIES, h, name, degree=degree, weights=WEIGHTS)
    assert_fit(fit, expected, degree)


@pytest.mark.parametrize("kernel", [lambda u: jnp.exp(-u), kernels.from_log(lambda u: -u)])
def test_a_users_kernel(kernel):
    fit = jkr.local_fit(X, Y, QUERIES, 0.3, kernel=kernel)
    assert_fit(fit, reference.local_fit(X, Y, QUERIES, 0.3, "exponential"), 0)


@pytest.mark.parametrize("name", METRICS)
def test_metrics(name):
    metric, plain, place, h, degree = METRICS[name]
    rows, queries = place(X), place(QUERIES)
    fit = jkr.local_fit(rows, Y, queries, h, metric=metric, degree=degree)
    assert_fit(fit, reference.local_fit(rows, Y, queries, h, metric=plain, degree=degree), degree)


@pytest.mark.parametrize(("rank", "d"), [(3, 3), (6, 6), (7, 6), (9, 5)])
def test_a_linear_map_of_any_size(rng, rank, d):
    rows, y, queries, _ = sample(d=d)
    matrix = rounded(rng.normal(size=(rank, d)) / rank)
    for kernel in ("gaussian", "epanechnikov"):
        ours = {"kernel": getattr(kernels, kernel), "metric": metrics.linear(matrix)}
        theirs = {"kernel": kernel, "metric": reference.linear(matrix)}
        expected = reference.local_fit(rows, y, queries, 0.8, **theirs).mean
        assert_close(jkr.kernel_estimate(rows, y, queries, 0.8, **ours), expected)


@pytest.mark.parametrize("name", [name for name, case in METRICS.items() if case[-1] == 0])
def test_a_polynomial_needs_offsets(name):
    with pytest.raises(ValueError, match="degree"):
        jkr.kernel_estimate(X, Y, QUERIES, 1.0, metric=METRICS[name][0], degree=1)


def test_groups_cluster_the_standard_error():
    options = {"degree": 1, "weights": WEIGHTS, "groups": GROUPS}
    expected = reference.local_fit(X, Y, QUERIES, 0.5, **options)
    assert_fit(jkr.local_fit(X, Y, QUERIES, 0.5, **options), expected, 1)


def test_batch_and_output_axes():
    y, queries = np.stack([Y, 2 * Y, -Y], 1), QUERIES[:4]
    h = np.array([[0.3, 0.4], [0.5, 0.6]])
    expected = reference.local_fit(X, y.reshape(-1, 6), queries, h.ravel()).mean
    estimate = jkr.kernel_estimate(X, y, queries.reshape(2, 2, 2), h)
    assert_close(estimate, expected.reshape(2, 2, 3, 2))


@pytest.mark.parametrize("grid", GRIDS)
def test_box_path_and_ball_mass(grid):
    radii = GRIDS[grid]
    path = jkr.kernel_path(X, Y, QUERIES, radii, kernel=kernels.box, weights=WEIGHTS)
    assert_close(path, reference.kernel_path(X, Y, QUERIES, radii, kernel="box", weights=WEIGHTS))
    masses = jkr.ball_mass(X, QUERIES, radii, weights=WEIGHTS)
    assert_close(masses, reference.ball_mass(X, QUERIES, radii, weights=WEIGHTS), 1e-6)


@pytest.mark.parametrize("radii", [np.arange(24.0), np.arange(24.0) ** 2 // 8])
def test_balls_are_closed_on_a_long_grid(radii):
    rows, queries = np.stack([np.arange(60.0), np.zeros(60)], 1), np.outer(np.arange(5), [7, 0])
    assert_close(jkr.ball_mass(rows, queries, radii), reference.ball_mass(rows, queries, radii))


@pytest.mark.parametrize(("name", "degree"), [("gaussian", 0), ("epanechnikov", 1)])
def test_path(name, degree):
    grid, options = [1.5, 0.7, 3.0], {"degree": degree, "weights": WEIGHTS}
    path = jkr.kernel_path(X, Y, QUERIES, grid, kernel=getattr(kernels, name), **options)
    assert_close(path, reference.kernel_path(X, Y, QUERIES, grid, kernel=name, **options))


@pytest.mark.parametrize("degree", [0, 2])
def test_smoother_weights(degree):
    options = {"degree": degree, "weights": WEIGHTS}
    expected = reference.local_fit(X, Y, QUERIES, 0.5, **options).smoother
    assert_close(jkr.smoother_weights(X, QUERIES, 0.5, **options), expected, 1e-5)


@pytest.mark.parametrize(
    ("name", "h", "degree"), [("gaussian", 0.01, 0), ("gaussian", 0.6, 1), ("box", 0.2, 0)]
)
@pytest.mark.parametrize("groups", [np.arange(len(X)), GROUPS], ids=["rows", "groups"])
def test_loo_estimate(name, h, degree, groups):
    options = {"degree": degree, "weights": WEIGHTS, "groups": groups}
    estimate = jkr.loo_estimate(X, Y, h, kernel=getattr(kernels, name), **options)
    assert_close(estimate, reference.loo_estimate(X, Y, h, kernel=name, **options))


@pytest.mark.parametrize(
    ("name", "options"),
    [("gaussian", {}), ("box", {"weights": WEIGHTS**4}), ("gaussian", {"groups": X[:, 0] // 0.4})],
)
def test_cv_bandwidth_has_the_least_error_on_its_grid(name, options):
    grid = np.geomspace(0.05, 2, 12)
    errors = [reference.loo_error(X, Y, h, kernel=name, **options) for h in grid]
    h = jkr.cv_bandwidth(X, Y, grid, kernel=getattr(kernels, name), **options)
    assert_close(h, grid[np.argmin(errors)])


def test_cv_bandwidth_leaves_a_row_out_of_an_empty_balls_mean():
    # Left out, each ball of the narrow bandwidth is empty, and predicts worse than the other.
    x, y, grid = np.arange(4.0), np.array([0.0, 1, 0, 1]), [0.5, 2.0]
    errors = [reference.loo_error(x, y, h, kernel="box") for h in grid]
    assert_close(jkr.cv_bandwidth(x, y, grid, kernel=kernels.box), grid[np.argmin(errors)])


@pytest.mark.parametrize("degree", [0, 1])
def test_cv_bandwidth_finds_the_minimum_with_no_grid(degree):
    least = min(reference.loo_error(X, Y, h, degree=degree) for h in np.geomspace(0.12, 1, 20))
    h = float(jkr.cv_bandwidth(X, Y, degree=degree))
    assert reference.loo_error(X, Y, h, degree=degree) <= 1.01 * least


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("kind", "degree"), [("lc", 0), ("ll", 1)])
def test_statsmodels_agrees(kind, degree):
    module = pytest.importorskip("statsmodels.nonparametric.kernel_regression")
    h = np.array([0.3, 0.6])
    fit = jkr.local_fit(X, Y, QUERIES, 1.0, metric=metrics.scaled(1 / h), degree=degree)
    mean, slope = module.KernelReg(Y[:, 0], X, "cc", kind, bw=h).fit(QUERIES)
    assert_close(fit.mean[:, 0], mean)
    if degree:
        assert_close(fit.slope[..., 0], slope)


def test_stderr_is_statsmodels_hc0():
    module = pytest.importorskip("statsmodels.regression.linear_model")
    offsets = X - QUERIES[0]
    votes = WEIGHTS * np.exp(-(offsets**2).sum(1) / (2 * 0.5**2))
    peer = module.WLS(Y[:, 0], np.c_[np.ones(len(X)), offsets], votes).fit(cov_type="HC0")
    fit = jkr.local_fit(X, Y, QUERIES, 0.5, degree=1, weights=WEIGHTS)
    assert_close(fit.stderr[0, 0], peer.bse[0], 1e-5)


@pytest.mark.parametrize("d", [3, 6, 16, 70])
@pytest.mark.parametrize("gap", [0, 10, 1e4])
def test_float32_gaussian_is_accurate(rng, d, gap):
    points = rng.normal(size=(1540, d)) + gap * rng.choice([-1, 1], (1540, 1))
    rows, queries = np.split(points.astype(np.float32), [1500])
    queries[:10] = rows[:10] + 0.05 * rng.normal(size=(10, d))
    y = rounded(rng.normal(size=len(rows)))
    for h in np.sqrt(d) * np.array([0.03, 0.1, 0.25, 1]):
        estimate = jkr.kernel_estimate(rows, y, queries, h)
        assert estimate.dtype == np.float32
        error = np.abs(estimate - reference.local_fit(rows, y, queries, h).mean).max()
        assert error <= 1e-4 * y.std(), f"h = {h}"


def test_many_tiles_and_a_ragged_last_one():
    rows, y, queries, weights = sample(n=20_011, m=1031, d=3)
    some = np.r_[0:1031:53, 1028:1031]
    h, radii = np.linspace(0.1, 0.3, len(queries)), GRIDS["geometric"]
    expected = reference.local_fit(rows, y, queries[some], h[some], weights=weights).mean
    assert_close(
        np.array(jkr.kernel_estimate(rows, y, queries, h, weights=weights))[some], expected
    )
    masses = np.array(jkr.ball_mass(rows, queries, radii, weights=weights))[some]
    # A distance within rounding of a radius may fall on either side.
    for side in (-1, 1):
        bound = reference.ball_mass(rows, queries[some], radii + side * 1e-6, weights=weights)
        assert (side * (bound - masses) >= -1e-5).all()


def test_loo_estimate_across_tiles():
    rows, y, _, _ = sample(n=4099)
    estimate = np.array(jkr.loo_estimate(rows, y, 0.02))
    for i in (0, 1500, 3000, 4098):
        others = np.delete(rows, i, 0), np.delete(y, i, 0)
        assert_close(estimate[i], reference.local_fit(*others, rows[i : i + 1], 0.02).mean[0])


@pytest.mark.usefixtures("x64")
class TestX64:
    def test_accuracy(self):
        fit = jkr.local_fit(X, Y, QUERIES, 0.5, degree=2, weights=WEIGHTS)
        assert fit.mean.dtype == np.float64
        assert_fit(
            fit, reference.local_fit(X, Y, QUERIES, 0.5, degree=2, weights=WEIGHTS), 2, 1e-10
        )

    @pytest.mark.parametrize(
        ("name", "degree", "make_metric", "parameter"),
        [
            ("gaussian", 0, metrics.scaled, W),
            ("gaussian", 1, metrics.linear, np.array([[1.0, 0.3], [-0.2, 0.8]])),
            ("tricube", 2, metrics.scaled, np.array([0.9, 0.7])),
            ("epanechnikov", 0, metrics.periodic, np.array([1.25, 3.0])),
        ],
    )
    def test_gradients_with_a_query_on_a_row(self, name, degree, make_metric, parameter):
        def total(rows, y, queries, h, weights, parameter):
            options = {"kernel": getattr(kernels, name), "metric": make_metric(parameter)}
            fit = jkr.kernel_estimate(
                rows, y, queries, h, degree=degree, weights=weights, **options
            )
            return jnp.sin(fit).sum()

        assert_gradients(total, X, Y, np.r_[QUERIES, X[:1]], 0.9, WEIGHTS, parameter)

    def test_gradients_of_the_leave_one_out_loss(self):
        def loss(rows, y, h):
            return ((jkr.loo_estimate(rows, y, h) - y) ** 2).mean()

        assert_gradients(loss, X, Y, 0.3)
