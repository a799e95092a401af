"""What a model relies on: each column's share of 1."""

from jaxtyping import Float

from jkr._core.numerics import Array, safe_divide, safe_sqrt
from jkr._core.wild import column_moments
from jkr._engine.data import Data
from jkr._engine.segments import segment_sum
from jkr.auto.adaptive import Adaptive
from jkr.auto.baselines import Baseline
from jkr.auto.embedding import Layout
from jkr.auto.experts import global_gp
from jkr.auto.prepare import Sites
from jkr.metrics import Embedded, Linear, Metric

_SAMPLE = 256  # of the sites


def shares(
    data: Data, metric: Metric, layout: Layout, method: Adaptive | Baseline, standard: Sites
) -> Float[Array, " d"] | None:
    """By owner. The global GP has its own say, as far as it does the work; the metric the rest."""
    if not isinstance(metric, Embedded):
        return None
    in_metric = _as_shares(_in_metric(data, metric, layout))
    gp = method.experts.global_gp if isinstance(method, Adaptive) else None
    if not isinstance(method, Adaptive) or gp is None or gp.embedding.metric is not None:
        return in_metric
    in_gp = global_gp.sensitivities(gp, standard.points[:_SAMPLE], standard.weights[:_SAMPLE])
    weight = method.aggregation.usage[global_gp.PLACE]
    return _as_shares(weight * _as_shares(in_gp) + (1 - weight) * in_metric)


def _in_metric(data: Data, metric: Embedded, layout: Layout) -> Float[Array, " d"]:
    """How far one standard deviation of each column moves a point. Indicators add in squares."""
    sd = column_moments(data.X, data.weights)[1]
    moves = metric.A * sd if isinstance(metric, Linear) else metric.embed(sd)[None]
    squares = (safe_divide(moves, abs(moves).max()) ** 2).sum(0)
    return safe_sqrt(segment_sum(squares, layout.owners, len(sd)))


def _as_shares(values: Array) -> Array:
    return safe_divide(values, values.sum())
