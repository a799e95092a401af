"""Wild cells and long tails, through every function that takes a mean, an sd or a range."""

import jax
import numpy as np
import pytest
import reference
from catalogue import FUNCTIONS, inputs
from support import assert_close
from test_fit import GRID, curve, error, table, wave

import jkr
from jkr import Status, metrics, rules, vsm

WILD = [9999.0, -1e20, 3e38]


def smooth(x):
    return np.sin(6 * x)


def spoiled(X, wild, count=3):
    """With wild cells in the first rows, in each column in turn."""
    X = X.copy()
    X.reshape(len(X), -1)[np.arange(count), np.arange(count) % X[0].size] = wild
    return X


@pytest.mark.parametrize("wild", WILD)
@pytest.mark.parametrize(("count", "cost"), [(3, 1.2), (100, 2)])
def test_wild_cells_leave_a_fit_as_good_as_it_is_without_their_rows(wild, count, cost):
    """A few cost nothing. In a tenth of the rows they add to the noise that the fit sees."""
    x, y = curve(function=smooth)
    model = jkr.fit(spoiled(x, wild, count), y)
    clean = jkr.fit(x[count:], y[count:])
    assert error(model, GRID, smooth(GRID)) < cost * error(clean, GRID, smooth(GRID))
    assert jkr.predict(model, 5.0).status & Status.EXTRAPOLATED


@pytest.mark.parametrize(("count", "cost"), [(3, 1.2), (100, 2)])
def test_wild_cells_in_a_table(count, cost):
    """Over several draws, since one draw's ratio ranges from 0.9 to 2.7 at the larger count."""
    errors = np.zeros(2)
    for seed, wild in enumerate(2 * list(WILD)):
        X, y, queries = table(seed)
        model, clean = jkr.fit(spoiled(X, wild, count), y), jkr.fit(X[count:], y[count:])
        errors += [error(each, queries, wave(queries)) for each in (model, clean)]
        assert sum(jkr.feature_importance(model)[:2]) > 0.9
    assert errors[0] < cost * errors[1]


def test_a_common_code_is_fitted_and_a_rare_one_is_flagged():
    x, y = curve(function=smooth)
    common, rare = (
        jkr.predict(jkr.fit(spoiled(x, 99.0, count), spoiled(y, 3.0, count)), 99.0)
        for count in (100, 2)
    )
    assert_close((common.mean, common.status, rare.status), (3, 0, Status.EXTRAPOLATED), 0.01)


def test_a_far_cluster_keeps_its_own_curve():
    x, y = curve(function=smooth)
    model = jkr.fit(x + 1000 * (np.arange(1000) < 200), np.where(np.arange(1000) < 200, -y, y))
    assert error(model, GRID, smooth(GRID)) < 1e-3
    assert error(model, GRID + 1000, -smooth(GRID)) < 3e-3


def test_a_zero_among_timestamps():
    x, y = curve(function=smooth)
    times, queries = spoiled(1.7e9 + x, 0, 1), 1.7e9 + GRID
    assert error(jkr.fit(times, y), queries, smooth(GRID)) < 5e-4
    found = jkr.local_fit(times, y, queries, 0.05)
    assert_close(found.mean, reference.local_fit(x[1:], y[1:], GRID, 0.05).mean)
    assert not found.status.any()


def test_null_island_among_the_streets_of_a_city(rng):
    unit = rng.uniform(size=(250, 2))
    places, y = [40.7, -74] + 0.1 * unit, smooth(unit[:, 0]) + 0.1 * rng.normal(size=250)
    model = jkr.fit(np.r_[[[0, 0]], places[1:]], y, metric=metrics.haversine)
    assert error(model, places, smooth(unit[:, 0])) < 3e-3


@pytest.mark.parametrize("method", ["lepski", "vsm", "global"])
def test_the_other_methods_of_fit(method):
    x, y = curve(n=250, function=smooth)
    model, clean = (
        jkr.fit(spoiled(x, -1e20), y, method=method),
        jkr.fit(x[3:], y[3:], method=method),
    )
    assert error(model, GRID, smooth(GRID)) < 1.2 * error(clean, GRID, smooth(GRID))


@pytest.mark.parametrize("wild", WILD)
@pytest.mark.parametrize("argument", ["X", "y"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_wild_cell_gives_no_nan(name, argument, wild):
    a = inputs()
    a = a._replace(**{argument: spoiled(getattr(a, argument), wild, 1)})
    if (name, argument) == ("loo_estimate", "X") and wild != 9999:  # the cell is a query too
        with pytest.raises(ValueError, match=r"precision.*weight 0"):
            FUNCTIONS[name].call(a)
        return
    results = FUNCTIONS[name].call(a)
    assert not any(np.isnan(each).any() for each in jax.tree.leaves(results))


TUNED = {
    "cv_bandwidth": jkr.cv_bandwidth,
    "calibrated": lambda X, y: jax.tree.leaves(rules.calibrated(X, y)),
    "plug_in": lambda X, y: jax.tree.leaves(rules.plug_in(X, y)),
    "theory": lambda X, y: rules.theory(X, y, d0=2).bandwidths,
    "vsm.fit": lambda X, y: vsm.fit(X, y, steps=2)[0],
}


@pytest.mark.parametrize("name", TUNED)
def test_tuning_ignores_the_rows_with_a_wild_cell(name):
    X, y, *_ = inputs()
    expected = tuple(jax.tree.leaves(TUNED[name](X[3:], y[3:])))
    for data in [*((spoiled(X, wild), y) for wild in WILD), (X, spoiled(y, 1e20))]:
        assert_close(tuple(jax.tree.leaves(TUNED[name](*data))), expected, 1e-3)


@pytest.mark.parametrize("wild", WILD)
def test_scales_ignore_wild_cells_however_common(wild):
    X = inputs().X.copy()
    X[:10, 0] = wild
    columns = X[10:, 0], X[:, 1]
    assert_close(np.exp(-vsm.init(X).log_weights), [each.std() for each in columns])
    assert_close(metrics.gower(X)([0, 0], [1, 1]), np.mean([1 / np.ptp(each) for each in columns]))


def test_a_long_tail_and_a_rare_indicator_are_not_wild(rng):
    X = np.c_[rng.lognormal(0, 1.5, 1000), np.arange(1000) < 2, 10.0 ** (np.arange(1000) % 5)]
    assert_close(np.exp(-vsm.init(X).log_weights), X.std(0))


def test_a_local_line_beside_a_wild_cell():
    X, y, queries, h, _ = inputs()
    for degree in (1, 2):
        expected = jkr.local_fit(X[1:], y[1:], queries, h, degree=degree)
        assert_close(jkr.local_fit(spoiled(X, 1e30, 1), y, queries, h, degree=degree), expected)


@pytest.mark.parametrize("seed", range(5))
def test_local_lines_on_a_long_tailed_column(seed):
    rng = np.random.default_rng(seed)
    x = rng.lognormal(0, 2, 240)
    y, grid = np.log(x) + 0.3 * rng.normal(size=240), np.geomspace(1e-3, 1e3, 16)
    assert np.isfinite(jkr.kernel_path(x, y, np.r_[x[:8], x.max() + 7], grid, degree=1)).all()
    chosen = jkr.cv_bandwidth(x, y, grid, degree=1)
    risks = [np.mean((jkr.loo_estimate(x, y, h, degree=1) - y) ** 2) for h in (chosen, *grid)]
    assert risks[0] < 1.05 * min(risks[1:])
    rule = rules.calibrated(x, y, degree=1)
    assert np.isfinite(jkr.select_bandwidth(x, y, x, rule).mean).all()


def test_a_candidate_that_fails_spoils_no_choice():
    def broken_far_out(u):
        return jax.numpy.where(u > 1e3, np.nan, jax.numpy.exp(-u))

    X, y, *_ = inputs()
    chosen = jkr.cv_bandwidth(X, y, [1e-4, 0.1, 10], kernel=broken_far_out)
    assert_close(chosen, 0.1)


@pytest.mark.parametrize("wild", [1e20, -3e38])
def test_a_fill_value_in_y_harms_nothing_away_from_it(wild):
    x, y = curve(function=smooth)
    found = jkr.predict(jkr.fit(x, np.where(x == x.max(), wild, y)), GRID[:400])
    errors = np.asarray(found.mean) - smooth(GRID[:400])
    assert np.mean(errors**2) < 5e-4 and not found.status.any()
    assert 0.5 < np.sqrt(np.mean(np.square(found.stderr)) / np.mean(errors**2)) < 2
