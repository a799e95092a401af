"""The accelerator's backend, on whatever device there is: its answers, its steps and its memory."""

import jax
import jaxprs
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from support import assert_close, sample
from test_fit import GRID, curve, table
from test_memory import footprint

import jkr
from jkr._core.compiling import own_settings
from jkr._engine import blocks, ranking, segments, stages
from jkr._engine.leave_out import LeftOut

N = 20_000
LONGEST_WHILE = 36  # the most steps of metric learning


@pytest.fixture
def accelerator():
    with jkr.tuned_for("accelerator"), own_settings():
        yield


def test_tuned_for_names_a_backend():
    with pytest.raises(ValueError, match="accelerator"):
        jkr.tuned_for("gpu")


@pytest.mark.portable
def test_the_platform_picks_the_backend_unless_one_is_chosen(quick_compiles):
    X, y, queries, _ = sample()

    def scatters(platform, transform=lambda f: f):
        def path(y):
            return jkr.kernel_path(X, y, queries, [0.3, 0.6], kernel=jkr.kernels.box)

        lowered = jax.jit(transform(path)).trace(
            np.stack([y, y], 0) if transform is jax.vmap else y
        )
        return "stablehlo.scatter" in lowered.lower(lowering_platforms=(platform,)).as_text()

    assert scatters("cpu") and scatters("cpu", jax.vmap)
    assert not (scatters("cuda") or scatters("tpu") or scatters("cuda", jax.vmap))
    with jkr.tuned_for("accelerator"):
        assert not scatters("cpu")
    with jkr.tuned_for("cpu"):
        assert scatters("cuda")


@pytest.mark.parametrize("kind", ["curve", "table"])
def test_a_fit_agrees_under_both_backends(kind, monkeypatch):
    X, y, queries = (*curve(n=240), GRID) if kind == "curve" else table(n=250, d=3)
    with jkr.tuned_for("cpu"):
        expected = jkr.predict(jkr.fit(X, y), queries[:50])
    monkeypatch.setattr(stages, "COMPILED_FROM", 2)  # so that NumPy takes no part
    with jkr.tuned_for("accelerator"):
        found = jkr.predict(jkr.fit(X, y), queries[:50])
    assert np.all(abs(found.mean - expected.mean) < 0.2 * expected.stderr)
    assert_close(found.stderr / expected.stderr, np.ones(50), 0.05)


@pytest.mark.parametrize(("n", "count"), [(1, 1), (50, 7), (3000, 500), (3000, 3000)])
def test_sums_by_segment(n, count, rng, accelerator):
    values, ids = rng.normal(size=(n, 2)), rng.zipf(1.3, n) % count
    values[0] = np.nan  # which must stay in its own segment
    expected = np.zeros((count, 2))
    np.add.at(expected, ids, values)
    found = jax.jit(lambda *a: segments.segment_sum(*a, count))(values, ids)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_many_smallest_take_only_narrow_sorts(rng, accelerator):
    scores = rng.normal(size=(3, 5003)).astype(np.float32)
    values, places = jax.jit(lambda scores: ranking.smallest(scores, 40))(scores)
    np.testing.assert_array_equal(places, scores.argsort(1)[:, :40])
    np.testing.assert_array_equal(values, np.sort(scores, 1)[:, :40])
    search = jaxprs.traced(lambda X: jkr.nearest_neighbors(X, X[:100], 96), (10**6, 8))
    ranked = [step for step, _ in jaxprs.steps(search) if step.primitive.name == "top_k"]
    assert 96 < max(step.invars[0].aval.shape[1] for step in ranked) <= 16 * 104


def test_a_singular_query_among_regular_ones(accelerator, quick_compiles):
    X = np.r_[np.random.default_rng(0).uniform(size=(50, 2)), [[9, 9], [9.1, 9.1]]]
    queries = np.array([[0.5, 0.5], [9.05, 9.05]])
    found = jkr.kernel_estimate(X, X @ [1, 2], queries, 0.4, kernel=jkr.kernels.box, degree=1)
    assert_close(found, queries @ [1, 2])


@pytest.mark.parametrize("name", ["euclidean", "manhattan", "haversine", "periodic", "linear"])
def test_blocks_find_the_nearest_and_know_when_they_have(name, rng, accelerator, quick_compiles):
    m, n, k = jkr.metrics, 6000, 5
    made = {"periodic": m.periodic([30, np.inf]), "linear": m.linear([[1, 2], [0, 0.3]])}
    metric = made.get(name) or getattr(m, name)
    X = (3 * rng.standard_t(3, (n, 2))).clip(-89, 89).astype(np.float32)
    present, left_out = (
        rng.uniform(size=n) > 0.2,
        LeftOut(np.arange(n)[None], np.arange(200)[:, None]),
    )
    search = jax.jit(lambda X, present, out: blocks.search(X, present, metric, X[:200], k, out))
    found, is_exact = map(np.asarray, search(X, present, left_out))
    distances = np.array(jax.jit(jax.vmap(jax.vmap(metric, (None, 0)), (0, None)))(X[:200], X))
    distances[:, ~present] = distances[np.arange(200), np.arange(200)] = np.inf
    assert is_exact.mean() > 0.9
    assert_close(
        np.take_along_axis(distances, found, 1)[is_exact], np.sort(distances)[is_exact, :k]
    )


def test_an_exact_search_makes_up_for_what_blocks_miss(rng, accelerator, quick_compiles):
    X = np.r_[rng.normal(size=(65_000, 2)), np.full((5000, 2), 0.5)]
    queries = np.r_[rng.normal(size=(1000, 2)), np.full((23, 2), 0.5), [[1e6, 0]]]
    assert blocks.pays(X, jkr.metrics.euclidean, len(queries), 4, exact=True)
    distances, index = jkr.nearest_neighbors(X, queries, 4)
    assert_close(distances[-100:], np.sort(cdist(queries[-100:], X))[:, :4])
    assert np.all(index[1000:1023] >= 65_000)


def _fit_and_predict(X, y):
    return jkr.predict_interval(jkr.fit(X, y), X)


def _grouped_classes(X, y):
    return jkr.fit_classifier(X, y.astype(int), num_classes=3, groups=y)


JOBS = {
    "calibrated": (lambda X, y: jkr.select_bandwidth(X, y, X, jkr.rules.calibrated(X, y)), 2),
    "plug_in": (lambda X, y: jkr.select_bandwidth(X, y, X, jkr.rules.plug_in(X, y)), 16),
    "cv_bandwidth": (lambda X, y: jkr.cv_bandwidth(X, y, degree=1), 3),
    "clustered stderr": (lambda X, y: jkr.local_fit(X, y, X, 1.0, groups=y), 3),
    "thin": (lambda X, y: jkr.vsm.thin(jkr.vsm.init(X), X, y), 3),
    "vsm.fit": (jkr.vsm.fit, 3),
    "a table": (_fit_and_predict, 20),
    "a line of classes": (_grouped_classes, 1),
}


@pytest.mark.parametrize("name", JOBS)
def test_no_sum_can_race_and_no_loops_are_long(name):
    job, d = JOBS[name]
    jaxpr = jaxprs.traced(job, (N, d), (N,))
    assert jaxprs.racing_sums(jaxpr) == []
    assert jaxprs.serial_turns(jaxpr, 100 if name == "vsm.fit" else LONGEST_WHILE) <= 2000
    assert not any("callback" in each for each in jaxprs.names(jaxpr))


def test_those_checks_can_fail():
    with jkr.tuned_for("cpu"):
        jaxpr = jax.make_jaxpr(jkr.rules.calibrated)(np.zeros((N, 2)), np.zeros(N))
    assert jaxprs.racing_sums(jaxpr) and jaxprs.serial_turns(jaxpr, 1) > 2000


@pytest.mark.parametrize(("n", "d"), [(N, 1), (N, 16), (10**6, 1), (10**6, 2)])
def test_no_loop_of_a_search_depends_on_the_data(n, d):
    jaxpr = jaxprs.traced(lambda X: jkr.nearest_neighbors(X, X, 40), (n, d))
    assert "while" not in jaxprs.names(jaxpr)


def test_a_million_rows_meet_few_pairs_even_if_every_branch_is_taken():
    jaxpr = jaxprs.traced(jkr.fit, (10**6, 2), (10**6,))
    assert 1e10 < jaxprs.scores_ranked(jaxpr, LONGEST_WHILE) <= 1e11


def test_a_vmap_of_fits_has_one_budget(accelerator, quick_compiles):
    assert footprint(jax.vmap(jkr.fit), (64, 2000, 3), (64, 2000)) < 3e9


def test_nested_vmaps_of_estimates_have_one_budget(accelerator, quick_compiles):
    estimates = jax.vmap(jax.vmap(lambda X, y: jkr.kernel_estimate(X, y, X, 1.0)))
    assert footprint(estimates, (8, 8, N, 3), (8, 8, N)) < 3e9


@pytest.mark.portable
def test_vmap_in_parts_gives_each_member_its_own_answer(rng, accelerator, quick_compiles):
    X, y = rng.normal(size=(37, 1100, 2)), rng.normal(size=(37, 1100))

    def smooth(X, y):
        return jkr.kernel_estimate(X, y, X, 0.3)

    assert "scan" in jaxprs.names(jax.make_jaxpr(jax.vmap(smooth))(X, y))
    found = np.asarray(jax.vmap(smooth)(X, y))
    assert_close(found[[0, 36]], np.stack([smooth(X[i], y[i]) for i in (0, 36)]))


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_a_tpu_is_not_told_to_enable_x64(platform, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    x = np.arange(9.0)
    refused = [
        lambda: jkr.kernel_estimate(np.float32(x + 1e9), x, np.float32(1e9), 1.0),
        lambda: jkr.kernel_estimate(x, x + 1e12, 1.0, 1.0),
        lambda: jkr.ball_mass(np.arange(9) << 40, 0, [0.5], metric=jkr.metrics.hamming),
    ]
    for call in refused:
        with pytest.raises(ValueError, match=r"precision|int32") as error:
            call()
        assert ("x64" in str(error.value)) == (platform != "tpu")
