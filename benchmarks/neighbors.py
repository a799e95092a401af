"""The speed of the neighbour search and of VSM, against faiss and scikit-learn."""

from functools import partial

import faiss
import jax
import numpy as np
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors

import jkr
from benchmarks import nca, report, tables, vsm

K = 10
CLASSES = 10
COLUMNS = (16, 70)
TIMES = ["jkr first, s", "jkr warm, s", "peer, s", "speed-up"]


def run(options):
    sizes, m = ((500,), 64) if options.smoke else ((20_000, 100_000), 4096)
    header = ["rows", "columns", *TIMES]
    report.table(
        f"`nearest_neighbors`, k = {K}, {m:,} queries, against faiss's flat index",
        [*header, "same neighbours, %"],
        (_search(n, m, d, np.float32, options) for n in sizes for d in COLUMNS),
    )
    with jax.enable_x64(True):
        report.table(
            "The same in float64, against scikit-learn's brute-force search",
            [*header, "same neighbours, %"],
            (_search(sizes[0], m, d, np.float64, options) for d in COLUMNS),
        )
    report.table(
        f"`vsm.predict`, {m:,} queries, against `KNeighborsClassifier.predict_proba`",
        header,
        (_predict(sizes[0], m, d, options) for d in COLUMNS),
    )
    report.table(
        "`vsm.fit` on letter, against NCA's fit",
        [*header, "VSM error, %", "NCA + k-NN error, %"],
        [_fit(options)],
    )


def _points(n, m, d, dtype):
    return np.split(np.random.default_rng(0).normal(size=(n + m, d)).astype(dtype), [n])


def _race(ours, theirs, repeats):
    ours, theirs = report.race({"jkr": ours, "peer": theirs}, repeats).values()
    return [ours.first, ours.warm, theirs.warm, theirs.warm / ours.warm], ours.result, theirs.result


def _search(n, m, d, dtype, options):
    X, queries = _points(n, m, d, dtype)
    if dtype == np.float32:
        index = faiss.IndexFlatL2(d)
        index.add(X)
        peer = partial(index.search, queries, K)
    else:  # faiss has no float64
        peer = partial(NearestNeighbors(algorithm="brute").fit(X).kneighbors, queries, K)
    times, ours, theirs = _race(
        partial(jkr.nearest_neighbors, X, queries, K), peer, options.repeats
    )
    same = (np.asarray(ours[1])[:, :, None] == theirs[1][:, None]).any(2).mean()
    return [n, d, *times, f"{100 * same:.3f}"]


def _predict(n, m, d, options):
    X, queries = _points(n, m, d, np.float32)
    labels = np.random.default_rng(1).integers(CLASSES, size=n)
    ours = partial(jkr.vsm.predict, jkr.vsm.init(X), X, tables.one_hot(labels), queries)
    peer = partial(KNeighborsClassifier(K).fit(X, labels).predict_proba, queries)
    return [n, d, *_race(ours, peer, options.repeats)[0]]


def _fit(options):
    split = tables.splits(options, "letter")[0].capped(5000).standardised()
    # One warm call each, since NCA is slow.
    times, ours, theirs = _race(partial(vsm.learn, split), partial(nca.learn, split), 1)
    return [*split.X.shape, *times, vsm.error(ours, split), nca.error(theirs, split)]
