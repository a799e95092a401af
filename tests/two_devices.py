"""Run by test_mesh.py in a process with two CPU devices. The second stands for an accelerator."""

import contextlib
from unittest import mock

import jax
import numpy as np
import pytest
from support import assert_close, sample

import jkr

first, second = jax.devices()[0], jax.devices()[-1]
CONCRETE = type(jax.device_put(0))
X, y, queries, weights = (each.astype(np.float32) for each in sample())
y, x, grid = y[:, 0], X[:, 0], queries[:, 0]


def there(*arrays):
    return jax.device_put(arrays, second)


@contextlib.contextmanager
def fetching_at_most(count):
    """A guard does not see NumPy read a CPU's array, so such reads are counted too."""
    fetched, convert = [], np.asarray

    def spy(value, *args, **kwargs):
        if type(value) is CONCRETE and second in value.devices():
            fetched.append(value.shape)
        return convert(value, *args, **kwargs)

    get = mock.patch("jax.device_get", side_effect=lambda flag: fetched.append(flag.shape) or flag)
    with jax.transfer_guard("disallow"), mock.patch("numpy.asarray", spy), get:
        yield
    assert fetched == [()] * len(fetched) and len(fetched) <= count, fetched


def assert_there(results):
    assert all(leaf.devices() == {second} for leaf in jax.tree.leaves(results))


def check(function, *arrays, **options):
    placed = there(*arrays)
    with fetching_at_most(1):
        found = function(*placed, **options)
    assert_there(found)
    expected = function(*arrays, **options)
    assert_close(tuple(jax.tree.leaves(found)), tuple(jax.tree.leaves(expected)))


def smoothing():
    check(jkr.kernel_estimate, X, y, queries, h=0.5)
    check(jkr.local_fit, X, y, queries, h=np.full(5, 0.5), metric=jkr.metrics.scaled([1, 2]))
    check(jkr.kernel_path, X, y, queries, bandwidths=[0.3, 1.0], kernel=jkr.kernels.box)
    check(jkr.nearest_neighbors, X, queries, num_neighbors=3)
    check(jkr.rules.theory, X, y, d0=2)
    check(jkr.select_bandwidth, X, y, queries, jkr.rules.plug_in(X, y))
    check(jkr.vsm.predict, jkr.vsm.init(X), X, y, queries)


def fitting():
    on_host, placed = jkr.fit(x, y), there(x, y, grid)
    with fetching_at_most(1):
        model = jkr.fit(*placed[:2])
    with fetching_at_most(0):
        found = jkr.predict(model, placed[2])
    assert_there((model, found))
    assert_close(found.mean, jkr.predict(on_host, grid).mean, 1e-2)
    assert_there(jkr.predict(model, grid))


def what_a_check_finds_the_host_names_or_mends():
    bad = np.where(np.arange(len(y)) == 7, np.nan, y).astype(np.float32)
    with jax.transfer_guard("disallow"):
        with pytest.raises(ValueError, match=r"y must be finite.*row 7"):
            jkr.kernel_estimate(*there(X, bad, queries), h=0.5)
        with pytest.raises(ValueError, match="h must be finite and positive"):
            jkr.kernel_estimate(*there(X, y, queries), h=-1.0)
        with pytest.raises(ValueError, match="lost its precision"):
            jkr.kernel_estimate(*there(X + 1e8, y, queries + 1e8), h=0.5)
        with_a_gap = jkr.fit(*there(x, bad))
    assert_there(with_a_gap)
    assert_close(jkr.predict(with_a_gap, grid), jkr.predict(jkr.fit(x, bad), grid))

    seconds = np.arange(60, dtype=np.int32) + 1_700_000_000
    found = jkr.kernel_estimate(*there(seconds, y, seconds), h=2.0)
    assert_there(found)
    assert_close(found, jkr.kernel_estimate(seconds, y, seconds, h=2.0))
    on_seconds = jax.device_put(jkr.fit(seconds, y), second)
    assert_close(jkr.predict(on_seconds, *there(seconds)), jkr.predict(on_seconds, seconds))


def the_first_device_and_the_default():
    on_first = jax.device_put((X, y, queries), first)
    with jax.transfer_guard("disallow"):
        assert jkr.kernel_estimate(*on_first, h=0.5).devices() == {first}
    with jax.default_device(second):
        assert_there(jkr.kernel_estimate(X, y, queries, h=0.5))


if __name__ == "__main__":
    assert first != second
    smoothing()
    fitting()
    what_a_check_finds_the_host_names_or_mends()
    the_first_device_and_the_default()
