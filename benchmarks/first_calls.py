"""What a user waits for: a new process, and new numbers of queries."""

import statistics
import subprocess
import sys
from functools import partial

import jax
import numpy as np

import jkr
from benchmarks import report

BASELINE = "import jax; jax.jit(lambda x: x + 1)(1.0).block_until_ready()"
CURVE = """
import jkr, numpy as np
x = np.random.rand(500)
jkr.predict(jkr.fit(x, np.sin(9 * x) + 0.1 * np.random.randn(500)), x).mean.block_until_ready()
"""


def run(options):
    starts = [
        partial(subprocess.check_call, [sys.executable, "-c", code]) for code in (CURVE, BASELINE)
    ]
    seconds = [[report.once(each) for each in starts] for _ in range(options.repeats)]
    ours, baseline = map(statistics.median, zip(*seconds))
    header = ["fit and predict 500 points, s", "one tiny jitted function, s", "ratio"]
    report.table("A new process", header, [[ours, baseline, ours / baseline]])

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
