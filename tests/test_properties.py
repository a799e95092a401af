"""Seeded symmetries that every public function must have."""

import jax
import numpy as np
import pytest
from catalogue import FUNCTIONS, inputs, names
from support import assert_close

import jkr

pytestmark = [pytest.mark.parametrize("seed", range(3)), pytest.mark.usefixtures("quick_compiles")]
every_function = pytest.mark.parametrize("name", FUNCTIONS)


def take(a, rows):
    return a._replace(X=a.X[rows], y=a.y[rows], weights=a.weights[rows])


def arrays(name, a):
    return tuple(np.array(leaf) for leaf in jax.tree.leaves(FUNCTIONS[name].call(a)))


@pytest.mark.parametrize("name", names(ignores_order=True))
def test_permutation(name, seed):
    a = inputs(seed)
    order, expected = np.random.default_rng(seed).permutation(len(a.X)), arrays(name, a)
    if FUNCTIONS[name].per_row:
        expected = tuple(each[..., order] for each in expected)
    assert_close(arrays(name, take(a, order)), expected)


@every_function
def test_translation(name, seed):
    a, shift = inputs(seed), np.array([3, -5]) * 100.0**seed
    moved = a._replace(X=a.X + shift, queries=a.queries + shift)
    assert_close(arrays(name, moved), arrays(name, a))


@every_function
def test_scale(name, seed):
    a, unit = inputs(seed), (1e-6, 3.7, 1e6)[seed]
    results = arrays(name, a._replace(X=a.X * unit, queries=a.queries * unit, h=a.h * unit))
    powers = FUNCTIONS[name].length_powers
    restored = tuple(each / unit**power for each, power in zip(results, powers, strict=True))
    assert_close(restored, arrays(name, a))


@pytest.mark.parametrize("name", names(differentiable=True, averages_y=True))
def test_estimates_follow_an_affine_map_of_y(name, seed):
    a, unit = inputs(seed), (1e-4, -3.0, 1e4)[seed]
    mapped = arrays(name, a._replace(y=unit * (a.y + 7)))[0]
    assert_close(mapped / unit - 7, arrays(name, a)[0])


@every_function
def test_weights_are_relative(name, seed):
    a, factor = inputs(seed), (1e-12, 3.0, 1e12)[seed]
    results = list(arrays(name, a._replace(weights=a.weights * factor)))
    if name == "local_fit":
        results[jkr.LocalFit._fields.index("mass")] /= factor
    assert_close(tuple(results), arrays(name, a))


@pytest.mark.parametrize("name", [*names(per_row=False, counts_rows=False), "local_fit"])
def test_a_weight_is_a_repeated_row(name, seed):
    a = inputs(seed)
    rows = np.random.default_rng(seed).integers(len(a.X), size=len(a.X))
    counted = arrays(name, a._replace(weights=np.bincount(rows, minlength=len(a.X))))
    repeated = arrays(name, take(a, rows)._replace(weights=None))
    # `local_fit` shares its mean and slope; a repeated row counts twice in its standard error.
    assert_close(counted[:2], repeated[:2])


@every_function
def test_rows_of_weight_zero_are_absent(name, seed):
    a, padding = inputs(seed), slice(seed, None, 6)
    a.weights[padding], a.X[padding], a.y[padding] = 0, (np.nan, 1e30, 0)[seed], np.nan
    kept, padded = a.weights > 0, arrays(name, a)
    if FUNCTIONS[name].per_row:
        padded = tuple(each[..., kept] for each in padded)
    assert_close(padded, arrays(name, take(a, kept)))
