"""Fixtures shared by the whole suite."""

import jax
import numpy as np
import pytest
from support import jitted


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["plain", "jit"])
def mode(request):
    """`mode(f)` is f as it is, or f under the user's own `jit` with every array traced."""
    return jitted if request.param == "jit" else lambda function: function
