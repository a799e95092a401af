"""`jkr.fit` where the truth is known: its error, and whether its error bars hold."""

import json
import runpy
from statistics import geometric_mean

import numpy as np

import jkr
from benchmarks import report

SEEDS = (0, 1, 2)


def load(options):
    return runpy.run_path(str(options.shared / "problems.py"))


def run(options):
    problems = load(options)
    header = ["problem", "MSE / yardstick", "90% intervals cover, %", "±1.96 stderr covers, %"]
    report.table("`fit` on known truth", [*header, "RMS stderr / RMSE"], _known(options, problems))
    report.table("Hard cases", ["case", "figure"], _hard(options, problems))
    header = ["rows", "MSE", "the yardstick's", "ratio"]
    report.table("Doppler as the rows grow", header, _rate(options, problems))


def _known(options, problems):
    yardstick = json.loads((options.shared / "data/oracle_mse.json").read_text())
    means = {}
    for name, spec in (problems["UNEVEN"] | problems["EVEN"]).items():
        figures = []
        for seed in SEEDS:
            X, y, queries, truth, noise = problems["make"](
                spec, seed, 200 if options.smoke else None
            )
            model = jkr.fit(X, y)
            mean, stderr, *_ = map(np.asarray, jkr.predict(model, queries))
            new = truth + noise * np.random.default_rng(100 + seed).normal(size=len(truth))
            mse = np.mean((mean - truth) ** 2)
            covers = (
                _covered(model, queries, new).mean(),
                np.mean(abs(mean - truth) <= 1.96 * stderr),
            )
            figures.append(
                [mse / yardstick[name][str(seed)], *covers, np.sqrt(np.mean(stderr**2) / mse)]
            )
        ratios, new, true, sizes = np.array(figures, float).T
        means[name] = geometric_mean(ratios)
        yield [name, means[name], 100 * new.mean(), 100 * true.mean(), sizes.mean()]
    yield [
        "the first seven",
        geometric_mean(means[name] for name in problems["UNEVEN"]),
        *[None] * 3,
    ]


def _covered(model, queries, observed):
    lower, upper = map(np.asarray, jkr.predict_interval(model, queries))
    return (lower <= observed) & (observed <= upper)


def _mse(model, queries, truth):
    return float(np.mean((np.asarray(jkr.predict(model, queries).mean) - truth) ** 2))


def _hard(options, problems):
    n = 200 if options.smoke else 2048
    beside, thirds, spread = [], [], []
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        X, y, *_ = problems["make"](problems["UNEVEN"]["blocks"], seed, n)
        near = (rng.choice(problems["KNOTS"], 2000) + rng.uniform(-0.005, 0.005, 2000))[:, None]
        mean, stderr, *_ = jkr.predict(jkr.fit(X, y), near)
        beside.append(
            np.mean(abs(np.asarray(mean) - problems["blocks"](near)) <= 1.96 * np.asarray(stderr))
        )

        x = rng.uniform(size=(n + 6000, 1))
        y = np.sin(6 * x[:, 0]) + (0.05 + 0.45 * x[:, 0]) * rng.normal(size=len(x))
        covered = _covered(jkr.fit(x[:n], y[:n]), x[n:], y[n:])
        thirds.append([covered[(3 * x[n:, 0]).astype(int) == i].mean() for i in range(3)])

        rows = 200 if options.smoke else 3500
        labels = rng.integers(2, size=rows + 4000)
        X = rng.normal(size=(len(labels), 30)) * (1 + 0.7 * labels[:, None])
        model = jkr.fit_classifier(X[:rows], labels[:rows])
        spread.append(np.mean(jkr.predict_labels(model, X[rows:]) != labels[rows:]))
    yield ["±1.96 stderr covers within 0.005 of a jump of blocks, %", 100 * np.mean(beside)]
    shares = ", ".join(f"{100 * share:.1f}" for share in np.mean(thirds, 0))
    yield ["90% intervals cover each third of x, as the noise grows tenfold, %", shares]
    yield ["two classes that differ in spread, error, %", 100 * np.mean(spread)]
    for name in ("blocks", "bumps", "heavisine", "doppler", "sine"):
        ratios = [_robustness(problems, name, seed, n) for seed in SEEDS]
        yield [f"{name}, `robust=True` with 5% wild y, over the clean MSE", geometric_mean(ratios)]


def _robustness(problems, name, seed, n):
    X, y, queries, truth, _ = problems["make"](
        (problems["UNEVEN"] | problems["EVEN"])[name], seed, n
    )
    rng = np.random.default_rng(seed + 100)
    wild = y + (rng.uniform(size=n) < 0.05) * rng.normal(0, 10 * y.std(), n)
    return _mse(jkr.fit(X, wild, robust=True), queries, truth) / _mse(jkr.fit(X, y), queries, truth)


def _rate(options, problems):
    for n in (200,) if options.smoke else (1000, 8000, 64000):
        problem = problems["make"](problems["UNEVEN"]["doppler"], 0, n)
        ours = _mse(jkr.fit(problem.X, problem.y), problem.queries, problem.truth)
        oracle = problems["oracle_global_mse"](problem)
        yield [n, ours, oracle, ours / oracle]
