"""`jkr.fit` on curves as people have them: dependent noise, and slopes."""

from statistics import geometric_mean

import numpy as np
from scipy.interpolate import make_smoothing_spline
from scipy.signal import lfilter

import jkr
from benchmarks import problems, report

TRENDS = {
    "wave": lambda x: np.sin(6 * x),
    "growth": lambda x: np.exp(2 * x) / 2,
    "rise": lambda x: np.tanh(8 * (x - 0.6)),
}
BLOCKS = (5, 10, 20, 40, 80, 160)
UNITS = (1, 10, 100)  # of x. scipy's search for λ depends on them
# name: (function, rows, sd of the function / sd of the noise)
SLOPES = {
    "sine": (lambda x: np.sin(2 * np.pi * x), 500, 3),
    "growth": (lambda x: np.exp(3 * x), 300, 10),
    "three waves": (lambda x: np.sin(20 * x), 1000, 5),
    "logistic": (lambda x: np.tanh(20 * (x - 0.4)), 500, 10),
    "peak on a slope": (lambda x: x + np.exp(-(((x - 0.6) / 0.03) ** 2)), 1000, 5),
    "chirp": (lambda x: np.sin(3 / (x + 0.15)), 2000, 7),
    "damped wave": (lambda x: np.exp(-6 * x) * np.cos(30 * x), 1000, 7),
}


def run(options):
    seeds = range(1 if options.smoke else 8)
    header = ["ρ", "rows", "RMSE", "over the best `groups=`", "±1.96 stderr covers, %", "ρ found"]
    report.table("Smooth trends under AR(1) noise", header, _dependent(options, seeds))
    header = ["rows", "design", *problems.load(options)["UNEVEN"]][:6]
    report.table("Independent noise: MSE over var(noise)", header, _independent(options, seeds))
    header = [
        "curve",
        "rows",
        "RMSE over the spline's",
        "in its best units",
        "±1.96 stderr covers, %",
    ]
    report.table("Slopes", header, _slopes(seeds))


def _rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def _dependent(options, seeds):
    for rho in (0.3, 0.6, 0.8):
        for n in (500,) if options.smoke else (500, 2000):
            x, ours, best, covered, found = np.linspace(0, 1, n), [], [], [], []
            for trend in TRENDS.values():
                errors = []
                for seed in seeds:
                    shocks = np.random.default_rng([seed, n]).normal(size=n + 100)
                    y = trend(x) + lfilter([0.5 * np.sqrt(1 - rho**2)], [1, -rho], shocks)[100:]
                    groups = [None, *(np.arange(n) // block for block in BLOCKS)]
                    models = [jkr.fit(x, y, groups=each) for each in groups]
                    fits = [jkr.predict(model, x) for model in models]
                    errors.append([np.asarray(each.mean) - trend(x) for each in fits])
                    covered.append(abs(errors[-1][0]) < 1.96 * np.asarray(fits[0].stderr))
                    found.append(float(models[0].noise_correlation))
                default, *grouped = map(_rms, np.swapaxes(errors, 0, 1))
                ours.append(default)
                best.append(min(grouped))
            ratio = _rms(ours) / _rms(best)
            yield [rho, n, _rms(ours), ratio, 100 * np.mean(covered), float(np.median(found))]


def _independent(options, seeds):
    """What looking for dependence costs where there is none."""
    known = problems.load(options)
    for n in (200,) if options.smoke else (200, 500, 2048):
        for design in ("random", "grid"):
            row = []
            for name in ("blocks", "bumps", "heavisine", "doppler"):
                errors = []
                for seed in seeds:
                    X, y, queries, truth, noise = known["make"](known["UNEVEN"][name], seed, n)
                    if design == "grid":
                        grid = np.linspace(0, 1, n)[:, None]
                        X, y = grid, y - known[name](X) + known[name](grid)
                    errors.append((jkr.predict(jkr.fit(X, y), queries).mean - truth) / noise)
                row.append(_rms(errors) ** 2)
            yield [n, design, *row]


def _slopes(seeds):
    ratios, shares = [], []
    for name, (function, n, signal_to_noise) in SLOPES.items():
        ours, theirs, covered = [], [], []
        for seed in seeds:
            rng = np.random.default_rng(seed)
            x = np.sort(rng.choice(50 * n, n, replace=False)) / (50 * n)
            y = function(x) + function(x).std() / signal_to_noise * rng.normal(size=n)
            queries = np.linspace(x[0], x[-1], 400)
            truth = (function(queries + 1e-6) - function(queries - 1e-6)) / 2e-6
            mean, stderr, _ = map(np.asarray, jkr.predict_slope(jkr.fit(x, y), queries))
            ours.append(mean - truth)
            covered.append(abs(mean - truth) < 1.96 * stderr)
            theirs.append(
                [c * make_smoothing_spline(c * x, y)(c * queries, 1) - truth for c in UNITS]
            )
        peers = [_rms(each) for each in np.swapaxes(theirs, 0, 1)]
        ratios.append([_rms(ours) / peers[0], _rms(ours) / min(peers)])
        shares.append(100 * np.mean(covered))
        yield [name, n, *ratios[-1], shares[-1]]
    yield ["mean", None, *map(geometric_mean, zip(*ratios)), float(np.mean(shares))]
