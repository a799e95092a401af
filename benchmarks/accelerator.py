"""jkr on JAX's default device, beside the peers that are installed, and beside the same CPU."""

import os
import sys
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.distance import cdist

import jkr
from benchmarks import memory, report
from benchmarks.speed import AGREEMENT, bandwidth_for, draw

NEIGHBORS = 10
PAIRS = 2**28  # in each call of a peer that stores them all
CHECKED = 64  # queries, against float64


def run(options):
    n, m, dimensions = (600, 100, (3,)) if options.smoke else (10**6, 10**5, (3, 16, 70))
    fit_shape = (200, 1) if options.smoke else (50_000, 20)

    def rows():
        for d in dimensions:
            yield from _races(n, m, d, options.repeats)
        (ours,) = _warm_fit(*fit_shape)
        with mock.patch.dict(os.environ, JAX_PLATFORMS="cpu"):
            on_cpu, _ = memory.in_fresh_process(_warm_fit, *fit_shape)
        yield ["`fit`, {:,} × {}".format(*fit_shape), ours, "its CPU", on_cpu, on_cpu / ours]

    report.table(
        f"Warm, on {n:,} rows and {m:,} queries that are on the device",
        ["job", "jkr, s", "fastest peer", "s", "times faster"],
        rows(),
    )


def _races(n, m, d, repeats):
    X, y, queries = (np.float32(each) for each in draw(n, m, d))
    squared = cdist(queries[:CHECKED], X, "sqeuclidean")
    excess = squared - squared.min(1, keepdims=True)
    h = bandwidth_for(excess)
    K, there = np.exp(-excess / (2 * h**2)), jax.device_put((X, y, queries))
    yield _race(
        f"Gaussian estimate, d = {d}",
        partial(jkr.kernel_estimate, *there, h),
        {"attention": _attention, "KeOps": _keops, "plain vmap": _plain_vmap},
        (X, y, queries, h),
        K @ y / K.sum(1),
        repeats,
    )
    yield _race(
        f"{NEIGHBORS} nearest, d = {d}",
        lambda: jkr.nearest_neighbors(there[0], there[2], NEIGHBORS)[0],
        {"cdist + topk": _cdist, "KeOps": _keops_nearest, "plain vmap": _plain_nearest},
        (X, queries),
        np.sqrt(np.sort(np.partition(squared, NEIGHBORS)[:, :NEIGHBORS])),
        repeats,
    )


def _race(job, ours, peers, arguments, exact, repeats):
    calls = {"jkr": ours}
    for name, set_up in peers.items():
        try:
            with report.chatter_to_stderr():
                call = set_up(*arguments)
                jax.block_until_ready(call())
            calls[name] = call
        except (ImportError, RuntimeError) as error:  # as is running out of memory
            print(f"{name} is left out: {error}", file=sys.stderr)
    timings = report.race(calls, repeats)
    for name, timing in timings.items():
        error = np.abs(np.asarray(timing.result[:CHECKED]) - exact).max()
        if not error < AGREEMENT:
            sys.exit(f"{job}: {name} is {error:.2g} from float64")
    warm = {name: timing.warm for name, timing in timings.items()}
    seconds = warm.pop("jkr")
    peer = min(warm, key=warm.get)
    return [job, seconds, peer, warm[peer], warm[peer] / seconds]


def _warm_fit(n, d):
    X, y, _ = draw(n, 0, d)
    return (report.race({"fit": partial(jkr.fit, X, y)}, 1)["fit"].warm,)


# The peers. Each puts its input on the device, and returns the call to time.


def _tensors(*arrays):
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    if jax.default_backend() == "tpu" or (device == "cuda" and not torch.cuda.is_available()):
        raise RuntimeError("PyTorch does not see this device")
    return torch, *(torch.tensor(np.float32(each), device=device) for each in arrays)


def _attention(X, y, queries, h):
    """exp(−‖q − x‖²/2h²) ∝ exp((q·x − ‖x‖²/2)/h²). The fused kernel wants widths of 8."""
    width = X.shape[1] + 1 + -(X.shape[1] + 1) % 8
    parts = np.c_[queries, np.ones(len(queries))], np.c_[X, -(X**2).sum(1) / 2], y[:, None]
    padded = (np.pad(each, ((0, 0), (0, width - each.shape[1])))[None, None] for each in parts)
    torch, *tensors = _tensors(*padded)
    attend = torch.nn.functional.scaled_dot_product_attention
    return lambda: attend(*tensors, scale=h**-2)[0, 0, :, 0].cpu()


def _cdist(X, queries):
    torch, rows, asked = _tensors(X, queries)

    def nearest(part):
        return torch.cdist(part, rows).topk(NEIGHBORS, largest=False).values

    return lambda: torch.cat([nearest(part) for part in asked.split(PAIRS // len(X))]).cpu()


def _lazy_squares(X, queries):
    from pykeops.torch import LazyTensor

    _, rows, asked = _tensors(X, queries)
    return LazyTensor(asked[:, None]).sqdist(LazyTensor(rows[None]))


def _keops(X, y, queries, h):
    _, columns = _tensors(np.c_[y, np.ones(len(y))])
    kernel = (-_lazy_squares(X / (h * 2**0.5), queries / (h * 2**0.5))).exp()

    def call():
        sums = kernel @ columns
        return (sums[:, 0] / sums[:, 1]).cpu()

    return call


def _keops_nearest(X, queries):
    squares = _lazy_squares(X, queries)
    return lambda: squares.Kmin(NEIGHBORS, dim=1).sqrt().cpu()


def _mapped(of_squares, X, queries, *more):
    @jax.jit
    def call(X, queries, *more):
        def at(query):
            return of_squares(((X - query) ** 2).sum(1), *more)

        return jax.lax.map(at, queries, batch_size=min(PAIRS // len(X), len(queries)))

    return partial(call, *jax.device_put((X, queries, *more)))


def _plain_vmap(X, y, queries, h):
    def estimate(squares, y):
        weights = jnp.exp(-squares / (2 * h**2))
        return (weights * y).sum() / weights.sum()

    return _mapped(estimate, X, queries, y)


def _plain_nearest(X, queries):
    return _mapped(lambda squares: jnp.sqrt(-jax.lax.top_k(-squares, NEIGHBORS)[0]), X, queries)
