"""Kernels: the weight K(u) of a row at distance ρ = u·h.

Any function of u that JAX can trace serves as a kernel. Constant factors do not matter.

| kernel | K(u) |
|---|---|
| `gaussian` | exp(−u²/2) |
| `exponential` | exp(−u) |
| `box` | 1 for u ≤ 1 |
| `triangular` | 1 − u for u ≤ 1 |
| `epanechnikov` | 1 − u² for u ≤ 1 |
| `tricube` | (1 − u³)³ for u ≤ 1 |
| `truncated_gaussian` | exp(−u²/2) for u ≤ 1 |
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jkr._core.compiling import as_pytree, pytree, static

__all__ = [
    "Kernel",
    "box",
    "epanechnikov",
    "exponential",
    "from_log",
    "gaussian",
    "triangular",
    "tricube",
    "truncated_gaussian",
]

KernelLike = Callable[[Array], Array]


@pytree
class Kernel:
    """A kernel as a pytree. Calling it gives K(u)."""

    profile: KernelLike
    in_logs: bool = static(default=False)  # `profile` is ln K
    compact: bool = static(default=False)  # K is `profile` on u ≤ 1, and 0 beyond
    name: str = static(default="custom")  # for messages only

    @property
    def is_gaussian(self) -> bool:
        """Whether K is exp(−u²/2), which needs no square root and bears a matmul's rounding."""
        return _function_of(self.profile) is _log_gaussian and self.in_logs and not self.compact

    @property
    def is_box(self) -> bool:
        """Whether K is flat on a ball, so that sums over many balls are cumulative."""
        return _function_of(self.profile) is _box and self.compact and not self.in_logs

    def __call__(self, u: ArrayLike) -> Array:
        u = jnp.abs(jnp.asarray(u, float))
        values = jnp.asarray(self.profile(jnp.where(u > 1, 1, u) if self.compact else u), float)
        values = jnp.exp(values) if self.in_logs else values
        return jnp.where(u > 1, 0, values) if self.compact else values


def from_log(log_K: KernelLike) -> Kernel:
    """A kernel given by its logarithm. It is normalised in logs, so far queries never underflow.

    Example:
        >>> quartic_tails = jkr.kernels.from_log(lambda u: -(u**4))
        >>> float(jkr.kernel_estimate([0, 1], [3, 5], 100, 1.0, kernel=quartic_tails))
        5.0
    """
    return Kernel(as_pytree(log_K), in_logs=True)


def as_kernel(kernel: KernelLike) -> Kernel:
    """Wraps a user's function."""
    if not callable(kernel):
        raise TypeError(f"kernel must be one of jkr.kernels or a function K(u); got {kernel!r}")
    kernel = kernel if isinstance(kernel, Kernel) else Kernel(kernel)
    return dataclasses.replace(kernel, profile=as_pytree(kernel.profile))


def _function_of(profile: KernelLike) -> KernelLike:
    return getattr(profile, "func", profile)


def _log_gaussian(u: Array) -> Array:
    return -u * u / 2


def _log_exponential(u: Array) -> Array:
    return -u


def _box(u: Array) -> Array:
    return jnp.ones_like(u)


def _triangular(u: Array) -> Array:
    return 1 - u


def _epanechnikov(u: Array) -> Array:
    return (1 - u) * (1 + u)


def _tricube(u: Array) -> Array:
    return (1 - u**3) ** 3


def _truncated_gaussian(u: Array) -> Array:
    return jnp.exp(_log_gaussian(u))


def _compact(profile: KernelLike) -> Kernel:
    return Kernel(as_pytree(profile), compact=True, name=profile.__name__.removeprefix("_"))


gaussian = Kernel(as_pytree(_log_gaussian), in_logs=True, name="gaussian")
exponential = Kernel(as_pytree(_log_exponential), in_logs=True, name="exponential")
box = _compact(_box)
triangular = _compact(_triangular)
epanechnikov = _compact(_epanechnikov)
tricube = _compact(_tricube)
truncated_gaussian = _compact(_truncated_gaussian)
