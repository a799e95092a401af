"""The same place, row or time, written another way; and digits that a float would lose."""

import datetime
import io

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from catalogue import FUNCTIONS, inputs, names
from support import assert_close, jitted
from test_fit import GRID, curve, mean

import jkr
from jkr import Status, vsm

LINE = np.arange(48.0)
HOURS = pd.date_range("2021-03-01", periods=48, freq="h")


def test_longitudes_wrap(rng):
    places = rng.uniform([-60, -180], [60, 180], (250, 2))
    model = jkr.fit(places, np.sin(np.radians(places[:, 1])), metric=jkr.metrics.haversine)
    assert_close(mean(model, [[0, -90], [0, 270], [0, -450]]), [-1, -1, -1], 0.02)


def test_a_users_subclass_of_metric_is_neither_shifted_nor_clipped():
    class Clock(jkr.metrics.Metric):
        has_offsets = False

        def distance(self, a, b):
            return jnp.abs(jnp.cos(a[0]) - jnp.cos(b[0]))

    x = np.linspace(1, 3, 48)
    model = jkr.fit(x, x, metric=jax.tree_util.register_static(Clock)())
    assert_close(mean(model, [2.0, -2.0]), [2, 2], 0.02)


def arrow_batch(frame):
    return pa.RecordBatch.from_pandas(frame)


@pytest.mark.parametrize("name", names(per_query=True))
def test_a_pandas_row_and_arrow_tables_are_matched_by_name(name):
    call, a = FUNCTIONS[name].call, inputs()
    rows, queries = (pd.DataFrame(each, columns=["age", "dose"]) for each in (a.X, a.queries))
    row = queries.iloc[0][["dose", "age"]]
    assert_close(call(a._replace(X=rows, queries=row)), call(a._replace(queries=a.queries[0])))
    with pytest.raises(ValueError, match="age"):
        call(a._replace(X=rows, queries=row.rename({"age": "years"})))
    for make in (pa.table, arrow_batch, pl.from_pandas):
        assert_close(
            call(a._replace(X=make(rows), queries=make(queries[["dose", "age"]]))), call(a)
        )


@pytest.mark.parametrize("make", [pd.DataFrame, pa.table, arrow_batch])
def test_fit_matches_rows_and_tables_by_name(make):
    rows = pd.DataFrame({"a": LINE, "b": LINE % 7})
    model = jkr.fit(make(rows), LINE)
    assert_close(mean(model, make(rows[["b", "a"]])), mean(model, rows.to_numpy()))
    assert_close(mean(model, rows.iloc[9][["b", "a"]]), mean(model, rows[9:10]))


CONTAINERS = [pd.Series, pl.from_pandas, lambda times: times, list, lambda t: t.to_pydatetime()]


@pytest.mark.parametrize("container", CONTAINERS)
def test_times_with_and_without_a_zone_do_not_mix(container):
    tokyo = HOURS.tz_localize("Asia/Tokyo")
    zoned, naive = jkr.fit(container(tokyo), LINE), jkr.fit(container(HOURS), LINE)
    assert_close(mean(zoned, container(tokyo.tz_convert("America/Lima")))[20], 20, 0.01)
    for model, queries in ((zoned, HOURS), (naive, tokyo)):
        with pytest.raises(TypeError, match="zone"):
            jkr.predict(model, container(queries))
    with pytest.raises(TypeError, match="zone"):
        jkr.fit([*tokyo[:24], *HOURS[24:]], LINE)


def test_durations_are_not_dates():
    spans = HOURS - HOURS[0]
    assert_close(mean(jkr.fit(spans, LINE), [datetime.timedelta(hours=20)]), [20], 0.01)
    for X, queries in ((spans, HOURS), (HOURS, spans)):
        with pytest.raises(TypeError, match="duration"):
            jkr.predict(jkr.fit(X, LINE), queries)


NANOSECONDS = 1_700_000_000_123_456_789 + np.arange(48)


@pytest.mark.parametrize("container", [np.asarray, pd.Series, pl.Series, lambda t: [*pd.Series(t)]])
@pytest.mark.parametrize("dtype", ["M8[ns]", "m8[ns]", "int64"])
def test_times_a_nanosecond_apart(container, dtype):
    times = NANOSECONDS.astype(dtype)
    found = jkr.predict(jkr.fit(container(times), LINE), container(times[10:40]))
    assert_close((found.mean, found.status), (LINE[10:40], np.zeros(30)), 0.01)


def test_long_integers_in_the_smoothing_functions():
    found = jkr.local_fit(NANOSECONDS, LINE, NANOSECONDS[20], 2.0)
    assert_close((found.mean, found.status), (20, 0))


def test_a_traced_query_of_times_is_in_seconds():
    spans = pd.to_timedelta(100.5 + LINE, "s")
    model = jkr.fit(spans, LINE)
    assert_close(jitted(jkr.predict)(model, np.array([[120.5]])).mean, [20], 0.01)


@pytest.mark.parametrize(
    "labels",
    [
        ["a", "b", np.nan] * 16,
        ["a", "b", None] * 16,
        np.ma.masked_equal([0, 1, -1] * 16, -1),
        np.ma.masked_equal(["a", "b", "?"] * 16, "?"),
        pd.Series(["a", "b", None] * 16, dtype="category"),
        pl.Series(["a", "b", None] * 16),
        pa.array(["a", "b", None] * 16),
        pa.chunked_array([pa.array(["a", "b", None] * 16).dictionary_encode()]),
    ],
)
def test_a_missing_label_is_no_class_or_group(labels):
    assert len(jkr.fit_classifier(LINE, labels).classes) == 2
    with pytest.raises(ValueError, match=r"y.*row 2"):
        jkr.sklearn.KernelClassifier().fit(LINE[:, None], labels)
    with pytest.raises(ValueError, match=r"groups.*row 2"):
        jkr.cv_bandwidth(LINE, LINE, groups=labels)
    assert_close(jkr.predict(jkr.fit(labels, LINE % 3), labels).mean[:2], [0, 1], 0.01)


def test_names_in_plots_stay_text():
    money, private = "rent_$ / income_$", "_low $_{$"
    rows, labels = pd.DataFrame({money: LINE, private: LINE % 7}), [money] * 24 + [private] * 24
    model = jkr.fit(rows, LINE)
    pictures = [
        jkr.plot.curve(jkr.fit(rows[[money]], LINE), rows[[money]], rows[private]),
        jkr.plot.curve(jkr.fit_classifier(LINE, labels), LINE, labels),
        jkr.plot.importance(model),
        jkr.plot.bandwidth_map(model, rows[[private, money]], resolution=5),
    ]
    for ax in pictures:
        ax.figure.savefig(io.BytesIO())
    assert [each.get_text() for each in pictures[1].get_legend().get_texts()] == [private, money]
    assert (pictures[0].get_ylabel(), pictures[3].get_xlabel()) == (private, money)


def test_y_that_a_float_cannot_resolve_is_flagged_or_refused():
    x, y = curve()
    for offset, flag in ((1e4, 0), (1e6, Status.LOW_PRECISION), (1e9, Status.LOW_PRECISION)):
        model, rule = jkr.fit(x, y + offset), jkr.rules.plug_in(x, y + offset)
        assert jkr.predict(model, 0.5).status == flag
        assert jkr.local_fit(x, y + offset, 0.5, 0.1).status == flag
        assert jkr.select_bandwidth(x, y + offset, 0.5, rule).status == flag
    for call in [
        lambda y: jkr.kernel_estimate(x, y, GRID, 0.1),
        lambda y: jkr.kernel_path(x, y, GRID, [0.1]),
        lambda y: jkr.loo_estimate(x, y, 0.1),
        lambda y: vsm.predict(vsm.init(x), x, y, GRID),
        lambda y: jkr.predict_interval(jkr.fit(x, y), GRID)[0],
        lambda y: jkr.sklearn.KernelRegressor().fit(x[:, None], y).predict(GRID[:, None]),
    ]:
        with pytest.raises(ValueError, match="y would lose its precision"):
            call(y + 1e9)
        assert np.allclose(call((y + 0.3) - y), 0.3)  # varies, but only by float64's rounding
