"""The derivatives of what a call does to one score, as both of our kernels trace them."""

import jax
from jax import Array

from jattn._backends.splitter.values import Unsupported
from jattn._engine.call import Call


def derivatives(
    call: Call, score: Array, d_score: Array, tangents: dict[int, Array]
) -> tuple[Array, Array]:
    """The gradient of the product, and how the modified score follows the leaves' tangents.

    In reverse mode, a table's gradient would be a whole table for each score. So that derivative is
    taken forward, and the kernel transposes it into additions to single entries.
    """
    leaves, tree = jax.tree.flatten(call)

    def of_leaves(changed: dict[int, Array]) -> Array:
        moved = [changed.get(i, x) for i, x in enumerate(leaves)]
        return jax.tree.unflatten(tree, moved).modified(score)

    try:
        (d_product,) = jax.vjp(call.modified, score)[1](d_score)
        return d_product, jax.linearize(of_leaves, {i: leaves[i] for i in tangents})[1](tangents)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise Unsupported(f"a derivative that JAX cannot take ({error})") from error
