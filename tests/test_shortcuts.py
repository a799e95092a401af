"""The ways around all the pairs, against float64, with their size limits lowered."""

import jax
import numpy as np
import pytest
import reference
from support import assert_close, rounded

import jkr
from jkr import kernels, metrics
from jkr._boundary import inputs
from jkr._core.compiling import own_settings
from jkr._engine import estimates, planes, ranges, windows
from jkr._engine.gauss import transform
from jkr._engine.leave_out import LeftOut

N, M = 4099, 1100  # no other test has these shapes, so none finds a program that was traced here
SOME = slice(0, M, 11)
DESIGNS = {
    "even": lambda rng: rng.uniform(size=N),
    "normal": lambda rng: rng.normal(size=N),
    "long tail": lambda rng: rng.lognormal(size=N),
    "Cauchy": lambda rng: rng.standard_cauchy(N),
    "ties": lambda rng: rng.normal(size=N).round(1),
    "bursts": lambda rng: rng.uniform(size=9).repeat(500)[:N] + 1e-3 * rng.standard_t(2, N),
    "a wild cell": lambda rng: np.append(rng.normal(size=N - 1), 1e20),
    "tiny units": lambda rng: 1e-20 * rng.normal(size=N),
    "one value": lambda rng: np.full(N, 0.5),
}
every_design = pytest.mark.parametrize("design", DESIGNS)


@pytest.fixture(autouse=True)
def _at_small_sizes(monkeypatch):
    monkeypatch.setattr(transform, "_FEWEST_PAIRS", 0)
    monkeypatch.setattr(ranges, "_FEWEST_PAIRS", 0)
    monkeypatch.setattr(planes, "_FEWEST_TERMS", 0)


def line(design):
    """Rows with two outputs, of which one has a jump, and weights; queries among and past them."""
    rng = np.random.default_rng(1)
    x = rounded(DESIGNS[design](rng))
    spread = np.subtract(*np.quantile(x, [0.75, 0.25])) or 1.0
    z = (x - np.median(x)) / spread
    y = rounded(np.c_[np.sin(3 * z), 50.0 * (z > 0.3)] + 0.3 * rng.normal(size=(N, 2)))
    weights = rounded(rng.uniform(0.2, 3, N) * (np.arange(N) % 10 != 3))
    queries = np.append(x[:600], np.median(x) + spread * np.linspace(-6, 6, M - 600))
    return np.float32(x), y, np.float32(queries), weights, spread


def gaussian_fits(x, y, queries, h, weights, degree):
    """With `(m, n)` weights. NaN where a line hangs on weights that a float32 cannot tell."""
    u = (np.float64(x) - np.float64(queries)[:, None]) / h
    logs = np.where(weights > 0, -(u**2) / 2, -np.inf)
    K = weights * np.exp(logs - logs.max(1, keepdims=True))
    K /= K.sum(1, keepdims=True)
    if degree == 0:
        return K @ y
    centre = (K * u).sum(1, keepdims=True)
    variance = (K * (u - centre) ** 2).sum(1, keepdims=True)
    variance[variance <= 1e-3 * centre**2 + 1e-20] = np.nan
    return (K * (1 - centre * (u - centre) / variance)) @ y


@jax.jit
@own_settings()
def held_out_lines(data, bandwidths):
    labels = np.arange(N, dtype=np.int32)[None]
    data, left_out = data.cleaned(), LeftOut(labels, labels.T)
    found = transform.estimates(data, None, bandwidths, 1, left_out, estimates.EXACT)
    return found.mean + data.level, found.error


@every_design
def test_the_transform_is_right_wherever_it_says_so(design):
    x, y, _, weights, spread = line(design)
    bandwidths = np.float32(spread * np.geomspace(1e-5, 30, 9))
    with jkr.tuned_for("cpu"):
        found, error = jax.device_get(
            held_out_lines(inputs.rows(x, y, weights=weights), bandwidths)
        )
    order = np.argsort(x)
    rows = np.r_[order[:20], order[-20:], order[::40]]
    rows = rows[weights[rows] > 0]
    others = weights * (rows[:, None] != np.arange(N))
    for h, means, sure in zip(bandwidths, found, error < estimates.EXACT):
        gaps = abs(means[rows] - gaussian_fits(x, y, x[rows], h, others, 1)) / y.std(0)
        assert not (gaps[sure[rows]] > 1e-4).any()
    # It cannot pass by doubting everything, nor by comparing with NaN.
    assert design == "one value" or np.mean(error < estimates.EXACT) > 0.9
    assert design == "one value" or np.isfinite(gaps).mean() > 0.8


@every_design
def test_a_gaussian_on_a_line(design, mode):
    x, y, queries, weights, spread = line(design)
    y[weights == 0] = np.nan
    for h in np.float32(spread * np.array([1e-3, 0.03, 1, 100])):
        found = mode(jkr.kernel_estimate)(x, y, queries, h, weights=weights)
        expected = gaussian_fits(x, np.nan_to_num(y), queries[SOME], h, weights, 0)
        assert_close(np.asarray(found)[SOME] / np.nanstd(y, 0), expected / np.nanstd(y, 0))


def test_a_line_keeps_bad_queries_and_their_batch_shape():
    x, y, queries, weights, _ = line("normal")
    queries[5] = np.nan
    found = np.asarray(jkr.kernel_estimate(x, y, queries.reshape(2, -1), 0.1, weights=weights))
    assert (
        found.shape == (2, M // 2, 2) and np.isnan(found).sum() == 2 == np.isnan(found[0, 5]).sum()
    )


def test_a_path_and_its_gradient_under_a_scaled_metric():
    x, y, queries, _, _ = line("ties")

    def total(x, y, queries, w, each):
        path = jkr.kernel_path(x, y[:, 0], queries, [0.5, 1.0], metric=metrics.scaled(w))
        return np.float32(1e-2) * path[each].sum()

    many = jax.value_and_grad(lambda *a: total(*a, SOME), range(4))(x, y, queries, 5.0)
    few = jax.value_and_grad(lambda x, y, q, w: total(x, y, q[SOME], w, slice(None)), range(4))
    assert_close(many, few(x, y, queries, 5.0))
    assert_close(total(x, y, queries, 5.0, SOME), many[0])


@every_design
@pytest.mark.parametrize("backend", ["cpu", "accelerator"])
def test_ranges_give_every_closed_ball(design, backend):
    x, y, queries, weights, spread = line(design)
    y[7] = 1e20  # which a difference of prefix sums would spread to every later ball
    distances = abs(x - queries[SOME, None])
    radii = np.float32([spread, 1e-4 * spread, 0.1, 1e30, distances[3, 100] or 1])
    with jkr.tuned_for(backend):
        found = jkr.kernel_path(x, y, queries, radii, kernel=kernels.box, weights=weights)
    inside = weights * (distances[:, None] <= radii[:, None])
    inside = np.where(inside.any(2, keepdims=True), inside, weights)
    assert_close(np.asarray(found)[SOME], inside @ y / inside.sum(2, keepdims=True))


def test_ranges_count_ties_and_have_a_gradient():
    x, y, queries, _, _ = line("ties")
    counts = np.round(N * np.asarray(jkr.ball_mass(x, queries, [0.0, 0.1])))
    assert (counts == (abs(x - queries[:, None])[..., None] <= np.float32([0, 0.1])).sum(1)).all()
    slopes = jax.grad(lambda y: jkr.kernel_estimate(x, y, queries, 0.3, kernel=kernels.box)[0])
    inside = abs(x - queries[0]) <= np.float32(0.3)
    assert_close(100 * np.asarray(slopes(y[:, 0])), 100 * inside / inside.sum())


def test_the_rules_on_a_line_are_those_of_all_the_pairs(quick_compiles):
    """A column of zeros changes no distance, but rules out every shortcut."""
    x, y, queries, weights, _ = line("normal")
    x = np.float32(np.append(x[: N // 2].round(2), x[N // 2 :]))
    x[:300], y[:300] = x[-300:], y[-300:]  # copies, which are left out together
    rule, found = [], []
    for X, asked in ((x, queries), (np.c_[x, 0 * x], np.c_[queries, 0 * queries])):
        rule.append(jkr.rules.calibrated(X, y, weights=weights))
        found.append(jkr.select_bandwidth(X, y, asked, rule[0]))
    assert_close(*(tuple(jax.tree.leaves(each)) for each in rule))
    same = np.asarray(found[0].bandwidth == found[1].bandwidth)
    assert same.mean() > 0.995 and len(np.unique(found[0].bandwidth)) > 3
    assert_close(*(np.asarray(each.mean)[same] for each in found))


def test_cross_validation_on_a_line():
    x, y, _, weights, _ = line("long tail")
    grid, present = np.float32([0.01, 0.04, 0.16, 0.64]), weights > 0
    others = (weights * ~np.eye(N, dtype=bool))[present]
    errors = [gaussian_fits(x, y[:, 0], x[present], h, others, 0) - y[present, 0] for h in grid]
    best = grid[np.argmin(np.square(errors) @ weights[present])]
    assert jkr.cv_bandwidth(x, y[:, 0], grid, weights=weights) == best != grid[0]


@pytest.mark.parametrize("degree", [0, 1])
def test_windows_give_the_gaussian_and_its_gradient(rng, monkeypatch, degree):
    monkeypatch.setattr(windows, "pays", lambda data, reach, width: len(reach.h) > 1000)
    X, queries = (rounded(rng.uniform(0, [60, 1], (size, 2))) for size in (N, M))
    y, h = rounded(np.sin(X[:, 0]) + rng.normal(size=N)), rounded(rng.uniform(0.2, 0.25, M))
    queries[0, 0], y[5] = 60 + 9 * (degree == 0), 1e3

    def total(queries, h):
        found = jkr.kernel_estimate(X, y, queries, h, degree=degree)
        return found.sum(), found

    both = jax.jit(jax.grad(total, (0, 1), has_aux=True))
    slopes, found = jax.tree.map(lambda each: np.asarray(each)[SOME], both(queries, h))
    expected = reference.local_fit(X, y, queries[SOME], h[SOME], degree=degree).mean
    assert_close(found / y.std(), expected / y.std())
    assert_close(slopes, both(queries[SOME], h[SOME])[0], 1e-3)


def test_a_gaussian_skips_most_blocks_but_no_loud_one():
    near, ones, h = np.arange(100, dtype=np.float32), np.ones(100, np.float32), np.float32([1])
    beyond = jax.jit(own_settings()(windows._beyond), static_argnums=0)
    kept = np.asarray(beyond(5e-6, near, near + 1, ones, ones + 1e12 * (near == 8), h)) <= 0
    assert np.flatnonzero(kept).tolist() == [0, 1, 2, 3, 4, 8]  # e^(−5²/2) = 3.7e-6, of 0.753


@pytest.mark.parametrize("trait", ["normal", "long tails", "a copied column", "far clusters"])
def test_planes_by_moments(rng, trait):
    points = rng.normal(size=(N + M, 5))
    if trait == "long tails":
        points = rng.standard_t(3, points.shape)
    elif trait == "a copied column":
        points[:, 4] = points[:, 0]
    elif trait == "far clusters":
        points += 300 * rng.integers(2, size=(N + M, 1))
    X, queries = np.split(rounded(points), [N])
    y = rounded(np.sin(2 * X[:, 0]) + X[:, 1] % 3 + rng.normal(size=N))
    # A copied column is one column that is √2 times as long, where the reference is not singular.
    basis = np.diag([2**0.5, 1, 1, 1, 0])[:, :4] if trait == "a copied column" else np.eye(5)
    expected = reference.local_fit(X @ basis, y, queries[SOME] @ basis, 1.2, degree=1).mean
    found = np.asarray(jkr.kernel_estimate(X, y, queries, 1.2, degree=1))
    assert_close(found[SOME] / y.std(), expected / y.std())
    alone = jax.jit(own_settings()(planes.estimates))
    error = alone(inputs.rows(X, y), np.float32(queries), np.full(M, 1.2, np.float32), None)[1]
    assert (np.mean(error < estimates.EXACT) > 0.9) == (trait in ("normal", "long tails"))


@pytest.mark.parametrize(
    ("middle", "degrees", "h"),
    [
        ([0, 0], 90, 900),
        ([0, 0], 90, 9000),
        ([48, 2], 0.02, 0.3),
        ([40, 170], 4, 70),
        ([89, 0], 1, 1),
        ([9, 179], 2, 30),
    ],
)
def test_a_gaussian_on_the_sphere(rng, middle, degrees, h):
    points = middle + degrees * rng.uniform([-1, -2], [1, 2], (300, 2))
    points[:, 1] = (points[:, 1] + 180) % 360 - 180
    (X, queries), y = np.split(rounded(points), [250]), rounded(rng.normal(size=250))
    expected = reference.local_fit(X, y, queries, h, metric=reference.haversine).mean
    assert_close(jkr.kernel_estimate(X, y, queries, h, metric=metrics.haversine), expected)


@pytest.mark.parametrize(("degree", "m"), [(0, 1), (1, 4)])
def test_long_sums_of_tied_rows_do_not_drift(rng, degree, m):
    x = np.round(rng.lognormal(2, 0.8, 400_000))
    y, queries = np.round(x + 9 * rng.normal(size=len(x))) + 1e3 * (x > 150), np.arange(m) - 30.0
    y[0] = -300  # so that the sums are far from 0
    expected = gaussian_fits(x, y, queries, 16, np.ones(len(x)), degree)
    found = jkr.kernel_estimate(x, y, queries, 16, degree=degree)
    assert abs(found - expected).max() < 1e-5 * y.std()


def test_a_glance_that_misses_the_nearest_rows_changes_nothing(rng):
    x = rounded(np.sort(rng.uniform(size=N)))
    y = rounded(np.sin(9 * x) + rng.normal(size=N))
    for queries in ([-0.06, 0.0, 0.2, 0.31], [0.0, 0.9, 1.3, -0.3]):  # the first rows end at 0.25
        expected = gaussian_fits(x, y, rounded(queries), 0.01, np.ones(N), 0)
        assert_close(jkr.kernel_estimate(x, y, queries, 0.01), expected)
