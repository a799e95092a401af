"""The default method: ask every expert, and let each query weigh them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jkr._core.compiling import pytree
from jkr._core.numerics import Array, expand, namespace, safe_divide
from jkr._engine.stages import stage
from jkr.auto import aggregation, neighborhoods
from jkr.auto.aggregation import Aggregation, Answer, Window
from jkr.auto.experts import Estimates, global_gp, local_gp, local_polynomial, onto_simplex
from jkr.auto.neighborhoods import Index, Neighborhood, Queries, over_tiles
from jkr.auto.prepare import Rows, validation_rows


class Known(NamedTuple):
    """What the earlier stages and the user have settled."""

    local_gp: local_gp.Hyperparameters | None
    global_gp: global_gp.GlobalGP | None
    class_shares: Float[Array, " k"] | None
    correlation: Float[Array, ""]  # of the noise
    min_bandwidth: Float[Array, ""]
    flattery: aggregation.Flattery | None  # None if the global GP is an expert like the others


class Experts(NamedTuple):
    """What the experts hold. `_ask` sets their order."""

    local_gp: local_gp.Hyperparameters | None
    global_gp: global_gp.GlobalGP | None
    cell_sums: Array | None
    class_shares: Float[Array, " k"] | None  # about which one-hot y is centred
    min_bandwidth: Float[Array, ""]
    extent: Float[Array, ""]  # the bandwidth that stands for the overall mean
    total_weight: Float[Array, ""]  # of the sites
    row_weight: Float[Array, ""]  # of an average row, on their scale


@pytree
class Adaptive:
    experts: Experts
    aggregation: Aggregation

    def answer(self, index: Index, queries: Queries) -> Answer:
        return _combine(self.aggregation, *_ask((index, self.experts), queries))

    @property
    def neighbors(self) -> int:
        return neighbors_for(self.experts.local_gp)


def neighbors_for(hyperparameters: local_gp.Hyperparameters | None) -> int:
    return neighborhoods.NEIGHBORS if hyperparameters is None else local_gp.NEIGHBORS


def fit(index: Index, rows: Rows, queries: Queries, known: Known) -> tuple[Adaptive, Answer]:
    """The method, and its answer at the held-out `queries`."""
    xp, sites = namespace(queries.points), index.sites
    hyperparameters, gp, class_shares, correlation, min_bandwidth, flattery = known
    everywhere = xp.arange(len(sites.y))[None]
    extent = neighborhoods.distances_at(index, sites.points[:1], everywhere).max()
    experts = Experts(
        local_gp=hyperparameters,
        global_gp=gp,
        cell_sums=neighborhoods.cell_sums(index, rows, queries.nearest),
        class_shares=class_shares,
        min_bandwidth=min_bandwidth,
        extent=xp.maximum(extent, min_bandwidth),
        total_weight=sites.weights.sum(),
        row_weight=sites.weights.sum() / rows.precision.sum(),
    )
    estimates, around = over_tiles(_ask, (index, experts), queries, "judging the experts")

    homes, starts = queries.held_out.site[:, None], _table_starts(index)
    levels = _window_levels(index)
    if queries.nearest.cells is not None:
        homes = xp.hstack([homes, queries.nearest.cells[:, levels, 0].clip(0)])
    scales = xp.append(True, index.needed[: len(levels)])
    weighing, answer = aggregation.fit(
        estimates,
        around,
        homes + starts[:-1],
        rows,
        _allowed(index, estimates.mean.shape[1]),
        scales,
        class_shares,
        correlation,
        flattery,
        table_size=int(starts[-1]),
    )
    return Adaptive(experts, weighing), answer


def _ask(shared: tuple[Index, Experts], queries: Queries) -> tuple[Estimates, Window]:
    """Every expert's estimate, and the windows that judge them. Held-out rows are queries too."""
    index, experts = shared
    sites, narrow, cells, smooth, around = _gather(index, experts, queries)
    parts = [
        None if cells is None else local_polynomial.on_cells(cells),
        local_polynomial.on_sites(narrow),
        None if experts.local_gp is None else local_gp.predict(experts.local_gp, sites),
        *smooth,
    ]
    return _join(parts, experts.class_shares, experts.row_weight, experts.min_bandwidth), around


@stage
def _gather(
    index: Index, experts: Experts, queries: Queries
) -> tuple[Neighborhood, Neighborhood, Neighborhood | None, list[Estimates], Window]:
    """All that reads the rows: the neighbourhoods, the global experts, and the windows."""
    xp, (points, global_mean, held_out, nearest, _) = namespace(queries.points), queries
    sites = neighborhoods.of_sites(index, points, nearest.sites, held_out)
    narrow, cells = neighborhoods.on_principal_axes(index, sites), None
    indices, distances = nearest.validated[:, None], nearest.distances[:, None]
    if nearest.cells is not None and experts.cell_sums is not None:
        cells = neighborhoods.of_cells(
            index, experts.cell_sums, points, nearest.cells, held_out.fold
        )
        levels = _window_levels(index)
        indices = xp.hstack([indices, cells.indices[:, levels]])
        distances = xp.hstack([distances, cells.distances[:, levels]])
    around = aggregation.window(indices, distances)
    around = around._replace(indices=around.indices + _table_starts(index)[:-1, None])

    # The mean of y is 0 until a row is held out.
    share = safe_divide(held_out.weight, experts.total_weight - held_out.weight)[:, None]
    ones = xp.ones_like(share)
    smooth = [
        Estimates(
            (-held_out.y * share)[:, None], ones / experts.total_weight, ones * experts.extent
        )
    ]
    if experts.global_gp is not None:
        close = aggregation.window(nearest.validated[:, None], nearest.distances[:, None], 12)
        variance = safe_divide(
            close.total(experts.global_gp.variances[:, None])[:, 0], close.taper.sum(2)
        )
        smooth.insert(0, global_gp.estimates(global_mean, variance, narrow))
    return sites, narrow, cells, smooth, around


@stage
def _join(
    parts: list[Estimates | None],
    class_shares: Array | None,
    row_weight: Array,
    min_bandwidth: Array,
) -> Estimates:
    """Where an expert failed or is too narrow, the last one stands in for it: the mean of y."""
    xp, found = namespace(row_weight), [each for each in parts if each is not None]
    joined = Estimates(*(xp.concatenate(fields, 1) for fields in zip(*found)))
    sound = xp.isfinite(joined.mean.sum(2) + joined.variance + joined.bandwidth)
    sound &= joined.bandwidth >= min_bandwidth
    mean, variance, bandwidth = (
        xp.where(expand(sound, each), each, each[:, -1:]) for each in joined
    )
    if class_shares is not None:
        mean = onto_simplex(mean + class_shares) - class_shares
    # A GP shrinks towards the mean of y, and so takes on that mean's noise.
    return Estimates(mean, xp.maximum(variance, variance[:, -1:]) * row_weight, bandwidth)


@stage
def _combine(weighing: Aggregation, estimates: Estimates, around: Window) -> Answer:
    return weighing.combine(estimates, weighing.local.weights(around.total(weighing.local.losses)))


def _allowed(index: Index, count: int) -> Array:
    """The experts on cells come first. Padding can add levels that the rows do not need."""
    axes = 0 if index.axes is None else index.axes.shape[1]
    on_cells = index.needed.repeat(local_polynomial.experts_on_a_level(axes))
    return namespace(on_cells).pad(on_cells, (0, count - len(on_cells)), constant_values=True)


def _window_levels(index: Index) -> Array:
    """The finest levels whose cells hold several validation rows each, and so gather losses."""
    first = (index.anchors > validation_rows(index.sites.y) // 4).sum(dtype=np.int32)
    return first + np.arange(min(len(index.capacities), aggregation.SCALES - 1), dtype=np.int32)


def _table_starts(index: Index) -> np.ndarray:
    """Where each scale begins in the table of losses, and where the table ends."""
    most = validation_rows(index.sites.y)
    cells = [min(size, most // 4) for size in index.capacities[: aggregation.SCALES - 1]]
    return np.cumsum([0, min(len(index.sites.y), most), *cells], dtype=np.int32)
