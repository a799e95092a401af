"""A seeded hunt through awkward data: `fit` stays finite, and `stderr` has the right size.

Rows are padded to two sizes and there are two widths, so few programs are compiled.
"""

from typing import NamedTuple

import numpy as np
import pytest

import jkr

TRAITS = ("wild cells", "ties", "long tails", "tiny n", "huge offsets", "extreme weights")
REPLICATES = 6  # of the noise, since one fit's error is itself noisy


class Draw(NamedTuple):
    traits: list
    X: np.ndarray
    signal: np.ndarray
    noise_sd: np.ndarray
    weights: np.ndarray | None
    queries: np.ndarray
    truth: np.ndarray


def draw(seed):
    """Each draw has one trait for sure, and each of the others with a chance of a quarter."""
    rng = np.random.default_rng(seed)
    traits = [t for i, t in enumerate(TRAITS) if i == seed % len(TRAITS) or rng.uniform() < 0.25]
    n, d = rng.integers(5, 40) if "tiny n" in traits else rng.integers(300, 500), rng.choice([1, 3])
    latent = rng.normal(size=(n + 500, d))
    if "ties" in traits:
        latent = np.round(latent * (levels := rng.choice([1, 4]))) / levels
    f = np.sin(1.5 * latent[:, 0]) + latent[:, -1] / 2
    points = np.exp(rng.choice([1, 2]) * latent) if "long tails" in traits else latent
    points = points * 10.0 ** rng.uniform(-6, 6, d)
    if "huge offsets" in traits:
        points, f = (
            points + points.std(0) * 10.0 ** rng.uniform(4, 9, d),
            f + rng.choice([1e3, 1e4]),
        )
    X, queries = points[:n].copy(), points[n:]
    if "wild cells" in traits:
        count = 1 + rng.integers(1 + n // 100)
        rows, columns = rng.integers(n, size=count), rng.integers(d, size=count)
        X[rows, columns] = rng.choice([9999 * np.abs(points).max(), -1e20, 1e30], count)
    noise_sd, weights = np.full(n, rng.choice([0.1, 0.5])), None
    if "extreme weights" in traits:
        weights = rng.lognormal(0, rng.choice([1, 3]), n)
        noise_sd = noise_sd / np.sqrt(weights) if rng.uniform() < 0.5 else noise_sd
        weights = weights * 10.0 ** rng.uniform(-20, 20)
    return Draw(traits, X, f[:n], noise_sd, weights, queries, f[n:])


def stderr_over_error(case, seed):
    """The ratio of the root mean squares, over the queries that have no flag."""
    rng, errors, bars = np.random.default_rng(seed), [], []
    for _ in range(REPLICATES):
        y = case.signal + case.noise_sd * rng.normal(size=len(case.X))
        model = jkr.fit(case.X, y, weights=case.weights)
        for queries in (case.X, case.queries):
            found = jkr.Prediction(*map(np.asarray, jkr.predict(model, queries)))
            assert all(np.isfinite(each).all() for each in found), case.traits
        errors.append((found.mean - case.truth)[found.status == 0])
        bars.append(found.stderr[found.status == 0])
    errors, bars = np.concatenate(errors), np.concatenate(bars)
    assert len(errors) > REPLICATES * len(case.queries) / 2, case.traits
    return np.sqrt(np.mean(bars**2) / np.mean(errors**2))


@pytest.mark.parametrize("seed", range(36))
def test_fit_is_finite_and_stderr_has_the_size_of_the_error(seed):
    case = draw(seed)
    ratio = stderr_over_error(case, seed)
    assert 1 / 3 < ratio < 3, case.traits
