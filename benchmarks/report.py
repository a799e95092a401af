"""Timing and Markdown tables, the same for every suite."""

import contextlib
import os
import platform
import statistics
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

PACKAGES = "jax numpy pykeops kernelsmooth statsmodels scikit-learn faiss-cpu kdepy lightgbm"


class Timing(NamedTuple):
    first: float  # seconds, with any compilation
    warm: float  # seconds, the median of the later calls
    result: Any


def cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def share_threads():
    """XLA takes every core that the process may use, so the peers are given the same."""
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[name] = str(cores())


def machine():
    import jax

    processor = platform.machine()
    with contextlib.suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0]
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES.split():
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    device, processor = jax.devices()[0].device_kind, processor.strip(": \t")
    print(f"{processor}, {cores()} cores, JAX on {device}. {', '.join(versions)}.")


def race(jobs, repeats):
    """Times `{name: call}`. The calls take turns, so that a busy spell falls on all of them."""
    import jax

    seconds, results = {name: [] for name in jobs}, {}
    for _ in range(1 + repeats):
        for name, job in jobs.items():
            time.sleep(0.2)  # the last job's OpenMP and BLAS threads spin for a while
            with chatter_to_stderr():
                start = time.perf_counter()
                results[name] = jax.block_until_ready(job())
                seconds[name].append(time.perf_counter() - start)
    return {
        name: Timing(times[0], statistics.median(times[1:]), results[name])
        for name, times in seconds.items()
    }


def once(job):
    """The seconds that one call takes."""
    import jax

    with chatter_to_stderr():
        start = time.perf_counter()
        jax.block_until_ready(job())
        return time.perf_counter() - start


def chatter_to_stderr():
    """Keeps what a peer prints out of the tables."""
    return contextlib.redirect_stdout(sys.stderr)


def table(title, header, rows):
    """Prints each row as it comes."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(_cell, row))} |", flush=True)


def _cell(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"
    return "–" if value is None else str(value)
