"""A bandwidth at every query against one cross-validated bandwidth, at equal kernel and degree."""

import json
import runpy
from statistics import geometric_mean

import numpy as np

import jkr
from benchmarks import report

SIGNALS = ("blocks", "bumps", "heavisine", "doppler")
SEEDS = (0, 1, 2)
FOLDS = 10
SETTINGS = (("box", 0),)  # the rules' defaults; add pairs to compare others
METHODS = ("calibrated", "plug_in", "cv_bandwidth")
COLUMNS = (*METHODS, "calibrated / cv")
REAL = {
    **dict.fromkeys(["mcycle", "lidar", "fossil", "wmap"], jkr.metrics.euclidean),
    **dict.fromkeys(["quakes", "rainfall"], jkr.metrics.haversine),
}


def run(options):
    for name, degree in SETTINGS:
        settings = {"kernel": getattr(jkr.kernels, name), "degree": degree}
        report.table(
            f"Known truth, {name} kernel, degree {degree}: MSE over the yardstick's",
            ["problem", *COLUMNS, "the same, worst seed"],
            _known_truth(options, settings),
        )
        report.table(
            f"Real data, {name} kernel, degree {degree}: held-out MSE over var(y)",
            ["data", "rows", *COLUMNS],
            _real_data(options, settings),
        )


def _predictions(X, y, queries, *, degree, weights=None, **settings):
    """One row for each of METHODS. The paper's `plug_in` has no degree, so it is NaN above 0."""

    def select(rule):
        return jkr.select_bandwidth(X, y, queries, rule).mean

    settings["weights"] = weights
    calibrated = select(jkr.rules.calibrated(X, y, degree=degree, **settings))
    plug_in = calibrated * np.nan if degree else select(jkr.rules.plug_in(X, y, **settings))
    h = jkr.cv_bandwidth(X, y, degree=degree, **settings)
    single = jkr.kernel_estimate(X, y, queries, h, degree=degree, **settings)
    return np.array([calibrated, plug_in, single], float)


def _cells(scores, degree):
    calibrated, plug_in, single = map(float, scores)
    return [calibrated, None if degree else plug_in, single, calibrated / single]


def _known_truth(options, settings):
    problems = runpy.run_path(str(options.shared / "problems.py"))
    yardstick = json.loads((options.shared / "data" / "oracle_mse.json").read_text())
    specs = problems["UNEVEN"] | problems["EVEN"]
    seeds, n = (SEEDS[:1], 200) if options.smoke else (SEEDS, None)
    means = {}
    for name in SIGNALS if options.smoke else specs:
        scores = []
        for seed in seeds:
            X, y, queries, truth, _ = problems["make"](specs[name], seed, n)
            errors = ((_predictions(X, y, queries, **settings) - truth) ** 2).mean(1)
            scores.append(errors / yardstick[name][str(seed)])
        means[name] = np.exp(np.log(scores).mean(0))
        worst = max(calibrated / single for calibrated, _, single in scores)
        yield [name, *_cells(means[name], settings["degree"]), float(worst)]
    overall = map(geometric_mean, zip(*(means[name] for name in SIGNALS)))
    yield ["geometric mean of the first four", *_cells(overall, settings["degree"]), None]


def _real_data(options, settings):
    for name in ["mcycle"] if options.smoke else REAL:
        with np.load(options.shared / "data" / f"{name}.npz") as data:
            X, y = data["X"], data["y"]
        fold = np.random.default_rng(0).permutation(len(y)) % FOLDS
        held_out = np.empty((len(METHODS), len(y)))
        for k in range(FOLDS):
            # A weight of 0 hides a row and keeps the shapes, so one compilation serves every fold.
            found = _predictions(X, y, X, weights=1.0 * (fold != k), metric=REAL[name], **settings)
            held_out[:, fold == k] = found[:, fold == k]
        scores = ((held_out - y) ** 2).mean(1) / y.var()
        yield [name, len(y), *_cells(scores, settings["degree"])]
