"""`jkr.fit` on everyday tables as they come: its score, its error bars, and its time."""

import json
import runpy
import time
from statistics import geometric_mean
from types import SimpleNamespace

import numpy as np

from benchmarks import memory, report

SMOKE_TABLES = ("births",)


def run(options):
    recorded = json.loads((options.shared / "data/everyday_scores.json").read_text("utf-8"))
    names = SMOKE_TABLES if options.smoke else tuple(recorded)
    ours, seconds, _ = memory.in_fresh_process(_score, "jkr", str(options.shared), names)
    _, peer_seconds, _ = memory.in_fresh_process(_score, "catboost", str(options.shared), names)
    best = {name: min(each["score"] for each in recorded[name].values()) for name in names}
    ratios = {name: ours[name][0] / best[name] for name in names}
    report.table(
        "Everyday tables: test RMSE, or the root of the Brier score",
        ["table", "jkr", "best peer", "ratio", "90% intervals cover, %"],
        ([name, ours[name][0], best[name], f"{ratios[name]:.3f}", ours[name][1]] for name in names),
    )
    print(f"\nGeometric mean of the ratios: {geometric_mean(ratios.values()):.3f}")
    print(f"In a new process: jkr {seconds:.0f} s, CatBoost {peer_seconds:.0f} s")


def _score(library, shared, names):
    """Each table's score and coverage; and the seconds to import, fit and predict."""
    everyday = SimpleNamespace(**runpy.run_path(f"{shared}/everyday.py"))
    tables = {name: list(everyday.splits(*everyday.load(everyday.TABLES[name]))) for name in names}
    start, results, unmeasured = time.perf_counter(), {}, 0.0
    for name, splits in tables.items():
        found = [(_jkr if library == "jkr" else _catboost)(*each[:3]) for each in splits]
        pause, truths = time.perf_counter(), [each[3] for each in splits]
        covered = None
        if library == "jkr" and truths[0].dtype.kind == "f":
            lower, upper = np.concatenate([interval() for _, interval in found], 1)
            covered = 100 * np.mean((lower <= np.hstack(truths)) & (np.hstack(truths) <= upper))
        results[name] = everyday.score([guess for guess, _ in found], truths), covered
        unmeasured += time.perf_counter() - pause
    return results, time.perf_counter() - start - unmeasured


def _jkr(X, y, queries):
    import jkr

    model = (jkr.fit_classifier if y.dtype.kind == "i" else jkr.fit)(X, y)
    mean = np.asarray(jkr.predict(model, queries).mean)
    return mean, lambda: np.asarray(jkr.predict_interval(model, queries))


def _catboost(X, y, queries):
    """The recorded peer, on all the cores."""
    import catboost

    text = list(X.select_dtypes("category"))
    X, queries = (each.assign(**{c: each[c].cat.codes for c in text}) for each in (X, queries))
    make = catboost.CatBoostClassifier if y.dtype.kind == "i" else catboost.CatBoostRegressor
    settings = {"border_count": 64, "verbose": 0, "allow_writing_files": False}
    settings |= {"one_hot_max_size": 30} if len(text) > 30 else {}
    model = make(cat_features=text, thread_count=report.cores(), **settings).fit(X, y)
    return (model.predict_proba if y.dtype.kind == "i" else model.predict)(queries), None
