"""scikit-learn estimators, thin over `jkr.fit`. They need the extra "sklearn"."""

from typing import Any, Self

import numpy as np
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    RegressorMixin,
    TransformerMixin,
)
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted, validate_data

from jkr._core.arrays import count, numeric, require, with_gaps
from jkr._core.wild import inliers, mean_and_sd
from jkr.auto import api, axes, prediction, reading
from jkr.metrics import Linear, MetricLike

__all__ = ["KernelClassifier", "KernelRegressor", "MetricLearner"]


class _Estimator(BaseEstimator):
    @property
    def feature_importances_(self) -> np.ndarray:
        """`jkr.feature_importance` of the fitted model."""
        check_is_fitted(self)
        if self.model_.fitted[0].importance is None:
            raise AttributeError("feature_importances_ needs a metric with column weights")
        return np.asarray(prediction.feature_importance(self.model_))

    def _table(self, X: Any, y: Any = "no_validation", *, reset: bool) -> Any:
        """Data frames go to jkr whole, since it reads their categories and dates."""
        if not reset:
            check_is_fitted(self)
        if not hasattr(X, "columns"):
            X = self._numbers(_unmasked(X), [np.float64, np.float32])
        validate_data(self, X, y, reset=reset, skip_check_array=True)
        return X

    def _numbers(self, X: Any, dtype: Any) -> np.ndarray:
        finite = "allow-nan" if self.__sklearn_tags__().input_tags.allow_nan else True
        return check_array(X, dtype=dtype, ensure_all_finite=finite, estimator=self, input_name="X")

    def _fit(self, fit: Any, X: Any, y: Any, weights: Any, groups: Any, **options: Any) -> None:
        """A test fold may have a gap where its training folds had none."""
        model = fit(X, y, weights=_array(weights), groups=groups, **options)
        self.model_ = reading.answering_gaps(model)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = getattr(self, "metric", None) is None
        return tags

    def _labels(self, y: Any) -> np.ndarray:
        labels, gaps = with_gaps(y)
        require(~gaps, labels, "y", "must have no missing value, such as NaN")
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        return y


def _unmasked(values: Any) -> Any:
    """scikit-learn would drop a mask, and take what lies under it for data."""
    return numeric(values, "a masked array") if np.ma.isMaskedArray(values) else values


def _outputs(y: Any) -> np.ndarray:
    return check_array(_unmasked(y), ensure_2d=False, dtype=np.float64, input_name="y")


def _array(values: Any) -> np.ndarray | None:
    return None if values is None else np.asarray(_unmasked(values))


class KernelRegressor(RegressorMixin, _Estimator):
    """`jkr.fit` as a regressor, with its options. The fitted `jkr.Model` is `model_`.

    Example:
        >>> from jkr.sklearn import KernelRegressor
        >>> X = np.arange(40.0)[:, None]
        >>> KernelRegressor().fit(X, 2 * X[:, 0]).predict([[10.5]]).round()
        array([21.])
    """

    def __init__(
        self,
        method: str = "adaptive",
        metric: MetricLike | None = None,
        robust: bool = False,
        min_bandwidth: Any = None,
    ) -> None:
        self.method, self.metric, self.robust = method, metric, robust
        self.min_bandwidth = min_bandwidth

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        X = self._table(X, y, reset=True)
        self._fit(api.fit, X, _outputs(y), sample_weight, groups, **self.get_params(False))
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean; with `return_std`, its standard error too."""
        X = self._table(X, reset=False)
        mean, stderr = np.array(prediction.predict_or_raise(self.model_, X)[:2], float)
        return (mean, stderr) if return_std else mean

    def predict_quantiles(self, X: Any, levels: Any) -> np.ndarray:
        """`(n, L, *output)`, of a new observation."""
        X = self._table(X, reset=False)
        return np.array(prediction.predict_quantiles(self.model_, X, levels))

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """(lower, upper) for a new observation."""
        X = self._table(X, reset=False)
        lower, upper = prediction.predict_interval(self.model_, X, level=level)
        return np.array(lower), np.array(upper)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class KernelClassifier(ClassifierMixin, _Estimator):
    """`jkr.fit_classifier` as an estimator, with its options. The `jkr.Model` is `model_`."""

    def __init__(self, method: str = "adaptive", metric: MetricLike | None = None) -> None:
        self.method, self.metric = method, metric

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        X, options = self._table(X, y, reset=True), self.get_params(False)
        self._fit(api.fit_classifier, X, self._labels(y), sample_weight, groups, **options)
        self.classes_ = self.model_.classes
        return self

    def predict(self, X: Any) -> np.ndarray:
        X = self._table(X, reset=False)
        return prediction.predict_labels(self.model_, X)

    def predict_proba(self, X: Any) -> np.ndarray:
        X = self._table(X, reset=False)
        return np.array(prediction.predict_or_raise(self.model_, X).mean)


class MetricLearner(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Estimator):
    """Maps numeric columns so that Euclidean distance is the metric that `jkr.fit` learns.

    Args:
        method: "adaptive" learns a linear map, and "vsm" a weight for each column.
        task: "classification", "regression", or "auto", which takes whole numbers for classes.
        n_components: keeps this many principal axes of the mapped rows, the widest first.

    Attributes:
        components_: `(k, d)`. `transform` gives `(X − mean_) @ components_.T`, with the
            mean in place of a gap.
    """

    def __init__(
        self, method: str = "adaptive", task: str = "auto", n_components: int | None = None
    ) -> None:
        self.method, self.task, self.n_components = method, task, n_components

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        if self.task not in ("auto", "classification", "regression"):
            raise ValueError(
                f"task must be 'auto', 'classification' or 'regression'; got {self.task!r}"
            )
        X, k = self._numbers(self._table(X, y, reset=True), np.float64), self.n_components
        if k is not None and count(k, "n_components") > X.shape[1]:
            raise ValueError(f"n_components must be at most the {X.shape[1]} columns of X; got {k}")
        if self.task == "classification" or (self.task == "auto" and _are_classes(y)):
            fit, y = api.fit_classifier, self._labels(y)
        else:
            fit, y = api.fit, _outputs(y)  # type: ignore[assignment]
        self._fit(fit, X, y, sample_weight, groups, method=self.method)
        weights = np.asarray(self.model_.rows.weights, float)
        self.mean_, metric = _mean(X, weights), self.model_.metric
        if isinstance(metric, Linear):
            self.components_ = np.array(metric.A, float)
        else:
            self.components_ = np.eye(X.shape[1]) * np.asarray(getattr(metric, "w", 1))
        if k is not None:
            widest = axes.principal(self._mapped(X), weights, k).T @ self.components_
            self.components_ = np.pad(widest, ((0, k - len(widest)), (0, 0)))
        self._n_features_out = len(self.components_)
        return self

    def transform(self, X: Any) -> np.ndarray:
        return self._mapped(self._numbers(self._table(X, reset=False), np.float64))

    def _mapped(self, X: np.ndarray) -> np.ndarray:
        return np.nan_to_num(X - self.mean_) @ self.components_.T

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


def _mean(X: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Without wild cells, one of which would round away all the others once it is subtracted."""
    medians = np.ma.median(np.ma.masked_invalid(X[weights > 0]), 0).filled(0)
    deviations = X - medians
    counted = inliers(np.nan_to_num(deviations), weights > 0) & ~np.isnan(X)
    return medians + mean_and_sd(np.nan_to_num(deviations), weights[:, None] * counted)[0]


def _are_classes(y: Any) -> bool:
    """Whole numbers that mostly differ, such as prices, are measurements."""
    kind, values = type_of_target(y, raise_unknown=True), np.asarray(y)
    many = values.dtype.kind in "iuf" and len(np.unique(values)) > max(20, len(values) ** 0.5)
    return kind in ("binary", "multiclass") and not many
