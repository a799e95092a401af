"""The formulas in plain NumPy float64, a query and a bandwidth at a time. Nothing here uses jkr."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

LOG_KERNELS = {"gaussian": lambda u: -(u**2) / 2, "exponential": lambda u: -u}
COMPACT_KERNELS = {
    "box": lambda u: 1 + 0 * u,
    "triangular": lambda u: 1 - u,
    "epanechnikov": lambda u: 1 - u**2,
    "tricube": lambda u: (1 - u**3) ** 3,
    "truncated_gaussian": lambda u: np.exp(-(u**2) / 2),
}
KERNELS = [*LOG_KERNELS, *COMPACT_KERNELS]


def kernel_values(name, u):
    if name in LOG_KERNELS:
        return np.exp(LOG_KERNELS[name](u))
    return np.where(u <= 1, COMPACT_KERNELS[name](u), 0)


class Metric(NamedTuple):
    """Functions of one point `a` and the rows `B`."""

    distances: Callable
    offsets: Callable = lambda a, B: B - a
    per_column: Callable = lambda slope: slope


def _norms(rows):
    return np.sqrt((rows**2).sum(1))


euclidean = Metric(lambda a, B: _norms(B - a))
manhattan = Metric(lambda a, B: np.abs(B - a).sum(1))
chebyshev = Metric(lambda a, B: np.abs(B - a).max(1))
cosine = Metric(lambda a, B: 1 - B @ a / _norms(B) / np.linalg.norm(a))
hamming = Metric(lambda a, B: (a != B).mean(1))


def scaled(w):
    """A polynomial in the scaled columns is one in the raw columns, so it is fitted in those."""
    return Metric(lambda a, B: _norms(w * (B - a)))


def linear(A):
    return Metric(lambda a, B: _norms((B - a) @ A.T), lambda a, B: (B - a) @ A.T, A.T.dot)


def periodic(periods):
    def offsets(a, B):
        gaps = B - a
        for k, period in enumerate(periods):
            if np.isfinite(period):
                gaps[:, k] = (gaps[:, k] + period / 2) % period - period / 2
        return gaps

    return Metric(lambda a, B: _norms(offsets(a, B)), offsets)


def gower(X, categorical):
    ranges = X.max(0) - X.min(0)
    return Metric(lambda a, B: np.where(categorical, a != B, np.abs(B - a) / ranges).mean(1))


def _kilometres(a, B):
    here, there, turn = np.radians(a[0]), np.radians(B[:, 0]), np.radians(B[:, 1] - a[1])
    half = np.sin((there - here) / 2) ** 2 + np.cos(here) * np.cos(there) * np.sin(turn / 2) ** 2
    return 2 * 6371.0088 * np.arcsin(np.sqrt(half))


def _east_and_north(a, B):
    here, there, turn = np.radians(a[0]), np.radians(B[:, 0]), np.radians(B[:, 1] - a[1])
    bearing = np.arctan2(
        np.sin(turn) * np.cos(there),
        np.cos(here) * np.sin(there) - np.sin(here) * np.cos(there) * np.cos(turn),
    )
    return _kilometres(a, B)[:, None] * np.stack([np.sin(bearing), np.cos(bearing)], 1)


haversine = Metric(_kilometres, _east_and_north)


def _flat(points):
    return np.asarray(points, np.float64).reshape(len(points), -1)


def _weights(weights, n):
    return np.ones(n) if weights is None else np.asarray(weights, np.float64)


class Fit(NamedTuple):
    mean: np.ndarray
    slope: np.ndarray
    stderr: np.ndarray
    mass: np.ndarray
    effective_neighbors: np.ndarray
    smoother: np.ndarray


def _fit_at(X, y, query, h, kernel, metric, degree, weights, groups):
    u = metric.distances(query, X) / h
    mass = weights @ kernel_values(kernel, u)
    if kernel in LOG_KERNELS:
        logs = np.where(weights > 0, LOG_KERNELS[kernel](u), -np.inf)
        votes = weights * np.exp(logs - logs.max())
    else:
        votes = weights * kernel_values(kernel, u)
    if not votes.any():
        votes, degree = weights, 0

    offsets = list(metric.offsets(query, X).T / h) if degree else []
    squares = [a * b for a, b in itertools.combinations_with_replacement(offsets, 2)]
    design = np.stack([np.ones(len(X)), *offsets, *(squares if degree == 2 else [])], 1)
    solver = np.linalg.solve(design.T @ (votes[:, None] * design), design.T * votes)
    coefficients = solver @ y
    scores = (solver[0] * (y - design @ coefficients).T).T
    if groups is not None:
        scores = np.array([scores[groups == group].sum(0) for group in np.unique(groups)])
    return Fit(
        mean=coefficients[0],
        slope=metric.per_column(coefficients[1 : 1 + len(offsets)] / h) if degree else np.nan,
        stderr=np.sqrt((scores**2).sum(0)),
        mass=mass,
        effective_neighbors=votes.sum() ** 2 / (votes**2).sum(),
        smoother=solver[0],
    )


def local_fit(
    X, y, queries, h, kernel="gaussian", metric=euclidean, degree=0, weights=None, groups=None
):
    """Weighted least squares at each query, with the HC0 sandwich error of its constant."""
    X, y, weights = _flat(X), np.asarray(y, np.float64), _weights(weights, len(X))
    fits = [
        _fit_at(X, y, query, width, kernel, metric, degree, weights, groups)
        for query, width in zip(_flat(queries), np.broadcast_to(h, len(queries)), strict=True)
    ]
    return Fit(*map(np.array, zip(*fits, strict=True)))


def kernel_path(X, y, queries, bandwidths, **options):
    return np.stack([local_fit(X, y, queries, h, **options).mean for h in bandwidths], 1)


def ball_mass(X, queries, radii, metric=euclidean, weights=None):
    X, weights = _flat(X), _weights(weights, len(X))
    masses = np.zeros((len(queries), len(radii)))
    for i, query in enumerate(_flat(queries)):
        distances = metric.distances(query, X)
        for j, radius in enumerate(radii):
            masses[i, j] = weights[distances <= radius].sum() / weights.sum()
    return masses


def loo_estimate(X, y, h, weights=None, groups=None, **options):
    weights = _weights(weights, len(X))
    groups = np.arange(len(X)) if groups is None else groups
    estimates = []
    for i, group in enumerate(groups):
        kept = groups != group
        fit = local_fit(X[kept], y[kept], X[i : i + 1], h, weights=weights[kept], **options)
        estimates.append(fit.mean[0])
    return np.array(estimates)


def loo_error(X, y, h, weights=None, **options):
    errors = _flat(y - loo_estimate(X, y, h, weights=weights, **options)) ** 2
    return np.average(errors.sum(1), weights=weights)


def distance_range(X, metric=euclidean):
    """The smallest positive and the largest distance between rows."""
    X = _flat(X)
    distances = np.array([metric.distances(row, X) for row in X])
    return distances[distances > 0].min(), distances.max()


class Tables(NamedTuple):
    """What Kpotufe and Garg's selection needs: the grid, and σ̂ₕ and Ĥₓ at each query."""

    bandwidths: np.ndarray
    sigma_hat: np.ndarray
    admissible: np.ndarray


def theory(
    X, queries, diameter_x, diameter_y, d0, C0=1.0, delta=0.05, kernel="box", log_cover=None, **rest
):
    """Section 3 of the paper."""
    n = np.count_nonzero(_weights(rest.get("weights"), len(X)))
    epsilon = diameter_x / n
    grid = np.sort([diameter_x / 2**i for i in range(int(np.ceil(np.log2(n))) + 1)])
    L = (d0 * np.log(2 * n) if log_cover is None else log_cover) - np.log(delta)
    C = 2 * kernel_values(kernel, 0.0) / kernel_values(kernel, 1.0) * (4 * L + 9 * C0 * 4**d0)
    with np.errstate(divide="ignore"):
        sigma_hat = 2 * diameter_y**2 * C / (n * ball_mass(X, queries, grid / 2, **rest))
    admissible = (grid >= 16 * epsilon) & (ball_mass(X, queries, grid / 32, **rest) >= 32 * L / n)
    return Tables(grid, sigma_hat, admissible)


def plug_in(X, y, queries, knots=100, metric=euclidean, weights=None):
    """The paper's experiment. Several outputs add their variances."""
    y, weights = _flat(y), _weights(weights, len(X))
    variance = np.average((y - np.average(y, 0, weights)) ** 2, 0, weights).sum()
    grid = np.linspace(*distance_range(X[weights > 0], metric), knots)
    masses = ball_mass(X, queries, grid, metric, weights)
    with np.errstate(divide="ignore"):
        return Tables(grid, variance / (np.count_nonzero(weights) * masses), masses > 0)


def select_bandwidth(X, y, queries, tables, inclusive=False, kernel="box", **options):
    """f_ĥ(x), ĥ and σ̂ at ĥ: the largest admissible h below which all intervals meet."""
    path = kernel_path(X, y, queries, tables.bandwidths, kernel=kernel, **options)
    selections = []
    for means, variances, admissible in zip(path, tables.sigma_hat, tables.admissible, strict=True):
        candidates, chosen = np.flatnonzero(admissible), -1
        for j in candidates:
            below = [i for i in candidates if i < j or (inclusive and i == j)]
            lows = [means[i] - np.sqrt(2 * variances[i]) for i in below]
            highs = [means[i] + np.sqrt(2 * variances[i]) for i in below]
            if not below or np.all(np.max(lows, 0) <= np.min(highs, 0)):
                chosen = j
        selections.append((means[chosen], tables.bandwidths[chosen], variances[chosen]))
    return tuple(map(np.array, zip(*selections, strict=True)))
