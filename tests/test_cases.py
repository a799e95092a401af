"""Inputs that trip kernel smoothers, each called plainly and under `jit`.

Most use the line x = 0, 1, …, 9 with y = 2x + 1, the Gaussian kernel and h = 1.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from catalogue import FUNCTIONS, inputs, names
from support import assert_close, jitted, sample

import jkr
from jkr import Status, kernels, metrics, rules

X = np.arange(10.0)
Y = 2 * X + 1

ROUTES = {
    "kernel_estimate": lambda mode, *data, **options: mode(jkr.kernel_estimate)(*data, **options),
    "local_fit": lambda mode, *data, **options: mode(jkr.local_fit)(*data, **options).mean,
    "kernel_path": lambda mode, x, y, queries, h, **options: np.array(
        mode(jkr.kernel_path)(x, y, queries, np.array([h]), **options)
    )[..., 0],
    "smoother_weights": lambda mode, x, y, queries, h, **options: (
        np.array(mode(jkr.smoother_weights)(x, queries, h, **options)) @ np.asarray(y, float)
    ),
}


@pytest.fixture(params=ROUTES)
def route(request):
    return ROUTES[request.param]


@pytest.fixture
def estimate(route, mode):
    """The estimate, by way of each function that can give it."""
    return lambda *data, **options: route(mode, *data, **options)


def plainly(function):
    return function


def select(x, y, queries, constructor=rules.calibrated):
    return jkr.select_bandwidth(x, y, queries, constructor(x, y))


@jax.jit
def gradients(x, y, query, h):
    return jax.grad(jkr.kernel_estimate, range(4))(x, y, query, h)


@pytest.mark.parametrize(
    ("x", "y", "query", "h", "expected"),
    [
        pytest.param(X, Y, 100.0, 1.0, 19, id="far query"),
        pytest.param(X * 1e9, Y, 4.5e9, 1e9, 10, id="large units"),
        pytest.param(X * 1e-9, Y, 4.5e-9, 1e-9, 10, id="small units"),
        pytest.param(np.float32(X + 1000), Y, np.float32(1004), 1.0, 9, id="offset in float32"),
        pytest.param(X, 0 * Y + 3, 4.2, 1.0, 3, id="constant y"),
        pytest.param(X, X > 4, 4.5, 1.0, 0.5, id="class ties"),
    ],
)
def test_on_the_line(estimate, x, y, query, h, expected):
    assert_close(estimate(x, np.asarray(y, float), query, h), expected, 1e-5)


@pytest.mark.parametrize(("query", "h", "expected"), [(4.5, 0.2, 10), (0.0, 1.0, 2)])
def test_an_empty_ball_and_a_balls_edge(estimate, query, h, expected):
    assert_close(estimate(X, Y, query, h, kernel=kernels.box), expected)


def test_an_empty_ball_is_flagged(mode):
    assert mode(jkr.local_fit)(X, Y, 4.5, 0.2, kernel=kernels.box).status == Status.EMPTY_BALL
    far = mode(jkr.select_bandwidth)(X, Y, 100.0, rules.plug_in(X, Y))
    assert far.status == Status.EMPTY_BALL | Status.NO_ADMISSIBLE
    assert_close(far.mean, 10)


def test_a_users_kernel_that_underflows_is_an_empty_ball():
    own = jkr.local_fit(X, Y, 100.0, 1.0, kernel=lambda u: jnp.exp(-(u**2)))
    assert_close((own.mean, own.status), (10, Status.EMPTY_BALL))
    logs = jkr.local_fit(X, Y, 100.0, 1.0, kernel=kernels.from_log(lambda u: -(u**2)))
    assert_close((logs.mean, logs.status), (19, 0))


@pytest.mark.parametrize("query", [20.0, 50.0, 100.0])
def test_a_far_query_at_degree_1_stays_within_the_line(estimate, query):
    assert 19 - 1e-3 <= estimate(X, Y, query, 1.0, degree=1) <= 2 * query + 1 + 1e-3


@pytest.mark.parametrize("query", [100.0, 0.0, 4.0])
def test_gradients_are_finite_far_away_and_on_a_row(query):
    assert all(np.isfinite(each).all() for each in gradients(X, Y, query, 1.0))


def test_the_derivative_of_a_line(mode):
    slope = jax.vmap(jax.grad(lambda query: jkr.kernel_estimate(X, Y, query, 1.0, degree=1)))
    assert_close(mode(slope)(np.linspace(0, 9, 19)), np.full(19, 2))


def test_timestamps_are_centred_before_the_cast(route):
    assert_close(route(plainly, X + 1.7e9, Y, 1.7e9 + 4, 1.0), 9, 1e-5)


def test_timestamps_in_balls_and_left_out():
    assert_close(jkr.ball_mass(X + 1.7e9, 1.7e9 + 4, [1.0]), [0.3])
    assert_close(jkr.loo_estimate(X + 1.7e9, Y, 1.0), reference.loo_estimate(X, Y, 1.0))


def test_lost_precision_with_no_status():
    lost, query = np.float32(X + 1.7e9), np.float32(1.7e9 + 4)
    for function, arguments in [
        (jkr.kernel_estimate, (lost, Y, query, 1.0)),
        (jkr.kernel_path, (lost, Y, query, np.ones(1))),
        (jkr.smoother_weights, (lost, query, 1.0)),
        (jkr.ball_mass, (lost, query, np.ones(1))),
        (jkr.loo_estimate, (lost, Y, 1.0)),
    ]:
        with pytest.raises(ValueError, match="precision"):
            function(*arguments)
        assert np.isnan(jitted(function)(*arguments)).all()


@pytest.mark.parametrize(("offset", "is_low"), [(1e3, False), (1e6, True), (1.7e9, True)])
def test_low_precision_is_flagged(mode, offset, is_low):
    fit = mode(jkr.local_fit)(np.float32(X + offset), Y, np.float32(offset + 4), 1.0)
    assert fit.status == is_low * Status.LOW_PRECISION


def test_low_precision_is_flagged_in_a_selection(mode):
    x, query = np.float32(X + 1e7), np.float32(1e7 + 4)
    selection = mode(jkr.select_bandwidth)(x, Y, query, rules.plug_in(x, Y))
    assert selection.status & Status.LOW_PRECISION


def test_far_clusters(mode):
    rows = np.outer(np.r_[X, X + 1e4], np.eye(16)[0])
    assert_close(mode(jkr.kernel_estimate)(rows, np.r_[Y, Y], rows[4], 1.0), 9, 1e-5)


@pytest.mark.parametrize("gap", [100, 1e4, 1e6])
@pytest.mark.parametrize(("d", "m"), [(1, 1), (1, 3), (16, 3)])
def test_a_far_cluster_costs_the_gradient_no_digits(gap, d, m):
    rows, queries = (np.outer(each, np.eye(d)[0]) for each in (np.r_[X, X + gap], np.full(m, 4.25)))
    slope = jax.grad(lambda q: jkr.kernel_estimate(rows, np.r_[Y, Y], q, 1.0).sum())
    assert_close(slope(queries)[:, 0], np.full(m, 2), 2e-4)


def test_an_offset_in_y_moves_no_bandwidth_and_no_standard_error():
    a = inputs()
    moved = a._replace(y=a.y + 1e4)
    for name in ("local_fit", "rules.theory", "rules.plug_in", "rules.calibrated"):
        assert_close(FUNCTIONS[name].call(moved)[1:], FUNCTIONS[name].call(a)[1:])
    assert_close(FUNCTIONS["cv_bandwidth"].call(moved), FUNCTIONS["cv_bandwidth"].call(a))


def test_integers_and_booleans(mode):
    call = mode(jkr.kernel_estimate)
    assert_close(call(np.uint8(X), np.uint8(Y), np.uint8(4), 1), 9, 1e-5)
    assert_close(call(X > 4, X > 4, True, 0.01), 1)


def test_lists_and_pandas(route):
    assert_close(route(plainly, list(range(10)), Y.tolist(), 4, 1), 9, 1e-5)
    pandas = pytest.importorskip("pandas")
    x, y = pandas.Series(X, index=X[::-1], dtype="Int64"), pandas.Series(Y)
    assert_close(route(plainly, x, y, 4, 1), 9, 1e-5)


@pytest.mark.parametrize("degree", [1, 2])
def test_singular_local_fits(mode, degree):
    def fit(second_column, query, h):
        rows = np.stack([X, second_column], 1)
        return mode(jkr.local_fit)(rows, Y, np.array(query), h, kernel=kernels.box, degree=degree)

    assert_close(fit(X, [4.1, 4.1], 0.5)[:2], (9, np.zeros(2)))
    assert_close(fit(0 * X + 7, [4.25, 7.5], 3.0)[:2], (9.5, np.array([2, 0])))
    repeated = fit(X, [4.25, 4.25], 4.0)
    assert_close((repeated.mean, repeated.slope.sum()), (9.5, 2))


def test_the_seam(mode):
    x, circle = np.arange(40) * np.pi / 20, metrics.periodic(2 * np.pi)
    assert_close(mode(jkr.kernel_estimate)(x, np.sin(x), 0.0, 0.5, metric=circle, degree=1), 0)


def test_the_date_line(mode):
    rows, radii = np.array([[0, 179.9], [0, -179.9]]), np.array([22.2, 22.3])
    assert_close(mode(jkr.ball_mass)(rows, rows[0], radii, metric=metrics.haversine), [0.5, 1])


def wave(rng, n):
    t = np.linspace(0, 1, n)
    return t, np.sin(2 * np.pi * t), 0.3 * rng.normal(size=len(t))


def error_at(h, t, y, truth):
    return np.mean((reference.local_fit(t, y, t[::4], float(h)).mean - truth[::4]) ** 2)


def test_dependent_noise_with_groups(rng):
    errors = []
    for _ in range(5):
        t, truth, noise = wave(rng, 400)
        for i in range(1, len(t)):
            noise[i] += 0.6 * noise[i - 1]
        y, groups = truth + noise, np.arange(len(t)) // 20
        best = min(error_at(h, t, y, truth) for h in np.geomspace(0.02, 0.12, 6))
        errors.append(error_at(jkr.cv_bandwidth(t, y, groups=groups), t, y, truth) / best)
    assert np.median(errors) < 1.5


def test_repeated_rows_do_not_collapse_the_bandwidth(rng):
    x, truth, noise = wave(rng, 500)
    y = truth + noise
    once = jkr.cv_bandwidth(np.r_[x, x], np.r_[y, y], weights=np.arange(1000) < 500)
    assert 0.7 < jkr.cv_bandwidth(np.r_[x, x], np.r_[y, y]) / once < 1.4
    selection = select(np.r_[x, x], np.r_[y, y], x)
    assert np.mean((selection.mean - truth) ** 2) < 0.3**2 / 3


def test_exact_ties_give_each_values_mean(rng):
    x = rng.integers(5, size=1000).astype(float)
    y = 3 * (x % 2) + rng.normal(size=len(x))
    x, y, queries = x[np.argsort(y)], np.sort(y), np.arange(500.0) % 5
    means = [y[x == query].mean() for query in queries]
    assert_close(jkr.kernel_estimate(x, y, queries, jkr.cv_bandwidth(x, y)), means, 0.1)
    assert_close(select(x, y, queries).mean, means, 0.1)


def test_a_constant_column_changes_nothing(mode):
    rows, query = np.stack([X, 0 * X + 1e3], 1), np.array([4.3, 1e3])
    expected = reference.local_fit(X, Y**2, [4.3], 1.0, degree=1).mean[0]
    assert_close(mode(jkr.kernel_estimate)(rows, Y**2, query, 1.0, degree=1), expected)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_constant_y_gives_no_nan(name):
    a = inputs()
    results = jax.tree.leaves(FUNCTIONS[name].call(a._replace(y=0 * a.y + 3)))
    assert not any(np.isnan(each).any() for each in results)
    if name in names(differentiable=True, averages_y=True):
        assert_close(results[0], np.full(results[0].shape, 3))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("argument", ["X", "weights"])
def test_bad_data_raise_or_give_nan(name, bad, argument):
    call, a = FUNCTIONS[name].call, inputs()
    getattr(a, argument)[[37, 41]] = bad
    with pytest.raises(ValueError, match=rf"{argument}.*37"):
        call(a)
    result = jitted(call)(a)
    first = np.array(jax.tree.leaves(result)[0])
    assert not first.any() if first.dtype == bool else np.isnan(first).all()
    if hasattr(result, "status"):
        assert (result.status & Status.NON_FINITE).all()


def test_a_nan_in_y():
    y = np.where(X == 7, np.nan, Y)
    with pytest.raises(ValueError, match=r"y.*7"):
        jkr.local_fit(X, y, 4.0, 1.0)
    fit = jitted(jkr.local_fit)(X, y, 4.0, 1.0)
    assert np.isnan(fit.mean)
    assert fit.status == Status.NON_FINITE


@pytest.mark.parametrize("name", names(per_query=True))
def test_a_nan_query_touches_only_itself(mode, name):
    call, a = mode(FUNCTIONS[name].call), inputs()
    expected = call(a)
    a.queries[0, 1] = np.nan
    result = call(a)
    assert_close(*jax.tree.map(lambda each: np.array(each)[1:], (result, expected)))
    first = np.array(jax.tree.leaves(result)[0])[0]
    assert not first.any() if first.dtype == bool else np.isnan(first).all()
    if hasattr(result, "status"):
        assert result.status[0] & Status.NON_FINITE


@pytest.mark.parametrize("n", [1, 2])
def test_tiny_data(n):
    x, y = X[:n], Y[:n]
    assert_close(jkr.kernel_estimate(x, y, 0.25, 1.0, degree=2), [1, 1.5][n - 1])
    assert 0 < jkr.cv_bandwidth(x, y) < np.inf
    for constructor in (rules.plug_in, rules.calibrated):
        assert y[0] <= select(x, y, 0.25, constructor).mean <= y[-1]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_rows_is_an_error_and_no_queries_is_not(name):
    entry, a = FUNCTIONS[name], inputs()
    with pytest.raises(ValueError, match="X"):
        entry.call(a._replace(X=a.X[:0], y=a.y[:0], weights=None))
    if entry.per_query:
        results = entry.call(a._replace(queries=a.queries[:0]))
        assert all(len(each) == 0 for each in jax.tree.leaves(results))


@pytest.mark.parametrize("h", [0.0, -1.0, np.nan])
def test_a_bad_bandwidth(route, h):
    with pytest.raises(ValueError, match=r"^(h|bandwidths)\b"):
        route(plainly, X, Y, 4.0, h)
    assert np.isnan(route(jitted, X, Y, 4.0, h))


@pytest.mark.parametrize("x", [X, X[:, None]])
@pytest.mark.parametrize("y", [Y, Y[:, None]])
@pytest.mark.parametrize("queries", [X, X[:, None]])
def test_a_column_is_a_vector(x, y, queries):
    assert_close(jkr.kernel_estimate(x, y, queries, 1.0), reference.local_fit(X, y, X, 1.0).mean)


def test_wrong_shapes_are_shown(mode):
    rows, y, queries, _ = sample()
    call = mode(jkr.kernel_estimate)
    with pytest.raises(ValueError, match=r"\(2, 60\).*\(60, 2\)"):
        call(rows.T, y, queries, 1.0)
    with pytest.raises(ValueError, match=r"\(10,\).*\(9,\)"):
        call(X, Y[1:], 4.0, 1.0)
    with pytest.raises(ValueError, match=r"\(2, 5\).*\(60, 2\)"):
        call(rows, y, queries.T, 1.0)


@pytest.mark.parametrize("name", names(per_query=True))
def test_columns_are_matched_by_name(name):
    pandas = pytest.importorskip("pandas")
    call, a = FUNCTIONS[name].call, inputs()
    rows, queries = (pandas.DataFrame(each, columns=["age", "dose"]) for each in (a.X, a.queries))
    assert_close(call(a._replace(X=rows, queries=queries[["dose", "age"]])), call(a))
    with pytest.raises(ValueError, match="dose"):
        call(a._replace(X=rows, queries=queries[["age"]]))
    with pytest.raises((TypeError, ValueError), match="dose"):
        call(a._replace(X=rows.assign(dose="high"), queries=queries))


def test_a_query_does_not_depend_on_its_batch(mode, rng):
    rows, y, queries, _ = sample(d=16)
    crowd = np.r_[queries[:1], np.full((1, 16), 1e12), rng.normal(size=(9998, 16))]
    call = mode(jkr.kernel_estimate)
    assert_close(np.array(call(rows, y, crowd, 0.5))[0], call(rows, y, crowd[0], 0.5), 1e-5)
