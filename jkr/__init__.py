"""Kernel regression in JAX that tunes itself."""

from jkr import kernels, metrics
from jkr.smoothing import *
from jkr.status import Status
