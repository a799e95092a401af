"""VSM beside scikit-learn's NCA followed by k-NN, on the same training rows."""

from statistics import fmean, geometric_mean

from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsClassifier, NeighborhoodComponentsAnalysis

from benchmarks import report, tables, vsm

MOST_ROWS = 3000  # NCA holds several n × n arrays


def run(options):
    report.table(
        f"Classification tables, at most {MOST_ROWS:,} training rows: test error, %",
        ["table", "rows", "VSM", "NCA + k-NN", "VSM / NCA"],
        _rows(options),
    )


def learn(split):
    return NeighborhoodComponentsAnalysis(random_state=0).fit(split.X, split.y)


def error(nca, split):
    """k-NN in NCA's space, tuned as for the recorded peer scores."""
    grid = {"n_neighbors": [1, 3, 6, 12, 24, 48], "weights": ["distance"]}
    knn = GridSearchCV(KNeighborsClassifier(), grid, cv=KFold(3, shuffle=True, random_state=0))
    knn.fit(nca.transform(split.X), split.y)
    return split.score(knn.predict(nca.transform(split.queries)))


def _rows(options):
    ratios = []
    for name in tables.CLASSIFICATION[: 1 if options.smoke else None]:
        splits = [split.capped(MOST_ROWS).standardised() for split in tables.splits(options, name)]
        ours = fmean(vsm.error(vsm.learn(split), split) for split in splits)
        theirs = fmean(error(learn(split), split) for split in splits)
        ratios.append(ours / theirs)
        yield [name, len(splits[0].X), ours, theirs, ratios[-1]]
    yield ["geometric mean", None, None, None, geometric_mean(ratios)]
