"""VSM against its formulas in NumPy, what it learns, and the inputs that trip it."""

import jax
import numpy as np
import optax
import pytest
from support import assert_close, assert_gradients, jitted, rounded, sample

from jkr import vsm

X, Y, QUERIES, WEIGHTS = sample(d=4)
PARAMS = vsm.Params(np.log([2, 0.5, 1, 3]), np.log(0.8))
EQUAL = vsm.Params(np.zeros(8), np.log(0.6))
LINE = np.arange(10.0)
N = 400  # the rows of most fits, padded at weight 0 so that they share one compilation


def plain_distances(params, X, query):
    return np.linalg.norm(np.exp(np.float64(params.log_weights)) * (X - query), axis=1)


def plain_vote(params, X, targets, query, weights, J):
    distances = plain_distances(params, X, query)
    near = np.argsort(distances)[:J]
    sigma = np.exp(float(params.log_r)) * distances[near[: max(J // 2, 1)]].mean()
    votes = weights[near] * np.exp(-(distances[near] ** 2) / (2 * sigma**2))
    return votes @ targets[near] / votes.sum()


def plain_loss(params, X, targets, weights, J=10):
    errors = []
    for t, rest in enumerate(~np.eye(len(X), dtype=bool)):
        guess = plain_vote(params, X[rest], targets[rest], X[t], weights[rest], J)
        errors.append(np.sum((targets[t] - guess) ** 2))
    return np.average(errors, weights=weights)


def noisy_xor(seed, n=100, noise=(0.3, 0.3, 0.5, 0.5, 2, 2, 2, 2)):
    rng = np.random.default_rng(seed)
    bits = rng.integers(2, size=(n, 2))
    X = np.c_[bits, bits, np.zeros((n, 4))] + rng.normal(size=(n, 8)) * noise
    return rounded(X), np.eye(2)[bits[:, 0] ^ bits[:, 1]]


def padded(X, targets, weights=None):
    weights, rows = np.ones(len(X)) if weights is None else weights, (0, N - len(X))
    X, targets = (np.pad(a, (rows, (0, 0)), constant_values=np.nan) for a in (X, targets))
    return X, targets, np.pad(weights, rows)


def fit(X, targets, weights=None, **options):
    X, targets, weights = padded(X, targets, weights)
    return vsm.fit(X, targets, weights=weights, **options)


def predict(params, X, targets, queries):
    X, targets, weights = padded(X, targets)
    return np.asarray(vsm.predict(params, X, targets, queries, weights=weights))


def accuracy(params, X, targets):
    queries, truth = noisy_xor(99, 1000)
    return np.mean(predict(params, X, targets, queries).argmax(1) == truth.argmax(1))


def curve(seed=0):
    """Two outputs that depend on the first of eight columns."""
    rng = np.random.default_rng(seed)
    X = rounded(rng.normal(size=(200, 8)))
    return X, np.c_[np.sin(2 * X[:, 0]), X[:, 0]] + 0.2 * rng.normal(size=(200, 2))


def test_init_is_one_over_the_standard_deviation():
    assert_close(vsm.init(X), (-np.log(X.std(0)), np.log(0.6)))
    assert_close(vsm.init(X, r=2).log_r, np.log(2))


@pytest.mark.parametrize("groups", [None, np.arange(60) // 7])
def test_neighbors_leave_out_the_row_or_its_group(groups):
    ids = np.arange(60) if groups is None else groups
    distances = np.array([plain_distances(PARAMS, X, row) for row in X])
    expected = np.argsort(np.where(ids[:, None] == ids, np.inf, distances))[:, :10]
    np.testing.assert_array_equal(vsm.neighbors(PARAMS, X, groups=groups), expected)


@pytest.mark.parametrize("J", [1, 5, 10])
@pytest.mark.parametrize("weights", [np.ones(60), WEIGHTS], ids=["even", "weighted"])
def test_predict_and_loss_match_numpy(J, weights):
    expected = [plain_vote(PARAMS, X, Y, query, weights, J) for query in QUERIES]
    assert_close(vsm.predict(PARAMS, X, Y, QUERIES, num_neighbors=J, weights=weights), expected)
    lists = vsm.neighbors(PARAMS, X, num_neighbors=J)
    expected = plain_loss(PARAMS, X, Y, weights, J)
    assert_close(vsm.loss(PARAMS, X, Y, lists, weights=weights), expected, 1e-5)


@pytest.mark.parametrize("anchor", [1 / X.std(0), vsm.Params(-np.log(X.std(0)), 0.0)])
def test_the_stabiliser(anchor):
    extra = 3**2 * np.sum((PARAMS.log_weights + np.log(X.std(0))) ** 2) / len(X)
    value = vsm.loss(PARAMS, X, Y, vsm.neighbors(PARAMS, X), anchor=anchor, stabilizer=3)
    assert_close(value, plain_loss(PARAMS, X, Y, np.ones(60)) + extra, 1e-5)


def test_gradients_match_finite_differences(x64):
    lists = vsm.neighbors(PARAMS, X)

    def loss(log_weights, log_r, X, targets):
        params = vsm.Params(log_weights, log_r)
        return vsm.loss(params, X, targets, lists, weights=WEIGHTS, anchor=np.ones(4))

    assert_gradients(loss, *PARAMS, X, Y, tolerance=1e-7)


def test_noisy_xor():
    before, after = [], []
    for seed in range(10):
        data = noisy_xor(seed)
        params, _ = fit(*data, params=EQUAL)
        before.append(accuracy(EQUAL, *data))
        after.append((accuracy(params, *data), np.asarray(params.log_weights)))
    right, log_weights = (np.mean(each, 0) for each in zip(*after))
    assert np.mean(before) < 0.62
    assert right >= 0.85
    assert log_weights[4:].max() < log_weights[:4].min()


def test_r_is_larger_on_noisy_dense_data(rng):
    def log_r(n, noise):
        X = np.pad(rng.uniform(size=(n, 2)), ((0, 0), (0, 6)))
        return fit(X, np.sin(6 * X[:, :2]) + noise * rng.normal(size=(n, 2)))[0].log_r

    assert log_r(400, 1.0) > log_r(50, 0.0) + np.log(1.5)


OPTIMIZERS = {
    "default": None,
    "lbfgs": optax.lbfgs(),
    "backtracking": optax.chain(optax.sgd(10.0), optax.scale_by_backtracking_linesearch(15)),
    "schedule": optax.adamw(optax.cosine_decay_schedule(0.1, 200)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_return_the_least_loss_on_fresh_neighbours(name):
    X, targets = noisy_xor(0)
    params, losses = fit(X, targets, optimizer=OPTIMIZERS[name])

    def fresh_loss(params):
        extra = 0.1**2 * np.sum((np.asarray(params.log_weights) + np.log(X.std(0))) ** 2) / len(X)
        return plain_loss(params, X, targets, np.ones(len(X))) + extra

    assert_close(losses[0], fresh_loss(vsm.Params(-np.log(X.std(0)), np.log(0.6))))
    assert_close(np.nanmin(losses), fresh_loss(params))
    assert np.nanmin(losses) < 0.7 * losses[0]
    assert accuracy(params, X, targets) > 0.83


def test_it_stops_when_it_has_converged_and_resumes_from_params():
    params, losses = fit(*noisy_xor(0))
    done = np.isfinite(losses).sum()
    assert 6 < done < len(losses)
    assert np.isnan(losses[done:]).all()
    assert_close(fit(*noisy_xor(0), params=params)[1][0], np.nanmin(losses))


def test_an_optimizer_that_diverges_returns_the_start():
    assert_close(fit(*noisy_xor(0), params=EQUAL, optimizer=optax.sgd(1e12))[0], EQUAL)


def test_a_strong_stabiliser_holds_the_weights():
    X, targets = noisy_xor(0)
    assert_close(fit(X, targets, stabilizer=100)[0].log_weights, -np.log(X.std(0)), 0.05)


def test_the_callback_hears_every_step():
    heard = []
    _, losses = fit(*noisy_xor(0), steps=3, callback=heard.append)
    jax.effects_barrier()
    assert heard == [vsm.Progress(i + 1, 3, float(loss)) for i, loss in enumerate(losses)]


def test_minibatches_learn_from_a_sorted_table_and_follow_the_key():
    X, targets = noisy_xor(0, 2500)
    order = np.argsort(targets[:, 0])
    first, again, other = (
        np.asarray(vsm.fit(X[order], targets[order], steps=6, key=jax.random.key(seed))[0][0])
        for seed in (0, 0, 1)
    )
    importance = first + np.log(X.std(0))
    assert importance[4:].max() + 0.5 < importance[:2].min()
    np.testing.assert_array_equal(first, again)
    assert (first != other).any()


def test_weights_say_which_rows_to_learn_from(rng):
    X = rng.normal(size=(N, 8))
    early = np.arange(N) < N // 2
    targets = np.eye(2)[1 * (np.where(early, X[:, 0], X[:, 1]) > 0)]
    for column, trusted in enumerate([early, ~early]):
        assert fit(X, targets, np.where(trusted, 1, 0.01))[0].log_weights.argmax() == column


def test_groups_hide_a_column_that_only_names_the_subject(rng):
    subject = np.arange(N) // 10
    X = np.pad(np.c_[rng.normal(size=N), rng.normal(size=40)[subject]], ((0, 0), (0, 6)))
    targets = X[:, :1] + 2 * rng.normal(size=(40, 2))[subject]
    leaky, honest = (fit(X, targets, groups=each) for each in (np.arange(N), subject))
    assert np.nanmin(honest[1]) > 3 * np.nanmin(leaky[1])
    assert np.diff(honest[0].log_weights)[0] < np.diff(leaky[0].log_weights)[0] - 1


def test_soft_labels_stay_probabilities():
    X, targets = noisy_xor(0)
    soft = 0.1 + 0.8 * targets
    params, losses = fit(X, soft)
    assert_close(losses[0], 0.8**2 * fit(X, targets)[1][0])  # not standardised
    assert_close(predict(params, X, soft, X).sum(1), np.ones(100))


def test_thinning_keeps_the_boundary_and_the_accuracy(rng):
    X, queries = rng.uniform(-1, 1, (2, 1000, 2))
    X = X[np.argsort(X[:, 0])]
    targets, params = np.eye(2)[1 * (X[:, 0] > 0)], vsm.init(X)
    keep = np.asarray(vsm.thin(params, X, targets))
    assert 0.2 < keep.mean() < 0.6
    lists = np.asarray(vsm.neighbors(params, X))
    assert keep[(targets[lists] != targets[:, None]).any((1, 2))].all()
    whole, thinned = (
        np.mean(
            np.array(vsm.predict(params, X, targets, queries, weights=w)).argmax(1)
            == (queries[:, 0] > 0)
        )
        for w in (np.ones(1000), keep)
    )
    assert thinned >= whole - 0.005
    assert vsm.thin(params, X, 0.45 + 0.1 * targets).all()  # nobody is confident
    assert not vsm.thin(params, X, 0.45 + 0.1 * targets, confidence=0.5).all()
    assert vsm.thin(params, X, targets, groups=targets[:, 0]).all()  # all neighbours disagree
    with pytest.raises(ValueError, match="probabilities"):
        vsm.thin(params, X, X)


@pytest.mark.parametrize(
    ("x", "query"),
    [
        pytest.param(LINE * 1e9, 4.3e9, id="large units"),
        pytest.param(LINE * 1e-9, 4.3e-9, id="small units"),
        pytest.param(LINE + 1.7e9, 1.7e9 + 4.3, id="timestamps"),
        pytest.param(np.float32(LINE + 1000), np.float32(1004.3), id="offset in float32"),
        pytest.param(np.uint8(10 * LINE), np.uint8(43), id="integers"),
        pytest.param(LINE.tolist(), 4.3, id="lists"),
        pytest.param(LINE[:, None], [4.3], id="a column"),
        pytest.param(np.c_[LINE, 0 * LINE + 7], [4.3, 1e3], id="constant column"),
    ],
)
def test_on_the_line(x, query):
    start = vsm.Params(np.zeros(1), np.log(0.6))
    expected = plain_vote(start, LINE[:, None], LINE**2, 4.3, np.ones(10), 10)
    assert_close(vsm.predict(vsm.init(x), x, LINE**2, query), expected)


def test_far_clusters():
    rows = np.outer(np.r_[LINE, LINE + 1e4], np.eye(16)[0])
    assert_close(vsm.predict(vsm.init(rows), rows, np.r_[LINE, LINE], rows[4]), 4)


@pytest.mark.parametrize("query", [100.0, 4.0])
def test_far_away_and_on_a_row(query):
    both = jax.value_and_grad(vsm.predict, range(4))
    value, gradients = both(vsm.init(LINE), LINE, 2 * LINE + 1, query)
    assert 1 <= value <= 19  # σ grows with the distance, so a far query hears all J rows
    assert all(np.isfinite(each).all() for each in jax.tree.leaves(gradients))


def test_class_ties(mode):
    targets = np.eye(2)[1 * (LINE > 4)]
    assert_close(mode(vsm.predict)(vsm.init(LINE), LINE, targets, 4.5), [0.5, 0.5])


def test_exact_ties_sorted_by_class_cost_no_accuracy(rng):
    x = rng.integers(5, size=1000).astype(float)
    labels = 1.0 * (rng.uniform(size=1000) < np.where(x % 2, 0.9, 0.1))
    for order in (np.arange(1000), np.argsort(labels), np.argsort(-labels)):
        data = x[order], labels[order]
        params, losses = vsm.fit(*data)
        assert np.isfinite(losses[0])
        shares = vsm.predict(params, *data, np.arange(5.0))
        np.testing.assert_array_equal(shares > 0.5, np.arange(5) % 2)


def test_repeated_rows_do_not_collapse_the_kernel():
    X, targets = noisy_xor(0)
    twice = np.r_[X, X], np.r_[targets, targets]
    params, losses = fit(*twice)
    assert np.nanmin(losses) > 0.5 * np.nanmin(fit(X, targets)[1])
    assert accuracy(params, *twice) > 0.83


def test_a_width_of_zero_gives_no_nan():
    rows, targets = X[np.arange(60) % 5], Y[np.arange(60) % 5]
    assert_close(vsm.predict(PARAMS, rows, targets, rows[:5]), targets[:5])
    gradients = jax.grad(vsm.loss, (0, 1))(PARAMS, rows, Y, vsm.neighbors(PARAMS, rows))
    assert all(np.isfinite(each).all() for each in jax.tree.leaves(gradients))


@pytest.mark.parametrize(
    ("unit", "origin", "y_unit", "level"),
    [(1000, 0, 1, 0), (1, 1.7e9, 1, 0), (1, 0, 1e-4, 0), (1, 0, 1, 1e4)],
)
def test_learning_is_free_of_units(unit, origin, y_unit, level):
    X, targets = curve()
    expected = predict(fit(X, targets)[0], X, targets, X)
    X, targets = X * np.r_[unit, np.ones(7)] + origin, targets * y_unit + level
    assert_close((predict(fit(X, targets)[0], X, targets, X) - level) / y_unit, expected, 0.01)


def test_a_constant_column_is_ignored():
    X, targets = curve()
    without = fit(X[:, :7], targets)[0]
    X[:, 7] = 1e3
    params = fit(X, targets)[0]
    assert np.exp(params.log_weights[7]) < 1e-20
    assert_close(
        predict(params, X, targets, X), predict(without, X[:, :7], targets, X[:, :7]), 0.01
    )


@pytest.mark.parametrize("n", [1, 2, 5])
def test_tiny_data(n):
    rows, targets = (each[:n] for each in curve())
    params, losses = fit(rows, targets)
    assert np.isfinite(losses[0])
    guess = predict(params, rows, targets, rows[0] + 0.1)
    assert (targets.min(0) - 1e-5 <= guess).all()
    assert (guess <= targets.max(0) + 1e-5).all()


def test_fewer_rows_than_neighbours():
    lists = vsm.neighbors(PARAMS, X[:4])
    assert ((np.array(lists) >= 0) == (np.arange(10) < 3)).all()
    assert_close(
        vsm.loss(PARAMS, X[:4], Y[:4], lists), plain_loss(PARAMS, X[:4], Y[:4], np.ones(4), 3)
    )


def test_one_class_only():
    X, targets = noisy_xor(0)[0], np.eye(2)[np.zeros(100, int)]
    assert_close(predict(fit(X, targets)[0], X, targets, X), targets)


def test_a_query_does_not_depend_on_its_batch(rng):
    crowd = np.r_[QUERIES, np.full((1, 4), 1e12), rng.normal(size=(9994, 4))]
    assert_close(vsm.predict(PARAMS, X, Y, crowd)[:5], vsm.predict(PARAMS, X, Y, QUERIES), 1e-5)


def test_a_nan_in_the_targets():
    targets = np.where(np.arange(60)[:, None] == 7, np.nan, Y)
    with pytest.raises(ValueError, match=r"targets.*7"):
        vsm.fit(X, targets)
    assert np.isnan(jitted(vsm.predict)(PARAMS, X, targets, QUERIES)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vsm.fit(X, np.arange(60)), "one_hot"),
        (lambda: vsm.predict(PARAMS, X, Y > 0, QUERIES), "one_hot"),
        (lambda: vsm.fit(X.T, Y), r"\(4, 60\).*\(60, 2\)"),
        (lambda: vsm.fit(X, Y, steps=0), "steps"),
        (lambda: vsm.fit(X, Y, stabilizer=-1), "stabilizer"),
        (lambda: vsm.fit(X, Y, params=EQUAL), "params"),
        (lambda: vsm.init(X, r=0), "^r "),
        (lambda: vsm.neighbors((PARAMS, None), X), "params"),
        (lambda: vsm.neighbors(PARAMS._replace(log_r=np.nan), X), "params"),
        (lambda: vsm.neighbors(PARAMS, X, num_neighbors=0), "num_neighbors"),
        (lambda: vsm.loss(PARAMS, X, Y, np.zeros((59, 3), int)), "neighbors"),
        (lambda: vsm.loss(PARAMS, X, Y, np.full((60, 3), 60)), "neighbors"),
        (lambda: vsm.loss(PARAMS, X, Y, np.zeros((60, 3), int), anchor=np.ones(3)), "anchor"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
