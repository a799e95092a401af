"""`jkr.fit` on smooth fields beside a GP, on wide tables beside the lasso, and on a long table."""

import runpy
import warnings
from functools import partial

import numpy as np
from scipy import linalg, optimize
from scipy.spatial.distance import cdist
from sklearn.linear_model import LassoCV

import jkr
from benchmarks import memory, report


def run(options):
    report.table(
        "Smooth fields: RMSE from the truth",
        ["field", "rows", "jkr", "GP", "ratio"],
        _fields(options),
    )
    report.table(
        "Wide tables: a warm fit, and its RMSE over the sd of the truth",
        ["truth", "shape", "jkr, s", "lasso, s", "ratio", "jkr", "lasso", "90% intervals cover, %"],
        (_wide(kind, 50 if options.smoke else 1000, options) for kind in ("factors", "sparse")),
    )
    n = 2000 if options.smoke else 1_000_000
    report.table(
        "Ten classes in two columns",
        ["rows", "fit, s", "test error, %", "peak RSS, MB"],
        [[n, *memory.in_fresh_process(_long, n)]],
    )


def _rmse(guess, truth):
    return float(np.sqrt(np.mean((np.asarray(guess) - truth) ** 2)))


def _fields(options):
    rng = np.random.default_rng(0)
    for n, frequency in [(200, 2)] if options.smoke else [(500, 2), (2000, 2), (2000, 5)]:
        points = rng.normal(size=(n + 2000, 3))
        points /= np.linalg.norm(points, axis=1, keepdims=True)
        f = np.sin(frequency * points @ rng.normal(size=(3, 6)) + rng.uniform(0, 6, 6)).sum(1)
        y = f[:n] + f.std() / 5 * rng.normal(size=n)
        X = np.degrees([np.arcsin(points[:, 2]), np.arctan2(points[:, 1], points[:, 0])]).T
        ours = jkr.predict(jkr.fit(X[:n], y, metric=jkr.metrics.haversine), X[n:]).mean
        errors = _rmse(ours, f[n:]), _rmse(_tuned_gp(points[:n], y, points[n:]), f[n:])
        yield [f"sphere, frequency {frequency}", n, *errors, errors[0] / errors[1]]
    problems = runpy.run_path(str(options.shared / "problems.py"))
    for seed in (0,) if options.smoke else (0, 1, 2):
        n = 200 if options.smoke else None
        X, y, queries, truth, _ = problems["make"](problems["EVEN"]["waves"], seed, n)
        ours = jkr.predict(jkr.fit(X, y), queries).mean
        errors = _rmse(ours, truth), _rmse(_tuned_gp(X, y, queries), truth)
        yield [f"waves, seed {seed}", len(y), *errors, errors[0] / errors[1]]


def _tuned_gp(X, y, queries):
    """An exact GP with a Gaussian kernel, whose width and noise maximise the likelihood."""
    squares, centred = cdist(X, X, "sqeuclidean"), y - y.mean()

    def solved(logs):
        gram = np.exp(-np.exp(logs[0]) * squares) + (np.exp(logs[1]) + 1e-9) * np.eye(len(y))
        factor = linalg.cho_factor(gram, check_finite=False)
        alpha = linalg.cho_solve(factor, centred)
        return len(y) / 2 * np.log(centred @ alpha) + np.log(np.diag(factor[0])).sum(), alpha

    stop = {"xatol": 0.05, "fatol": 0.1}
    best = optimize.minimize(lambda p: solved(p)[0], [1, -3], method="Nelder-Mead", options=stop).x
    return y.mean() + np.exp(-np.exp(best[0]) * cdist(queries, X, "sqeuclidean")) @ solved(best)[1]


def _wide(kind, d, options, n=100):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(n + 500, d))
    f = X[:, :5] @ [2, -2, 1.5, 1, 1]
    if kind == "factors":
        causes = rng.normal(size=(len(X), 3))
        X, f = causes @ rng.normal(size=(3, d)) + 3 * X, causes[:, 0]
    y = f + 0.3 * rng.normal(size=len(X))
    jobs = {"jkr": partial(jkr.fit, X[:n], y[:n]), "lasso": lambda: LassoCV().fit(X[:n], y[:n])}
    with warnings.catch_warnings(action="ignore"):  # the lasso's, about convergence
        ours, lasso = report.race(jobs, options.repeats).values()
    guesses = jkr.predict(ours.result, X[n:]).mean, lasso.result.predict(X[n:])
    lower, upper = np.asarray(jkr.predict_interval(ours.result, X[n:]))
    covered = 100 * np.mean((lower <= y[n:]) & (y[n:] <= upper))
    errors = (_rmse(each, f[n:]) / f.std() for each in guesses)
    return [kind, f"{n} × {d}", ours.warm, lasso.warm, ours.warm / lasso.warm, *errors, covered]


def _long(n):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (n + 10_000, 2))
    turns = np.arctan2(*X.T) / (2 * np.pi) + np.hypot(*X.T) + 0.02 * rng.normal(size=len(X))
    labels, models = (10 * (turns % 1)).astype(int), []
    seconds = report.once(lambda: models.append(jkr.fit_classifier(X[:n], labels[:n])) or models)
    return seconds, 100 * np.mean(jkr.predict_labels(models[0], X[n:]) != labels[n:])
