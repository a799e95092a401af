"""The benchmark tables: their splits, their score, and the scores recorded for other methods."""

import json
from typing import NamedTuple

import numpy as np

CLASSIFICATION = (
    *("sonar", "vehicle", "segment", "madelon"),
    *("waveform", "satimage", "pendigits", "letter"),
)
REGRESSION = (
    *("yacht", "energy", "concrete", "airfoil", "wine_red", "abalone", "cpu_act"),
    *("kin8nm", "pumadyn32nm", "power_plant", "naval", "pol", "california", "protein"),
)
SMOKE_ROWS = 200


class Split(NamedTuple):
    """Training rows, and test rows with their true outputs. Integers mean classes."""

    X: np.ndarray
    y: np.ndarray
    queries: np.ndarray
    truth: np.ndarray

    def score(self, guess):
        """Test error in percent for labels, and test RMSE otherwise."""
        guess = np.asarray(guess).reshape(self.truth.shape)
        if self.y.dtype.kind == "i":
            return float(100 * np.mean(guess != self.truth))
        return float(np.sqrt(np.mean((guess - self.truth) ** 2)))

    def capped(self, rows):
        """With at most that many training rows, drawn by a fixed seed."""
        chosen = np.sort(np.random.default_rng(0).permutation(len(self.X))[:rows])
        return self._replace(X=self.X[chosen], y=self.y[chosen])

    def standardised(self):
        """With the columns in the training rows' standard deviations."""
        mean, spread = self.X.mean(0), self.X.std(0)
        spread = np.where(spread > 0, spread, 1)
        return self._replace(X=(self.X - mean) / spread, queries=(self.queries - mean) / spread)


def splits(options, name):
    """A table's splits, with classes coded from 0. A smoke run gets one, of few training rows."""
    with np.load(options.shared / "data" / f"{name}.npz") as table:
        X, y, tests = table["X"].astype(float), table["y"], table["test_index"]
    y = np.unique(y, return_inverse=True)[1] if y.dtype.kind == "i" else y.astype(float)
    found = [Split(np.delete(X, test, 0), np.delete(y, test), X[test], y[test]) for test in tests]
    return [found[0].capped(SMOKE_ROWS)] if options.smoke else found


def peer_scores(options):
    """`{table: {peer: score}}`, each the mean of `Split.score` over the table's splits."""
    recorded = json.loads((options.shared / "data/peer_scores.json").read_text(encoding="utf-8"))
    return {
        name: {peer: result["score"] for peer, result in peers.items()}
        for name, peers in recorded.items()
    }


def one_hot(labels):
    return np.eye(labels.max() + 1, dtype=np.float32)[labels]
