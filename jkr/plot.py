"""Pictures of a fit. They need the extra "plot". Each takes `ax=`, and returns it."""

from collections.abc import Sequence
from datetime import UTC
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator, NullFormatter
from mpl_toolkits.axes_grid1 import make_axes_locatable

from jkr import lepski
from jkr._boundary.columns import by_name, split
from jkr._core.arrays import column_names
from jkr.auto.model import Model
from jkr.auto.prediction import feature_importance, predict, predict_interval, predict_quantiles
from jkr.smoothing import kernel_path
from jkr.status import Status

__all__ = ["bandwidth_map", "curve", "importance", "intervals"]

# Okabe and Ito's palette, which the colour-blind can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_BLUE, _VERMILION, _GREY = *_COLOURS[:2], "0.55"
_VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}  # users' text is no formula


def curve(
    model: Model,
    X: Any,
    y: Any,
    *,
    level: float = 0.9,
    centiles: Sequence[float] = (),
    ax: Axes | None = None,
) -> Axes:
    """The data of one column, the fit, its prediction interval, and the bandwidth beneath.

    Args:
        model: from `jkr.fit`; or from `jkr.fit_classifier`, to draw each class's probability.
        X: `(n,)` numbers or dates. A Series or a table gives the axis its name.
        y: `(n,)`, or `(n, k)` for a line each.
        level: of the interval.
        centiles: levels between 0 and 1, whose quantiles are drawn instead of the interval.
        ax: where to draw. It gives up its lower part to the bandwidth.
    """
    (x,), (name,) = _columns(model, X, 1)
    grid, classes = _spanning(x, 500), model.classes
    queries = _as_queries(model, [grid])
    found, values = predict(model, queries), np.asarray(y).reshape(len(x), -1)
    means = np.reshape(found.mean, (len(grid), -1)).T
    has_band = classes is None and not len(centiles)
    if has_band:
        bands = np.reshape(predict_interval(model, queries, level=level), (2, len(grid), -1))
    if len(centiles):
        quantiles = np.reshape(
            predict_quantiles(model, queries, np.asarray(centiles)), (len(grid), len(centiles), -1)
        )
    names = _names(y, "y", len(means)) if classes is None else classes

    ax = _axes(ax)
    keys: list[Any] = []
    for i, (mean, label) in enumerate(zip(means, names)):
        colour, alone = _COLOURS[i % len(_COLOURS)], len(means) == 1
        dots = values[:, i] if classes is None else np.where(values[:, 0] == label, 1, np.nan)
        shade, key = (_GREY, "data") if alone else (colour, None)
        points = ax.plot(x, dots, ".", markersize=3, color=shade, alpha=0.6, label=key)
        line = ax.plot(grid, mean, color=colour, zorder=3, label="fit" if alone else str(label))
        keys += points + line if alone else line
        if len(centiles):
            _draw_centiles(ax, grid, quantiles[..., i], centiles, colour)
        if has_band:
            band = f"{100 * level:g}% prediction interval" if i == 0 else None
            area = ax.fill_between(
                grid, *bands[..., i], color=colour, alpha=0.2, linewidth=0, label=band
            )
            keys += [area] if band else []
    ax.set_ylabel(
        "probability" if classes is not None else names[0] if len(names) == 1 else "y", **_VERBATIM
    )
    ax.tick_params(labelbottom=False)
    # Labels are set last, since a legend would skip one that begins with an underscore.
    legend = ax.legend(keys, [" "] * len(keys), fontsize="small")
    for text, artist in zip(legend.get_texts(), keys):
        text.set(text=artist.get_label(), **_VERBATIM)
    below = make_axes_locatable(ax).append_axes("bottom", "40%", pad=0.12, sharex=ax)
    below.plot(grid, found.bandwidth, color=_VERMILION)
    below.set_xlabel(name, **_VERBATIM)
    below.set(ylabel="bandwidth" + ", s" * (x.dtype.kind in "Mm"), yscale="log")
    _plain_ticks(below.yaxis)
    return ax


def bandwidth_map(model: Model, X: Any, *, resolution: int = 80, ax: Axes | None = None) -> Axes:
    """The bandwidth over the range of two columns. Places far from any row stay blank.

    Args:
        model: fitted on two columns.
        X: `(n, 2)` rows, which set the range. Up to 1,000 are drawn as dots.
        resolution: the cells along each side.
        ax: where to draw.
    """
    columns, names = _columns(model, X, 2)
    across, up = np.meshgrid(*(_spanning(each, resolution) for each in columns))
    found = predict(model, _as_queries(model, [across.ravel(), up.ravel()]))
    blank = (np.asarray(found.status) & Status.EXTRAPOLATED.value) != 0
    shown = np.ma.masked_where(blank, found.bandwidth).reshape(across.shape)

    ax = _axes(ax)
    image = ax.pcolormesh(across, up, shown, norm="log", cmap="viridis", rasterized=True)
    step = -(-len(columns[0]) // 1000)
    ax.plot(*(each[::step] for each in columns), ".", markersize=1.5, color="black", alpha=0.4)
    bar = ax.figure.colorbar(image, ax=ax, label="bandwidth, in the model's metric")
    _plain_ticks(bar.ax.yaxis)
    ax.set_xlabel(names[0], **_VERBATIM)
    ax.set_ylabel(names[1], **_VERBATIM)
    return ax


def intervals(
    X: ArrayLike, y: ArrayLike, query: ArrayLike, rule: lepski.Rule, *, ax: Axes | None = None
) -> Axes:
    """Kpotufe and Garg's Figure 2 at one query: each admissible Dₕ, what they share so far, and ĥ.

    Args:
        X: `(n, *point)`.
        y: `(n,)`.
        query: one point.
        rule: from `jkr.rules`.
        ax: where to draw.
    """
    chosen = lepski.select_bandwidth(X, y, query, rule)
    if chosen.mean.size != 1:
        raise ValueError(f"intervals draws one query and one output; got {chosen.mean.shape}")
    options: dict[str, Any] = {"kernel": rule.kernel, "metric": rule.metric, "degree": rule.degree}
    path = kernel_path(X, y, query, rule.bandwidths, weights=rule.weights, **options)
    admissible = np.ravel(lepski.admissible_bandwidths(X, query, rule))
    h, means, variances = (
        np.ravel(each)[admissible]
        for each in (rule.bandwidths, path, lepski.sigma_hat(X, query, rule))
    )
    half = np.ravel(rule.half_width(variances))
    low, high = np.maximum.accumulate(means - half), np.minimum.accumulate(means + half)

    ax = _axes(ax)
    ax.errorbar(
        h, means, half, fmt=".", color=_BLUE, linewidth=1, capsize=2, label="$f_h(x)$ and $D_h$"
    )
    ax.fill_between(
        h,
        low,
        high,
        where=low <= high,
        color="#E69F00",
        alpha=0.5,
        label="their intersection so far",
    )
    ax.axvline(chosen.bandwidth.item(), color="black", linestyle="--", linewidth=1)
    label = r"$\hat h$" + ("" if len(h) else ": no bandwidth is admissible")
    ax.plot(chosen.bandwidth, chosen.mean, "D", color="black", zorder=3, label=label)
    ax.set(xlabel="bandwidth h", ylabel="estimate at the query", xscale="log")
    ax.legend(fontsize="small")
    return ax


def importance(
    model: Model, *, names: Sequence[str] | None = None, most: int = 20, ax: Axes | None = None
) -> Axes:
    """`jkr.feature_importance` as bars, the largest on top.

    Args:
        model: from `jkr.fit` or `jkr.fit_classifier`.
        names: of the columns. By default those of the table that it was fitted on, or numbers.
        most: how many columns to show.
        ax: where to draw.
    """
    shares = np.asarray(feature_importance(model))
    if names is None:
        names = model.columns or _names(None, "column", len(shares))
    if len(names) != len(shares):
        raise ValueError(f"names must name the {len(shares)} columns; got {len(names)}")
    shown = np.argsort(-shares, kind="stable")[:most][::-1]

    ax = _axes(ax)
    ax.barh(range(len(shown)), shares[shown], color=_BLUE)
    ax.set_yticks(range(len(shown)), [str(list(names)[i]) for i in shown], **_VERBATIM)
    ax.set(xlabel="importance", ylabel="column")
    return ax


def _draw_centiles(
    ax: Axes, grid: np.ndarray, quantiles: np.ndarray, levels: Sequence[float], colour: str
) -> None:
    """Each is named at its right end, as on a growth chart."""
    for line, level in zip(quantiles.T, levels):
        ax.plot(grid, line, color=colour, linewidth=0.8, linestyle="--")
        place: dict[str, Any] = {"xytext": (3, 0), "textcoords": "offset points", "va": "center"}
        ax.annotate(f"{100 * level:g}", (grid[-1], line[-1]), fontsize="x-small", **place)


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="tight")[1] if ax is None else ax


def _plain_ticks(axis: Axis) -> None:
    """A bandwidth often spans under a decade, where a log axis would crowd or lack labels."""
    low, high = axis.get_view_interval()
    steps = (1,) if high > 100 * low else (1, 3) if high > 10 * low else (1, 2, 5)
    axis.set_major_locator(LogLocator(subs=steps))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def _as_queries(model: Model, columns: list[np.ndarray]) -> np.ndarray:
    """Axes show times in UTC, with no zone. A model that was fitted with one needs it back."""
    queries = np.empty((len(columns[0]), len(columns)), object)
    described = model.description.schema.columns or ()
    for i, values in enumerate(columns):
        zoned = i < len(described) and described[i].kind == "time with a zone"
        queries[:, i] = [v.replace(tzinfo=UTC) if zoned else v for v in values.tolist()]
    return queries


def _columns(model: Model, X: Any, count: int) -> tuple[list[np.ndarray], list[str]]:
    X = by_name(X, model.description.schema.names)
    columns = [each.array for each in split(X, always=True) or []]
    if len(columns) != count or any(each.dtype.kind not in "biufMm" for each in columns):
        found = [each.dtype.name for each in columns]
        raise ValueError(f"X must have {count} column(s) of numbers or datetime64; got {found}")
    kinds = ({"M": "M8[us]", "m": "m8[us]"}.get(each.dtype.kind, float) for each in columns)
    return list(map(np.ndarray.astype, columns, kinds)), _names(X, "x", count)


def _names(table: Any, stem: str, count: int) -> list[str]:
    if (names := column_names(table)) is not None:
        return [str(name) for name in names]
    return (
        [str(getattr(table, "name", None) or stem)]
        if count == 1
        else [f"{stem} {i}" for i in range(count)]
    )


def _spanning(values: np.ndarray, count: int) -> np.ndarray:
    """Evenly spaced numbers or dates."""
    low, high = np.nanmin(values), np.nanmax(values)
    return low + (high - low) * np.linspace(0, 1, count)
