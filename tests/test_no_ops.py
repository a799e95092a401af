"""What a user asks for either happens or raises: gradients, kernels and optimizers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, sample

import jkr
from jkr import kernels, vsm

pytestmark = pytest.mark.usefixtures("quick_compiles")

X, Y, QUERIES, WEIGHTS = sample()
Y = Y[:, 0]


@pytest.mark.parametrize("argument", range(4))
def test_a_gradient_through_fit_raises(argument):
    def total(X, y, weights, w):
        model = jkr.fit(X, y, weights=weights, metric=jkr.metrics.scaled(w), method="vsm")
        return jkr.predict(model, QUERIES).mean.sum()

    with pytest.raises(TypeError, match=r"stop_gradient.*kernel_estimate"):
        jax.eval_shape(jax.grad(total, argument), X, Y, WEIGHTS, np.ones(2))


def test_a_gradient_through_vsm_fit_raises():
    with pytest.raises(TypeError, match="stop_gradient"):
        jax.grad(lambda X: vsm.fit(X, Y)[0].log_r)(X)


def test_a_fit_that_is_held_fixed_passes_the_queries_gradient():
    def total(x):
        model = jkr.fit(jax.lax.stop_gradient(x), 3 * X[:, 0], method="global")
        return jkr.predict(model, x[:5]).mean.sum()

    assert_close(jax.grad(total)(X[:, 0]), 3.0 * (np.arange(60) < 5), 0.01)


def cauchy(u):
    return 1 / (1 + u**2)


@pytest.mark.parametrize("name", ["gaussian", "box"])
def test_a_kernel_is_its_function_whatever_its_name(name):
    kernel, weights = kernels.Kernel(cauchy, name=name), cauchy((X[:, 0] - 0.2) / 0.3)
    expected = weights @ Y / weights.sum()
    assert_close(jkr.kernel_estimate(X[:, 0], Y, 0.2, 0.3, kernel=kernel), expected)
    assert_close(jkr.kernel_path(X[:, 0], Y, 0.2, [0.3], kernel=kernel), [expected])


def test_a_compact_kernel_in_logs():
    kernel = kernels.Kernel(lambda u: -u * u / 2, in_logs=True, compact=True)
    expected = jkr.kernel_estimate(X, Y, QUERIES, 0.5, kernel=kernels.truncated_gaussian)
    assert_close(jkr.kernel_estimate(X, Y, QUERIES, 0.5, kernel=kernel), expected)


OPTIMIZERS = {
    "sm3": optax.sm3(0.1),
    "fromage": optax.fromage(0.05),
    "adafactor": optax.adafactor(0.1),
    "lookahead": optax.lookahead(optax.adam(0.1), 3, 0.5),
    "sophia": optax.contrib.sophia(0.1),
    "sam": optax.contrib.sam(
        optax.adam(0.1), optax.chain(optax.contrib.normalize(), optax.sgd(0.01)), opaque_mode=True
    ),
    "frozen r": optax.partition(
        {"w": optax.adam(0.1), "r": optax.set_to_zero()}, vsm.Params("w", "r")
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_of_every_protocol_learn(name):
    params, losses = vsm.fit(X, np.sin(3 * X[:, 0]), optimizer=OPTIMIZERS[name], steps=10)
    assert params.log_weights[0] > params.log_weights[1] + 1
    assert jnp.nanmin(losses) < losses[0] / 4
