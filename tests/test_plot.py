"""The plots draw what the library computed, on labelled axes."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from support import assert_close

import jkr

X = np.linspace(0, 1, 60)
Y = (X > 0.5) + 0.05 * np.sin(1e4 * X**2)


@pytest.fixture(autouse=True)
def _closed_figures():
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


def test_curve_on_dates_and_a_given_axes():
    when = pd.Series(pd.date_range("2026-01-01", periods=60, tz="Asia/Tokyo"), name="day")
    model, (figure, ax) = jkr.fit(when, Y), plt.subplots()
    assert jkr.plot.curve(model, when, pd.Series(Y, name="sales"), ax=ax) is ax
    (data, fit), below = ax.lines, figure.axes[1]
    found = jkr.predict(model, pd.to_datetime(fit.get_xdata(), utc=True))
    assert_close((data.get_ydata(), fit.get_ydata()), (Y, found.mean))
    assert_close(below.lines[0].get_ydata(), found.bandwidth)
    assert (below.get_xlabel(), ax.get_ylabel(), len(ax.collections)) == ("day", "sales", 1)


def test_curve_of_a_classifier():
    labels = np.where(X > 0.5, "high", "low")
    ax = jkr.plot.curve(jkr.fit_classifier(X, labels), X, labels)
    ends = {line.get_label(): line.get_ydata()[-1] for line in ax.lines[1::2]}
    assert ends["high"] > 0.9 > 0.1 > ends["low"]


def test_bandwidth_map_and_importance():
    table = pd.DataFrame({"along": X, "noise": np.sin(1e3 * X)})
    model = jkr.fit(table, Y, method="vsm")
    ax = jkr.plot.bandwidth_map(model, table, resolution=9)
    corner = [X.max(), table["noise"].min()]
    assert_close(ax.collections[0].get_array().data[0, -1], jkr.predict(model, corner).bandwidth)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("along", "noise")
    ax = jkr.plot.importance(model)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["noise", "along"]
    assert_close([bar.get_width() for bar in ax.patches], jkr.feature_importance(model)[::-1])
    with pytest.raises(ValueError, match="1 column"):
        jkr.plot.curve(model, table, Y)


def test_intervals_stop_meeting_at_the_chosen_bandwidth():
    rule = jkr.rules.plug_in(X, Y / 10 + 100 * X**8, knots=30)
    ax = jkr.plot.intervals(X, Y / 10 + 100 * X**8, 0.99, rule)
    bars = np.array(ax.containers[0].lines[2][0].get_segments())
    apart = np.maximum.accumulate(bars[:, 0, 1]) > np.minimum.accumulate(bars[:, 1, 1])
    assert apart.any()
    assert_close(ax.lines[-1].get_xdata()[0], bars[apart.argmax(), 0, 0])


def test_centiles_are_drawn_and_named():
    x = np.linspace(0, 1, 200)
    y = x + np.random.default_rng(0).normal(size=200)
    model = jkr.fit(x, y)
    ax = jkr.plot.curve(model, x, y, centiles=[0.03, 0.5])
    assert [text.get_text() for text in ax.texts] == ["3", "50"] and not ax.collections
    grid, median = ax.lines[-1].get_data()
    np.testing.assert_allclose(median, jkr.predict_quantiles(model, grid, 0.5), atol=1e-5)
