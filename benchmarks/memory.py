"""Peak resident memory of a fresh process that smooths n rows at n queries."""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import report

JOBS = ("value", "value and gradient")


def run(options):
    n = 1_000 if options.smoke else 200_000
    report.table(
        f"Memory for {n:,} rows and {n:,} queries, d = 3",
        ["job", "seconds, with compilation", "MB before the call", "peak RSS, MB"],
        ([job, *in_fresh_process(_measure, job, n)] for job in JOBS),
    )


def in_fresh_process(function, *arguments):
    """The function's figures, and then the peak megabytes of the process that ran it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, function, *arguments).result()


def _with_peak(function, *arguments):
    return *function(*arguments), _peak_megabytes()


def _peak_megabytes():
    if sys.platform == "linux":  # where ru_maxrss would start from the parent's peak
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def _measure(job, n):
    import jax
    import numpy as np

    import jkr

    X, queries = np.random.default_rng(0).normal(size=(2, n, 3)).astype(np.float32)
    arguments = jax.block_until_ready(jax.device_put((X, np.sin(2 * X[:, 0]), queries, 0.1)))

    def loss(*arguments):
        return (jkr.kernel_estimate(*arguments) ** 2).mean()

    call = jkr.kernel_estimate if job == "value" else jax.value_and_grad(loss, (0, 1, 2, 3))
    before, start = _peak_megabytes(), time.perf_counter()
    result = jax.block_until_ready(call(*arguments))
    seconds = time.perf_counter() - start
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result)):
        sys.exit(f"The {job} is not finite")
    return seconds, before
