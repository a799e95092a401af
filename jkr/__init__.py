"""Kernel regression in JAX that tunes itself."""

from jkr import kernels, metrics, rules, vsm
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
    "Rule",
    "Selection",
    "Status",
    "admissible_bandwidths",
    "ball_mass",
    "cv_bandwidth",
    "kernel_estimate",
    "kernel_path",
    "kernels",
    "local_fit",
    "loo_estimate",
    "metrics",
    "nearest_neighbors",
    "rules",
    "select_bandwidth",
    "sigma_hat",
    "smoother_weights",
    "vsm",
]
