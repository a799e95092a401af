"""What the machine is, and the sizes that suit it. Nothing else asks.

There are two backends. A CPU's works in small tiles, with loops, scatters and a tree on the host.
An accelerator's takes few, wide steps, and adds in a fixed order.
"""

import functools
from contextlib import AbstractContextManager

import jax

BACKENDS = ("cpu", "accelerator")

# Both are part of the key under which `jit` keeps a program.
_chosen = jax.make_user_context(None)
_sharers = jax.make_user_context(1)  # the members of a `vmap`, which have one budget among them


def tuned_for(backend: str) -> AbstractContextManager[None]:
    """Inside this block, jkr uses the algorithms and tile sizes of "cpu" or of "accelerator".

    Without it, the device that the work runs on decides. It moves no work to another device.

    Example:
        >>> with jkr.tuned_for("accelerator"):
        ...     jkr.ball_mass([0, 1, 2, 3], 0, [0, 1])
        Array([0.25, 0.5 ], dtype=float32)
    """
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}; got {backend!r}")
    return _chosen(backend)


def is_chosen() -> bool:
    return _chosen.value is not None


def name(device: jax.Device | None = None) -> str:
    """The backend that was chosen; or else that of the device, by default JAX's default one."""
    return _chosen.value or ("cpu" if _platform(device) == "cpu" else "accelerator")


def _platform(device: jax.Device | None = None) -> str:
    where = device or jax.config.jax_default_device or jax.default_backend()  # type: ignore[attr-defined]
    return where if isinstance(where, str) else where.platform


def on_cpu() -> bool:
    return name() == "cpu"


def is_the_host(device: jax.Device) -> bool:
    """Whether NumPy can work on this device's arrays in place, and is meant to."""
    return (
        name(device) == device.platform == "cpu" and device == jax.local_devices(backend="cpu")[0]
    )


def has_only_the_host() -> bool:
    return _has_one_cpu() and _chosen.value != "accelerator"


@functools.cache
def _has_one_cpu() -> bool:
    return [device.platform for device in jax.devices()] == ["cpu"]


def or_x64() -> str:
    """Ends a piece of advice. A TPU has no float64."""
    return "" if _platform() == "tpu" else ", or enable x64"


def shared_by(members: int) -> AbstractContextManager[None]:
    return _sharers(_sharers.value * members)


def tile_size(floats_per_query: int, least: int = 1) -> int:
    """How many queries to take at once: 7 MB to stay in a CPU's cache, 512 MB to fill a GPU."""
    if on_cpu():
        return max(least, 1_800_000 // max(floats_per_query, 1))
    return max(1, 2**27 // _sharers.value // max(floats_per_query, 1))


def fixed_tile(on_a_cpu: int) -> int:
    """The queries in each call of a stage. An accelerator wants more of them."""
    return on_a_cpu if on_cpu() else 8 * on_a_cpu
