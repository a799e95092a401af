"""Kpotufe and Garg's procedure: the three rules, σ̂ₕ, Ĥₓ and ĥ."""

import jax.numpy as jnp
import numpy as np
import pytest
import reference
from support import assert_close, rounded, sample

import jkr
from jkr import Status, kernels, metrics, rules

X, Y, QUERIES, WEIGHTS = sample(n=300, m=20)


def assert_procedure(X, y, queries, rule, tables, **options):
    """Every step agrees with the reference. Returns the selection."""
    np.testing.assert_allclose(rule.bandwidths, tables.bandwidths, rtol=1e-4)
    np.testing.assert_allclose(jkr.sigma_hat(X, queries, rule), tables.sigma_hat, rtol=1e-4)
    np.testing.assert_array_equal(jkr.admissible_bandwidths(X, queries, rule), tables.admissible)
    mean, bandwidth, sigma_hat = reference.select_bandwidth(X, y, queries, tables, **options)
    selection = jkr.select_bandwidth(X, y, queries, rule)
    np.testing.assert_allclose(selection.bandwidth, bandwidth, rtol=1e-4)
    np.testing.assert_allclose(selection.sigma_hat, sigma_hat, rtol=1e-4)
    assert_close(selection.mean, mean)
    unadmitted = np.asarray(selection.status) & Status.NO_ADMISSIBLE != 0
    np.testing.assert_array_equal(unadmitted, ~tables.admissible.any(1))
    return selection


@pytest.fixture(scope="module")
def step():
    """The fewest rows at which `theory`'s intervals disagree. Float32 subtracts them exactly."""
    rng = np.random.default_rng(0)
    x = np.r_[0, 1, rng.integers(0, 2**22, 399_998) / 2**22]
    y = rounded((x > 0.5) + rng.uniform(-0.02, 0.02, len(x)))
    return x, y, np.array([16, 104, 112, 120, 140, 232]) / 256


def test_theory_on_a_step(step):
    x, y, queries = step
    tables = reference.theory(x, queries, 1.0, np.ptp(y), d0=1)
    assert tables.admissible.any(1).all()
    assert not tables.admissible.all(1).any()
    printed = assert_procedure(x, y, queries, rules.theory(x, y, d0=1), tables)
    rule = rules.theory(x, y, d0=1, inclusive=True)
    inclusive = assert_procedure(x, y, queries, rule, tables, inclusive=True)
    stopped = np.asarray(printed.bandwidth) < 1
    assert stopped.any(), "no intervals disagreed"
    assert_close((printed.bandwidth / inclusive.bandwidth)[stopped], np.full(stopped.sum(), 2))


@pytest.mark.parametrize("log_cover", [None, 5.0])
def test_theory_with_its_constants_given(step, log_cover):
    x, y, queries = step
    given = {"d0": 1.5, "C0": 0.01, "delta": 0.3, "diameter_x": 2.0, "diameter_y": 0.5}
    given["log_cover"] = log_cover
    rule = rules.theory(x, y, kernel=kernels.truncated_gaussian, **given)
    tables = reference.theory(x, queries, kernel="truncated_gaussian", **given)
    assert_procedure(x, y, queries, rule, tables, kernel="truncated_gaussian")


def test_theory_admits_nothing_on_few_rows():
    y, diameter = Y[:, 0], reference.distance_range(X)[1]
    tables = reference.theory(X, QUERIES, diameter, np.ptp(y), d0=2, weights=WEIGHTS)
    rule = rules.theory(X, y, d0=2, weights=WEIGHTS)
    selection = assert_procedure(X, y, QUERIES, rule, tables, weights=WEIGHTS)
    assert (selection.status == Status.NO_ADMISSIBLE).all()
    assert (selection.bandwidth == rule.bandwidths[-1]).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("kernel", kernels.gaussian),
        ("kernel", kernels.epanechnikov),
        ("delta", 0.0),
        ("delta", 0.4),
        ("d0", -1.0),
        ("diameter_x", 0.0),
    ],
)
def test_theory_refuses_what_the_paper_excludes(name, value):
    with pytest.raises(ValueError, match=name):
        rules.theory(X, Y[:, 0], **{"d0": 2, name: value})


@pytest.mark.parametrize("inclusive", [False, True])
@pytest.mark.parametrize(
    ("y", "weights"),
    [(Y[:, 0], None), (Y, WEIGHTS * (np.arange(len(X)) % 5 > 0))],
    ids=["plain", "outputs and weights"],
)
def test_plug_in(y, weights, inclusive):
    rule = rules.plug_in(X, y, weights=weights, inclusive=inclusive)
    tables = reference.plug_in(X, y, QUERIES, weights=weights)
    assert np.isinf(tables.sigma_hat).any()
    selection = assert_procedure(X, y, QUERIES, rule, tables, inclusive=inclusive, weights=weights)
    assert len(np.unique(selection.bandwidth)) > 3


def test_plug_in_on_the_sphere(rng):
    def scatter(n):
        latitudes = np.degrees(np.arcsin(rng.uniform(-1, 1, n)))
        return rounded(np.stack([latitudes, rng.uniform(-180, 180, n)], 1))

    places, queries = scatter(len(X)), scatter(len(QUERIES))
    y = (places[:, 0] > 20) + 0.1 * rng.normal(size=len(places))
    rule = rules.plug_in(places, y, metric=metrics.haversine)
    tables = reference.plug_in(places, y, queries, metric=reference.haversine)
    selection = assert_procedure(places, y, queries, rule, tables, metric=reference.haversine)
    assert np.mean((np.array(selection.mean) - (queries[:, 0] > 20)) ** 2) < y.var() / 2


def test_plug_in_on_sets_of_points(rng):
    def hausdorff(a, b):
        gaps = jnp.abs(a[:, None] - b).sum(-1)
        return jnp.maximum(gaps.min(0).max(), gaps.min(1).max())

    def distances(a, rows):
        gaps = [np.abs(a.reshape(3, 1, 2) - b.reshape(3, 2)).sum(-1) for b in rows]
        return np.array([max(gap.min(0).max(), gap.min(1).max()) for gap in gaps])

    centres = rng.uniform(-1, 1, (105, 1, 2))
    sets, queries = np.split(rounded(centres + 0.1 * rng.normal(size=(105, 3, 2))), [100])
    y, plain = np.sign(centres[:100, 0, 0]), reference.Metric(distances)
    rule = rules.plug_in(sets, y, metric=hausdorff, knots=12)
    tables = reference.plug_in(sets, y, queries, knots=12, metric=plain)
    assert_procedure(sets, y, queries, rule, tables, metric=plain)


def uneven(x):
    return np.select([x < 0.5, x < 0.7, x < 0.75], [0, 2, -1], 1.0)


def noisy_steps(seed):
    rng = np.random.default_rng(seed)
    x = rounded(rng.uniform(size=1000))
    return x, uneven(x) + 0.3 * rng.normal(size=len(x))


class TestCalibrated:
    queries = np.linspace(0.001, 0.999, 500)

    @pytest.fixture
    def rows(self):
        return noisy_steps(0)

    def select(self, x, y, **options):
        return jkr.select_bandwidth(x, y, self.queries, rules.calibrated(x, y, **options))

    def test_it_beats_the_best_single_bandwidth_on_steps(self):
        # One query on the wrong side of a jump can decide a single draw, so errors are pooled.
        truth, grid = uneven(self.queries), np.geomspace(0.002, 0.03, 8)
        adaptive = best_single = 0
        for x, y in map(noisy_steps, range(6)):
            path = reference.kernel_path(x, y, self.queries, grid, kernel="box")
            best_single += ((path - truth[:, None]) ** 2).mean(0).min()
            adaptive += np.mean((self.select(x, y).mean - truth) ** 2)
        assert adaptive < 0.9 * best_single

    def test_it_narrows_at_a_jump(self, rows):
        h = np.array(self.select(*rows).bandwidth)
        assert np.median(h[self.queries < 0.3]) > 4 * np.median(h[abs(self.queries - 0.5) < 0.01])

    def test_its_grid_is_geometric(self, rows):
        steps = np.diff(np.log(rules.calibrated(*rows).bandwidths))
        assert steps.min() > 0
        assert_close(steps, np.full(len(steps), steps.mean()))

    def test_it_averages_pure_noise_away(self, rows):
        x, y = rows
        assert np.mean(self.select(x, y - uneven(x)).mean ** 2) < 0.3**2 / 50

    @pytest.mark.parametrize("degree", [0, 1])
    def test_the_mean_is_the_estimate_at_the_chosen_bandwidth(self, rows, degree):
        x, y = rows[0], rows[1] - uneven(rows[0]) + np.sin(6 * rows[0])
        selection = self.select(x, y, degree=degree)
        h = np.array(selection.bandwidth, float)
        expected = reference.local_fit(x, y, rounded(self.queries), h, "box", degree=degree).mean
        # A row within rounding of a ball's edge may fall on either side.
        assert np.quantile(np.abs(selection.mean - expected), 0.99) < 1e-4
        assert np.mean((selection.mean - np.sin(6 * self.queries)) ** 2) < 0.3**2 / 10
