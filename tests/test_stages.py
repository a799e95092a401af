"""What a plain `fit` compiles, and how it runs: few kernels, shared programs, progress, Ctrl-C."""

import collections
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from support import assert_close
from test_fit import GRID, curve, table

import jkr
from jkr._engine import stages, tree

# The most kernels that each program of a large fit and its prediction may have.
CEILINGS = {
    "_updates": 170,
    "fit": 90,  # of the global GPs
    "_gather": 105,
    "on_sites": 58,
    "on_cells": 58,
    "_predict_tile": 55,
    "_join": 6,
    "_distances_of_tile": 20,
    "_em": 16,
    "_fit_scale": 16,
    "_combine": 34,
    "_finish": 105,
}


def test_each_stage_has_few_kernels_and_is_compiled_once(tmp_path):
    program = """
import numpy as np, jkr
from jkr._engine import stages
stages.COMPILED_FROM = 2
X = np.random.default_rng(0).normal(size=(500, 3))
jkr.predict(jkr.fit(X, X[:, 0]), X[:99])
"""
    settings = os.environ | {"XLA_FLAGS": f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text"}
    root = Path(jkr.__file__).parents[1]
    subprocess.run([sys.executable, "-c", program], cwd=root, env=settings, check=True, timeout=200)
    kernels = collections.defaultdict(list)
    for file in tmp_path.glob("*after_optimizations.txt"):
        name = file.name.split(".")[1].removeprefix("jit_")
        kernels[name].append(len(re.findall(r" (?:fusion|dot|custom-call)\(", file.read_text())))
    assert kernels.keys() <= CEILINGS.keys() and "_gather" in kernels
    for name, counts in kernels.items():
        assert len(counts) == 1 and 0 < counts[0] <= CEILINGS[name], kernels


def test_other_names_and_nearby_shapes_compile_nothing(compilations):
    X, y, _ = table(n=250, d=9)
    frame = pd.DataFrame(X[:, :8], columns=list("abcdefgh"))
    jkr.predict(jkr.fit_classifier(frame, np.where(y > 0, "up", "down")), frame)
    compilations.clear()
    for n, d in ((240, 9), (230, 7)):
        frame = pd.DataFrame(X[:n, :d], columns=[f"column {n} {i}" for i in range(d)])
        model = jkr.fit_classifier(frame, np.where(y[:n] > 0, n, d), callback=lambda _: None)
        jkr.predict(model, frame[:77])
    assert not compilations


@pytest.mark.parametrize("d", [1, 3])
def test_numpy_and_compiled_stages_agree(d, monkeypatch):
    X, y, queries = table(n=250, d=3)
    model = jkr.fit(X[:, :d], y)
    in_numpy = jkr.predict(model, queries[:, :d])
    assert_close(jkr.predict(model, queries[7, :d]).mean.ravel(), in_numpy.mean[7:8], 1e-3)
    monkeypatch.setattr(stages, "COMPILED_FROM", 2)
    assert_close(jkr.predict(jkr.fit(X[:, :d], y), queries[:, :d]), in_numpy, 4e-3)


def test_a_model_builds_its_trees_once_and_shares_them_with_no_other(monkeypatch):
    (x, y), built, build = curve(n=240), [], tree.Tree
    one, mirrored = jkr.fit(x, y), jkr.fit(1 - x, y)
    monkeypatch.setattr(tree, "Tree", lambda *rows: built.append(1) or build(*rows))
    first = jkr.predict(one, GRID).mean
    count = len(built)
    np.testing.assert_array_equal(jkr.predict(one, GRID).mean, first)
    assert len(built) == count > 0
    assert_close(jkr.predict(mirrored, 1 - GRID).mean, first, 1e-2)


def test_threads_keep_the_order_and_the_callers_settings():
    def setting(i):
        return i, jax.config.jax_default_matmul_precision, np.geterr()["over"]

    with np.errstate(over="raise"):
        assert stages.map_in_threads(setting, range(9), None) == list(map(setting, range(9)))
        with jax.default_matmul_precision("highest"):
            assert stages.map_in_threads(setting, range(9), None) == list(map(setting, range(9)))


def test_constant_data_inside_a_users_jit():
    x, y = curve(n=60)
    model = jkr.fit(x, y)
    found = jax.jit(lambda: jkr.predict(model, GRID[:9]).mean)()
    assert_close(found, jkr.predict(model, GRID[:9]).mean)


def test_progress_shows_each_long_stage(capsys):
    X, y, _ = table(n=250)
    jkr.fit(X, y)
    assert not capsys.readouterr().err
    jkr.fit(X, y, progress=True)
    shown = capsys.readouterr().err
    assert "learning the metric: 100%" in shown and "judging the experts: 100%" in shown
    with pytest.raises(ValueError, match="progress"):
        jax.eval_shape(lambda y: jkr.fit(X, y, progress=True), y)


def test_an_interrupt_stops_a_fit_at_that_step():
    steps = []

    def interrupt(progress):
        steps.append(progress.step)
        if progress.step == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jkr.fit(*table(n=250)[:2], callback=interrupt)
    assert steps == [1, 2, 3]
