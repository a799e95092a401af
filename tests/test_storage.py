"""`save`, `load` and pickle; and the files that earlier versions wrote, which are in stored/."""

import datetime
import decimal
import enum
import json
import lzma
import os
import pickle
import pickletools

import jax
import numpy as np
import pandas as pd
import pytest
from stored.make import HERE, answers, cases, taxicab
from support import assert_close, enable_x64

import jkr
from jkr.auto import storage

CASES = cases()
LINE = np.arange(20.0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


def format_1(name, path):
    path.write_bytes(lzma.decompress((HERE / f"{name}.pickle.xz").read_bytes()))
    return path


def assert_as_good(name, mean, old_mean, old_width):
    """As close to the old answers as a tenth of their intervals; or if not, closer to the truth."""
    if name == "table":
        queries = CASES[name][1]
        truth = np.sin(5 * queries["x"]) + (queries["kind"] == "b")
        assert np.linalg.norm(mean - truth) < np.linalg.norm(old_mean - truth)
    # A share of 60 rows has a standard error of 0.06.
    tolerance = {"table": 0.3, "tied_classes": 0.05, "adapter": 0.02}.get(name, 0.1)
    assert np.all(abs(mean - old_mean) < tolerance * old_width)


@pytest.mark.parametrize("name", np.load(HERE / "answers_1.npz"))
def test_format_1_keeps_its_means_and_interval_widths(name, path):
    model = jkr.load(format_1(name, path), metric=taxicab)
    (mean, width), (old_mean, old_width) = (
        answers(name, model, CASES[name][1]),
        np.load(HERE / "answers_1.npz")[name],
    )
    assert_as_good(name, mean, old_mean, old_width)
    assert_close(width.mean() / old_width.mean(), 1, 0.15)
    # 0.1 gave these doses nearly one width. Their own spreads are in the file, and must come back.
    expected = answers(name, CASES[name][0](), CASES[name][1])[1] if "tied" in name else old_width
    assert_close(width / expected, np.ones_like(width), 0.15)
    if name != "adapter":
        jkr.save(path, model)
        assert_close(
            answers(name, jkr.load(path, metric=taxicab), CASES[name][1]), [mean, width], 0
        )


def test_format_1_keeps_its_columns_classes_and_options(path):
    table, queries = jkr.load(format_1("table", path)), CASES["table"][1]
    with pytest.raises(ValueError, match="kind"):
        jkr.predict(table, queries.drop(columns="kind"))
    importance = jkr.feature_importance(table)
    assert importance[1] == 0 and min(importance[0], importance[2]) > importance[3] > 0
    assert jkr.load(format_1("tied_classes", path)).classes.tolist() == ["sick", "well"]
    adapter = jkr.load(format_1("adapter", path))
    assert adapter.get_params() == {"method": "adaptive", "metric": None}
    assert adapter.predict(pd.DataFrame({"x": [0.3, 0.9]})).tolist() == [True, False]
    with pytest.raises(ValueError, match="metric="):
        jkr.load(format_1("own_metric", path))


@pytest.mark.parametrize(
    ("name", "suffix"),
    [(name, each) for each in ("", ".2", ".3") for name in np.load(HERE / f"answers_2{each}.npz")],
)
def test_format_2_from_an_older_method_is_fitted_again_from_its_rows(name, suffix):
    fit, queries = CASES[name]
    found = answers(name, jkr.load(HERE / f"{name}{suffix}.npz"), queries)
    assert_close(found, answers(name, fit(), queries), 5e-3)
    old_mean, old_width = np.load(HERE / f"answers_2{suffix}.npz")[name]
    assert_as_good(name, found[0], old_mean, old_width)


@pytest.mark.parametrize("name", np.load(HERE / "answers_2.4.npz"))
@pytest.mark.parametrize("method_changed", [False, True])
def test_format_2_gives_its_answers_as_stored_and_as_fitted_again(
    name, method_changed, monkeypatch
):
    """If only the second fails, the method has changed, and `storage.ESTIMATOR` must rise."""
    monkeypatch.setattr(storage, "ESTIMATOR", storage.ESTIMATOR + method_changed)
    found = answers(name, jkr.load(HERE / f"{name}.4.npz"), CASES[name][1])
    assert_close(found, np.load(HERE / "answers_2.4.npz")[name], 0.03 if method_changed else 5e-3)


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"adapter", "stacked"}))
def test_a_model_comes_back_the_same(name, path):
    model, queries = CASES[name][0](), CASES[name][1]
    jkr.save(path, model)
    for restored in (jkr.load(path, metric=taxicab), pickle.loads(pickle.dumps(model))):
        assert jax.tree.structure(restored) == jax.tree.structure(model)
        assert_close(answers(name, restored, queries), answers(name, model, queries), 0)
    assert os.listdir(path.parent) == [path.name]


def test_another_float_width_is_fitted_again(path):
    fit, queries = CASES["x64"]
    with enable_x64(True):
        model = fit()
        expected, pickled = answers("x64", model, queries), pickle.dumps(model)
    assert_close(answers("x64", pickle.loads(pickled), queries), expected, 5e-3)


def test_a_pickle_names_nothing_private_and_load_opens_it(path):
    path.write_bytes(pickle.dumps(jkr.fit(LINE, LINE), 4))
    texts = {text for _, text, _ in pickletools.genops(path.read_bytes()) if isinstance(text, str)}
    assert texts == {"jkr", "load"}
    assert_close(jkr.predict(jkr.load(path), [4, 5]).mean, [4, 5], 0.01)


class Colour(enum.Enum):
    RED, BLUE = 1, 2


@pytest.mark.parametrize(
    "levels",
    [
        (b"a", b"\xff"),
        (datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)),
        tuple(pd.date_range("2020", periods=2, tz="Asia/Tokyo")),
        tuple(pd.period_range("2020-01", periods=2, freq="M")),
        (pd.Timedelta(1), pd.Timedelta(days=2)),
        (decimal.Decimal("0.1"), decimal.Decimal("0.2")),
        (("a", 1), ("b", 2)),
        tuple(Colour),
    ],
)
def test_names_of_any_type(levels, path):
    table = pd.DataFrame({5: pd.Categorical(pd.Series(levels * 10)), 7: LINE})
    model = jkr.fit(table, LINE % 2, method="global")
    restored = [pickle.loads(pickle.dumps(model))]
    if isinstance(levels[0], Colour):
        with pytest.raises(TypeError, match="Colour"):
            jkr.save(path, model)
    else:
        jkr.save(path, model)
        restored.append(jkr.load(path))
    for each in restored:
        found = jkr.predict(each, table.iloc[:, ::-1])
        assert_close((found.mean, found.status), (LINE % 2, 0 * LINE), 0.01)


def test_a_cut_foreign_or_newer_file_is_named(path):
    jkr.save(path, jkr.fit(LINE, LINE))
    whole, arrays = path.read_bytes(), dict(np.load(path))
    old = format_1("curve", path).read_bytes()
    for contents in (
        b"",
        b"x,y\n1,2\n",
        whole[:-30],
        whole[:500],
        old[:-30],
        pickle.dumps({"a": 1}),
    ):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=r"cut short|not of a jkr model"):
            jkr.load(path)
    np.savez(path, X=LINE)
    with pytest.raises(ValueError, match="not a model"):
        jkr.load(path)
    header = json.loads(arrays["jkr"].tobytes()) | {"format": 3}
    np.savez(path, **arrays | {"jkr": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    with pytest.raises(ValueError, match="format 3, from a newer jkr"):
        jkr.load(path)


def test_load_runs_no_code_from_the_file(path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(path.parent / "sprung"),)

    path.write_bytes(pickle.dumps(Trap()))
    with pytest.raises(ValueError, match="not of a jkr model"):
        jkr.load(path)
    assert os.listdir(path.parent) == [path.name]


def test_a_failed_save_leaves_the_old_file_whole(path, monkeypatch):
    def disk_full(file, **_):
        file.write(b"half")
        raise OSError("no space")

    jkr.save(path, jkr.fit(LINE, LINE))
    before = path.read_bytes()
    monkeypatch.setattr(np, "savez", disk_full)
    with pytest.raises(OSError, match="no space"):
        jkr.save(path, jkr.fit(LINE, -LINE))
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]
