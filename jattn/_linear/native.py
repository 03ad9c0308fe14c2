"""Both passes by the C++ kernel, which is the files `linear*` in `_backends/native/src`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jattn._backends.native import library
from jattn._linear.operands import Arithmetic, Pair, Tokens, by_head


def refusal(dtype: Any, how: Arithmetic) -> str | None:
    if dtype != jnp.float32:
        return "it computes in float32, and the call is in float64"
    if isinstance(how.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return "it multiplies in float32, and precision names another algorithm"
    return library.missing()


def forward(tokens: Tokens, state: Array, how: Arithmetic) -> Pair:
    results = jax.ShapeDtypeStruct(tokens.output_shape, tokens.q.dtype), by_head(state)
    output, after = _call(tokens, results[1:], results, how)
    return output, after.reshape(state.shape)


def backward(
    tokens: Tokens, state: Array, cotangents: Pair, how: Arithmetic
) -> tuple[Tokens, Array]:
    leaves, tree = jax.tree.flatten((tokens.floats(), state))
    return jax.tree.unflatten(tree, _call(tokens, (state, *cotangents), leaves, how))


def _call(tokens: Tokens, others: Any, results: Any, how: Arithmetic) -> Any:
    """The last argument is a state or its cotangent, and becomes the last result in place."""
    (*outer, states, seq, d_v), queries = tokens.v.shape, tokens.q.shape[-3]
    width = 0 if tokens.log_decay is None else tokens.log_decay.shape[-1]
    given = [x is not None for x in (tokens.beta, tokens.valid, tokens.starts)]
    sizes = math.prod(outer), states, queries, seq, tokens.k.shape[-1], d_v, width, *given
    arguments = jax.tree.leaves((tokens, others))
    call = jax.ffi.ffi_call(
        "jattn_linear", results, input_output_aliases={len(arguments) - 1: len(results) - 1}
    )
    return call(
        *arguments,
        sizes=np.array(sizes, np.int64),
        scale=np.float32(how.scale),
        instruction_set=library.forced_instruction_set(),
    )
