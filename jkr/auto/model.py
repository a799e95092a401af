"""A fitted model: the arrays that the stages read, and the names that they never see."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jkr._boundary.tables import Schema
from jkr._core.compiling import pytree, static
from jkr._engine.data import Data
from jkr.auto.adaptive import Adaptive
from jkr.auto.baselines import Baseline
from jkr.auto.metric_learning import LinearMap
from jkr.auto.neighborhoods import Index
from jkr.auto.prepare import Scaling, Target
from jkr.auto.uncertainty import Uncertainty
from jkr.metrics import Metric


class Prediction(NamedTuple):
    """A prediction, and how it was made.

    Attributes:
        mean: `(*batch, *output)`; for a classifier, `(*batch, classes)` probabilities.
        stderr: of `mean`, from the local noise and the doubt about the local bandwidth.
        bandwidth: `batch`, in `model.metric`: the user's units if X has one column or the metric
            was given. For "adaptive" it is the geometric mean over the experts.
        effective_neighbors: `batch`, the number of rows whose plain mean would be as noisy.
        status: `batch`, bits of `jkr.Status`.
    """

    mean: Array
    stderr: Array
    bandwidth: Array
    effective_neighbors: Array
    status: Array


class Options(NamedTuple):
    method: str
    classes: bool  # y is one-hot
    robust: bool
    given_metric: bool  # it is to be used as it is


class Fitted(NamedTuple):
    """What the stages of `fit` found, on the columns that vary."""

    metric: Metric
    importance: Float[Array, " d"] | None
    ends: Data  # two rows: the least and the greatest of each column, with the data's origin
    scaling: Scaling | None
    linear_map: LinearMap | None
    target: Target
    site_index: Index
    method: Adaptive | Baseline
    uncertainty: Uncertainty
    calibration: Float[Array, " 2"] | None  # of class probabilities
    reach: Float[Array, ""]  # a query farther than this from every site is extrapolated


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
        metric: the metric in use, as any `metric=` takes it, on the numeric columns of X.
        classes: a classifier's labels, in the order of its probabilities.

    Nothing else is public.
    """

    metric: Metric
    fitted: Fitted
    rows: Data  # with `seed`, all that it takes to fit again
    seed: Array
    description: Description = static()

    @property
    def classes(self) -> np.ndarray | None:
        labels = self.description.labels
        return None if labels is None else np.array(labels[0], labels[1])
