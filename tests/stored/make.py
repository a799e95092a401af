"""Wrote the files of this folder: `python make.py FORMAT NAME...`, at that format's commit.

FORMAT is 1, 2, or 2.E for format 2 from `storage.ESTIMATOR` E past the first.
"x64" needs JAX_ENABLE_X64=1. Beside the models go the answers that their own version gave.
Never write a file again.
"""

import lzma
import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jkr

HERE = Path(__file__).parent


def taxicab(a, b):
    return abs(a - b).sum()


def cases():
    """name: (a call that fits, its queries)."""
    rng = np.random.default_rng(0)
    x, noise = rng.uniform(size=60), rng.normal(size=240)
    grid, y = np.linspace(0.1, 0.9, 9), np.sin(5 * x) + 0.1 * noise[:60]
    doses, weights = np.arange(240) % 4, rng.uniform(0.5, 2, 240)
    levels, response = np.arange(4), doses**2 + (0.5 + doses / 2) * noise
    table = pd.DataFrame({"x": x, "constant": 1.0, "kind": ["a", "b"] * 30})
    table["day"] = pd.date_range("2024-01-01", periods=60, tz="UTC")
    bands = pd.DataFrame({"band": pd.cut(x, 2)})
    labels = np.where(rng.uniform(size=240) < doses / 4, "sick", "well")
    times = 1.7e9 + 0.123 + 100 * x
    stack = np.stack([y, -y])
    shops = np.arange(240) // 2
    messy = pd.DataFrame({"dose": np.where(doses == 3, np.nan, doses), "shop": shops})
    messy = messy.astype({"shop": "category"})
    return {
        "curve": (lambda: jkr.fit(x, np.c_[y, 10 * y + 3], groups=np.arange(60) // 2), grid),
        "tied": (lambda: jkr.fit(doses, response), levels),
        "tied_weighted": (lambda: jkr.fit(doses, response, weights=weights), levels),
        "tied_classes": (lambda: jkr.fit_classifier(doses, labels), levels),
        "table": (lambda: jkr.fit(table, y + np.arange(60) % 2), table[5:14].iloc[:, ::-1]),
        "bands": (lambda: jkr.fit(bands, y, method="vsm"), bands[:9]),
        "periodic": (
            lambda: jkr.fit(x, y, metric=jkr.metrics.periodic(1.25), method="global"),
            grid,
        ),
        "own_metric": (lambda: jkr.fit(x, y, metric=taxicab, method="lepski"), grid),
        "x64": (lambda: jkr.fit(times, y), 1.7e9 + 0.123 + 100 * grid),
        "stacked": (lambda: jax.vmap(lambda y: jkr.fit(x, y))(stack), grid),
        "trend": (lambda: jkr.fit(x, y, min_bandwidth=0.6), grid),
        "messy": (lambda: jkr.fit(messy, response + shops % 2), messy[:9]),
        "adapter": (
            lambda: jkr.sklearn.KernelClassifier().fit(table[["x"]], y > 0),
            table[["x"]][:9],
        ),
    }


def answers(name, model, queries):
    """The means; and for a regression, the widths of the intervals."""
    model = getattr(model, "model_", model)
    model = jax.tree.map(lambda leaf: leaf[1], model) if name == "stacked" else model
    mean = np.array(jkr.predict(model, queries).mean)
    if model.classes is not None:
        return np.stack([mean, 0 * mean + 1])
    lower, upper = jkr.predict_interval(model, queries)
    return np.stack([mean, np.array(upper) - np.array(lower)])


if __name__ == "__main__":
    version, *names = sys.argv[1:]
    file = HERE / f"answers_{version}.npz"
    found = dict(np.load(file)) if file.exists() else {}
    for name in names:
        fit, queries = cases()[name]
        model = fit()
        if version == "1":
            (HERE / f"{name}.pickle.xz").write_bytes(lzma.compress(pickle.dumps(model)))
        else:
            jkr.save(HERE / f"{name}{version[1:]}.npz", model)
        found[name] = answers(name, model, queries)
    np.savez(file, **found)
