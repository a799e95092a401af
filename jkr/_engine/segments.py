"""Sums by segment. An accelerator's scatter adds floats in any order, and so is not used."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkr._core.numerics import expand, is_traced
from jkr._engine.backend import on_cpu

_PART = 1024


def segment_sum(values: Any, segments: Any, count: int) -> Any:
    """`(count, …)` sums of the rows of `values` that share a segment."""
    if is_traced(values, segments):
        values, segments = jnp.asarray(values), jnp.asarray(segments)
        if on_cpu() or values.dtype.kind != "f":
            return jax.ops.segment_sum(values, segments, count)
        return (_by_masks if count * values.size <= 2**18 else _by_sorting)(values, segments, count)
    width = values[0].size
    if values.size > 2**22 and width > 1:  # `bincount` would take five times their memory
        sums = np.empty((count, *values.shape[1:]), values.dtype)
        for column in np.ndindex(values.shape[1:]):
            sums[:, *column] = np.bincount(segments, values[:, *column], count)
        return sums
    cells = segments[:, None] * np.int64(width) + np.arange(width)
    sums = np.bincount(cells.ravel(), values.ravel(), count * width)
    return sums.astype(values.dtype).reshape(count, *values.shape[1:])


def run_sums(values: Array, runs: Array, count: int) -> Array:
    """`segment_sum` for ascending segments, in parts so short that a float32 sum cannot drift."""
    if not on_cpu():
        return segment_sum(values, runs, count)
    part, firsts = jnp.arange(len(runs), dtype=runs.dtype) // _PART, runs[::_PART]
    apart = jnp.where(runs == firsts[part], count + part, runs)
    sums = segment_sum(values, apart, count + len(firsts))
    return sums[:count].at[firsts].add(sums[count:])


def _by_masks(values: Array, segments: Array, count: int) -> Array:
    members = segments == jnp.arange(count)[:, None]
    return jnp.where(expand(members, values[None]), values, 0).sum(1)


def _by_sorting(values: Array, segments: Array, count: int) -> Array:
    """Each turn doubles the stretch of its own segment that a sorted row has summed."""
    place = jnp.arange(len(values), dtype=np.int32)
    segments, order = lax.sort_key_val(segments.astype(np.int32), place)

    def double(turn: Array, sums: Array) -> Array:
        reach = 1 << turn
        is_same = (place >= reach) & (segments == jnp.roll(segments, reach))
        return sums + jnp.where(expand(is_same, sums), jnp.roll(sums, reach, 0), 0)

    ordered = values.at[order].get(unique_indices=True)
    sums = lax.fori_loop(0, (len(values) - 1).bit_length(), double, ordered)
    is_last = segments != jnp.append(segments[1:], -1)
    totals = jnp.zeros((count, *values.shape[1:]), values.dtype)
    targets = jnp.where(is_last, segments, count + place)
    return totals.at[targets].set(sums, mode="drop", unique_indices=True)
