"""VSM's accuracy: noisy XOR, NETtalk, the classification tables and thinning."""

import gzip
import json
import sys
from statistics import fmean, geometric_mean

import numpy as np

import jkr
from benchmarks import report, tables
from benchmarks.tables import Split, one_hot
from jkr import vsm

GRBF = 73.4  # published: percent of letters right, after training on 1,000 words
WINDOW = 7
SYMBOLS = "abcdefghijklmnopqrstuvwxyz "


def run(options):
    report.table(
        "Noisy XOR, 100 training rows, mean over seeds",
        ["weights", "right, %", "bits, sd 0.3", "bits, sd 0.5", "noise", "r"],
        _xor(range(2 if options.smoke else 10)),
    )
    report.table(
        "Classification tables: test error, %",
        ["table", "rows", "columns", "VSM at 1/sd", "VSM", "tuned k-NN", "VSM / k-NN"],
        _classification(options),
    )
    report.table("Pendigits", ["method", "rows kept, %", "right, %"], rows := _pendigits(options))
    report.table(
        f"NETtalk: phonemes from a window of {WINDOW} letters, each one-hot in {len(SYMBOLS)}",
        ["method", "training letters", "test letters", "right, %"],
        _nettalk(options),
    )
    if not options.smoke and rows[0][-1] != rows[1][-1]:
        sys.exit("The published 1-NN accuracy on pendigits was not reproduced")


def learn(split, **options):
    return vsm.fit(split.X, one_hot(split.y), **options)[0]


def error(params, split, weights=None):
    shares = vsm.predict(params, split.X, one_hot(split.y), split.queries, weights=weights)
    return split.score(np.argmax(shares, 1))


def _noisy_xor(rng, n):
    bits = rng.integers(2, size=(n, 2))
    noise = rng.normal(size=(n, 8)) * [0.3, 0.3, 0.5, 0.5, 2, 2, 2, 2]
    return np.c_[bits, bits, np.zeros((n, 4))] + noise, bits[:, 0] ^ bits[:, 1]


def _xor(seeds):
    equal, results = vsm.Params(np.zeros(8), np.log(0.6)), {}
    for rng in map(np.random.default_rng, seeds):
        split = Split(*_noisy_xor(rng, 100), *_noisy_xor(rng, 2000))
        for name, params in {
            "equal": equal,
            "learned from equal": learn(split, params=equal),
            "learned from 1/sd": learn(split),
        }.items():
            weights = [part.mean() for part in np.split(np.exp(params.log_weights), [2, 4])]
            row = [100 - error(params, split), *weights, np.exp(params.log_r)]
            results.setdefault(name, []).append(row)
    return [[name, *np.mean(rows, 0).tolist()] for name, rows in results.items()]


def _classification(options):
    peers, ratios = tables.peer_scores(options), []
    for name in tables.CLASSIFICATION[: 1 if options.smoke else None]:
        splits = tables.splits(options, name)
        start = fmean(error(vsm.init(split.X), split) for split in splits)
        learned = fmean(error(learn(split), split) for split in splits)
        ratios.append(learned / peers[name]["knn"])
        yield [name, *splits[0].X.shape, start, learned, peers[name]["knn"], ratios[-1]]
    yield ["geometric mean", *[None] * 5, geometric_mean(ratios)]


def _pendigits(options):
    split = tables.splits(options, "pendigits")[0]
    cases = json.loads((options.shared / "data/ref_uci_knn.json").read_text(encoding="utf-8"))
    published = next(case for case in cases["cases"] if case["name"] == "pendigits")
    _, nearest = jkr.nearest_neighbors(split.X, split.queries, 1)
    params = learn(split)
    keep = np.asarray(vsm.thin(params, split.X, one_hot(split.y)))
    rows = [
        ("1-NN, published", 1, published["expected_accuracy_percent"][0]),
        ("1-NN, `nearest_neighbors`", 1, 100 - split.score(split.y[np.asarray(nearest)])),
        ("VSM", 1, 100 - error(params, split)),
        ("VSM, thinned", keep.mean(), 100 - error(params, split, keep)),
    ]
    return [[name, f"{100 * kept:.1f}", f"{right:.2f}"] for name, kept, right in rows]


def _nettalk(options):
    folder, size = options.shared / "data", 30 if options.smoke else 1000
    with gzip.open(folder / "nettalk.data.gz", "rt", encoding="ascii") as file:
        entries = [line.split() for line in list(file)[10:] if line.strip()]
    spoken = {entry[0]: entry[1] for entry in reversed(entries)}  # a homograph's first entry
    common = (folder / "nettalk_top1000.txt").read_text(encoding="ascii").split()
    others = np.random.default_rng(0).permutation(sorted(set(spoken) - set(common)))
    phonemes = sorted(set("".join(spoken.values())))

    def encoded(words):
        windows, labels = [], []
        for word in words:
            padded = [SYMBOLS.index(letter) for letter in word.center(len(word) + WINDOW - 1)]
            for place, (_, phoneme) in enumerate(zip(word, spoken[word], strict=True)):
                windows.append(padded[place : place + WINDOW])
                labels.append(phonemes.index(phoneme))
        return np.eye(len(SYMBOLS))[windows].reshape(len(labels), -1), np.array(labels)

    split = Split(*encoded(common[:size]), *encoded(others[:size]))
    sizes = len(split.y), len(split.truth)
    yield ["GRBF, published", None, None, GRBF]
    yield ["VSM at 1/sd", *sizes, 100 - error(vsm.init(split.X), split)]
    yield ["VSM", *sizes, 100 - error(learn(split), split)]
