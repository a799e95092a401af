"""No queries × n array is stored, forward or backward. Programs are compiled, and never run."""

import jax
import numpy as np
import pytest

import jkr

pytestmark = pytest.mark.usefixtures("quick_compiles")

N = 200_000
LIMIT = 400e6  # bytes; all the pairs would take 160 GB
GRID = np.geomspace(0.1, 2, 20)


def footprint(function, *shapes):
    arguments = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    memory = jax.jit(function).lower(*arguments).compile().memory_analysis()
    return memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes


ESTIMATES = {
    "gaussian": lambda X, y, queries, h: jkr.kernel_estimate(X, y, queries, h),
    "linear": lambda X, y, queries, h: jkr.kernel_estimate(X, y, queries, h, degree=1),
    "path": lambda X, y, queries, h: jkr.kernel_path(X, y, queries, h * GRID),
    "loo": lambda X, y, queries, h: jkr.loo_estimate(X, y, h),
    "plain_functions": lambda X, y, queries, h: jkr.kernel_estimate(
        X, y, queries, h, kernel=lambda u: 1 / (1 + u**2), metric=lambda a, b: abs(a - b).sum()
    ),
}


@pytest.mark.parametrize(("name", "d"), [*((name, 3) for name in ESTIMATES), ("gaussian", 16)])
def test_value_and_gradient(name, d):
    both = jax.value_and_grad(lambda *inputs: (ESTIMATES[name](*inputs) ** 2).sum(), range(4))
    assert footprint(both, (N, d), (N,), (N, d), ()) < LIMIT


def test_vmap_over_queries_stores_no_columns():
    one_by_one = jax.vmap(
        lambda X, y, query: jkr.kernel_estimate(X, y, query, 1.0), (None, None, 0)
    )
    assert footprint(one_by_one, (10_000, 64), (10_000,), (2000, 64)) < LIMIT


def test_selecting_a_bandwidth():
    def select(X, y, queries):
        return jkr.select_bandwidth(X, y, queries, jkr.rules.plug_in(X, y, knots=20))

    assert footprint(select, (N, 3), (N,), (N, 3)) < LIMIT


@pytest.mark.parametrize("d", [3, 16])
def test_nearest_neighbors_and_their_gradient(d):
    both = jax.value_and_grad(lambda *points: jkr.nearest_neighbors(*points, 10)[0].sum(), (0, 1))
    assert footprint(both, (N, d), (N, d)) < LIMIT


def test_fitting_vsm_and_predicting():
    def predict(X, y, queries):
        return jkr.vsm.predict(jkr.vsm.fit(X, y)[0], X, y, queries)

    assert footprint(predict, (N, 16), (N,), (N, 16)) < LIMIT
