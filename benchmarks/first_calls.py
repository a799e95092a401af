"""What a user waits for: a new process, new shapes of a table, and new numbers of queries."""

import json
import statistics
import subprocess
import sys
import time

import jax
import numpy as np

import jkr
from benchmarks import report

BARE = "import jax; jax.jit(lambda x: x + 1)(1.0).block_until_ready()"
# Fits and predicts each shape. A table is a DataFrame, whose names are its own.
FITS = """
import json, sys, time
import jkr, numpy as np
seconds = []
for n, d in json.loads(sys.argv[1]):
    X = np.random.default_rng(n).uniform(size=(n, d))
    y = np.sin(9 * X[:, 0]) + 0.1 * np.random.default_rng(d).normal(size=n)
    if d > 1:
        import polars
        X = polars.DataFrame(X, [f"column {n} {d} {i}" for i in range(d)])
    start = time.perf_counter()
    jkr.predict(jkr.fit(X, y), X).mean.block_until_ready()
    seconds.append(time.perf_counter() - start)
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([seconds, int(peak.split()[1]) / 1e6]))
"""


def _process(*arguments):
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", *arguments])
    return time.perf_counter() - start, output


def _fits(*shapes):
    """The seconds of the process and of each fit, and its peak memory in GB."""
    seconds, output = _process(FITS, json.dumps(shapes))
    return seconds, *json.loads(output)


def _new_processes(repeats):
    runs = []
    for _ in range(repeats):
        bare, curve, table = _process(BARE)[0], _fits((500, 1)), _fits((500, 8))
        first, *later = _fits((500, 8), (520, 9), (470, 7))[1]
        runs.append([bare, curve[0], curve[2], table[0], table[2], first, max(later)])
    bare, curve, curve_peak, table, table_peak, first, later = map(statistics.median, zip(*runs))
    yield ["bare", bare, None, None]
    yield ["a curve of 500 points", curve, curve / bare, curve_peak]
    yield ["a table of 500 × 8", table, table / bare, table_peak]
    yield [
        "then 520 × 9 or 470 × 7, over the first table",
        later,
        later / first,
        None,
    ]


def run(options):
    header = ["a new process fits and predicts", "s", "over bare", "peak GB"]
    report.table("A new process", header, _new_processes(options.repeats))

    rng, count = np.random.default_rng(0), 2 if options.smoke else 100
    shapes = zip(rng.permutation(np.geomspace(30, 3000, count)), rng.integers(2, 41, count))
    seconds, _, peak = _fits(*[(int(n), int(d)) for n, d in shapes])
    header = ["tables of 30 to 3,000 rows and 2 to 40 columns", "s", "peak GB"]
    report.table("Many shapes in one process", header, [[count, seconds, peak]])

    x = np.random.default_rng(0).uniform(size=5000)
    model = jax.block_until_ready(jkr.fit(x[:500], np.sin(9 * x[:500])))
    jobs = {
        "`predict`, queries": lambda m: jkr.predict(model, x[:m]),
        "`kernel_estimate`, queries": lambda m: jkr.kernel_estimate(x, x, x[:m], 0.1),
        "`kernel_estimate`, rows": lambda n: jkr.kernel_estimate(x[:n], x[:n], x[:100], 0.1),
    }
    report.table(
        "50 different sizes from 1 to 5,000",
        ["call, and what varies", "compilations"],
        ([name, _compilations(job)] for name, job in jobs.items()),
    )


def _compilations(job):
    events = []

    def listen(event, _duration, **_details):
        events.append(event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    for size in np.geomspace(1, 4951, 50).astype(int) + np.arange(50):
        job(size)
    jax.monitoring.unregister_event_duration_listener(listen)
    return sum(events)
