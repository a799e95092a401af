"""The stages of `predict` and its companions, in order, for one block of outputs."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jkr._boundary import precision
from jkr._core import devices
from jkr._core.numerics import (
    Array,
    expand,
    finite_rows,
    namespace,
    nan_unless,
    safe_divide,
    safe_sqrt,
    take,
)
from jkr._engine.distances import distances_to
from jkr._engine.stages import stage
from jkr._engine.tiles import over_queries, where_needed
from jkr.auto import adaptive, edges, neighborhoods, prepare, slopes, uncertainty
from jkr.auto.aggregation import Answer
from jkr.auto.experts import global_gp
from jkr.auto.metric_learning import mapped
from jkr.auto.model import Fitted, Prediction, Slope
from jkr.auto.neighborhoods import Queries
from jkr.status import flags

_REPLICATES = 2.5  # with more rows at a site, held-out rows say nothing of the space beside it


class Asked(NamedTuple):
    """Flat queries, about the origin of X."""

    points: Array
    unseen: Bool[Array, " m"]  # whether one holds a level, or a gap, that X lacked
    rounded_at: Float[Array, "m d"]  # the origin, if it was rounded before that was taken off; or 0
    codes: Int[Array, "m c"] | None = None  # as `Data.codes`
    rows: Int[Array, " m"] | None = None  # the shuffled row that each must do without, or −1


class Forecast(NamedTuple):
    """A prediction in standard y, or of probabilities; and what is known of a new row."""

    prediction: Prediction
    noise: uncertainty.Noise
    local_ranks: Float[Array, "m k G"] | None


def predict(fitted: Fitted, asked: Asked) -> Prediction:
    return _in_users_units(fitted, forecast(fitted, asked).prediction)


def quantiles(fitted: Fitted, asked: Asked, levels: Array, weights: Array | None) -> Array:
    """`(m, L, k)`. The new rows' `weights` are on the scale where those of the rows average 1."""
    found = forecast(fitted, asked, with_ranks=True)
    xp, target, bars = namespace(found.noise.scale), fitted.target, fitted.uncertainty
    assert bars.distribution is not None
    z = bars.distribution.quantiles(found.local_ranks, levels, weighted=weights is not None)
    scale = found.noise.scale if weights is None else bars.scale_at(found.noise, weights)
    offsets = target.sd * scale[:, None] * xp.where(xp.isinf(z), 0, z)
    values = target.in_users_units(found.prediction.mean)[:, None] + offsets
    values = values + xp.where(xp.isinf(z), z, 0)
    return xp.where(target.coarseness <= 1, target.within_bounds(values), np.nan)


def slope(fitted: Fitted, asked: Asked) -> Slope:
    """`(m, d, k)`, in the user's units."""
    d = asked.points.shape[1]
    tile = max(1, 2**20 // (d * d * sum(design.size for design in slopes.designs(d))))
    return over_queries(_slope, fitted, asked, tile=tile, traced_tile=tile, numpy_below=np.inf)


def _slope(fitted: Fitted, asked: Asked) -> Slope:
    centre, xp = _inside(fitted, asked).prediction, namespace(asked.points)
    points, h = fitted.ends.ask(asked.points).points, xp.nan_to_num(centre.bandwidth)
    d, geometry = points.shape[1], (fitted.metric, fitted.ends.X, points, h)
    stencils = [slopes.stencil(design, *geometry) for design in slopes.designs(d)]
    nodes = xp.stack([each.points for each in stencils])
    found = _inside(fitted, plain(nodes.reshape(-1, d))).prediction
    means, stderrs = (each.reshape(*nodes.shape[:-1], -1) for each in found[:2])
    slope, stderr = slopes.widest_that_agrees(
        list(map(slopes.Stencil.slope, stencils, means)),
        list(map(slopes.Stencil.stderr, stencils, stderrs)),
    )
    if _has_edges(fitted):
        stderr = stderr * (1 + _bandwidths_out(fitted, points, h))[:, None, None]
    results = fitted.target.sd * slope, fitted.target.sd * stderr
    return Slope(*nan_unless(finite_rows(centre.mean), results), centre.status)


def plain(points: Array) -> Asked:
    xp = namespace(points)
    return Asked(points, xp.zeros(len(points), bool), xp.zeros_like(points))


def forecast(fitted: Fitted, asked: Asked, with_ranks: bool = False) -> Forecast:
    if not _has_edges(fitted) or fitted.calibration is not None:
        return _inside(fitted, asked, with_ranks)
    return devices.split(functools.partial(_with_edges, fitted, with_ranks=with_ranks), asked)


def _has_edges(fitted: Fitted) -> bool:
    return isinstance(fitted.method, adaptive.Adaptive) and fitted.ends.metric.monotone


def _with_edges(fitted: Fitted, asked: Asked, with_ranks: bool) -> Forecast:
    """A query past an edge asks for the fit there, and at a few probes farther in."""
    xp, m, sites = namespace(asked.points), len(asked.points), fitted.site_index.sites
    points = fitted.ends.ask(asked.points).points
    importance = 1.0 if fitted.importance is None else take(fitted.importance, fitted.owners)
    path = edges.excursion(fitted.ends.X, points, (sites.weights > 0).sum(), importance)
    no_rows = None if asked.rows is None else xp.full_like(asked.rows, -1)
    probes = [asked._replace(points=each, rows=no_rows) for each in path.probes()]
    outside = path.distance > 0
    found = where_needed(
        lambda some: _inside(fitted, some, with_ranks),
        jax.tree.map(lambda *fields: xp.concatenate(fields), asked, *probes),
        xp.concatenate([xp.ones(m, bool), *[outside] * len(probes)]),
        traced_tile=m + m // 16,  # which mostly holds the probes too
    )
    means = found.prediction.mean.reshape(1 + len(probes), m, -1)
    at_edge, noise, local_ranks = jax.tree.map(lambda field: field[:m], found)
    out = _bandwidths_out(fitted, points, at_edge.bandwidth)
    mean, stderr = edges.continued(path, means, at_edge.stderr, out)
    added = 2 / np.pi * (stderr**2 - at_edge.stderr**2)  # as a squared expected absolute value
    mean, stderr, scale = (
        xp.where(outside[:, None], beyond, within)
        for beyond, within in (
            (mean, at_edge.mean),
            (stderr, at_edge.stderr),
            (safe_sqrt(noise.scale**2 + added), noise.scale),
        )
    )
    # The metric may make little of a column that the global GP's trend runs along.
    is_far = (path.felt > 0.5) & finite_rows(mean)
    status = at_edge.status | flags(EXTRAPOLATED=is_far)
    prediction = at_edge._replace(mean=mean, stderr=stderr, status=status)
    return Forecast(prediction, noise._replace(scale=scale), local_ranks)


def _bandwidths_out(fitted: Fitted, points: Array, h: Array) -> Array:
    edge = edges.clipped(fitted.ends.X, points)
    distances = distances_to(fitted.metric, points, edge[:, None])[:, 0]
    return namespace(h).nan_to_num(safe_divide(distances, h)).clip(0, 1e6)


def _inside(fitted: Fitted, asked: Asked, with_ranks: bool = False) -> Forecast:
    # Enough queries to repay building a tree, and few enough to list their neighbours.
    tile = 2**23 // max(asked.points[0].size, 2**7)
    sizes: dict[str, Any] = {"tile": tile, "traced_tile": tile // 4, "numpy_below": np.inf}
    return over_queries(functools.partial(_batch, with_ranks=with_ranks), fitted, asked, **sizes)


def _batch(fitted: Fitted, asked: Asked, with_ranks: bool) -> Forecast:
    # 1. Move the queries as the rows were moved.
    standard = prepare.scaled(fitted.scaling, _within_the_ends(fitted, asked.points))
    points = mapped(fitted.linear_map, standard)

    # 2. Find their neighbours.
    held_out = prepare.nothing_held_out(len(points), fitted.site_index.sites.y)
    if asked.rows is not None:
        held_out = _where_listed(asked.rows, fitted.held_out, held_out)
    left_out = None if asked.rows is None else held_out
    nearest = neighborhoods.find(fitted.site_index, points, left_out, fitted.method.neighbors)
    gp = fitted.method.experts.global_gp if isinstance(fitted.method, adaptive.Adaptive) else None
    global_mean = None if gp is None else global_gp.mean(gp, standard, held_out.fold)
    queries = Queries(points, global_mean, held_out, nearest, asked.rows)

    # 3. Ask the experts, and weigh them. 4. Add error bars and flags.
    def on_tile(shared: tuple[Any, Fitted], tile: tuple[Asked, Queries]) -> Forecast:
        (index, fitted), (asked, queries) = shared, tile
        answer = fitted.method.answer(index, queries)
        return _finish(fitted, asked, queries, answer, with_ranks=with_ranks)

    return neighborhoods.over_tiles(on_tile, (fitted.site_index, fitted), (asked, queries))


def _where_listed(rows: Array, table: Any, otherwise: Any) -> Any:
    def pick(listed: Array, other: Array) -> Array:
        is_listed = expand((rows >= 0) & (rows < len(listed)), other)
        found = take(listed, rows.clip(0, len(listed) - 1))
        return namespace(found, other).where(is_listed, found, other)

    return jax.tree.map(pick, table, otherwise)


@stage
def _finish(
    fitted: Fitted, asked: Asked, queries: Queries, answer: Answer, *, with_ranks: bool
) -> Forecast:
    xp, target, nearest = namespace(answer.mean), fitted.target, queries.nearest
    if fitted.level_effects is not None and asked.codes is not None:
        shifts = fitted.level_effects.at(asked.codes)
        if asked.rows is not None:
            shifts = _where_listed(asked.rows, fitted.level_effects.held_out, shifts)
        answer = shifts.added_to(answer)
    if asked.rows is not None:  # a validation row's own loss must not weigh the experts either
        answer = _where_listed(asked.rows, fitted.held_out_answer, answer)
    bars, mean = fitted.uncertainty, answer.mean
    if fitted.calibration is not None:
        mean = uncertainty.calibrated(target.in_users_units(mean), *fitted.calibration)
    noise = bars.noise(nearest, answer)
    stderr = bars.stderr(fitted.site_index.sites, nearest, answer, noise)
    points, valid = fitted.ends.ask(asked.points)
    if _has_edges(fitted):
        doubt = edges.doubt_beside(fitted.metric, fitted.ends.X, points, answer.bandwidth)
        # Many rows at the edge itself have judged the experts there.
        stderr = stderr * (1 + doubt / (bars.rows_at(nearest.validated[:, 0]) / 4).clip(1))[:, None]
    results = mean, stderr, answer.bandwidth, bars.effective_neighbors(answer)
    valid = valid & (nearest.sites[:, 0] != -2)
    mean, stderr, h, neighbors = nan_unless(valid, fitted.ends.checked(results))

    ends = dataclasses.replace(fitted.ends, metric=fitted.metric)
    spacing, _ = precision.spacing(ends, _within_the_ends(fitted, points) + asked.rounded_at)
    status = answer.status | flags(
        EXTRAPOLATED=_is_unsupported(fitted, points, nearest, h) | asked.unseen,
        LOW_PRECISION=((spacing > 0.01 * h) & (h > 0)) | (target.coarseness > 0.01),
    )
    status = xp.where(finite_rows(mean), status, flags(NON_FINITE=True))
    local_ranks = None
    if with_ranks and bars.distribution is not None:
        local_ranks = bars.distribution.local_ranks(nearest, answer.mean)
    return Forecast(Prediction(mean, stderr, h, neighbors, status), noise, local_ranks)


def _is_unsupported(
    fitted: Fitted, points: Array, nearest: neighborhoods.Nearest, h: Array
) -> Bool[Array, " m"]:
    """Far from every site; or between replicated sites that differ too much to be pooled."""
    xp, unclipped = namespace(h), mapped(fitted.linear_map, prepare.scaled(fitted.scaling, points))
    distances = neighborhoods.distances_at(fitted.site_index, unclipped, nearest.sites[:, :4])
    gap, second, _, fourth = xp.where(nearest.sites[:, :4] >= 0, distances, np.inf).T
    is_replicated = fitted.uncertainty.rows_at(nearest.validated[:, 0]) > _REPLICATES
    return (distances[:, 0] > fitted.reach) | (is_replicated & (gap > 0.1 * second) & (h < fourth))


def _in_users_units(fitted: Fitted, prediction: Prediction) -> Prediction:
    if fitted.calibration is not None:
        return prediction
    mean = fitted.target.within_bounds(fitted.target.in_users_units(prediction.mean))
    return prediction._replace(mean=mean, stderr=fitted.target.sd * prediction.stderr)


def _within_the_ends(fitted: Fitted, points: Array) -> Array:
    """The experts are never asked past an edge, where polynomials run away."""
    points = fitted.ends.ask(points).points
    return edges.clipped(fitted.ends.X, points) if _has_edges(fitted) else points
