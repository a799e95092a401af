"""A fitted model, and its prediction in compiled code."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jkr import _precision
from jkr._data import Data, Queries
from jkr._engine.tiles import map_tiles
from jkr._jax import along, finite_rows, pytree, ratio, static
from jkr.auto import errors as error_bars
from jkr.auto.adaptive import Adaptive
from jkr.auto.columns import Schema
from jkr.auto.gaps import Gaps
from jkr.auto.geometry import Frame, Geometry
from jkr.auto.papers import Method
from jkr.metrics import Metric
from jkr.status import Status, flags

_AT_ONCE = (
    2**14
)  # queries: enough to repay building an index, and few enough to list their neighbours


class Prediction(NamedTuple):
    """A prediction, and how it was made.

    Attributes:
        mean: `(*batch, *output)`; for a classifier, `(*batch, classes)` probabilities.
        stderr: of `mean`, from the local noise and the doubt about the local bandwidth.
        bandwidth: `batch`, in `model.metric`: the user's units if X has one column or the metric
            was given. For "adaptive" it is the geometric mean over the mixture.
        effective_neighbors: `batch`, the number of rows whose plain mean would be as noisy.
        status: `batch`, bits of `jkr.Status`.
    """

    mean: Array
    stderr: Array
    bandwidth: Array
    effective_neighbors: Array
    status: Array


@pytree
class Model:
    """What `jkr.fit` returns: a pytree, which pickles. Only the attributes below are public.

    Attributes:
        metric: the metric in use, as any `metric=` takes it, on the numeric columns of X.
        classes: a classifier's labels, in the order of its probabilities.
    """

    metric: Metric
    importance: Array | None
    ends: Data  # two rows: the least and the greatest of each column, with the data's origins
    gaps: Gaps | None
    frame: Frame | None
    geometry: Geometry
    method: Adaptive | Method
    errors: error_bars.Errors
    y_centre: Array
    y_scale: Array
    y_coarseness: Array  # the spacing of floats at the level of y, over its sd
    reach: Array  # a query farther than this from every site is extrapolated
    calibration: Array | None
    schema: Schema | None = static(default=None)
    labels: tuple[tuple[Any, ...], str] | None = static(
        default=None
    )  # the classes, and their dtype

    @property
    def classes(self) -> np.ndarray | None:
        return None if self.labels is None else np.array(self.labels[0], self.labels[1])


def mapped(gaps: Gaps | None, frame: Frame | None, points: Array) -> tuple[Array, Array]:
    """The user's points after the learned map, and before it."""
    points = points if gaps is None else gaps.closed(points)
    plain = points if frame is None else frame.standard(points)
    return plain if frame is None else frame.learned(plain), plain


def predict(model: Model, points: Array, doubts: ArrayLike = 0) -> tuple[Prediction, Array]:
    """Flat results, and the expected absolute residual of a new row.

    `doubts` has `EXTRAPOLATED` for a point with a new category, and `LOW_PRECISION` for one that
    was rounded before it was centred.
    """
    return map_tiles(
        lambda tile: _predict(model, *tile),
        (points, jnp.broadcast_to(doubts, len(points))),
        _AT_ONCE,
    )


def _predict(model: Model, points: Array, doubts: Array) -> tuple[Prediction, Array]:
    ends, geometry, method = model.ends, model.geometry, model.method
    queries = ends.ask(points)
    inside = queries.points
    if isinstance(method, Adaptive) and ends.metric.monotone:
        # Beyond the data it holds the value at their edge, where polynomials would run away.
        inside = jnp.where(
            inside < ends.X[0], ends.X[0], jnp.where(inside > ends.X[1], ends.X[1], inside)
        )
    with_ridge = isinstance(method, Adaptive) and method.shape is not None
    asked = geometry.ask(*mapped(model.gaps, model.frame, inside), None, with_ridge)
    guess = (
        method.guess(geometry, asked)
        if isinstance(method, Adaptive)
        else method.guess(asked.points, None)
    )

    mean = model.y_centre + model.y_scale * guess.mean + ends.level
    if model.calibration is not None:
        mean = error_bars.calibrated(mean, *model.calibration)
    stderr = model.y_scale * model.errors.stderr(geometry.sites, asked, guess)
    size = model.y_scale * model.errors.size(asked, guess)
    neighbors = ratio(1, guess.variance)
    queries = Queries(queries.points, queries.valid & (asked.sites.indices[:, 0] != -2))
    mean, stderr, size, h, neighbors = queries.checked(
        ends, (mean, stderr, size, guess.bandwidth, neighbors)
    )

    gap = geometry.all_distances(
        mapped(model.gaps, model.frame, queries.points)[0], asked.sites.indices[:, :1]
    )[:, 0]
    coarse = _coarseness(model, inside, doubts & Status.LOW_PRECISION.value) > 0.01 * h
    finite = finite_rows(mean)
    status = guess.status | flags(
        EXTRAPOLATED=gap > model.reach, LOW_PRECISION=coarse & (h > 0) | (model.y_coarseness > 0.01)
    )
    status = jnp.where(
        finite, status | doubts & Status.EXTRAPOLATED.value, flags(NON_FINITE=~finite)
    )
    return Prediction(ends.outputs(mean), ends.outputs(stderr), h, neighbors, status), ends.outputs(
        size
    )


def _coarseness(model: Model, points: Array, rounded: Array) -> Array:
    origin = model.ends.origin[0]
    if model.schema is not None:
        origin = origin + model.schema.origins()
    points = points + jnp.where(along(rounded > 0, points), origin, 0)
    metric = model.ends.metric if model.frame is None else model.frame.metric()
    return _precision.spacing(dataclasses.replace(model.ends, metric=metric), points)[0]
