"""Splits queries among the devices of a mesh.

Every device runs the whole function on all the data. At each loop over queries it takes only its
share, and then gathers the others' results.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

axes = jax.make_user_context(())  # the names of the mesh's axes, while the devices work in step


def checked(mesh: Any) -> Mesh | None:
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, and static under jit; got {mesh!r}")
    return mesh


def on_each(function: Callable[..., Any], mesh: Mesh, *arguments: Any) -> Any:
    """`function(*arguments)`, inside which `split` uses the mesh."""

    def together(*arguments: Any) -> Any:
        with axes(mesh.axis_names):
            return function(*arguments)

    whole = PartitionSpec()
    in_use = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arguments)]
    if any(each.explicit_axes for each in (*in_use, jax.sharding.get_abstract_mesh())):
        arguments = jax.sharding.reshard(arguments, NamedSharding(mesh, whole))
    else:  # results with explicit axes would need `jax.set_mesh` around whatever follows
        mesh = Mesh(mesh.devices, mesh.axis_names)
    sharded = jax.shard_map(together, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    return sharded(*arguments)


def split(function: Callable[[Any], Any], per_query: Any) -> Any:
    """`function(per_query)`, with a share of the first axis on each device.

    Only the outermost call splits, so the engine's loops may all use it, and still nest.
    """
    names, m = axes.value, len(jax.tree.leaves(per_query)[0])
    if not names or m == 0:
        return function(per_query)
    share = -(-m // lax.axis_size(names))
    mine = jnp.minimum(lax.axis_index(names) * share + jnp.arange(share), m - 1)
    with axes(()):
        results = function(jax.tree.map(lambda leaf: leaf[mine], per_query))
    return jax.tree.map(lambda leaf: lax.all_gather(leaf, names, tiled=True)[:m], results)


def averaged_over_devices(params: Any) -> Any:
    """`params`, but a gradient that passes through `split` is then whole on every device."""
    return lax.pmean(params, axes.value) if axes.value else params


def is_first() -> Array | bool:
    return lax.axis_index(axes.value) == 0 if axes.value else True
