"""The scikit-learn adapters."""

import pickle

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from test_fit import curve, table, wave

from jkr.sklearn import KernelClassifier, KernelRegressor, MetricLearner

EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": (
        "a weight multiplies a row's vote and its error, while a repeated row is also drawn more "
        "often into minibatches and counts again in the noise estimate"
    ),
}


@parametrize_with_checks(
    [KernelRegressor(), KernelClassifier(), MetricLearner()],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_grid_search_over_a_pipeline_pickles():
    x, y = curve(n=240)
    pipeline = make_pipeline(StandardScaler(), KernelRegressor())
    search = GridSearchCV(pipeline, {"kernelregressor__method": ["adaptive", "vsm"]}, cv=2)
    restored = pickle.loads(pickle.dumps(search.fit(x[:, None], y)))
    assert restored.score(curve(1)[0][:, None], curve(1)[1]) > 0.93


def test_a_classifier_takes_a_table_with_text():
    frame = pd.DataFrame({"kind": ["a", "b"] * 20, "size": np.arange(40.0)})
    labels = np.where(frame["kind"] == "a", "first", "second")
    assert (KernelClassifier().fit(frame, labels).predict(frame) == labels).all()


def test_the_learned_metric_helps_nearest_neighbors():
    X, y, queries = table()
    plain, learned = KNeighborsRegressor(), make_pipeline(MetricLearner(), KNeighborsRegressor())
    plain, learned = (1 - each.fit(X, y).score(queries, wave(queries)) for each in (plain, learned))
    assert learned < plain / 3


def test_a_gap_in_the_test_rows_alone_is_answered():
    X, y, queries = table()
    queries[0, 3] = np.nan
    model = pickle.loads(pickle.dumps(KernelRegressor().fit(X, y)))
    assert abs(model.predict(queries[:1]) - wave(queries[:1])) < 0.15


def test_n_components_keeps_the_axes_that_matter():
    X, y, queries = table()
    X[::9, 0] = np.nan
    full, two = (MetricLearner(n_components=k).fit(X, y) for k in (None, 2))
    assert two.transform(X).shape == (len(X), 2) and len(two.get_feature_names_out()) == 2
    distances = [pdist(each.transform(queries[:50])) for each in (full, two)]
    assert np.corrcoef(distances)[0, 1] > 0.99
