"""`jax.export`, and orbax."""

import jax
import numpy as np
import orbax.checkpoint as ocp
import pandas as pd
import pytest
from jax import export
from support import assert_close, sample

import jkr

pytestmark = pytest.mark.usefixtures("quick_compiles")
X, Y, QUERIES, _ = (each.astype(np.float32) for each in sample())


def round_trip(function, platforms, *arguments):
    exported = export.export(jax.jit(function), platforms=platforms)(*arguments)
    return export.deserialize(exported.serialize())


@pytest.mark.parametrize("function", [jkr.kernel_estimate, jkr.local_fit])
def test_an_estimate_for_three_platforms(function):
    arguments = X, Y, QUERIES, np.float32(0.5)
    restored = round_trip(function, ["cpu", "cuda", "tpu"], *arguments)
    found, expected = restored.call(*arguments), function(*arguments)
    assert type(found) is type(expected)
    assert_close(found, expected)


def test_a_prediction_with_its_model_as_an_argument():
    table = pd.DataFrame({"dose": X[:, 0], "arm": np.where(X[:, 1] > 0, "a", "b")})
    model = jkr.fit(table, Y[:, 0])
    queries = jkr.encode(model, table[:5])
    found = round_trip(jkr.predict, ["cpu", "cuda", "tpu"], model, queries).call(model, queries)
    assert isinstance(found, jkr.Prediction)
    assert_close(found, jkr.predict(model, table[:5]), 2e-3)


def test_a_model_that_would_use_the_hosts_tree_is_exported_for_accelerators():
    rows = np.random.default_rng(0).uniform(size=40_000)
    model = jkr.fit(rows, np.sin(9 * rows))
    restored = round_trip(jkr.predict, ["cuda", "tpu"], model, np.zeros(1024, np.float32))
    assert restored.platforms == ("cuda", "tpu")
    assert restored.out_tree == jax.tree.structure(jkr.Prediction(*range(5)))


def test_a_symbolic_batch_size_is_refused_by_name():
    queries = jax.ShapeDtypeStruct(export.symbolic_shape("m, 2"), np.float32)
    model = jkr.fit(X, Y[:, 0])
    for function in (
        lambda q: jkr.kernel_estimate(X, Y, q, 0.5),
        lambda q: jkr.predict(model, q),
        jax.vmap(lambda q: jkr.predict(model, q)),
    ):
        with pytest.raises(TypeError, match="symbolic shape"):
            export.export(jax.jit(function))(queries)


MODELS = {
    "three rows": lambda: (X[:3], {}),
    "a curve": lambda: (X[:, 0], {}),
    "levels of cells": lambda: (np.random.default_rng(0).normal(size=(250, 3)), {}),
    "no numbers": lambda: (pd.DataFrame({"a": list("abc") * 20, "b": list("xy") * 30}), {}),
    "a given metric": lambda: (X, {"metric": jkr.metrics.haversine}),
    "no offsets": lambda: (X, {"metric": jkr.metrics.cosine}),
    "one bandwidth": lambda: (X, {"method": "global"}),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_goes_through_orbax(name, tmp_path):
    rows, options = MODELS[name]()
    model = jkr.fit(rows, np.sin(np.arange(len(rows))), **options)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", model)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "model", model)
    assert_close(jkr.predict(restored, rows[:3]), jkr.predict(model, rows[:3]), 0)
