"""A million rows, and a thousand small fits. Each fit runs in a fresh process, for its memory."""

import runpy
from functools import partial

import numpy as np
from scipy.spatial import cKDTree

import jkr
from benchmarks import memory, report

POINTS = 200  # of each curve
GRID = np.linspace(0.01, 0.99, POINTS)


def run(options):
    small, large, curves = (500, 5_000, 8) if options.smoke else (100_000, 1_000_000, 1_000)
    path = str(options.shared.resolve() / "problems.py")
    report.table(
        "Ripple: a fit and 10,000 predictions",
        ["library", "rows", "first, s", "warm, s", "MSE", "peak RSS, MB"],
        (
            [name, n, *memory.in_fresh_process(_ripple, name, n, path)]
            for name, n in (("jkr", small), ("jkr", large), ("LightGBM", large))
        ),
    )
    report.table(
        f"{curves:,} chirps of {POINTS} points",
        ["method", "first, s", "warm, s", "MSE", "peak RSS, MB"],
        (
            [name, *memory.in_fresh_process(_chirps, name, curves)]
            for name in ("adaptive", "global", "kernelsmooth")
        ),
    )
    report.table(
        f"{large:,} uniform rows and {small:,} queries",
        ["job", "columns", "jkr first, s", "jkr warm, s", "peer, s", "speed-up"],
        (row for d in (2, 3) for row in _searches(large, small, d, options.repeats)),
    )


def _ripple(name, n, path):
    problems = runpy.run_path(path)
    X, y, *_ = problems["make"](problems["UNEVEN"]["ripple"], 0, n)
    queries = np.random.default_rng(1).uniform(size=(10_000, 2))

    def ours():
        return jkr.predict(jkr.fit(X, y), queries).mean

    def theirs():
        from lightgbm import LGBMRegressor

        return (
            LGBMRegressor(n_estimators=1000, num_leaves=127, verbose=-1).fit(X, y).predict(queries)
        )

    first, warm, found = report.race({name: ours if name == "jkr" else theirs}, 1)[name]
    return first, warm, float(np.mean((found - problems["ripple"](queries)) ** 2))


def _chirps(name, curves):
    import jax
    from kernelsmooth import LocalLinearRegression

    rng = np.random.default_rng(0)
    x, rates = rng.uniform(size=(curves, POINTS)), rng.uniform(1, 3, (curves, 1))
    y = np.sin(rates / (x + 0.1)) + 0.1 * rng.normal(size=x.shape)

    def ours():
        return jax.vmap(lambda a, b: jkr.predict(jkr.fit(a, b, method=name), GRID).mean)(x, y)

    def theirs():
        models = (LocalLinearRegression().fit(a[:, None], b) for a, b in zip(x, y))
        return np.array([model.predict(GRID[:, None]) for model in models])

    first, warm, found = report.race({name: theirs if name == "kernelsmooth" else ours}, 1)[name]
    return first, warm, float(np.mean((found - np.sin(rates / (GRID + 0.1))) ** 2))


def _searches(n, m, d, repeats):
    X, queries = np.split(np.random.default_rng(0).uniform(size=(n + m, d)), [n])
    y, h = np.sin(9 * X[:, 0]), (30 / n) ** (1 / d)

    def box_by_tree():
        pairs = cKDTree(queries).sparse_distance_matrix(cKDTree(X), h, output_type="ndarray")
        return np.bincount(pairs["i"], y[pairs["j"]], m) / np.bincount(pairs["i"], None, m)

    jobs = {
        "10 nearest, against cKDTree": (
            partial(jkr.nearest_neighbors, X, queries, 10),
            lambda: cKDTree(X).query(queries, 10, workers=-1),
        ),
        "box kernel, against sums over cKDTree's pairs": (
            partial(jkr.kernel_estimate, X, y, queries, h, kernel=jkr.kernels.box),
            box_by_tree,
        ),
    }
    for name, calls in jobs.items():
        ours, theirs = report.race(dict(enumerate(calls)), repeats).values()
        yield [name, d, ours.first, ours.warm, theirs.warm, theirs.warm / ours.warm]
