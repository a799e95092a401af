"""Inputs that trip kernel smoothers, through `fit`; and its error bars."""

import datetime

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import assert_close
from test_fit import GRID, best_single_error, curve, error, mean, steps

import jkr
from jkr import Status

LINE = np.arange(10.0)


def smooth(x):
    return np.sin(6 * x)


@pytest.mark.parametrize("convert", [np.asarray, np.uint8, list, pd.Series, pl.Series, np.vstack])
def test_the_line_in_any_container(convert):
    model = jkr.fit(convert(LINE), 2 * LINE + 1)
    found = jkr.predict(model, convert(np.array([4.0, 100.0])))
    assert_close(found.mean, [9, 37], 0.02)  # the trend is followed for one range, and then held
    assert found.status.tolist() == [0, Status.EXTRAPOLATED]


def test_rounded_timestamps_are_flagged():
    x = np.float32(1.7e9 + 100 * LINE)
    assert jkr.predict(jkr.fit(x, LINE), x[4]).status & Status.LOW_PRECISION
    exact = jkr.fit(1.7e9 + 100 * LINE, LINE)
    assert [jkr.predict(exact, q).status for q in (1.7e9 + 400, x[4])] == [0, Status.LOW_PRECISION]


@pytest.mark.parametrize("n", [1, 2, 10])
def test_constant_y_and_tiny_data(n):
    found = jkr.predict(jkr.fit(LINE[:n], np.full(n, 3.0)), [0.0, 0.5])
    assert_close(found.mean, [3, 3])
    assert all(np.isfinite(each).all() for each in found)
    assert 0 <= mean(jkr.fit(LINE[:n], LINE[:n]), 0.5) <= 1


def test_an_offset_in_y():
    x, y = curve()
    assert_close(*(jkr.predict(jkr.fit(x, y + c), GRID)[1:] for c in (0, 1e4)), 0.02)


def test_exact_ties_give_means_and_class_shares(rng):
    x = rng.integers(5, size=1000)
    y = 3 * np.sin(2 * x) + rng.normal(size=1000)
    x, y = x[np.argsort(y)], np.sort(y)
    assert_close(mean(jkr.fit(x, y), range(5)), [y[x == i].mean() for i in range(5)], 0.02)
    shares = mean(jkr.fit_classifier(x, y > 1), range(5))[:, 1]
    assert_close(shares, [(y > 1)[x == i].mean() for i in range(5)], 0.03)


def test_repeated_rows_change_little():
    x, y = curve(n=500, function=smooth)
    assert error(jkr.fit(np.tile(x, 2), np.tile(y, 2)), GRID, smooth(GRID)) < 1.2 * error(
        jkr.fit(x, y), GRID, smooth(GRID)
    )


def test_weights_are_relative_and_follow_the_precise_rows(rng):
    x, noise = rng.uniform(size=1000), np.tile([0.02, 1], 500)
    y = smooth(x) + noise * rng.normal(size=1000)
    model = jkr.fit(x, y, weights=noise**-2)
    assert error(model, GRID, smooth(GRID)) < error(jkr.fit(x, y), GRID, smooth(GRID)) / 20
    assert_close(mean(jkr.fit(x, y, weights=2**20 * noise**-2), GRID), mean(model, GRID))


def test_groups_guard_against_dependent_noise():
    t, figures = np.arange(400), []
    x, truth = t / 400, smooth(t / 400)
    for seed in range(20):
        shocks = np.random.default_rng(seed).normal(0, 0.3, 429)
        y = truth + np.convolve(shocks, 0.6 ** np.arange(30), "valid")
        found = jkr.predict(jkr.fit(x, y, groups=t // 20), x)
        gaps = np.abs(found.mean - truth)
        figures.append(
            [
                np.mean(gaps**2),
                best_single_error(x, y, x, truth),
                np.mean(gaps < 1.96 * found.stderr),
            ]
        )
    ours, best, covered = np.mean(figures, 0)
    assert ours < 1.5 * best and covered > 0.85


def test_one_wild_y_harms_nothing_away_from_it():
    x, y = curve(function=smooth)
    wild, away = np.where(np.arange(1000) == 3, 700, y), GRID[abs(GRID - x[3]) > 0.05]
    assert error(jkr.fit(x, wild), away, smooth(away)) < 1.3 * error(
        jkr.fit(x, y), away, smooth(away)
    )


def test_robust_ignores_wild_y_and_keeps_jumps(rng):
    x, y = curve(1)
    wild = y + (rng.uniform(size=1000) < 0.05) * rng.normal(0, 10, 1000)
    wild[3] = 700
    model, clear = (
        jkr.fit(x, wild, robust=True),
        GRID[np.minimum(abs(GRID - 0.3), abs(GRID - 0.6)) > 0.003],
    )
    assert error(model, clear, steps(clear)) < 2 * error(jkr.fit(x, y), clear, steps(clear))


def test_error_bars_follow_the_noise(rng):
    x = rng.uniform(size=7000)
    y = smooth(x) + (0.05 + 0.45 * x) * rng.normal(size=7000)
    model = jkr.fit(x[:1000], y[:1000])
    for level in (0.5, 0.9):
        lower, upper = jkr.predict_interval(model, x[1000:], level=level)
        covered = np.asarray((lower <= y[1000:]) & (y[1000:] <= upper))
        assert all(
            abs(covered[(3 * x[1000:]).astype(int) == i].mean() - level) < 0.07 for i in range(3)
        )
    found = jkr.predict(model, GRID)
    assert np.mean(abs(found.mean - smooth(GRID)) < 1.96 * found.stderr) > 0.85
    assert found.stderr[-100:].mean() > 2 * found.stderr[:100].mean()


def test_too_few_rows_give_an_infinite_interval():
    assert jkr.predict_interval(jkr.fit(LINE[:8], LINE[:8] ** 2 - 9), 2.0) == (-np.inf, np.inf)
    assert jkr.predict_interval(jkr.fit(LINE[:8], LINE[:8] ** 2), 2.0) == (0, np.inf)
    assert np.isfinite(jkr.predict_interval(jkr.fit(LINE[:9], LINE[:9] ** 2 - 9), 2.0)).all()


@pytest.mark.parametrize("classes", [(1, 2), (-1, 1), ("no", "yes"), (False, True), (7, 7)])
def test_labels_come_back_as_they_came(classes):
    labels = np.repeat(classes, 5)
    model = jkr.fit_classifier(LINE, labels)
    found = jkr.predict_labels(model, [0, 9])
    assert found.tolist() == list(classes) and found.dtype == labels.dtype
    assert (mean(model, LINE) > 0).all()
    assert_close(mean(model, 4.5), np.full(len(model.classes), 1 / len(model.classes)), 0.02)


def test_probabilities_are_calibrated_under_jit(rng):
    x = rng.uniform(size=1000)
    labels = (rng.uniform(size=1000) < x).astype(int)
    labels[0] = 2  # a class of one row
    found = jax.jit(lambda *a: jkr.predict(jkr.fit_classifier(*a, num_classes=3), GRID).mean)(
        x, labels
    )
    assert np.mean(abs(found[:, 1] - GRID)) < 0.04 and (found > 0).all()
    assert_close(found.sum(1), np.ones(500))


def columns(rng, n=250):
    days, dose = rng.integers(0, 100, n), rng.uniform(size=n)
    kind, flag = rng.choice(["a", "b"], n), rng.uniform(size=n) < 0.5
    when = [datetime.datetime(2026, 1, 1) + datetime.timedelta(int(day)) for day in days]
    table = {"dose": dose, "kind": kind.tolist(), "when": when, "flag": flag}
    return table, dose + 2 * (kind == "b") + days / 50 + flag


def test_tables_of_any_make_agree(rng):
    table, y = columns(rng)
    frame = pd.DataFrame(table)
    model = jkr.fit(frame, y)
    assert error(model, frame, y) < 1e-3 and jkr.feature_importance(model).shape == (4,)
    zoned = frame.assign(when=frame["when"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))
    for other in (
        pl.DataFrame(table),
        zoned.astype({"kind": "category", "dose": "Float64"}),
        frame.to_numpy().tolist(),
    ):
        assert_close(mean(jkr.fit(other, y), other), mean(model, frame), 1e-3)
    assert_close(
        mean(model, pl.DataFrame(table)[["flag", "when", "kind", "dose"]]), mean(model, frame)
    )
    assert (jkr.predict(model, frame.assign(kind="new")).status & Status.EXTRAPOLATED).all()
    with pytest.raises(ValueError, match="when"):
        jkr.predict(model, frame.drop(columns="when"))


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("name", ["dose", "kind", "when", "flag"])
def test_a_gap_is_a_value_of_its_own(rng, make, name):
    table, y = columns(rng)
    is_gap = np.arange(len(y)) % 4 == 0
    y = np.where(is_gap, 9, y)
    table[name] = np.where(is_gap, None, np.array(table[name], object)).tolist()
    model = jkr.fit(make(table)[:200], y[:200])
    found = jkr.predict(model, make(table)[200:])
    assert rms(found.mean - y[200:]) < 0.1 and not found.status.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jkr.fit(LINE, LINE, method="best"), "method"),
        (lambda: jkr.fit(LINE, LINE[:5]), r"\(10,\) and \(5,\)"),
        (lambda: jkr.fit(LINE[:0], LINE[:0]), "X must have at least one row"),
        (lambda: jkr.fit(LINE, np.where(LINE == 7, np.inf, 1)), "y.*row 7"),
        (lambda: jkr.fit(pd.DataFrame({"a": [1, np.nan], "b": [1, np.inf]}), [1, 2]), "row 1.*'b'"),
        (lambda: jkr.fit(LINE, np.c_[LINE, np.nan * LINE]), r"every row.*outputs \[1\]"),
        (lambda: jkr.fit(np.nan * LINE, LINE), "X has nothing but missing"),
        (lambda: jkr.fit([1, np.nan], [1, 2], metric=jkr.metrics.manhattan), "X.*row 1"),
        (lambda: jkr.fit(pd.DataFrame({"price": ["1.5", "2"]}), [1, 2]), "price.*as text"),
        (lambda: jkr.fit(np.eye(2, 140_000), [1, 2]), "131,072 columns"),
        (lambda: jkr.fit_classifier(LINE[:2], [None, None]), "labels.*not missing"),
        (lambda: jkr.fit_classifier(LINE, range(10), num_classes=3), "labels.*row 3"),
        (lambda: jkr.predict_interval(jkr.fit(LINE, LINE), 1, level=90), "level"),
        (lambda: jkr.predict_labels(jkr.fit_classifier(LINE, LINE > 4), [1, np.nan]), "row 1"),
        (lambda: jkr.predict_labels(jkr.fit(LINE, LINE), 1), "regression"),
    ],
)
def test_errors_name_their_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


@pytest.mark.parametrize("method", ["adaptive", "lepski", "global"])
@pytest.mark.parametrize("values", [1, 2, 10])
def test_stderr_at_tied_x_is_that_of_a_mean(rng, method, values):
    x = np.arange(250) % values
    y = 10 * (x % 2) + rng.normal(size=250)
    model = jkr.fit(x, y, method=method)
    found, (lower, upper) = jkr.predict(model, x), jkr.predict_interval(model, x)
    assert_close(rms(found.stderr) / np.sqrt(values / 250), 1, 0.15)
    assert_close(np.mean(found.effective_neighbors) * values / 250, 1, 0.1)
    assert 0.86 < np.mean((lower <= y) & (y <= upper)) < 0.94


@pytest.mark.parametrize("meaning", ["inverse variance", "survey", "by region"])
def test_stderr_under_weights_of_each_meaning(meaning):
    errors, bars = [], []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        x, weights = rng.uniform(size=1000), rng.lognormal(0, 1.5, 1000)
        weights = np.where(x < 0.5, 1, 20) if meaning == "by region" else weights
        sd = 0.1 * weights**-0.5 if meaning == "inverse variance" else 0.1
        found = jkr.predict(
            jkr.fit(x, smooth(x) + sd * rng.normal(size=1000), weights=weights), GRID
        )
        errors.append(found.mean - smooth(GRID))
        bars.append(found.stderr)
    for half in np.split(np.stack([bars, errors]), 2, axis=2):
        assert 0.6 < rms(half[0]) / rms(half[1]) < 1.6


def test_stderr_of_five_rows_has_the_size_of_the_error():
    errors, bars = [], []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        found = jkr.predict(jkr.fit(rng.permutation(10)[:5], rng.normal(size=5)), LINE)
        errors.append(found.mean)
        bars.append(found.stderr)
    assert 0.5 < rms(bars) / rms(errors) < 2
