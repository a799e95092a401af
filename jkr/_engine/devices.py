"""Splits queries among the devices of a mesh. Each holds all the rows, and gets all the results."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jkr._jax import current_mesh


def split(function: Callable[[Any], Any], per_query: Any) -> Any:
    """`function(per_query)`, with a share of the first axis on each device of the current mesh.

    Only the outermost call splits, so the engine's loops may all use it, and still nest.
    """
    mesh, m = current_mesh.value, len(jax.tree.leaves(per_query)[0])
    if mesh is None or m == 0:
        return function(per_query)
    share = -(-m // mesh.size)

    def on_device(per_query: Any) -> Any:
        mine = jnp.minimum(lax.axis_index(mesh.axis_names) * share + jnp.arange(share), m - 1)
        with current_mesh(None):
            results = function(jax.tree.map(lambda leaf: leaf[mine], per_query))
        return jax.tree.map(lambda a: lax.all_gather(a, mesh.axis_names, tiled=True)[:m], results)

    whole = PartitionSpec()
    sharded = jax.shard_map(on_device, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    return sharded(per_query)
