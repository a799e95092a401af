"""`predict_quantiles` against distributions that are known."""

import jax
import numpy as np
import pytest
from scipy import stats
from support import assert_close
from test_fit import GRID, curve, table, wave
from test_fit_cases import smooth

import jkr

LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])


def quantiles(model, queries, levels=LEVELS, **options):
    return np.asarray(jkr.predict_quantiles(model, queries, levels, **options))


def test_the_skew_is_local(rng):
    x = rng.uniform(size=4000)
    y = np.sign(x - 0.5) * (rng.exponential(size=4000) - 1)
    found = quantiles(jkr.fit(x, y), GRID)
    left, right = stats.expon.sf(1 - found[:200]), stats.expon.cdf(1 + found[300:])
    assert abs(np.array([left.mean(0), right.mean(0)]) - LEVELS).max() < 0.035


def test_each_level_holds_in_a_skewed_table(rng):
    X, _, queries = table(n=2000, d=3)
    model = jkr.fit(X, np.exp(wave(X) + 0.5 * rng.normal(size=2000)))
    reached = stats.norm.cdf(np.log(quantiles(model, queries)), wave(queries)[:, None], 0.5)
    for half in (wave(queries) < 0, wave(queries) > 0):
        assert abs(reached[half].mean(0) - LEVELS).max() < 0.04


def test_the_mass_at_zero(rng):
    x = rng.uniform(size=3000)
    model = jkr.fit(x, (rng.uniform(size=3000) < x) * rng.lognormal(3, 0.5, 3000))
    zeros = (quantiles(model, GRID, np.linspace(0.01, 0.99, 50)) == 0).mean(1)
    assert np.mean(abs(zeros - (1 - GRID))) < 0.07


def test_counts(rng):
    x = rng.uniform(size=2000)
    found = quantiles(jkr.fit(x, rng.poisson(1 + 5 * x)), GRID)
    assert np.mean(found.round() == stats.poisson.ppf(LEVELS, 1 + 5 * GRID[:, None])) > 0.7
    assert (found[:100, 0] == 0).all()


@pytest.mark.parametrize("n", [1, 12, 300])
def test_quantiles_never_cross_and_keep_the_order_given(n):
    model, levels = jkr.fit(*curve(n=n)), np.linspace(0.001, 0.999, 200)
    queries = np.linspace(-1, 2, 60)
    found = quantiles(model, queries, levels)
    assert (found[:, 1:] >= found[:, :-1]).all()
    assert np.isfinite(found[:, np.minimum(levels, 1 - levels) > 0.51 / (n + 1)]).all()
    np.testing.assert_array_equal(quantiles(model, queries, levels[::-1]), found[:, ::-1])


def test_an_interval_is_two_quantiles_in_any_shape():
    model, queries = jkr.fit(*curve()), GRID.reshape(20, 25)
    found = quantiles(model, queries, [0.1, 0.9])
    assert_close(jkr.predict_interval(model, queries, level=0.8), (found[..., 0], found[..., 1]))
    assert quantiles(model, queries, 0.5).shape == (20, 25)
    assert quantiles(model, np.zeros(0)).shape == (0, 5)
    assert np.isnan(quantiles(model, [0.5, np.nan])).tolist() == [[False] * 5, [True] * 5]
    traced = jax.jit(jkr.predict_quantiles)(model, queries, np.array([0.1, 0.9, 1.5]))
    assert_close(traced[..., :2], found, 1e-3)
    assert np.isnan(traced[..., 2]).all()


@pytest.mark.parametrize("meaning", ["inverse variance", "survey"])
def test_a_new_rows_weight_sets_its_width_if_weights_are_inverse_variances(rng, meaning):
    def sd(weights):
        return np.sqrt(10 / weights) if meaning == "inverse variance" else 0.1 + 0 * weights

    x, weights = rng.uniform(size=1000), 1000 * rng.lognormal(0, 1.2, 1000)
    model = jkr.fit(x, smooth(x) + sd(weights) * rng.normal(size=1000), weights=weights)
    new = np.tile([150, 6000], 250)
    lower, upper = jkr.predict_interval(model, GRID, weights=new)
    widths = np.reshape((upper - lower) / (3.29 * sd(new)), (-1, 2))
    assert_close(widths.mean(0), [1, 1], 0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"levels": [5, 95]}, "levels"),
        ({"levels": [0, 0.5]}, "levels"),
        ({"levels": [[0.5]]}, "levels"),
        ({"weights": [1, 2, 3]}, "weights"),
        ({"weights": 0}, "weights"),
    ],
)
def test_errors_name_their_argument(options, message):
    with pytest.raises(ValueError, match=message):
        quantiles(jkr.fit(*curve(n=30)), [0.1, 0.2], **options)
