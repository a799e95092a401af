"""Curves as people have them: dependent noise, edges, copies, tails, bounds, several outputs."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from support import assert_close
from test_fit import GRID, curve, mean, steps, table, wave
from test_fit_cases import rms, smooth

import jkr
from jkr import Status, _dependence

TIMES = np.linspace(0, 1, 1000)


def autoregressive(rho, seed, n=1000):
    shocks = np.random.default_rng(seed).normal(0, 0.5, n + 100)
    return lfilter([np.sqrt(1 - rho**2)], [1, -rho], shocks)[100:]


@pytest.mark.parametrize("rho", [0.3, 0.6, 0.8])
def test_dependent_noise_is_found_and_allowed_for(rho):
    errors, grouped, bars = [], [], []
    for seed in range(8):
        y = smooth(TIMES) + autoregressive(rho, seed)
        order = np.random.default_rng(seed).permutation(1000)
        model = jkr.fit(TIMES[order], y[order])
        assert rho - 0.1 < model.noise_correlation < rho + 0.15
        found, by_groups = jkr.predict(model, GRID), jkr.fit(TIMES, y, groups=np.arange(1000) // 40)
        assert by_groups.noise_correlation == 0
        errors.append(found.mean - smooth(GRID))
        grouped.append(mean(by_groups, GRID) - smooth(GRID))
        bars.append(found.stderr)
    assert rms(errors) < 1.3 * rms(grouped)
    assert np.mean(np.abs(errors) < 1.96 * np.array(bars)) > 0.85 and rms(bars) < 2 * rms(errors)


def test_rough_signals_and_seasons_are_not_taken_for_dependent_noise(rng):
    for truth in (steps(TIMES), np.sin(2 / (TIMES + 0.06)), np.sin(np.arange(1000) / 2)):
        model = jkr.fit(TIMES, truth + 0.1 * rng.normal(size=1000))
        assert model.noise_correlation < 0.2 and rms(mean(model, TIMES) - truth) < 0.1


@pytest.mark.parametrize("period", [7, 12, 24])
def test_a_season_as_faint_as_the_noise_is_followed(rng, period):
    season = 1.4 * np.sin(2 * np.pi * np.arange(1000) / period)
    model = jkr.fit(TIMES, season + rng.normal(size=1000))
    assert model.noise_correlation == 0 and rms(mean(model, TIMES) - season) < 0.8


def test_the_covariances_of_a_plain_mean():
    rho, lags = np.float32(0.7), np.arange(24)
    covariance = rho ** abs(lags[:, None] - lags)
    assert_close(_dependence.variance_of_fit(rho, np.float32(1 / 24)), covariance.mean())
    assert_close(
        _dependence.covariance_with_fit(rho, np.float32(1 / 24)), covariance[0, 1:11].mean()
    )


@pytest.mark.parametrize("tuning", ["cv_bandwidth", "calibrated"])
def test_the_other_tunings_allow_for_dependent_noise_and_copies(tuning):
    def error(x, y, **options):
        if tuning == "calibrated":
            found = jkr.select_bandwidth(x, y, GRID, jkr.rules.calibrated(x, y, **options)).mean
        else:
            found = jkr.kernel_estimate(x, y, GRID, jkr.cv_bandwidth(x, y, **options))
        return rms(found - smooth(GRID))

    series = [smooth(TIMES) + autoregressive(0.6, seed) for seed in range(4)]
    grouped = [error(TIMES, y, groups=np.arange(1000) // 40) for y in series]
    assert rms([error(TIMES, y) for y in series]) < 1.3 * rms(grouped)
    x, y = curve(n=100, function=smooth)
    assert error(x.repeat(10), y.repeat(10)) < 1.3 * error(x, y)


def test_a_trend_continues_with_widening_bars_and_never_runs_away(rng):
    x, years = rng.integers(2000, 2012, 1000), np.array([1998, 2012, 2013, 2016, 2100, 1e30])
    model = jkr.fit(x, -3.0 * (x - 2005) + rng.normal(size=1000))
    mean, stderr, *_, status = map(np.asarray, jkr.predict(model, years))
    assert_close(mean[:4], -3 * (years[:4] - 2005), 0.02)
    assert (abs(mean + 3 * (years - 2005)) < 3 * stderr)[:5].all() and (
        np.diff(stderr[1:]) > 0
    ).all()
    assert abs(mean[-1]) < 55 and (status[3:] & Status.EXTRAPOLATED).all()
    lower, upper = np.asarray(jkr.predict_interval(model, years[1:]))
    assert (np.diff(upper - lower) > 0).all()


def test_bars_past_an_edge_cover_a_bend():
    covered, beyond = [], np.array([-0.1, -0.03, 0, 1, 1.03, 1.1])
    for seed in range(20):
        found = jkr.predict(jkr.fit(*curve(seed, 250, function=smooth)), beyond)
        covered.append(abs(found.mean - smooth(beyond)) < 1.96 * found.stderr)
    assert np.mean(covered, 0).min() >= 0.75 and np.mean(covered) > 0.88


def test_bars_at_a_cut_off_cover_a_steep_end():
    covered = []
    for seed in range(60):
        x, y = curve(seed, 250, 0.3, lambda x: np.exp(4 * x - 3))
        found = jkr.predict(jkr.fit(x, y), [1.0, 1.0])
        covered.append(abs(found.mean[0] - np.e) < 1.96 * found.stderr[0])
    assert np.mean(covered) > 0.85


def test_a_plane_continues_plainly_and_under_jit():
    X = table(n=250, d=2)[0]
    model, queries = jkr.fit(X, X @ [2, -1]), np.array([[1.3, 0], [0, 0], [-1.2, 1.4], [0.5, 0.5]])
    assert_close(mean(model, queries), queries @ [2, -1], 0.01)
    assert_close(jax.jit(jkr.predict)(model, queries), jkr.predict(model, queries), 5e-3)


def test_holes_are_flagged_unless_one_trend_spans_them(rng):
    dose, noise = rng.choice([1, 4, 16, 64, 256], 1000), 0.1 * rng.normal(size=1000)
    found = jkr.predict(jkr.fit(dose, np.cos(np.log(dose)) + noise), [16, 40, 150])
    assert found.status.tolist() == [0, Status.EXTRAPOLATED, Status.EXTRAPOLATED]
    year = rng.integers(12, size=1000)
    assert not jkr.predict(jkr.fit(year, year + noise), [2.5, 7.3]).status.any()


@pytest.mark.parametrize("n", [5, 9, 200])
def test_an_exact_line_is_exact_at_its_ends(rng, n):
    x = np.sort(rng.uniform(size=n))
    assert abs(mean(jkr.fit(x, 7 * x - 3), x) - (7 * x - 3)).max() < 5e-3


@pytest.mark.parametrize("kind", ["curve", "series", "table", "classes"])
def test_copies_give_the_fit_of_one_of_each(kind):
    X, y, queries = table(n=120, d=3 if kind == "table" else 2)
    if kind != "table":
        X, queries = np.arange(120) / 120 if kind == "series" else X[:, 0], GRID
    fit, y = (jkr.fit_classifier, y > 0) if kind == "classes" else (jkr.fit, y)
    copied, once = fit(X.repeat(7, 0), y.repeat(7)), fit(X, y)
    assert_close(jkr.predict(copied, queries), jkr.predict(once, queries), 0.01)
    assert_close(jkr.loo_predict(copied).mean[3::7], jkr.loo_predict(once).mean, 0.01)


def test_uneven_copies_of_rows_with_tied_x(rng):
    x, times = rng.integers(20, size=150), rng.integers(3, 10, 150)
    y, new = smooth(x / 20) + 0.3 * rng.normal(size=(2, 150))
    copied, once = jkr.fit(x.repeat(times), y.repeat(times)), jkr.fit(x, y)
    assert 0.8 < rms(jkr.predict(copied, x).stderr) / rms(jkr.predict(once, x).stderr) < 1.4
    lower, upper = jkr.predict_interval(copied, x)
    assert np.mean((lower <= new) & (new <= upper)) > 0.82


def test_discrete_data_are_not_copies(rng):
    x = rng.integers(4, size=1000)
    found = jkr.predict(jkr.fit(x, rng.poisson(np.array([6, 12, 3, 20])[x])), np.arange(4))
    assert_close(found.stderr / np.sqrt(np.array([6, 12, 3, 20]) / 250), np.ones(4), 0.45)
    code, prices = rng.integers(40, size=1000), rng.lognormal(size=40)
    assert_close(mean(jkr.fit(code, prices[code]), np.arange(40)), prices, 0.01)


def test_a_long_tail_keeps_its_mean():
    for seed in range(50, 60):
        rng = np.random.default_rng(seed)
        x, y = rng.uniform(size=1000), (rng.uniform(size=1000) < 0.03) * rng.lognormal(5, 1.3, 1000)
        assert mean(jkr.fit(x, y), x).mean() == pytest.approx(y.mean(), rel=0.1)


def test_a_narrow_peak_stays(rng):
    truth = 60 / (1 + ((TIMES - 0.3) / 0.002) ** 4)
    assert mean(jkr.fit(TIMES, truth + rng.normal(size=1000)), 0.3) > 50
    spike = 1000 * (abs(TIMES - 0.5) < 0.001) + rng.normal(size=1000)  # two rows, far beyond a gap
    assert (mean(jkr.fit(TIMES, spike), TIMES[499:501]) > 800).all()


@pytest.mark.parametrize(("rows", "value"), [(1, 40), (3, 9999)])
def test_a_lone_wild_y_or_a_run_of_a_code_is_no_peak(rng, rows, value):
    y = smooth(TIMES) + 0.1 * rng.normal(size=1000)
    y[700 : 700 + rows] = value
    assert rms(mean(jkr.fit(TIMES, y), GRID[:300]) - smooth(GRID[:300])) < 0.02


def test_bounds_hold(rng):
    x, wider = TIMES[::4], np.linspace(-0.5, 1.5, 300)
    for y, lower, upper in (
        (rng.binomial(10, x) / 10, 0, 1),
        (rng.poisson(20 * x**4), 0, np.inf),
        (np.clip(7 * x + rng.normal(size=250), 1, 5), 1, 5),
    ):
        model = jkr.fit(x, y)
        values = np.r_[mean(model, wider), np.ravel(jkr.predict_interval(model, wider))]
        assert lower == values.min() and values.max() <= upper


@pytest.mark.parametrize("d", [1, 3])
def test_each_output_is_fitted_as_it_is_alone(rng, d):
    X, _, queries = table(n=250, d=3)
    X, queries = X[:, :d], queries[:, :d]
    y = np.c_[np.sin(12 * X[:, 0]), 1000 * X[:, -1]] + [0.05, 200] * rng.normal(size=(250, 2))
    both, alone = jkr.fit(X, y), [jkr.fit(X, each) for each in y.T]
    for ask in (
        lambda model: jkr.predict(model, queries).stderr,
        lambda model: jkr.predict_quantiles(model, queries, [0.2, 0.7]),
        lambda model: jkr.predict_slope(model, queries[:5]).mean,
        lambda model: jkr.loo_predict(model).mean,
    ):
        assert_close(ask(both), np.stack([ask(each) for each in alone], -1), 1e-3)
    squares = [each.metric(X[0], X[1]) ** 2 for each in alone]
    assert_close(both.metric(X[0], X[1]) ** 2, np.mean(squares))


def test_many_outputs_share_fits_plainly_and_under_jit(rng):
    x, phases = TIMES[::20], np.arange(35).reshape(5, 7) / 9
    y = np.sin(3 * x[:, None, None] + phases) + 0.01 * rng.normal(size=(50, 5, 7))
    model = jkr.fit(x, y)
    assert_close(mean(model, [0.3, 0.6]), np.sin(np.reshape([0.9, 1.8], (2, 1, 1)) + phases), 0.02)
    assert model.noise_correlation.shape == (5, 7)
    traced = jax.jit(lambda y: jkr.predict(jkr.fit(x, y), [0.3, 0.6]).mean)(y)
    assert_close(traced, mean(model, [0.3, 0.6]), 5e-3)


@pytest.mark.parametrize("method", ["adaptive", "global", "lepski"])
def test_min_bandwidth_gives_the_trend_under_a_season(rng, method):
    days, trend = pd.date_range("2020-01-01", periods=240), 3 * np.sin(np.arange(240) / 60)
    y = trend + np.sin(2 * np.pi * np.arange(240) / 12) + 0.1 * rng.normal(size=240)
    found = jkr.predict(jkr.fit(days, y, method=method, min_bandwidth=pd.Timedelta(days=18)), days)
    assert found.bandwidth.min() >= 0.999 * 18 * 86400
    assert rms((found.mean - trend)[36:-36]) < 0.2 < rms(mean(jkr.fit(days, y), days) - trend)


def test_min_bandwidth_in_a_table_past_the_range_and_when_bad():
    X, y, queries = table(n=250, d=3)
    least = 2 * np.median(jkr.predict(jkr.fit(X, y), queries).bandwidth)
    assert jkr.predict(jkr.fit(X, y, min_bandwidth=least), queries).bandwidth.min() > 0.999 * least
    assert_close(mean(jkr.fit(X[:, 0], y, min_bandwidth=1e6), [0, 0.5]), [y.mean()] * 2)
    for options in ({"min_bandwidth": -1}, {"min_bandwidth": 1, "method": "vsm"}):
        with pytest.raises(ValueError, match="min_bandwidth"):
            jkr.fit(X, y, **options)


def test_slopes_and_their_errors_on_an_uneven_curve():
    def peak(x):
        return x + np.exp(-(((x - 0.6) / 0.05) ** 2))

    truth, errors, bars = (peak(GRID + 1e-6) - peak(GRID - 1e-6)) / 2e-6, [], []
    for seed in range(5):
        found = jkr.predict_slope(jkr.fit(*curve(seed, noise=0.05, function=peak)), GRID[::3])
        errors.append(found.mean - truth[::3])
        bars.append(found.stderr)
    assert rms(errors) < 0.12 * rms(truth) and 0.6 < rms(bars) / rms(errors) < 1.7
    assert np.mean(np.abs(errors) < 1.96 * np.array(bars)) > 0.86


def test_slopes_are_in_the_users_units_and_shapes():
    X, y, queries = table()
    units, (a, b, *_) = np.array([100, 1e-3, 1, 1, 1]), 0.8 * queries[:60].T
    model = jkr.fit(np.c_[X, np.ones(1000)] * units, 5 * y)
    found = jkr.predict_slope(
        model, (np.c_[0.8 * queries[:60], np.ones(60)] * units).reshape(6, 10, 5)
    )
    assert found.mean.shape == found.stderr.shape == (6, 10, 5) and found.status.shape == (6, 10)
    truth = np.c_[
        3 * np.cos(3 * a) * np.cos(2 * b), -2 * np.sin(3 * a) * np.sin(2 * b), np.zeros((60, 3))
    ]
    assert rms(np.asarray(found.mean).reshape(60, 5) * units / 5 - truth) < 0.08


def test_slopes_on_the_sphere_are_per_km_east_and_north(rng):
    places = rng.uniform([50, 0], [70, 40], (250, 2))
    model = jkr.fit(places, places @ [1, 3], metric=jkr.metrics.haversine)
    assert_close(111.2 * jkr.predict_slope(model, [60, 20]).mean, [6, 1], 0.03)
    with pytest.raises(TypeError, match="offsets"):
        jkr.predict_slope(jkr.fit(places, places[:, 0], metric=jkr.metrics.cosine), places)


def test_slopes_under_jit_and_at_bad_queries():
    model, queries = jkr.fit(*curve(n=250, function=smooth)), np.array([0.3, 2, np.nan])
    found = jkr.predict_slope(model, queries)
    assert found.status.tolist() == [0, Status.EXTRAPOLATED, Status.NON_FINITE]
    assert np.isnan(found.mean[2]) and found.stderr[1] > 5 * found.stderr[0]
    traced = jax.jit(jkr.predict_slope)(model, queries)
    assert_close([each[:2] for each in traced], [each[:2] for each in found], 5e-3)
    assert jkr.predict_slope(model, np.zeros(0)).mean.shape == (0,)


@pytest.mark.parametrize("method", ["adaptive", "global"])
def test_loo_predict_is_close_to_a_fit_without_the_row(method):
    x, y = curve(n=250, function=lambda x: np.sin(25 * x))
    present, rows = np.arange(250) != 9, np.arange(0, 250, 9)
    found = jkr.loo_predict(jkr.fit(x, y, method=method, weights=1.0 * present)).mean
    moves = []
    for i in rows:
        others, bumped = present & (np.arange(250) != i), y + 0.3 * (np.arange(250) == i)
        refit = jkr.fit(x, y, method=method, weights=1.0 * others)
        assert abs(found[i] - mean(refit, x)[i]) < 0.03
        model = jkr.fit(x, bumped, method=method, weights=1.0 * present)
        moves.append([jkr.loo_predict(model).mean[i] - found[i], mean(model, x)[i] - found[i]])
    held_out, in_sample = np.transpose(moves)
    assert rms(held_out) < 0.25 * rms(in_sample)


def test_loo_predict_leaves_out_a_group_in_a_table(rng):
    X, _, _ = table(n=50, d=3)
    subject = np.arange(250) % 50
    X, y = X[subject] + 1e-3 * rng.normal(size=(250, 3)), (wave(X) + rng.normal(size=50))[subject]
    assert rms(jkr.loo_predict(jkr.fit(X, y)).mean - y) < 0.3
    assert rms(jkr.loo_predict(jkr.fit(X, y, groups=subject)).mean - y) > 0.8
