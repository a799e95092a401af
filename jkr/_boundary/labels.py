"""Turns labels of any type into one-hot rows."""

from typing import Any

import numpy as np

from jkr._core.arrays import count, numeric, require, with_gaps
from jkr._core.checks import expect
from jkr._core.compiling import own_settings
from jkr._core.numerics import is_traced, namespace

MOST_VALUES = 2**25  # rows × outputs


@own_settings()
def encode(labels: Any, num_classes: int | None, weights: Any) -> tuple[Any, np.ndarray]:
    """A missing label gives a row of NaN."""
    if num_classes is None and is_traced(labels):
        raise TypeError("under jit, labels must be integer codes, and num_classes must be given")
    values, gaps = (
        (labels, np.zeros(labels.shape, bool)) if is_traced(labels) else with_gaps(labels)
    )
    if values.shape[1:] not in ((), (1,)) or values.ndim == 0:
        raise ValueError(f"labels must have shape (n,); got {values.shape}")
    values = values.ravel()
    known = weights is not None and not is_traced(weights) and np.size(weights) == len(values)
    absent = gaps.ravel() | (np.ravel(weights) == 0 if known else False)
    if absent.all() and len(absent):
        raise ValueError("labels must have a row that is not missing, and whose weight is not zero")
    if num_classes is not None:
        classes = np.arange(count(num_classes, "num_classes"))
        one_hot = numeric(values, "labels")[:, None] == classes
        if is_traced(weights):
            expect(lambda: one_hot.any(1) | (weights.ravel() == 0))
        else:
            require(
                one_hot.any(1) | absent,
                values,
                "labels",
                f"must be codes from 0 to {num_classes - 1}",
            )
        return namespace(one_hot).where(
            one_hot.any(1, keepdims=True) & ~gaps.reshape(-1, 1), one_hot, np.nan
        ), classes
    classes, codes = np.unique(values[~absent], return_inverse=True)
    if len(values) * len(classes) > MOST_VALUES or (
        values.dtype.kind == "f" and len(classes) > max(20, len(values) / 2)
    ):
        raise ValueError(
            f"labels have {len(classes):,} classes in {len(values):,} rows; the limit is "
            f"{MOST_VALUES:,} rows × classes. If they are measurements, use jkr.fit"
        )
    one_hot = np.zeros((len(values), len(classes)), np.float32)
    one_hot[np.flatnonzero(~absent), codes] = 1
    one_hot[gaps.ravel()] = np.nan
    return one_hot, classes
