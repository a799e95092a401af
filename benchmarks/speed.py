"""The plain public calls, on NumPy input, beside peers that give the same answers."""

import sys

import jax
import numpy as np
from scipy.optimize import brentq
from scipy.spatial.distance import cdist

import jkr
from benchmarks import peers, report

PEERS = {"KeOps": peers.keops, "kernelsmooth": peers.kernelsmooth, "plain vmap": peers.plain_vmap}
ESTIMATE, SELECT = "kernel_estimate", "select_bandwidth"
AGREEMENT = 1e-3  # in sd(y); a peer further off than this is doing another job


def run(options):
    n, m, dimensions = (500, 64, (3,)) if options.smoke else (20_000, 4_096, (3, 16, 70))
    races = {d: _race(n, m, d, options.repeats) for d in dimensions}
    report.table(
        f"Seconds for {n:,} rows and {m:,} queries",
        ["d", "call", "first", "warm", "warm ns a pair", "largest error / sd(y)"],
        (
            [d, name, each.first, each.warm, 1e9 * each.warm / (n * m), errors.get(name)]
            for d, (timings, errors) in races.items()
            for name, each in timings.items()
        ),
    )
    jobs = {
        "`kernel_estimate`, against the faster peer": (ESTIMATE, ["KeOps", "kernelsmooth"]),
        "`kernel_estimate`, against a plain jitted `vmap`": (ESTIMATE, ["plain vmap"]),
        "`select_bandwidth` (100 bandwidths), against KeOps (one)": (SELECT, ["KeOps"]),
    }
    report.table(
        "Times faster, warm",
        ["job", *(f"d = {d}" for d in dimensions)],
        (
            [job, *(_ratio(timings, *sides) for timings, _ in races.values())]
            for job, sides in jobs.items()
        ),
    )
    _cross_validation(100 if options.smoke else 2_000, options.repeats)


def draw(n, m, d):
    rng = np.random.default_rng(0)
    X, queries = np.split(rng.normal(size=(n + m, d)), [n])
    return X, np.sin(2 * X[:, 0]) + 0.3 * rng.normal(size=n), queries


def bandwidth_for(squared, neighbors=100):
    """The h at which the median query has this many effective neighbours, (ΣK)² / ΣK²."""

    def excess(h):
        K = np.exp(-squared / (2 * h**2))
        return np.median(K.sum(1) ** 2 / (K**2).sum(1)) - neighbors

    return brentq(excess, 0.01, 10, rtol=1e-3)


def _race(n, m, d, repeats):
    X, y, queries = draw(n, m, d)
    squared = cdist(queries[:256], X, "sqeuclidean")
    squared -= squared.min(1, keepdims=True)
    h = bandwidth_for(squared)
    K = np.exp(-squared / (2 * h**2))
    exact = K @ y / K.sum(1)

    rule = jax.block_until_ready(jkr.rules.plug_in(X, y))
    jobs = {
        ESTIMATE: lambda: jkr.kernel_estimate(X, y, queries, h),
        SELECT: lambda: jkr.select_bandwidth(X, y, queries, rule),
    }
    for name, set_up in PEERS.items():
        try:
            with report.chatter_to_stderr():
                jobs[name] = set_up(X, y, queries, h)
        except ImportError as error:
            print(f"{name} is left out: {error}", file=sys.stderr)
    timings = report.race(jobs, repeats)

    errors = {}
    for name in timings.keys() - {SELECT}:
        result = np.asarray(timings[name].result)
        errors[name] = float(np.abs(result[: len(exact)] - exact).max() / y.std())
        gap = np.abs(result - np.asarray(timings[ESTIMATE].result)).max() / y.std()
        if not (errors[name] < AGREEMENT and gap < AGREEMENT):
            sys.exit(f"At d = {d}, {name} is {errors[name]:.2g} from float64, {gap:.2g} from jkr")
    return timings, errors


def _ratio(timings, ours, theirs):
    if not all(name in timings for name in theirs):
        return None
    return min(timings[name].warm for name in theirs) / timings[ours].warm


def _cross_validation(n, repeats):
    X, y, _ = draw(n, 0, 1)
    jobs = {"cv_bandwidth": lambda: jkr.cv_bandwidth(X, y)}
    try:
        from statsmodels.nonparametric.kernel_regression import KernelReg

        jobs["statsmodels cv_ls"] = lambda: KernelReg(y, X, "c", reg_type="lc", bw="cv_ls").bw[0]
    except ImportError as error:
        print(f"statsmodels is left out: {error}", file=sys.stderr)
    timings = report.race(jobs, repeats)

    def loo_error(h):
        squared = cdist(X, X, "sqeuclidean") + np.diag(np.full(n, np.inf))
        K = np.exp((squared.min(1, keepdims=True) - squared) / (2 * h**2))
        return f"{np.mean((y - K @ y / K.sum(1)) ** 2):.6g}"

    def row(name, first, warm, h):
        return [
            name,
            first,
            warm,
            warm / timings["cv_bandwidth"].warm,
            float(h),
            loo_error(float(h)),
        ]

    report.table(
        f"Cross-validation, {n:,} rows, d = 1",
        ["call", "first, s", "warm, s", "warm / jkr's", "h", "leave-one-out MSE at h"],
        (row(name, *each) for name, each in timings.items()),
    )
