"""Other ways to compute the Gaussian estimate. Each sets itself up and returns the call to time."""

import jax
import jax.numpy as jnp
import numpy as np


def keops(X, y, queries, h):
    from pykeops.numpy import LazyTensor

    rows, asked = (np.float32(points / (h * np.sqrt(2))) for points in (X, queries))
    columns = np.float32(np.c_[y, np.ones(len(y))])

    backend = "GPU" if jax.default_backend() == "gpu" else "CPU"

    def call():
        squared = LazyTensor(asked[:, None]).sqdist(LazyTensor(rows[None]))
        sums = ((-squared).exp() * LazyTensor(columns[None])).sum(axis=1, backend=backend)
        return sums[:, 0] / sums[:, 1]

    return call


def kernelsmooth(X, y, queries, h):
    from kernelsmooth import KernelRegression

    # It measures bandwidths in standard deviations of each column.
    X, y, queries = (np.float64(array) for array in (X, y, queries))
    model = KernelRegression(h / X.std(0, ddof=1), diag_cov=True).fit(X, y)
    return lambda: model.predict(queries)


def plain_vmap(X, y, queries, h):
    @jax.jit
    def estimate(X, y, queries, h):
        def at(query):
            weights = jnp.exp(-((X - query) ** 2).sum(1) / (2 * h**2))
            return (weights * y).sum() / weights.sum()

        return jax.vmap(at)(queries)

    return lambda: estimate(X, y, queries, h)
