"""Lowe's variable-kernel similarity metric (Neural Computation, 1995).

`targets` are floats: one-hot rows, class probabilities or regression outputs.
"""

from jkr.vsm.model import Params, init, loss, neighbors, predict
from jkr.vsm.thinning import thin
from jkr.vsm.training import Progress, fit

__all__ = ["Params", "Progress", "fit", "init", "loss", "neighbors", "predict", "thin"]
