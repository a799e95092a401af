"""`predict_quantiles` on everyday tables and real curves, beside two quantile learners."""

import runpy
from statistics import geometric_mean

import lightgbm
import numpy as np
import pandas as pd
from quantile_forest import RandomForestQuantileRegressor
from sklearn.model_selection import KFold, train_test_split

import jkr
from benchmarks import report

LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
CURVES = ("mcycle", "lidar", "fossil", "wmap")
LEAST_TEST_ROWS = 2000  # to judge the levels on


def run(options):
    header = ["data", "pinball loss", "over the forest's", "over LightGBM's", "over the better"]
    report.table("Quantiles", [*header, "worst level is off by, points"], _rows(options))


def _rows(options):
    ratios = []
    for name, splits in _problems(options):
        truth = np.concatenate([split[3] for split in splits])
        guesses = [
            np.concatenate([_ours(*split[:3]) for split in splits]),
            np.concatenate([_forest(*_as_numbers(*split[:3])) for split in splits]),
            np.concatenate([_boosted(*_as_numbers(*split[:3])) for split in splits]),
        ]
        ours, forest, boosted = (_pinball(each, truth) for each in guesses)
        ratios.append(ours / min(forest, boosted))
        off = _off_by(guesses[0], truth) if len(truth) >= LEAST_TEST_ROWS else None
        yield [name, ours, ours / forest, ours / boosted, ratios[-1], off]
    yield ["geometric mean", None, None, None, geometric_mean(ratios), None]


def _problems(options):
    everyday = runpy.run_path(str(options.shared / "everyday.py"))
    for name, spec in (
        list(everyday["TABLES"].items())[2:3] if options.smoke else everyday["TABLES"].items()
    ):
        if spec[0] == "keel":  # all of these have classes
            continue
        frame, y = everyday["load"](spec)
        if y.dtype.kind == "f":
            yield name, list(everyday["splits"](frame, y))
    for name in CURVES[: 1 if options.smoke else None]:
        with np.load(options.shared / "data" / f"{name}.npz") as curve:
            X, y = curve["X"].reshape(-1, 1).astype(float), curve["y"].astype(float)
        folds = KFold(10, shuffle=True, random_state=0).split(X)
        yield name, [(X[train], y[train], X[test], y[test]) for train, test in folds]


def _as_numbers(X, y, queries):
    """For the peers: indicators for categories, and medians in the gaps."""
    X, queries = (pd.get_dummies(pd.DataFrame(each)).astype(float) for each in (X, queries))
    return X.fillna(X.median()).to_numpy(), y, queries.fillna(X.median()).to_numpy()


def _pinball(quantiles, truth):
    gaps = truth[:, None] - quantiles
    return float(np.maximum(LEVELS * gaps, (LEVELS - 1) * gaps).mean())


def _off_by(quantiles, truth):
    """Under ties, a level is right anywhere between the shares below and up to its quantile."""
    below, up_to = (truth[:, None] < quantiles).mean(0), (truth[:, None] <= quantiles).mean(0)
    return 100 * float(np.maximum(below - LEVELS, LEVELS - up_to).clip(0).max())


def _ours(X, y, queries):
    return np.asarray(jkr.predict_quantiles(jkr.fit(X, y), queries, LEVELS), float)


def _forest(X, y, queries):
    """A fifth of the rows picks the size of the leaves."""

    def quantiles(X, y, queries, leaf):
        settings = {"min_samples_leaf": leaf, "max_samples_leaf": None, "random_state": 0}
        features = 1 / 3 if X.shape[1] > 6 else 1.0
        forest = RandomForestQuantileRegressor(200, max_features=features, **settings)
        return forest.fit(X, y).predict(queries, list(LEVELS))

    Xa, Xb, ya, yb = train_test_split(X, y, test_size=0.2, random_state=0)
    leaf = min((1, 5, 20), key=lambda leaf: _pinball(quantiles(Xa, ya, Xb, leaf), yb))
    return quantiles(X, y, queries, leaf)


def _boosted(X, y, queries):
    """At each level, a fifth of the rows picks the rounds. Crossed quantiles are sorted."""
    Xa, Xb, ya, yb = train_test_split(X, y, test_size=0.2, random_state=0)
    settings = {"learning_rate": 0.05, "num_leaves": 15, "verbose": -1, "n_jobs": 1}

    def at(level):
        model = lightgbm.LGBMRegressor(
            objective="quantile", alpha=level, n_estimators=1000, **settings
        )
        stop = lightgbm.early_stopping(50, verbose=False)
        model.fit(Xa, ya, eval_X=Xb, eval_y=yb, callbacks=[stop])
        return (
            model.set_params(n_estimators=max(model.best_iteration_, 1)).fit(X, y).predict(queries)
        )

    return np.sort(np.transpose([at(level) for level in LEVELS]), 1)
