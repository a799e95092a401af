"""Tables as they come: gaps, levels, text, times, and more columns than rows."""

import datetime
import pickle
import tracemalloc

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from support import assert_close
from test_fit import mean
from test_fit_cases import rms

import jkr
from jkr import Status
from jkr.auto import prepare

LINE = np.arange(40.0)


def covered(model, queries, y):
    lower, upper = jkr.predict_interval(model, queries)
    return np.mean((lower <= y) & (y <= upper))


@pytest.mark.parametrize("method", ["adaptive", "global"])
def test_a_row_with_no_y_or_no_x_is_absent(rng, method):
    x, y = rng.uniform(size=(2, 60))
    gaps = np.arange(60) % 7 == 0
    expected = mean(jkr.fit(x[~gaps], y[~gaps], method=method), x)
    for X, target in (
        (x, np.where(gaps, np.nan, y)),
        (x, np.ma.masked_where(gaps, np.where(gaps, -999, y))),
        (x, pd.Series(y, dtype="Float64").mask(gaps)),
        (np.where(gaps, np.nan, x), y),
        (np.where(gaps, None, x).tolist(), y),
    ):
        assert_close(mean(jkr.fit(X, target, method=method), x), expected, 1e-3)


def test_each_output_does_without_its_own_gaps(rng):
    y = np.c_[np.sin(LINE / 5), np.cos(LINE / 5)] + 0.1 * rng.normal(size=(40, 2))
    y[::2, 0] = y[1::2, 1] = np.nan
    found = mean(pickle.loads(pickle.dumps(jkr.fit(LINE, y))), LINE)
    for i in range(2):
        assert_close(found[:, i], mean(jkr.fit(LINE[1 - i :: 2], y[1 - i :: 2, i]), LINE), 2e-3)


def test_gaps_in_queries_are_answered_flagged_or_refused(rng):
    X = rng.uniform(size=(200, 2))
    y, queries = X.sum(1), np.array([[0.5, np.nan], [np.nan, 0.5], [np.nan] * 2, [np.inf, np.nan]])
    holed = np.where((np.arange(200)[:, None] % 5 == 0) & [False, True], np.nan, X)
    flagged, failed = Status.EXTRAPOLATED, Status.NON_FINITE
    for rows, expected in (
        (X, [failed] * 4),
        (pd.DataFrame(X), [flagged, flagged, failed, failed]),
        (holed, [0, flagged, failed, failed]),
    ):
        found = jkr.predict(jkr.fit(rows, y), queries)
        assert found.status.tolist() == expected
        assert_close(np.nan_to_num(found.mean), [each != failed for each in expected], 0.15)


def test_a_model_with_gaps_has_a_metric_and_slopes_on_the_columns_of_x(rng):
    X = rng.uniform(size=(240, 3)) * [1, 0, 1]
    y = 2 * X[:, 0] - X[:, 2]
    X[::4, 2] = np.nan
    model = jkr.fit(X, y)
    assert model.metric.columns() == 3 and model.columns is None
    assert_close(jkr.predict_slope(model, [0.5, 0, 0.4]).mean, [2, 0, -1], 0.1)


@pytest.mark.parametrize(
    "levels",
    [
        ["basic", "plus", None],
        ["18-34", "35-54", "55+"],
        ["E2E2", "E2E3", "E3E4"],
        ["1/2", "3/4", "<5"],
        ["2018-19", "2019-20", "2020-21"],
        ["May", "June", "3rd"],
    ],
)
def test_text_as_people_write_it_is_a_category(levels):
    table = pd.DataFrame({"kind": levels * 10})
    assert_close(mean(jkr.fit(table, [1.0, 5, 9] * 10), table[:3]), [1, 5, 9], 0.01)


@pytest.mark.parametrize(
    "text",
    [
        *("1.5", " -2e3", "$1,200.50", "15 %", "3,5", "02139", "12:30", "2021-03", "2021-03-01"),
        *("3/14/2021", "14.03.21", "2021-03-01T10:00:00Z", "Mar 5, 2021", "5 March 2021 9:15 PM"),
    ],
)
def test_text_that_parses_is_an_error(text):
    with pytest.raises(TypeError, match=r"'field'.*as text"):
        jkr.fit(pl.DataFrame({"field": [text, None, text]}), [0, 1, 2])


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_one_error_names_every_column_that_cannot_be_used(make):
    table = {"tags": [[1], [2, 3]], "x": [1.0, 2], "notes": [{"a": 1}] * 2, "price": ["1", "2"]}
    with pytest.raises(TypeError, match=r"'tags'.*'notes' holds.*dict.*'price'.*text") as error:
        jkr.fit(make(table), [0, 1])
    assert "'x'" not in str(error.value)


@pytest.mark.parametrize("call", [jkr.fit, jkr.cv_bandwidth])
def test_a_sparse_matrix_is_told_what_to_do(call):
    with pytest.raises(TypeError, match=r"sparse.*toarray"):
        call(sparse.eye(6, format="csr"), np.arange(6.0))


def shops(rng, n, levels):
    shop, x, effect = rng.integers(levels, size=n), rng.uniform(size=n), rng.normal(size=levels)
    table = pd.DataFrame({"shop": [f"shop {i}" for i in shop], "x": x})
    truth = effect[shop] + np.sin(6 * x)
    return table, truth, truth + 0.3 * rng.normal(size=n)


def test_many_levels_each_get_their_effect_and_honest_error_bars(rng):
    table, truth, y = shops(rng, 3000, 400)
    model = jkr.fit(table[:2000], y[:2000])
    found = jkr.predict(model, table[2000:])
    is_new = ~table["shop"][2000:].isin(table["shop"][:2000]).to_numpy()
    assert rms((found.mean - truth[2000:])[~is_new]) < 0.2  # five rows each give 0.15 at best
    assert ((found.status == Status.EXTRAPOLATED) >= is_new).all() and found.status.mean() < 0.1
    assert 0.7 < rms((found.mean - truth[2000:]) / found.stderr) < 1.3
    assert 0.86 < covered(model, table[2000:], y[2000:]) < 0.94
    assert_close(rms(jkr.loo_predict(model).mean - y[:2000]), rms(found.mean - y[2000:]), 0.05)
    assert_close(jkr.feature_importance(model), [0.58, 0.42], 0.1)  # as their sds


def test_many_levels_serve_classes_and_rows_past_the_validation_rows(rng, monkeypatch):
    table, truth, _ = shops(rng, 3000, 150)
    for module in (prepare, jkr.auto.adaptive):
        monkeypatch.setattr(module, "validation_rows", lambda _: 1024)
    model = jkr.fit_classifier(table[:2000], truth[:2000] > 0)
    assert np.mean(jkr.predict_labels(model, table[2000:]) == (truth[2000:] > 0)) > 0.85


def test_levels_that_are_the_groups_say_nothing_of_a_new_group(rng):
    table, _, y = shops(rng, 1000, 200)
    assert rms(jkr.loo_predict(jkr.fit(table, y, groups=table["shop"])).mean - y) > 0.9


def test_memory_does_not_grow_as_rows_times_levels(rng):
    table, _, y = shops(rng, 20_000, 10_000)
    tracemalloc.start()
    jkr.fit(table, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 10_000


@pytest.mark.parametrize(("n", "repeats"), [(50, 0), (240, 0), (240, 20)])
def test_an_id_does_no_harm(rng, n, repeats):
    x = rng.uniform(size=2 * n)
    y = np.sin(6 * x) + 0.2 * rng.normal(size=2 * n)
    table = pd.DataFrame({"id": [f"row {i % (n - repeats)}" for i in range(n)], "x": x[:n]})
    model = jkr.fit(table, y[:n])
    found = jkr.predict(model, pd.DataFrame({"id": "new", "x": x[n:]}))
    expected = jkr.predict(jkr.fit(x[:n], y[:n]), x[n:])
    assert_close(found[:2], expected[:2], 1e-3)
    assert (found.status == expected.status).all() and jkr.feature_importance(model)[0] < 0.01


def test_encode_gives_what_predict_takes_under_jit(rng):
    table, _, y = shops(rng, 500, 120)
    table["when"] = pd.Timestamp("2026-01-01") + pd.to_timedelta(rng.uniform(0, 50, 500), "s")
    table["kind"], table["x"] = rng.choice(["a", "b", None], 500), table["x"].mask(y > 2)
    model = jkr.fit(table, y + table["when"].dt.second / 20)
    queries = table[:40].assign(kind=["new", *table["kind"][1:40]])
    expected, numbers = jkr.predict(model, queries), jkr.encode(model, queries)
    assert model.columns == ("shop", "x", "when", "kind") and expected.status[0]
    assert model.metric.columns() == numbers.shape[1]
    for found in (jax.jit(jkr.predict)(model, numbers), jkr.predict(model, numbers)):
        assert_close(found.mean, expected.mean, 5e-3)
        assert (found.status == expected.status).all()


def test_importance_follows_what_the_model_relies_on(rng):
    table = pd.DataFrame({f"kind {i}": rng.choice(list("abcdefghijkl"), 800) for i in range(6)})
    table["area"], table["age"], table["noise"] = rng.normal(size=(3, 800))
    y = 3 * table["area"] + table["age"] + 4 * (table["kind 0"] < "g") + rng.normal(size=800)
    shares = jkr.feature_importance(jkr.fit(table, y))
    assert_close(shares, np.array([2, 0, 0, 0, 0, 0, 3, 1, 0]) / 6, 0.1)  # the sd of each effect


@pytest.mark.parametrize("truth", ["factors", "sparse", "noise"])
def test_more_columns_than_rows(rng, truth):
    causes, X = rng.normal(size=(500, 3)), rng.normal(size=(500, 1500))
    f = {"factors": causes[:, 0], "sparse": X[:, :3].sum(1) / 3**0.5, "noise": 0 * X[:, 0]}[truth]
    X = causes @ rng.normal(size=(3, 1500)) + 3 * X if truth == "factors" else X
    y = f + 0.3 * rng.normal(size=500)
    model = jkr.fit(X[:100], y[:100])
    assert rms(mean(model, X[100:]) - f[100:]) < 0.25
    lower, upper = jkr.predict_interval(model, X[100:])
    assert covered(model, X[100:], y[100:]) > 0.8 and np.mean(upper - lower) < 2  # 1 at best
    assert jkr.feature_importance(model).shape == (1500,)


DAYS = pd.date_range("2021-03-01", periods=40)
TIMES = {
    "index": DAYS,
    "zoned": DAYS.tz_localize("Asia/Tokyo").to_series(),
    "periods": DAYS.to_period("D"),
    "period column": pd.DataFrame({"day": DAYS.to_period("D")}),
    "dates": pl.Series(DAYS.date.tolist()),
    "durations": (DAYS - DAYS[0]).to_numpy(),
    "list": DAYS.to_pydatetime().tolist(),
}


@pytest.mark.parametrize("name", TIMES)
def test_times_are_seconds_to_the_smoothing_functions(name):
    X, y = TIMES[name], np.sin(LINE / 4)
    expected = jkr.kernel_estimate(LINE, y, LINE[5:9], 3.0)
    for h in (pd.Timedelta(days=3), datetime.timedelta(3), np.timedelta64(72, "h"), 3 * 86400):
        assert_close(jkr.kernel_estimate(X, y, X[5:9], h), expected)
    grid = [datetime.timedelta(1), datetime.timedelta(3)]
    assert_close(jkr.kernel_path(X, y, X[5:9], grid)[:, 1], expected)
    assert_close(jkr.loo_estimate(X, y, grid[1]), jkr.loo_estimate(LINE, y, 3.0))
    assert_close(jkr.cv_bandwidth(X, y, grid), 86400)
    assert_close(mean(jkr.fit(X, y), X[5:9]), y[5:9], 0.01)


def test_times_beside_numbers_and_as_one_query():
    table, y = pd.DataFrame({"x": 1e5 * (LINE % 3), "day": DAYS}), np.sin(LINE / 4)
    numbers = np.c_[table["x"], 86400 * LINE]
    expected = jkr.kernel_estimate(numbers, y, numbers[:3], 2e5)
    assert_close(jkr.kernel_estimate(table, y, table[["day", "x"]][:3], 2e5), expected)
    assert_close(jkr.kernel_estimate(table, y, table.iloc[2], 2e5), expected[2])
    weekly = jkr.metrics.periodic(pd.Timedelta(days=7))
    assert_close(jkr.kernel_estimate(DAYS, LINE % 7, DAYS[9], 3600, metric=weekly), 2)


def test_times_and_plain_numbers_do_not_mix():
    with pytest.raises(TypeError, match="h is a duration"):
        jkr.kernel_estimate(LINE, LINE, LINE, pd.Timedelta(days=3))
    with pytest.raises(TypeError, match="min_bandwidth is a duration"):
        jkr.fit(LINE, LINE, min_bandwidth=pd.Timedelta(days=3))
    with pytest.raises(TypeError, match="must hold a time"):
        jkr.kernel_estimate(DAYS, LINE, LINE, 3.0)


def test_loo_predict_answers_at_a_row_with_no_y():
    table = pd.DataFrame({"x": LINE, "kind": ["a", None] * 20, "z": np.where(LINE % 3, 1, np.nan)})
    y = LINE + 5 * (LINE % 2)
    found = jkr.loo_predict(jkr.fit(table, np.where(LINE == 9, np.nan, y)))
    assert_close(found.mean[9], y[9], 0.01)


def test_columns_may_share_a_name():
    table = pd.DataFrame(np.c_[LINE, LINE % 3], columns=["x", "x"])
    expected = jkr.kernel_estimate(table.to_numpy(), LINE, table.to_numpy(), 2.0)
    assert_close(jkr.kernel_estimate(table, LINE, table, 2.0), expected)
