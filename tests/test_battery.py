"""One contract, checked for every public function in `catalogue.FUNCTIONS`."""

import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalogue import FUNCTIONS, RUN_BY_OTHERS, Inputs, inputs, names
from support import assert_close, dots, enable_x64, is_full_precision

import jkr

pytestmark = [pytest.mark.portable, pytest.mark.usefixtures("quick_compiles")]
every_function = pytest.mark.parametrize("name", FUNCTIONS)


def cast(arguments, dtype):
    return jax.tree.map(lambda array: np.asarray(array, dtype), arguments)


def first_array(name):
    """A scalar function of the function's main result."""
    return lambda a: jnp.sin(jax.tree.leaves(FUNCTIONS[name].call(a))[0]).sum()


def public_functions(module):
    members = inspect.getmembers(module, lambda each: callable(each) and not inspect.isclass(each))
    if module is not jkr:
        members = [
            (name, each) for name, each in members if each.__module__.startswith(module.__name__)
        ]
    return {name for name, _ in members if not name.startswith("_")}


def test_every_public_function_is_in_the_catalogue():
    public = public_functions(jkr) | {f"rules.{name}" for name in public_functions(jkr.rules)}
    public |= {f"vsm.{name}" for name in public_functions(jkr.vsm)}
    assert public == set(FUNCTIONS) | RUN_BY_OTHERS


@every_function
def test_jit_of_vmap_over_data_sets(name):
    call, data_sets = FUNCTIONS[name].call, [inputs(0), inputs(1)]
    results = jax.jit(jax.vmap(call))(jax.tree.map(lambda *each: np.stack(each), *data_sets))
    for i, each in enumerate(data_sets):
        assert_close(jax.tree.map(lambda array, i=i: np.array(array)[i], results), call(each))


@every_function
def test_both_backends_agree(name):
    call, a = FUNCTIONS[name].call, inputs()
    with jkr.tuned_for("accelerator"):
        on_device = call(jax.device_put(cast(a, np.float32)))
    with jkr.tuned_for("cpu"):
        assert_close(on_device, call(a))


@pytest.mark.parametrize("name", names(per_query=True))
def test_vmap_over_queries(name):
    call, a = FUNCTIONS[name].call, inputs()
    assert_close(jax.vmap(lambda query: call(a._replace(queries=query)))(a.queries), call(a))


def test_scan():
    call, a = FUNCTIONS["kernel_estimate"].call, inputs()
    _, scanned = jax.lax.scan(lambda _, q: (None, call(a._replace(queries=q))), None, a.queries)
    assert_close(scanned, call(a))


@pytest.mark.parametrize("name", names(differentiable=True))
def test_grad_ignores_a_masked_nan(name):
    a = inputs()
    a.weights[0] = 0
    gradient = jax.jit(jax.grad(first_array(name)))
    expected = gradient(a)
    assert all(np.isfinite(each).all() for each in expected)
    assert any(np.any(each) for each in expected)
    if name != "loo_estimate":  # there the row is a query too
        a.X[0], a.y[0] = np.nan, np.nan
        assert_close(gradient(a), expected)


@every_function
def test_a_second_call_compiles_nothing(name, compilations):
    FUNCTIONS[name].call(inputs(0))
    compilations.clear()
    FUNCTIONS[name].call(inputs(1))
    assert not compilations


@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - {"vsm.neighbors", "vsm.thin"}))
def test_new_numbers_of_rows_and_queries_compile_nothing(name, compilations):
    """Two entries are left out, since they compute on a result of n rows themselves."""
    call, a = FUNCTIONS[name].call, inputs()
    call(a)
    fewer = Inputs(a.X[:55], a.y[:55], a.queries[:3], a.h, a.weights[:55])
    compilations.clear()
    call(fewer)
    assert not compilations


def test_no_two_metrics_can_share_a_compiled_program():
    m = jkr.metrics
    kinds = [m.euclidean, m.manhattan, m.chebyshev, m.haversine, m.cosine, m.hamming]
    kinds += [m.scaled([1.0]), m.periodic([1.0]), m.linear([[1.0]])]
    structures = [jax.tree.structure(each) for each in kinds]
    assert [structures.count(each) for each in structures] == [1] * len(kinds)


def test_new_parameters_and_reused_functions_compile_nothing(compilations):
    a = inputs()
    chex.clear_trace_counter()

    @chex.assert_max_traces(n=1)
    def kernel(u):
        return 1 / (1 + u**2)

    for w in ([1.0, 2.0], [3.0, 0.5]):
        compilations.clear()
        jkr.kernel_estimate(*a[:4], kernel=kernel, metric=jkr.metrics.scaled(w))
    assert not compilations


@every_function
@pytest.mark.parametrize(
    ("given", "x64", "expected"),
    [(np.float64, False, "float32"), (jnp.bfloat16, False, "float32"), (float, True, "float64")],
)
def test_dtypes(name, given, x64, expected):
    with enable_x64(x64):
        result = jax.eval_shape(FUNCTIONS[name].call, cast(inputs(), given))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(result)} <= {expected, "int32", "bool"}


@every_function
def test_halves_are_accumulated_in_float32(name):
    call, halves = FUNCTIONS[name].call, cast(inputs(), np.float16)
    halves = halves._replace(h=np.float32(halves.h))
    assert_close(call(halves), call(cast(halves, np.float32)))


@every_function
def test_every_matmul_has_full_precision_on_gpu_and_tpu(name):
    entry = FUNCTIONS[name]
    function = jax.value_and_grad(first_array(name)) if entry.differentiable else entry.call
    found = dots(function, inputs())
    assert found or name.startswith("vsm") or name == "ball_mass"  # in two columns they need none
    assert [dot for dot in found if not is_full_precision(dot)] == []


def test_a_quadratic_under_a_users_matmuls_has_full_precision():
    def total(a):
        options = {"metric": jkr.metrics.linear(a.X[:2]), "degree": 2}
        own = jkr.kernel_estimate(*a[:4], metric=lambda p, q: (p - q) @ (p - q))
        return (own + jkr.kernel_estimate(*a[:4], **options)).sum()

    found = dots(jax.value_and_grad(total), inputs())
    assert found
    assert [dot for dot in found if not is_full_precision(dot)] == []
