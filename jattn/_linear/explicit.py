"""On an explicit mesh, each gather would have to be told how to split its result."""

from collections.abc import Callable
from typing import Any

import jax

from jattn._engine.sharding import shards


def as_if_automatic(fn: Callable[..., Any], results_like: Any) -> Callable[..., Any]:
    """Let XLA split `fn`'s steps, and split its results as these arrays are."""

    def call(*arguments: Any) -> Any:
        types = [jax.typeof(x) for x in jax.tree.leaves(arguments)]
        if not any(any(each.sharding.spec) for each in types):
            return fn(*arguments)
        with shards.on_mesh_of(arguments):
            mesh = shards.mesh_of(types)
            splits = jax.tree.map(
                lambda x: jax.NamedSharding(mesh, jax.typeof(x).sharding.spec), results_like
            )
            return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=splits)(
                *arguments
            )

    return call
