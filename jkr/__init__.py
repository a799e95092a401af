"""Kernel regression in JAX that tunes itself. Start with `fit` and `predict`."""

import importlib
from types import ModuleType

from jkr import kernels, metrics, rules, vsm
from jkr._engine.backend import tuned_for
from jkr.auto import exporting as _exporting
from jkr.auto.api import fit, fit_classifier
from jkr.auto.model import Model, Prediction, Slope
from jkr.auto.prediction import (
    encode,
    feature_importance,
    loo_predict,
    predict,
    predict_interval,
    predict_labels,
    predict_quantiles,
    predict_slope,
)
from jkr.auto.storage import load, save
from jkr.cross_validation import cv_bandwidth
from jkr.lepski import Rule, Selection, admissible_bandwidths, select_bandwidth, sigma_hat
from jkr.neighbors import nearest_neighbors
from jkr.smoothing import (
    LocalFit,
    ball_mass,
    kernel_estimate,
    kernel_path,
    local_fit,
    loo_estimate,
    smoother_weights,
)
from jkr.status import Status

__all__ = [
    "LocalFit",
    "Model",
    "Prediction",
    "Rule",
    "Selection",
    "Slope",
    "Status",
    "admissible_bandwidths",
    "ball_mass",
    "cv_bandwidth",
    "encode",
    "feature_importance",
    "fit",
    "fit_classifier",
    "kernel_estimate",
    "kernel_path",
    "kernels",
    "load",
    "local_fit",
    "loo_estimate",
    "loo_predict",
    "metrics",
    "nearest_neighbors",
    "predict",
    "predict_interval",
    "predict_labels",
    "predict_quantiles",
    "predict_slope",
    "rules",
    "save",
    "select_bandwidth",
    "sigma_hat",
    "smoother_weights",
    "tuned_for",
    "vsm",
]

_exporting.register()


def __getattr__(name: str) -> ModuleType:
    """The adapters need extras, so they load on first use."""
    if name in ("plot", "sklearn"):
        return importlib.import_module(f"jkr.{name}")
    raise AttributeError(f"module 'jkr' has no attribute {name!r}")
