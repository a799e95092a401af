"""The papers' own functions on a million rows in a few columns, and two special formulas."""

import sys
from functools import partial

import numpy as np
from KDEpy import FFTKDE
from lightgbm import LGBMRegressor

import jkr
from benchmarks import report

TOLERANCE = 1e-4  # in sd(y), from float64
DESIGNS = ("uniform", "lognormal")


def run(options):
    n, m, few = (2_000, 128, 200) if options.smoke else (10**6, 8_192, 10_000)
    report.table(
        f"Gaussian estimate, {n:,} rows in one column, {m:,} queries, against two calls of FFTKDE",
        ["h / range", "jkr first, s", "jkr warm, s", "KDEpy, s", "speed-up", "error / sd(y)"],
        (_against_kdepy(n, m, h, options.repeats) for h in (0.002, 0.02)),
    )
    report.table(
        f"One column, at {n // 10:,} rows and at {n:,}",
        ["job", "x", "first, s", "small, s", "large, s", "growth", "LightGBM, s", "over LightGBM"],
        (row for design in DESIGNS for row in _choosing(n, design, options.repeats)),
    )
    report.table(
        "Gaussian estimate with about 100 rows within h, at as many queries as rows",
        ["columns", "first, s", "small, s", "large, s", "growth", "error / sd(y)"],
        (_in_a_cube(n, d) for d in (2, 3)),
    )
    report.table(
        f"{few:,} rows and as many queries",
        ["job", "first, s", "warm, s", "the other, s", "ratio"],
        _special_formulas(few, options.repeats),
    )


def _noisy(X, rng):
    return np.sin(9 * X[:, 0]) + (X[:, -1] > 0.5) + 0.3 * rng.normal(size=len(X))


def _error(found, X, y, queries, h):
    """The largest over 64 of the queries."""
    some = slice(None, None, -(-len(queries) // 64))
    weights = (np.exp(-((X - query) ** 2).sum(1) / (2 * h**2)) for query in queries[some])
    exact = [each @ y / each.sum() for each in weights]
    error = float(np.abs(np.asarray(found)[some] - exact).max() / y.std())
    if not error < TOLERANCE:
        sys.exit(f"An estimate is {error:.2g} sd(y) from float64's")
    return error


def _against_kdepy(n, m, h, repeats):
    rng = np.random.default_rng(0)
    X, grid = rng.uniform(size=(n, 1)), np.linspace(-1e-6, 1 + 1e-6, m)
    y = _noisy(X, rng)
    positive = y - y.min()  # as its weights must be; not timed
    scale, level = positive.mean(), y.min()

    def theirs():
        top, bottom = (FFTKDE(bw=h).fit(X, each).evaluate(grid) for each in (positive, None))
        return level + scale * top / bottom

    jobs = {"jkr": partial(jkr.kernel_estimate, X, y, grid, h), "KDEpy": theirs}
    ours, peer = report.race(jobs, 3 * repeats).values()
    if not np.median(np.abs(peer.result - ours.result)) < 1e-2 * y.std():
        sys.exit("KDEpy is doing another job")
    error = _error(ours.result, X, y, grid[:, None], h)
    return [h, ours.first, ours.warm, peer.warm, peer.warm / ours.warm, error]


def _choosing(n, design, repeats):
    rng = np.random.default_rng(0)
    X = getattr(rng, design)(size=(n, 1))
    y = _noisy(X, rng)
    jobs = {
        "`cv_bandwidth(degree=1)`": partial(jkr.cv_bandwidth, degree=1),
        "`calibrated`, and `select_bandwidth` at every row": lambda X, y: jkr.select_bandwidth(
            X, y, X, jkr.rules.calibrated(X, y)
        ),
    }
    for name, job in jobs.items():
        calls = {
            "large": partial(job, X, y),
            "small": partial(job, X[: n // 10], y[: n // 10]),
            "peer": partial(LGBMRegressor(verbose=-1).fit, X, y),
        }
        large, small, peer = report.race(calls, min(repeats, 2)).values()
        ratios = large.warm / small.warm, peer.warm, large.warm / peer.warm
        yield [name, design, large.first, small.warm, large.warm, *ratios]


def _in_a_cube(n, d):
    def sample(n):
        rng = np.random.default_rng(0)
        X, queries = rng.uniform(size=(2, n, d))
        return (
            X,
            _noisy(X, rng),
            queries,
            (100 / n / (np.pi if d == 2 else 4 * np.pi / 3)) ** (1 / d),
        )

    samples = {"large": sample(n), "small": sample(n // 10)}
    calls = {name: partial(jkr.kernel_estimate, *each) for name, each in samples.items()}
    large, small = report.race(calls, 1).values()
    error = _error(large.result, *samples["large"])
    return [d, large.first, small.warm, large.warm, large.warm / small.warm, error]


def _special_formulas(n, repeats):
    rng = np.random.default_rng(0)
    X, queries = rng.normal(size=(2, n, 8))
    y = _noisy(X, rng)

    def estimate(points, h, **options):
        return partial(jkr.kernel_estimate, points(X), y, points(queries), h, **options)

    def on_the_sphere(X):
        return X[:, :3] / np.linalg.norm(X[:, :3], axis=1, keepdims=True)

    def degrees(X):
        east, north, up = on_the_sphere(X).T
        return np.degrees(np.c_[np.arcsin(up), np.arctan2(north, east)])

    pairs = {
        "`haversine`, over Euclid's distance between the same points": (
            estimate(degrees, 637.1, metric=jkr.metrics.haversine),
            estimate(on_the_sphere, 0.1),
        ),
        **{
            f"degree 1 over degree 0, 8 columns, h = {h}": (
                estimate(np.asarray, h, degree=1),
                estimate(np.asarray, h),
            )
            for h in (0.5, 1.0)
        },
    }
    for name, calls in pairs.items():
        ours, other = report.race(dict(enumerate(calls)), repeats).values()
        yield [name, ours.first, ours.warm, other.warm, ours.warm / other.warm]
