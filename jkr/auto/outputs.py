"""Several outputs. The default method fits each on its own, so that none bends to another."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jkr._core.numerics import Array, is_traced, namespace
from jkr._engine.batching import map_each
from jkr._engine.data import Data
from jkr.auto.model import Options
from jkr.metrics import Linear, Metric, Scaled

MOST_FITS = 16  # past this many outputs, neighbouring ones share a fit


def blocks(k: int, options: Options) -> np.ndarray:
    """The outputs that share each fit. The last is filled up with copies of the last output."""
    size = k if options.method != "adaptive" or options.classes else -(-k // MOST_FITS)
    return np.arange(k + -k % size).clip(max=k - 1).reshape(-1, size)


def split(data: Data, options: Options) -> list[Data]:
    """A row is absent from a block if it lacks any of its outputs."""

    def block(outputs: np.ndarray) -> Data:
        weights = data.weights * (1 if data.has_y is None else data.has_y[:, outputs].all(1))
        y, level = data.y[:, outputs], data.level[outputs]
        return dataclasses.replace(data, y=y, level=level, weights=weights, has_y=None)

    return [block(each) for each in blocks(data.y.shape[1], options)]


def each[T](function: Callable[[Any], T], blocks: Sequence[Any]) -> tuple[T, ...]:
    """`map`. Traced blocks share one loop, so that the program does not grow with their number."""
    if len(blocks) == 1 or not is_traced(*jax.tree.leaves(blocks)):
        return tuple(map(function, blocks))
    results = map_each(function, jax.tree.map(lambda *leaves: jnp.stack(leaves), *blocks))
    return tuple(jax.tree.map(operator.itemgetter(i), results) for i in range(len(blocks)))


def side_by_side(blocks: Sequence[Array], k: int) -> Array:
    return namespace(*blocks).concatenate(blocks, -1)[..., :k]


def joined(blocks: Sequence[Any], k: int) -> Any:
    """`Prediction`s or `Slope`s as one: any block's flags, and the geometric mean of each size."""

    def join(name: str, fields: Sequence[Array]) -> Array:
        if name in ("mean", "stderr"):
            return side_by_side(fields, k)
        if name == "status":
            return functools.reduce(operator.or_, fields)
        return functools.reduce(operator.mul, (field ** (1 / len(fields)) for field in fields))

    return type(blocks[0])(*map(join, blocks[0]._fields, zip(*blocks)))


def joint_metric(metrics: Sequence[Metric]) -> Metric:
    """Its squared distance is the mean of the blocks' learned ones."""
    first, xp = metrics[0], namespace(*jax.tree.leaves(metrics))
    if len(metrics) == 1 or not isinstance(first, Scaled | Linear):
        return first
    parameters = xp.stack(jax.tree.leaves(metrics)) / len(metrics) ** 0.5
    if isinstance(first, Scaled):
        return Scaled(functools.reduce(xp.hypot, parameters))
    return Linear(xp.linalg.qr(xp.concatenate(parameters), mode="r"))
