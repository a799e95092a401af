"""The checks of test_mesh.py: `python sharded.py CHECK`, in a process with several devices."""

import collections
import functools
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import assert_close, sample

import jkr


def same(function, *arguments, mesh, tolerance=1e-4):
    found = function(*arguments, mesh=mesh)
    assert_close(found, function(*arguments, mesh=None), tolerance)
    assert any(len(leaf.devices()) == mesh.size for leaf in jax.tree.leaves(found))


def slopes(function):
    def total(*arguments, mesh):
        return jnp.sin(jax.tree.leaves(function(*arguments, mesh=mesh))[0]).sum()

    return lambda *a, mesh: jax.grad(total, range(len(a)))(*a, mesh=mesh)


def queries():
    mesh, (X, y, asked, _) = jax.make_mesh((2, 2), ("a", "b")), sample(n=61, m=7)
    select = functools.partial(jkr.select_bandwidth, rule=jkr.rules.plug_in(X, y, knots=20))
    nearest = functools.partial(jkr.nearest_neighbors, num_neighbors=3)
    for function, *arguments in [
        (jkr.kernel_estimate, X, y, asked, np.linspace(0.3, 1, 7)),
        (select, X, y, asked),
        (nearest, X, asked),
    ]:
        same(function, *arguments, mesh=mesh)
        same(slopes(function), *arguments, mesh=mesh)
    same(jkr.kernel_estimate, X, y, asked[0], 0.5, mesh=mesh)  # fewer queries than devices
    same(nearest, *sample(n=50_001, m=2051)[::2], mesh=mesh)  # each device asks a tree
    lines = functools.partial(
        jkr.kernel_estimate, h=2.0, degree=1
    )  # enough LAPACK to fill the pool
    same(lines, *sample(m=4001, d=12)[:3], mesh=mesh, tolerance=1e-3)
    curves = np.stack([y, -y])
    same(
        lambda ys, mesh: jax.vmap(lambda y: jkr.kernel_estimate(X, y, asked, 0.5, mesh=mesh))(ys),
        curves,
        mesh=mesh,
    )

    expected = jkr.kernel_estimate(X, y, asked[:4], 0.5)
    spread = jax.device_put(asked[:4], NamedSharding(mesh, PartitionSpec(("a", "b"))))
    estimate = functools.partial(jkr.kernel_estimate, X, y, h=0.5, mesh=mesh)
    assert_close(jax.jit(estimate)(spread), expected)
    with jax.set_mesh(mesh):
        assert_close((estimate(spread), jax.jit(estimate)(spread)), (expected, expected))


def shares():
    """The metric reports which queries each device shows it. Rows are negative, queries are not."""
    mesh, seen = jax.make_mesh((4,), ("a",)), collections.defaultdict(set)

    def report(device, points):
        seen[int(device)].update(int(each) for each in np.ravel(points) if each >= 0)
        return np.zeros_like(points)

    def metric(a, b):
        if not jax.sharding.get_abstract_mesh().manual_axes:
            return abs(a - b)
        device = jax.lax.axis_index("a")
        return abs(a - b) + jax.pure_callback(report, a, device, a, vmap_method="sequential")

    X, asked = -np.arange(1.0, 6), np.arange(15.0)
    rule = jkr.rules.plug_in(X, X, knots=3, metric=metric)
    for call in [
        lambda: jkr.kernel_estimate(X, X, asked, 1.0, metric=metric, mesh=mesh),
        lambda: jkr.select_bandwidth(X, X, asked, rule, mesh=mesh),
        lambda: jkr.nearest_neighbors(X, asked, 2, metric=metric, mesh=mesh),
    ]:
        seen.clear()
        jax.block_until_ready(call())
        assert seen == {i: set(range(15)[4 * i : 4 * i + 4]) for i in range(4)}, seen


def gathers(function, *arguments):
    """The lengths of the shares that a traced call's devices hand to each other."""
    text = jax.jit(function).lower(*arguments).as_text()
    return {int(n) for n in re.findall(r"all_gather.*: \(tensor<(\d+)x", text)}


def training():
    mesh, (X, y, asked, _) = jax.make_mesh((4,), ("a",)), sample(n=63, m=7)
    learn = functools.partial(jkr.vsm.fit, steps=3)
    reports = []  # plain descent shows a wrongly scaled gradient, which Adam would hide
    same(
        functools.partial(learn, optimizer=optax.sgd(1.0), callback=reports.append), X, y, mesh=mesh
    )
    jax.effects_barrier()
    assert [each.step for each in reports] == [1, 2, 3] * 2
    assert gathers(functools.partial(learn, mesh=mesh), X, y) == {16}

    model, alone = jkr.fit(X, y[:, 0], mesh=mesh), jkr.fit(X, y[:, 0])
    assert_close(jkr.predict(model, asked, mesh=mesh), jkr.predict(alone, asked), 5e-3)
    assert_close(jkr.predict(model, asked), jkr.predict(model, asked, mesh=mesh))
    assert gathers(functools.partial(jkr.predict, mesh=mesh), alone, asked) == {2}
    assert gathers(functools.partial(jkr.fit, mesh=mesh), X, y) == {16, 32}  # of 63 rows, and 128
    same(slopes(functools.partial(jkr.predict, alone)), asked, mesh=mesh, tolerance=1e-3)


def hosts():
    mesh, (X, y, asked, _) = Mesh(jax.devices(), "a"), sample(n=61, m=7)
    assert jax.process_count() == 2

    def curve(x, y, asked, mesh):
        return jkr.predict(jkr.fit(x, y, mesh=mesh), asked, mesh=mesh).mean

    same(jkr.kernel_estimate, X, y, asked, 0.5, mesh=mesh)
    same(slopes(jkr.kernel_estimate), X, y, asked, 0.5, mesh=mesh)
    same(functools.partial(jkr.vsm.fit, steps=3), X, y, mesh=mesh, tolerance=1e-3)
    line = X[:, 0], y[:, 0], asked[:, 0]
    assert_close(curve(*line, mesh), curve(*line, None), 1e-3)


if __name__ == "__main__":
    if sys.argv[1] == "hosts":
        address = f"127.0.0.1:{sys.argv[2]}"
        jax.distributed.initialize(
            address,
            2,
            int(sys.argv[3]),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    globals()[sys.argv[1]]()
