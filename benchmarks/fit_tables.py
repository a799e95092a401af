"""`jkr.fit` on real tables: its score, and its intervals and probabilities beside LightGBM's."""

from statistics import geometric_mean

import lightgbm
import numpy as np
from sklearn.model_selection import train_test_split

import jkr
from benchmarks import report, tables

LEAST_TEST_ROWS = 800  # to judge coverage on


def run(options):
    peers, ratios = tables.peer_scores(options), {}
    header = ["table", "jkr", "best peer", "ratio"]
    report.table(
        "Classification: test error, %",
        [*header, "log loss", "over LightGBM's"],
        _rows(options, tables.CLASSIFICATION, _classify, peers, ratios),
    )
    report.table(
        "Regression: test RMSE",
        [*header, "90% intervals cover, %", "width over conformal LightGBM's"],
        _rows(options, tables.REGRESSION, _regress, peers, ratios),
    )
    ratios.pop("naval")  # nearly free of noise, so its ratio would swamp the others
    print(f"\nGeometric mean of the ratios, naval aside: {geometric_mean(ratios.values()):.3f}")


def _rows(options, names, measure, peers, ratios):
    against = []
    for name in names:
        score, *rest = map(
            float, np.mean([measure(each) for each in tables.splits(options, name)], 0)
        )
        best = min(peers[name].values())
        ratios[name] = score / best
        judged = np.isfinite(rest[1])
        against += [rest[1]] if judged else []
        yield [name, score, best, ratios[name], *(rest if judged else (None, None))]
    yield [
        "geometric mean",
        None,
        None,
        geometric_mean(ratios[name] for name in names),
        None,
        geometric_mean(against),
    ]


def _boosted(make, X, y, stratify=None):
    """Early stopping on 15% of the rows picks the rounds and the tree size; then a refit on all."""
    settings = {
        "learning_rate": 0.05,
        "colsample_bytree": 0.8,
        "min_child_samples": 5,
        "verbose": -1,
        "n_jobs": 1,  # not timed, and its threads crawl on a busy machine
    }
    Xa, Xb, ya, yb = train_test_split(X, y, test_size=0.15, random_state=0, stratify=stratify)

    def trial(leaves):
        stop = lightgbm.early_stopping(50, verbose=False)
        model = make(n_estimators=2000, num_leaves=leaves, **settings)
        model.fit(Xa, ya, eval_X=Xb, eval_y=yb, callbacks=[stop])
        return min(model.best_score_["valid_0"].values()), leaves, model.best_iteration_

    _, leaves, rounds = min(map(trial, (15, 127)))
    return make(n_estimators=rounds, num_leaves=leaves, **settings).fit(X, y)


def _classify(split):
    def log_loss(probabilities):
        return -np.log(
            np.maximum(probabilities[np.arange(len(split.truth)), split.truth], 1e-15)
        ).mean()

    ours = np.asarray(jkr.predict(jkr.fit_classifier(split.X, split.y), split.queries).mean)
    theirs = _boosted(lightgbm.LGBMClassifier, split.X, split.y, split.y).predict_proba(
        split.queries
    )
    return split.score(ours.argmax(1)), log_loss(ours), log_loss(ours) / log_loss(theirs)


def _regress(split):
    model = jkr.fit(split.X, split.y)
    score = split.score(jkr.predict(model, split.queries).mean)
    if len(split.truth) < LEAST_TEST_ROWS:
        return score, np.nan, np.nan
    lower, upper = map(np.asarray, jkr.predict_interval(model, split.queries))
    Xa, Xb, ya, yb = train_test_split(split.X, split.y, test_size=0.2, random_state=0)
    residuals = abs(_boosted(lightgbm.LGBMRegressor, Xa, ya).predict(Xb) - yb)
    width = 2 * np.quantile(residuals, 0.9 * (1 + 1 / len(yb)), method="higher")
    return (
        score,
        100 * np.mean((lower <= split.truth) & (split.truth <= upper)),
        np.mean(upper - lower) / width,
    )
