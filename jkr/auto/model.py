"""A fitted model: the arrays that the stages read, and the names that they never see."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jkr._boundary.tables import Schema
from jkr._core.compiling import pytree, static
from jkr._core.numerics import namespace
from jkr._engine.data import Data
from jkr._engine.stages import to_numpy
from jkr.auto.adaptive import Adaptive
from jkr.auto.aggregation import Answer
from jkr.auto.baselines import Baseline
from jkr.auto.level_effects import LevelEffects
from jkr.auto.metric_learning import LinearMap
from jkr.auto.neighborhoods import Index
from jkr.auto.prepare import HeldOut, Scaling, Target
from jkr.auto.uncertainty import Uncertainty
from jkr.metrics import Metric


class Prediction(NamedTuple):
    """A prediction, and how it was made.

    Attributes:
        mean: `(*batch, *output)`; for a classifier, `(*batch, classes)` probabilities.
        stderr: of `mean`, from the local noise and the doubt about the local bandwidth.
        bandwidth: `batch`, in `model.metric`: the user's units if X has one column or the metric
            was given. For "adaptive" it is the geometric mean over the experts and the outputs.
        effective_neighbors: `batch`, the number of rows whose plain mean would be as noisy.
        status: `batch`, bits of `jkr.Status`.
    """

    mean: Array
    stderr: Array
    bandwidth: Array
    effective_neighbors: Array
    status: Array


class Slope(NamedTuple):
    """The gradient of the regression function.

    Attributes:
        mean: `(*batch, *point, *output)`, per unit of each column: per second for times, and per km
            east and north under `haversine`.
        stderr: of `mean`.
        status: `batch`, bits of `jkr.Status`.
    """

    mean: Array
    stderr: Array
    status: Array


class Options(NamedTuple):
    method: str
    classes: bool  # y is one-hot
    robust: bool
    given_metric: bool  # it is to be used as it is


class Settings(NamedTuple):
    """The options that are numbers, and so compile nothing anew."""

    seed: Any
    min_bandwidth: Any


class Fitted(NamedTuple):
    """What the stages of `fit` found for one block of outputs, on the columns that vary."""

    metric: Metric
    importance: Float[Array, " d"] | None  # by owner
    owners: Int[Array, " d"]  # as in `Layout`
    ends: Data  # two rows: the least and the greatest of each column, with the data's origin
    scaling: Scaling | None
    linear_map: LinearMap | None
    target: Target
    site_index: Index
    method: Adaptive | Baseline
    level_effects: LevelEffects | None
    uncertainty: Uncertainty
    calibration: Float[Array, " 2"] | None  # of class probabilities
    reach: Float[Array, ""]  # a query farther than this from every site is extrapolated
    held_out: HeldOut  # how to do without each of the shuffled rows
    held_out_answer: Answer  # at the validation rows
    places: Int[Array, " n"]  # each row's among the shuffled ones; −1 if it was not fitted


class Description(NamedTuple):
    """What the host knows of a model."""

    options: Options
    schema: Schema
    output: tuple[int, ...]  # the shape of a row of y
    labels: tuple[tuple[Any, ...], str] | None  # the classes, and their dtype


@pytree
class Model:
    """What `jkr.fit` returns: a pytree, which `jkr.save` and pickle can store.

    Attributes:
        metric: the metric in use, as any `metric=` takes it, on the columns of `jkr.encode`.
        columns: the names of the columns of X, or None if it had none.
        classes: a classifier's labels, in the order of its probabilities.
        noise_correlation: `output`, between the noise of one row and of the next along a single
            column, as `fit` found it and allowed for it. It is 0 if `fit` found none.

    Nothing else is public.
    """

    metric: Metric
    fitted: tuple[Fitted, ...]
    stand_ins: Float[Array, " d"] | None  # for the gaps in a query, if it may have any
    rows: Data  # with `settings`, all that it takes to fit again
    settings: Settings
    description: Description = static()

    @property
    def columns(self) -> tuple[Any, ...] | None:
        return self.description.schema.names

    @property
    def classes(self) -> np.ndarray | None:
        labels = self.description.labels
        return None if labels is None else np.array(labels[0], labels[1])

    @property
    def noise_correlation(self) -> Array:
        found = to_numpy([each.uncertainty.correlation for each in self.fitted])
        size, output = self.fitted[0].target.sd.shape[-1], self.description.output
        each = namespace(*found).stack(found, -1).repeat(size, -1)[..., : math.prod(output)]
        return jax.device_put(each.reshape(each.shape[:-1] + output))
