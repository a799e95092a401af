"""Every public function through every interface, beside its nearest peer or the matmul floor."""

import inspect
import re
import tempfile
import time
import warnings
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import kernelsmooth
import numpy as np
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist
from sklearn import neighbors
from statsmodels.nonparametric.smoothers_lowess import lowess

import jkr
from benchmarks import report
from jkr import kernels, metrics, vsm

S, M, L = 100, 10_000, 200_000


class Sample(NamedTuple):
    X: Any
    y: Any
    queries: Any
    h: float  # holds about 30 rows


def sample(n, d, m, kind):
    rng = np.random.default_rng(n + d + m)
    points = rng.normal(size=(n + m, d))
    if kind == "clustered":
        points = 0.1 * points + 3 * rng.normal(size=(12, d))[rng.integers(12, size=n + m)]
    elif kind == "tied":
        points = np.round(2 * points)
    y = np.sin(2 * points[:n, 0]) + 0.3 * rng.normal(size=n)
    reach = np.sort(cdist(points[:16], points[:n]))[:, :30]
    return Sample(
        points[:n], y, points[n:], float(np.median(reach[:, -1])) + 0.01 * (kind == "tied")
    )


# A job or a peer does its untimed set-up, and returns the call to time.


def floor(a, rows_are_queries=False):
    """The least that meeting every pair can cost: a matmul, and a sum."""
    X, queries = jnp.asarray(a.X, float), jnp.asarray(a.X if rows_are_queries else a.queries, float)
    tile = max(1, min(len(queries), 2_600_000 // len(X)))
    return partial(
        jax.jit(lambda X, Q: jax.lax.map(lambda q: (X @ q).sum(), Q, batch_size=max(tile, 32))),
        X,
        queries,
    )


def own_floor(a):
    return floor(a, True)


def smooth(a, model=kernelsmooth.KernelRegression):
    return lambda: model(a.h / a.X.std(0, ddof=1), diag_cov=True).fit(a.X, a.y).predict(a.queries)


def smooth_linear(a):
    return smooth(a, kernelsmooth.LocalLinearRegression)


def radius(a, K=None, metric="euclidean"):
    weights = (
        "uniform"
        if K is None
        else lambda ds: np.array([K(d / a.h) for d in ds] + [None], object)[:-1]
    )
    model = neighbors.RadiusNeighborsRegressor(a.h, weights=weights, metric=metric)
    return lambda: model.fit(a.X, a.y).predict(a.queries)


def nearest(a, metric="euclidean"):
    model = neighbors.NearestNeighbors(metric=metric, n_jobs=-1 if len(a.queries) > 1 else None)
    points = np.radians if metric == "haversine" else np.asarray
    return lambda: model.fit(points(a.X)).kneighbors(points(a.queries), 10)


def tree(a):
    return lambda: cKDTree(a.X).query(a.queries, 10, workers=-1 if len(a.queries) > 1 else 1)


def knn(a):
    return lambda: neighbors.KNeighborsRegressor(10).fit(a.X, a.y).predict(a.queries)


def fitted_knn(a):
    return partial(neighbors.KNeighborsRegressor().fit(a.X, a.y).predict, a.queries)


def local_lines(a):
    return partial(lowess, a.y, a.X[:, 0], frac=30 / len(a.X), it=0, xvals=a.queries[:, 0])


def estimate(function=jkr.kernel_estimate, **options):
    return lambda a: (partial(function, **options), a)


def neighbors_in(metric=metrics.euclidean):
    return lambda a: (
        partial(jkr.nearest_neighbors, num_neighbors=10, metric=metric),
        (a.X, a.queries),
    )


def on_rows(function):
    return lambda a: (function, (a.X, a.y))


def with_rule(function):
    def job(a):
        takes_y = "y" in inspect.signature(function).parameters
        rule = jkr.rules.plug_in(a.X[:2000], a.y[:2000])
        return partial(function, rule=rule), (a.X, a.y, a.queries) if takes_y else (a.X, a.queries)

    return job


def with_model(function, labels=False):
    def job(a):
        model = jkr.fit_classifier(a.X, a.y > 0) if labels else jkr.fit(a.X, a.y)
        return partial(function, jax.block_until_ready(model)), (a.queries,)

    return job


def with_params(function):
    return lambda a: (partial(function, vsm.init(a.X)), a)


def loss(a):
    params = vsm.init(a.X)
    return partial(vsm.loss, neighbors=vsm.neighbors(params, a.X)), (params, a.X, a.y)


def adapter(name, method):
    def job(a):
        model, y = getattr(jkr.sklearn, name)(), a.y > 0 if "Classifier" in name else a.y
        return (
            (model.fit, (a.X, y))
            if method == "fit"
            else (getattr(model.fit(a.X, y), method), (a.queries,))
        )

    return job


def stored(model):
    with tempfile.TemporaryDirectory() as folder:
        jkr.save(f"{folder}/model.npz", model)
        return jkr.load(f"{folder}/model.npz")


GRID = np.geomspace(0.5, 4, 16)
LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
K = kernels
COMPACT = {
    "triangular": lambda u: 1 - u,
    "epanechnikov": lambda u: 1 - u**2,
    "truncated_gaussian": lambda u: np.exp(-(u**2) / 2),
}


def cases():
    """(name, job, peer, (rows, columns, queries), *traits). Traits name an interface or a kind."""
    for size in [(S, 1, 1), (S, 8, M), (M, 8, 1), (M, 1, M), (M, 100, M), (L, 100, 1), (L, 8, 1)]:
        yield "kernel_estimate", estimate(), smooth, size
    yield "kernel_estimate", estimate(), smooth, (M, 8, M), "jit", "clustered"
    yield "kernel_estimate", estimate(), smooth, (M, 8, M), "float64"
    for d in (1, 3, 8, 100):
        yield "kernel_estimate", estimate(), None, (M, d, M), "grad"
    yield "kernel_estimate", estimate(), None, (M, 8, M), "grad", "clustered"
    for size in [(S, 1, 1), (M, 1, M), (M, 8, M)]:
        yield "kernel_estimate, degree 1", estimate(degree=1), smooth_linear, size
    yield "kernel_estimate, degree 1", estimate(degree=1), None, (M, 1, M), "grad"
    yield "kernel_estimate, degree 2", estimate(degree=2), floor, (M, 1, M), "tied"
    yield "kernel_estimate, exponential", estimate(kernel=K.exponential), floor, (M, 8, M)
    yield "kernel_estimate, from_log", estimate(kernel=K.from_log(jnp.negative)), floor, (M, 1, M)
    for size in [(M, 1, M), (L, 1, M), (M, 8, M), (M, 100, M)]:
        yield "kernel_estimate, box", estimate(kernel=K.box), radius, size
    for name, profile in COMPACT.items():
        yield (
            f"kernel_estimate, {name}",
            estimate(kernel=getattr(K, name)),
            partial(radius, K=profile),
            (M, 2, M),
        )
    yield (
        "kernel_estimate, tricube, degree 1",
        estimate(kernel=K.tricube, degree=1),
        local_lines,
        (M, 1, M),
    )
    others = {
        "scaled": metrics.scaled(np.linspace(1, 2, 8)),
        "linear": metrics.linear(np.tri(8)),
        "periodic": metrics.periodic(3),
        "gower": metrics.gower(3 * np.eye(8), [0]),
    }
    for name, metric in others.items():
        yield f"kernel_estimate, {name}", estimate(metric=metric), floor, (M, 8, M)
        yield f"nearest_neighbors, {name}", neighbors_in(metric), floor, (M, 8, M)
    for name, d in {
        "manhattan": 100,
        "chebyshev": 8,
        "cosine": 100,
        "hamming": 100,
        "haversine": 2,
    }.items():
        yield (
            f"nearest_neighbors, {name}",
            neighbors_in(getattr(metrics, name)),
            partial(nearest, metric=name),
            (M, d, M),
            *["tied"] * (name == "hamming"),
        )
    yield "kernel_estimate, haversine", estimate(metric=metrics.haversine), floor, (M, 2, M)
    for size in [(S, 1, 1), (S, 8, M), (M, 1, M), (L, 1, 1), (L, 8, M)]:
        yield "nearest_neighbors", neighbors_in(), tree, size
    yield "nearest_neighbors", neighbors_in(), nearest, (M, 100, M), "clustered"
    yield "nearest_neighbors", neighbors_in(), nearest, (L, 100, 1)
    yield "nearest_neighbors", neighbors_in(), tree, (M, 8, M), "tied", "jit"
    yield "nearest_neighbors", neighbors_in(), None, (M, 8, M), "grad"
    yield "local_fit, degree 1", estimate(jkr.local_fit, degree=1), smooth_linear, (M, 1, M)
    yield (
        "kernel_path",
        estimate(lambda X, y, Q, h: jkr.kernel_path(X, y, Q, h * GRID)),
        floor,
        (M, 8, M),
    )
    yield "ball_mass", estimate(lambda X, y, Q, h: jkr.ball_mass(X, Q, h * GRID)), floor, (M, 8, M)
    yield (
        "smoother_weights",
        estimate(lambda X, y, Q, h: jkr.smoother_weights(X, Q, h)),
        floor,
        (S, 8, M),
    )
    yield (
        "loo_estimate",
        estimate(lambda X, y, Q, h: jkr.loo_estimate(X, y, h)),
        own_floor,
        (M, 8, 1),
    )
    yield "cv_bandwidth", on_rows(jkr.cv_bandwidth), own_floor, (M, 8, 1)
    yield "rules.theory", on_rows(partial(jkr.rules.theory, d0=8)), own_floor, (M, 8, 1)
    yield "rules.plug_in", on_rows(jkr.rules.plug_in), own_floor, (M, 100, 1)
    yield "rules.calibrated", on_rows(jkr.rules.calibrated), own_floor, (M, 1, 1)
    yield "select_bandwidth", with_rule(jkr.select_bandwidth), floor, (M, 100, M), "jit"
    yield "sigma_hat", with_rule(jkr.sigma_hat), floor, (L, 8, 1)
    yield "admissible_bandwidths", with_rule(jkr.admissible_bandwidths), floor, (S, 1, M)
    yield "vsm.init", lambda a: (vsm.init, (a.X,)), floor, (L, 100, 1)
    yield "vsm.neighbors", with_params(lambda p, X, *_: vsm.neighbors(p, X)), own_floor, (M, 8, 1)
    yield "vsm.loss", loss, None, (M, 8, 1), "grad"
    yield "vsm.fit", on_rows(vsm.fit), own_floor, (M, 100, 1)
    for size in [(S, 8, 1), (M, 1, M), (M, 100, M)]:
        yield "vsm.predict", with_params(lambda p, X, y, Q, h: vsm.predict(p, X, y, Q)), knn, size
    yield (
        "vsm.thin",
        with_params(lambda p, X, y, *_: vsm.thin(p, X, 1.0 * (y > 0))),
        own_floor,
        (M, 8, 1),
    )
    for d in (1, 8, 100):
        yield "fit", on_rows(jkr.fit), own_floor, (M, d, 1)
        yield "predict", with_model(jkr.predict), fitted_knn, (M, d, 1)
    yield "KernelRegressor.fit", adapter("KernelRegressor", "fit"), own_floor, (M, 1, 1), "tied"
    yield "KernelRegressor.predict", adapter("KernelRegressor", "predict"), fitted_knn, (M, 8, 1)
    yield "MetricLearner.transform", adapter("MetricLearner", "transform"), floor, (M, 8, 1)
    yield "predict", with_model(jkr.predict), floor, (M, 8, M), "clustered"
    yield "predict", with_model(jkr.predict), None, (M, 1, M), "grad"
    yield "predict_interval", with_model(jkr.predict_interval), floor, (M, 1, M), "jit"
    yield (
        "predict_quantiles",
        with_model(partial(jkr.predict_quantiles, levels=LEVELS)),
        floor,
        (M, 1, M),
    )
    yield "predict_slope", with_model(jkr.predict_slope), floor, (M, 1, 500)
    yield "loo_predict", with_model(lambda m, _: jkr.loo_predict(m)), own_floor, (M, 1, 1)
    yield "feature_importance", with_model(lambda m, _: jkr.feature_importance(m)), floor, (M, 8, 1)
    yield "encode", with_model(jkr.encode), floor, (M, 8, M)
    yield "save and load", with_model(lambda m, _: stored(m)), floor, (M, 8, 1)
    yield "fit_classifier", on_rows(lambda X, y: jkr.fit_classifier(X, y > 0)), own_floor, (S, 1, 1)
    yield "predict_labels", with_model(jkr.predict_labels, True), floor, (S, 1, M)
    yield (
        "KernelClassifier.predict_proba",
        adapter("KernelClassifier", "predict_proba"),
        fitted_knn,
        (S, 1, 1),
    )


PEERS = {
    floor: "floor",
    own_floor: "floor",
    smooth: "kernelsmooth",
    smooth_linear: "kernelsmooth",
    tree: "cKDTree",
    local_lines: "statsmodels",
    None: "its value",
}


def run(options):
    warnings.filterwarnings("ignore", "One or more samples have no neighbors")
    header = ["call", "rows × columns, queries", "first, s", "warm, ms", "against", "ms", "ratio"]
    chosen = (case for case in cases() if re.search(options.match, f"{case[0]} {case[3:]}"))
    report.table("Every call", header, (_row(options, *case) for case in chosen))


def _row(options, name, job, peer, size, *traits):
    n, d, m = (min(each, 200) for each in size) if options.smoke else size
    with jax.enable_x64("float64" in traits):
        a = sample(n, d, m, next((each for each in ("clustered", "tied") if each in traits), None))
        function, arguments = job(a)
        if "jit" in traits or "grad" in traits:
            arguments = jax.device_put(tuple(arguments))
            function = jax.jit(function)
        theirs = partial(function, *arguments) if peer is None else peer(a)
        if "grad" in traits:
            function = jax.jit(_with_gradient(function, len(arguments)))
        (first, ours), (_, theirs) = (
            _time(each, options.repeats) for each in (partial(function, *arguments), theirs)
        )
    label, against = ", ".join((name, *traits)), PEERS.get(peer, "scikit-learn")
    return [label, f"{n:,} × {d}, {m:,}", first, 1e3 * ours, against, 1e3 * theirs, ours / theirs]


def _with_gradient(function, count):
    return jax.value_and_grad(
        lambda *a: (jax.tree.leaves(function(*a))[0] ** 2).sum(), range(count)
    )


def _time(call, repeats):
    """The first call, and the median of later ones: many if they are quick, and one if slow."""
    time.sleep(0.1)  # the last job's threads spin for a while
    seconds = [report.once(call) for _ in range(2)]
    if seconds[1] < 0.5:
        seconds += [report.once(call) for _ in range(repeats * (40 if seconds[1] < 0.005 else 1))]
    return seconds[0], float(np.median(seconds[1:]))
