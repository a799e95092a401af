"""Sample data and assertions. Tests share shapes where they can, since each new one compiles."""

import contextlib
import functools
import inspect
import re

import jax
import numpy as np


@contextlib.contextmanager
def enable_x64(enabled):
    """As `jax.enable_x64`, which jax 0.7 lacks."""
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", enabled)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", before)


@functools.cache
def jitted(function):
    static = {"degree", "knots", "inclusive", "num_neighbors"} & set(
        inspect.signature(function).parameters
    )
    return jax.jit(function, static_argnames=tuple(static))


def rounded(values):
    """Float64 values that float32 holds exactly, so that jkr and the reference see one input."""
    return np.asarray(values, np.float32).astype(np.float64)


def sample(seed=0, n=60, m=5, d=2):
    """X in [−1, 1]ᵈ, a noisy y with two outputs, queries well inside, and uneven weights."""
    rng = np.random.default_rng(seed)
    X, queries = rng.uniform(-1, 1, (n, d)), rng.uniform(-0.6, 0.6, (m, d))
    y = np.stack([np.sin(3 * X[:, 0]) + X[:, -1], X[:, 0] * X[:, -1]], 1)
    y = y + 0.2 * rng.normal(size=y.shape)
    return tuple(map(rounded, (X, y, queries, rng.uniform(0.5, 3, n))))


def assert_close(actual, expected, tolerance=1e-4):
    """The same structure, shapes and values. NaN equals nothing."""
    if isinstance(actual, tuple):
        for each, other in zip(actual, expected, strict=True):
            assert_close(each, other, tolerance)
    elif actual is None:
        assert expected is None
    else:
        assert np.shape(actual) == np.shape(expected)
        actual, expected = np.asarray(actual, float), np.asarray(expected, float)
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, equal_nan=False)


def assert_gradients(function, *arguments, tolerance=1e-5):
    """In x64, a scalar's gradient in each argument matches central differences."""
    rng, step = np.random.default_rng(1), 1e-6
    both = jax.jit(jax.value_and_grad(function, range(len(arguments))))
    arguments = [np.asarray(each, np.float64) for each in arguments]
    for i, gradient in enumerate(both(*arguments)[1]):
        direction = rng.normal(size=arguments[i].shape)
        moved = (np.asarray(arguments[i] + t * direction) for t in (step, -step))
        above, below = (float(both(*arguments[:i], a, *arguments[i + 1 :])[0]) for a in moved)
        along = np.sum(np.asarray(gradient) * direction)
        assert_close(along, (above - below) / (2 * step), tolerance)


def dots(function, arguments):
    lowered = jax.jit(function).trace(arguments).lower(lowering_platforms=("cuda", "tpu"))
    return re.findall(r"stablehlo\.(?:dot|convolution).*", lowered.as_text())


def is_full_precision(dot):
    return "precision = [HIGHEST, HIGHEST]" in dot
