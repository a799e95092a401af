"""`fit` and `predict` together, against statsmodels on a curve and xRFM on tables."""

import importlib.util

import numpy as np
from sklearn.model_selection import train_test_split
from statsmodels.nonparametric.kernel_regression import KernelReg

import jkr
from benchmarks import problems, report, tables

HEADER = ["data", "jkr first, s", "jkr warm, s", "peer, s", "speed-up"]


def run(options):
    module = problems.load(options)
    X, y, queries, *_ = module["make"](
        module["UNEVEN"]["doppler"], 0, 200 if options.smoke else None
    )
    jobs = {
        "jkr": lambda: jkr.predict(jkr.fit(X, y), queries),
        "peer": lambda: KernelReg(y, X, "c", bw="cv_ls").fit(queries),
    }
    report.table("One curve, against statsmodels", HEADER, [_row("doppler", *_times(jobs))])
    if importlib.util.find_spec("xrfm") is None:
        print("\nxRFM is not installed; the dependency group peers-torch has it.")
    else:
        report.table(
            "Tables of 4,000 to 13,000 training rows, against xRFM", HEADER, _tables(options)
        )


def _times(jobs):
    timings = report.race(jobs, 1)
    return timings["jkr"].first, timings["jkr"].warm, timings["peer"].warm


def _row(name, first, warm, peer):
    return [name, first, warm, peer, peer / warm]


def _tables(options):
    total = np.zeros(3)
    for name in tables.CLASSIFICATION + tables.REGRESSION:
        split = tables.splits(options, name)[0]
        if 4000 <= len(split.y) <= 13000 or (options.smoke and name == "yacht"):
            fit = jkr.fit_classifier if split.y.dtype.kind == "i" else jkr.fit
            ours = lambda s=split, fit=fit: jkr.predict(fit(s.X, s.y), s.queries)  # noqa: E731
            first, warm, _ = report.race({"jkr": ours}, 1)["jkr"]
            # xRFM compiles nothing, so its one call is a warm one.
            peer = report.once(lambda s=split: _xrfm(s.standardised()))
            total += first, warm, peer
            yield _row(name, first, warm, peer)
    yield _row("sum", *total)


def _xrfm(split):
    """Its defaults, with 15% of the training rows for validation."""
    import torch
    from xrfm import xRFM

    classify = split.y.dtype.kind == "i"
    y = split.y if classify else ((split.y - split.y.mean()) / split.y.std())[:, None].astype("f")
    parts = train_test_split(split.X.astype("f"), y, test_size=0.15, random_state=0)
    Xa, Xb, ya, yb = map(torch.tensor, parts)
    model = xRFM(device=torch.device("cpu"), tuning_metric="accuracy" if classify else "mse")
    model.fit(Xa, ya, Xb, yb)
    return model.predict(torch.tensor(split.queries.astype("f")))
