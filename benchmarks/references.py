"""Published outputs of R's np and loess and of Stata's lpoly, recomputed in float32."""

import json
import sys

import jax.numpy as jnp
import numpy as np

import jkr
from benchmarks import report

TOLERANCE = 1e-4  # in sd(y)


def _parzen(u):
    return jnp.where(u <= 0.5, 4 / 3 - 8 * u**2 + 8 * u**3, 8 / 3 * jnp.maximum(1 - u, 0) ** 3)


STATA_KERNELS = {
    "gaussian": jkr.kernels.gaussian,
    "epan2": jkr.kernels.epanechnikov,
    "epanechnikov": lambda u: jnp.maximum(1 - u**2 / 5, 0),
    "biweight": lambda u: jnp.maximum(1 - u**2, 0) ** 2,
    "triangle": jkr.kernels.triangular,
    "rectangle": jkr.kernels.box,
    "cosine": lambda u: jnp.where(u < 0.5, 1 + jnp.cos(2 * jnp.pi * u), 0),
    "parzen": _parzen,
}


def _np(case, X, queries):
    return {"h": 1.0, "metric": jkr.metrics.scaled(1 / np.array(case["bandwidth"]))}


def _loess(case, X, queries):
    reach = np.sort(np.abs(queries - X.T), axis=1)[:, case["k"] - 1]
    return {"h": reach, "kernel": jkr.kernels.tricube}


def _lpoly(case, X, queries):
    return {"h": case["bandwidth"], "kernel": STATA_KERNELS[case["name"]]}


SOURCES = {
    "R np": ("ref_r_np_cvls.json", _np),
    "R loess": ("ref_r_loess.json", _loess),
    "Stata lpoly": ("ref_stata_lpoly.json", _lpoly),
}


def run(options):
    rows = [row for source in SOURCES for row in _compare(source, options.shared / "data")]
    header = ["source", "case", "degree", "largest error / sd(y)", "agrees"]
    report.table("Agreement with published outputs", header, rows)
    if any(row[-1] == "no" for row in rows):
        sys.exit("A published output was not reproduced")


def _compare(source, folder):
    file, settings = SOURCES[source]
    reference = json.loads((folder / file).read_text(encoding="utf-8"))
    X, y, queries = (np.array(reference[key]) for key in ("X", "y", "X_query"))
    for case in reference["cases"]:
        fit = jkr.local_fit(X, y, queries, degree=case["degree"], **settings(case, X, queries))
        expected = np.array(case["expected"], float)
        missing = np.isnan(expected)  # Stata gives none where a window holds a single row
        error = float(np.abs(np.asarray(fit.mean) - expected)[~missing].max() / y.std())
        agrees = "yes" if error < TOLERANCE and not fit.status.any() else "no"
        yield [source, case["name"], case["degree"], error, agrees]
