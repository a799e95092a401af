"""Drops rows that lie deep inside their own class."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jkr._boundary import inputs, padding
from jkr._boundary.placing import where_the_data_lie
from jkr._core.arrays import count, scalar
from jkr._core.checks import expect
from jkr._core.numerics import is_traced, unpermute
from jkr._engine.data import Data
from jkr._engine.leave_out import shuffled
from jkr._engine.programs import program
from jkr.vsm import model
from jkr.vsm.model import Params

_REMAINING = 0.6  # of a row's neighbours, which must still be there for it to go


@where_the_data_lie
def thin(
    params: Params,
    X: ArrayLike,
    targets: ArrayLike,
    *,
    num_neighbors: int = model.NEIGHBORS,
    confidence: ArrayLike = 0.6,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Array:
    """`(n,)` booleans: the rows that a classifier should keep.

    A row may go if all its neighbours share its class, and each is itself given that class with
    probability `confidence` or more. Rows are visited in turn, and one goes only while most of its
    neighbours remain; otherwise whole regions would empty. Bad traced data keep every row.

    Args:
        params: the learned metric.
        X: `(n, d)`.
        targets: `(n, classes)` one-hot rows or probabilities, or `(n,)` those of one class of two.
        num_neighbors: J.
        confidence: see above.
        weights: `(n,)`. Rows of weight 0 are never kept.
        groups: `(n,)` ids of rows that may not be each other's neighbours.

    Example:
        >>> x = np.arange(100.0)
        >>> keep = jkr.vsm.thin(jkr.vsm.init(x), x, 1.0 * (x >= 50))
        >>> bool(keep[46:54].all()), bool(keep.mean() < 0.7)
        (True, True)
    """
    data = inputs.rows(
        X, model.float_targets(targets), weights=weights, groups=groups, y_name="targets"
    )
    k, confidence = count(num_neighbors, "num_neighbors"), scalar(confidence, "confidence")
    keep, classes = _thin(model.checked_params(params, data), padding.rows(data), confidence, k=k)
    if is_traced(classes):
        expect(lambda: classes)
    elif not classes:
        raise ValueError(
            "targets must be class probabilities, in rows that sum to 1: thin is for classifiers"
        )
    return padding.edited(lambda each: each[: len(data.X)], keep)


@program
def _thin(params: Params, data: Data, confidence: Array, *, k: int) -> tuple[Array, Array]:
    present, data = data.weights != 0, model.in_metric_of(params, data.cleaned())
    y = data.y + data.level
    if y.shape[1] == 1:
        y = jnp.concatenate([1 - y, y], 1)
    data = dataclasses.replace(data, y=y, level=jnp.zeros(y.shape[1]))
    classes = model.are_probabilities(data)
    label, lists = y.argmax(1), model.own_neighbors(data, k)
    own_share = model.predictions(params, data, data.X, lists)[jnp.arange(len(y)), label]
    agrees = (lists >= 0) & (label[lists] == label[:, None]) & (own_share[lists] >= confidence)
    spare = agrees.all(1) & classes & data.valid

    # All rows decide at once, each on what the rows before it last decided. Once nothing changes,
    # that is the outcome of visiting them in turn; in a shuffled order it takes a few dozen rounds.
    turn = unpermute(jnp.arange(len(y)), shuffled(data.weights))
    is_earlier = turn[lists] < turn[:, None]

    def decide(state: tuple[Array, Array]) -> tuple[Array, Array]:
        remaining = (state[0][lists] | ~is_earlier).sum(1)
        return present & ~(spare & (remaining >= _REMAINING * k)), state[0]

    start = decide((present, present))
    return lax.while_loop(lambda state: (state[0] != state[1]).any(), decide, start)[0], classes
