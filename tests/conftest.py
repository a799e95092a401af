"""Fixtures shared by the whole suite."""

import jax
import numpy as np
import pytest
from support import enable_x64, jitted


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with enable_x64(True):
        yield


@pytest.fixture(params=["plain", "jit"])
def mode(request):
    """`mode(f)` is f as it is, or f under the user's own `jit` with every array traced."""
    return jitted if request.param == "jit" else lambda function: function


@pytest.fixture
def compilations(_compilations):
    _compilations.clear()
    jax.jit(lambda: 0)()
    assert _compilations, "the listener cannot see compilations"
    return _compilations


@pytest.fixture(scope="session")
def _compilations():
    events = []

    def listen(event, _duration, **_details):
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    return events


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """The whole suite compiles more kernels than Linux lets one process keep mapped."""
    yield
    jax.clear_caches()


@pytest.fixture(scope="module")
def quick_compiles():
    """For tests of a contract. It changes roundings, and makes a metric slow to learn."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
