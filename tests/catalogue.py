"""Every public function behind one signature, for the tests that run over them all.

To add a function, give it an `Entry` in `FUNCTIONS`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from support import sample

import jkr
from jkr import vsm


class Inputs(NamedTuple):
    X: Any
    y: Any
    queries: Any
    h: Any
    weights: Any


def inputs(seed=0):
    X, y, queries, weights = sample(seed)
    return Inputs(X, y[:, 0], queries, np.asarray(0.5 + seed / 64), weights)


class Entry(NamedTuple):
    call: Callable[[Inputs], Any]
    # For each array of the result, its power of the unit of X.
    length_powers: tuple[int, ...] = (0,)
    per_query: bool = True  # the result starts with the queries' batch axes
    per_row: bool = False  # the result's last axis runs over the rows
    differentiable: bool = True
    counts_rows: bool = False  # so a weight of 2 differs from a repeated row
    averages_y: bool = True  # if differentiable, the first array is a weighted mean of y
    ignores_order: bool = True  # of the rows


def _grid(a):
    return [a.h / 2, a.h, 2 * a.h]


def _plug_in(a):
    return jkr.rules.plug_in(a.X, a.y, knots=20, weights=a.weights)


def _rule(constructor, **options):
    def select(a):
        rule = constructor(a.X, a.y, weights=a.weights, **options)
        return jkr.select_bandwidth(a.X, a.y, a.queries, rule)

    return Entry(select, length_powers=(0, 1, 0, 0), counts_rows=True)


def _start(a):
    return vsm.init(a.X, weights=a.weights)


def _lists(a):
    return vsm.neighbors(_start(a), a.X, weights=a.weights)


def _lengths(params):
    return jnp.exp(-params.log_weights), params.log_r


def _listed_y(a):
    """The neighbours' y stands for their indices, which depend on the rows' order."""
    lists = _lists(a).T
    return jnp.where(lists >= 0, jnp.asarray(a.y, float)[lists], np.nan)


def _fit(a):
    params, losses = vsm.fit(a.X, a.y, steps=2, weights=a.weights)
    return *_lengths(params), losses


def _dropped(a):
    return ~vsm.thin(_start(a), a.X, (a.y > -1).astype(np.float32), weights=a.weights)


FUNCTIONS = {
    "kernel_estimate": Entry(
        lambda a: jkr.kernel_estimate(a.X, a.y, a.queries, a.h, weights=a.weights)
    ),
    "local_fit": Entry(
        lambda a: jkr.local_fit(a.X, a.y, a.queries, a.h, degree=1, weights=a.weights),
        length_powers=(0, -1, 0, 0, 0, 0),
        counts_rows=True,
    ),
    "kernel_path": Entry(
        lambda a: jkr.kernel_path(a.X, a.y, a.queries, _grid(a), weights=a.weights)
    ),
    "ball_mass": Entry(
        lambda a: jkr.ball_mass(a.X, a.queries, _grid(a), weights=a.weights),
        differentiable=False,
    ),
    "smoother_weights": Entry(
        lambda a: jkr.smoother_weights(a.X, a.queries, a.h, weights=a.weights),
        per_row=True,
        averages_y=False,
    ),
    "loo_estimate": Entry(
        lambda a: jkr.loo_estimate(a.X, a.y, a.h, weights=a.weights),
        per_query=False,
        per_row=True,
    ),
    "cv_bandwidth": Entry(
        lambda a: jkr.cv_bandwidth(a.X, a.y, weights=a.weights),
        length_powers=(1,),
        per_query=False,
        differentiable=False,
        counts_rows=True,
    ),
    "sigma_hat": Entry(
        lambda a: jkr.sigma_hat(a.X, a.queries, _plug_in(a)),
        differentiable=False,
        counts_rows=True,
    ),
    "admissible_bandwidths": Entry(
        lambda a: jkr.admissible_bandwidths(a.X, a.queries, _plug_in(a)), differentiable=False
    ),
    "rules.theory": _rule(jkr.rules.theory, d0=2),
    "rules.plug_in": _rule(jkr.rules.plug_in, knots=20),
    "rules.calibrated": _rule(jkr.rules.calibrated),
    "nearest_neighbors": Entry(
        lambda a: jkr.nearest_neighbors(a.X, a.queries, 4, weights=a.weights)[0],
        length_powers=(1,),
        counts_rows=True,
        averages_y=False,
    ),
    "vsm.init": Entry(
        lambda a: _lengths(_start(a)), length_powers=(1, 0), per_query=False, averages_y=False
    ),
    "vsm.neighbors": Entry(_listed_y, per_query=False, per_row=True, differentiable=False),
    "vsm.loss": Entry(
        lambda a: vsm.loss(_start(a), a.X, a.y, _lists(a), weights=a.weights),
        per_query=False,
        counts_rows=True,
        averages_y=False,
    ),
    "vsm.predict": Entry(
        lambda a: vsm.predict(_start(a), a.X, a.y, a.queries, weights=a.weights), counts_rows=True
    ),
    "vsm.fit": Entry(
        _fit, length_powers=(1, 0, 0), per_query=False, differentiable=False, counts_rows=True
    ),
    "vsm.thin": Entry(
        _dropped, per_query=False, per_row=True, differentiable=False, ignores_order=False
    ),
}
RUN_BY_OTHERS = {
    "select_bandwidth",  # each rule's entry calls it
    "tuned_for",  # the battery runs under it
    # A fit takes seconds to compile, so test_fit.py holds these to the contract on shared models.
    *(
        "fit",
        "fit_classifier",
        "predict",
        "predict_labels",
        "predict_interval",
        "predict_quantiles",
        "predict_slope",
        "loo_predict",
        "feature_importance",
        "encode",
        "save",
        "load",
    ),
}


def names(**traits):
    """The functions whose entries have these traits."""
    return [
        name
        for name, entry in FUNCTIONS.items()
        if all(getattr(entry, trait) == value for trait, value in traits.items())
    ]
