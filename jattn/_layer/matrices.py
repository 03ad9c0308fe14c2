"""The textbook's four matrices, traced as a layer."""

from functools import partial
from typing import Any

from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jattn._core.checks import as_array, check_keywords
from jattn._dispatch.attention import MAX_WEIGHT_BYTES
from jattn._layer.inputs import CALL_KEYWORDS, Inputs
from jattn._layer.parameters import Params
from jattn._layer.projection import project
from jattn._layer.settings import PROJECTIONS, Settings, check
from jattn._layer.steps import Layer
from jattn._layer.trace import Trace
from jattn.rope import Rope


def trace(
    x: ArrayLike,
    w_q: ArrayLike,
    w_k: ArrayLike,
    w_v: ArrayLike,
    w_o: ArrayLike,
    num_heads: int,
    *,
    context: ArrayLike | None = None,
    scale: float | None = None,
    rope: Rope | None = None,
    precision: PrecisionLike = None,
    max_weight_bytes: int = MAX_WEIGHT_BYTES,
    **options: Any,
) -> Trace:
    """Every step of attention with these four matrices, each [features in, features out].

    The other keywords are a layer call's: `mask`, `bias`, `score_mod`, `positions`, `q_offset`.

    >>> w = jnp.eye(512)
    >>> trace(jnp.ones((4, 16, 512)), w, w, w, w, num_heads=4).weights.shape
    (4, 4, 16, 16)
    """
    own = "scale", "rope", "precision", "max_weight_bytes"
    check_keywords("trace", options, (*CALL_KEYWORDS, *own))
    settings = Settings(
        num_heads, scale=scale, rope=rope, precision=precision, max_weight_bytes=max_weight_bytes
    )
    check(settings)
    inputs = Inputs.of(settings, None, x, context, **options)
    matrices = (as_array("A weight matrix", w) for w in (w_q, w_k, w_v, w_o))
    params = _as_parameters(num_heads, *inputs.tokens.features, *matrices)
    projections = {
        name: partial(project, **each, bias=None, from_heads=name == "out", precision=precision)
        for name, each in params.items()
    }
    return Layer(settings, params, params, projections).trace(inputs)


def _as_parameters(
    heads: int, features: int, context_features: int, w_q: Array, w_k: Array, w_v: Array, w_o: Array
) -> Params:
    """The parameter tree for the textbook's four matrices."""
    try:
        query = w_q.reshape(features, heads, w_q.shape[1] // heads)
        key = w_k.reshape(context_features, w_k.shape[1] // query.shape[2], query.shape[2])
        value = w_v.reshape(context_features, key.shape[1], w_v.shape[1] // key.shape[1])
        out = w_o.reshape(heads, value.shape[2], w_o.shape[1])
    except (TypeError, IndexError, ZeroDivisionError) as error:
        raise ValueError(
            f"Expected w_q [{features}, {heads}*d_k], w_k [{context_features}, kv_heads*d_k], "
            f"w_v [{context_features}, kv_heads*d_v] and w_o [{heads}*d_v, any], "
            f"got {w_q.shape}, {w_k.shape}, {w_v.shape} and {w_o.shape}."
        ) from error
    kernels = zip(PROJECTIONS, (query, key, value, out), strict=True)
    return {name: {"kernel": kernel} for name, kernel in kernels}
