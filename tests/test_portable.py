"""One fit of each kind. With the battery, CI runs these on the oldest versions too."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.spatial import KDTree
from support import assert_close

import jkr

pytestmark = pytest.mark.portable

X = np.random.default_rng(0).uniform(size=200)
Y = np.sin(6 * X) + 0.05 * np.random.default_rng(1).normal(size=200)
GRID = np.linspace(0.1, 0.9, 20)


@pytest.mark.parametrize(
    "options",
    [{}, {"robust": True}, *({"method": each} for each in ("lepski", "vsm", "global"))],
    ids=str,
)
def test_a_curve(options):
    model = jkr.fit(X, Y, **options)
    assert_close(jkr.predict(model, GRID).mean, np.sin(6 * GRID), 0.1)
    lower, upper = jkr.predict_interval(model, GRID)
    assert np.all((lower < np.sin(6 * GRID)) & (np.sin(6 * GRID) < upper))


def test_a_slope_under_jit():
    slope = jax.jit(lambda x, y: jax.grad(lambda q: jkr.predict(jkr.fit(x, y), q).mean)(0.5))
    assert_close(slope(X, np.sin(6 * X)), 6 * np.cos(3), 0.05)


def test_a_table_of_classes_in_scikit_learn_and_its_plot():
    table = pd.DataFrame(
        {"x": X, "kind": ["a", "b"] * 100, "day": pd.date_range("2020", periods=200, tz="UTC")}
    )
    labels = np.where((X > 0.5) == (table["kind"] == "a"), "yes", "no")
    classifier = jkr.sklearn.KernelClassifier().fit(table[:150], labels[:150])
    assert classifier.score(table[150:], labels[150:]) > 0.9
    ax = jkr.plot.importance(classifier.model_)
    ax.figure.canvas.draw()
    assert ax.get_yticklabels()[0].get_text() == "day"


def test_a_mesh():
    mesh = jax.make_mesh((jax.device_count(),), ("queries",))
    on_mesh = jkr.kernel_estimate(X, Y, GRID, 0.1, mesh=mesh)
    assert_close(on_mesh, jkr.kernel_estimate(X, Y, GRID, 0.1))


def test_the_tree(rng):
    points = rng.normal(size=(5000, 2))
    found = jkr.nearest_neighbors(points, points[:600], 3)
    assert_close(found, KDTree(points).query(points[:600], 3))


def test_without_the_experimental_callback_the_dense_search_serves():
    program = """
import sys, jax, numpy as np
sys.modules["jax.experimental.buffer_callback"] = None
import jkr
X = np.random.default_rng(0).normal(size=(5000, 2))
assert (jkr.nearest_neighbors(X, X[:600], 1)[1][:, 0] == np.arange(600)).all()
"""
    root = Path(jkr.__file__).parents[1]
    subprocess.run([sys.executable, "-c", program], cwd=root, check=True, timeout=200)
