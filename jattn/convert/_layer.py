"""`Converted`, which every converter returns, and how it is built from PyTorch's matrices."""

import dataclasses
import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike, DTypeLike

from jattn.linen import MultiHeadAttention
from jattn.masks import Mask
from jattn.scores import ScoreMod, chain

if TYPE_CHECKING:
    from flax.nnx import Rngs

    from jattn.nnx import MultiHeadAttention as NnxAttention
else:
    Rngs = NnxAttention = Any

_METHODS_WITH_CONTEXT = ("__call__", "trace", "statistics", "project_heads")
_UNMASKED_METHODS = ("project_context", "project_heads", "project_output", "init_cache")


@struct.dataclass
class Converted:
    """One attention layer, with all that it needs to compute what it did in its model.

    It is a pytree, so it can be an argument of a jitted function.

    Attributes:
        module: a `jattn.MultiHeadAttention`.
        variables: its parameters, for `module.apply`.
        mask: what the model always masks in this layer, or None. Padding is the caller's.
        score_mod: the model's position bias or cap on the scores, or None.
        cross: whether it is cross-attention, to be called with `(x, context)`.
    """

    module: MultiHeadAttention = struct.field(pytree_node=False)
    variables: dict[str, Any]
    mask: Mask | None = None
    score_mod: ScoreMod | None = None
    cross: bool = struct.field(pytree_node=False, default=False)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        """Calls `module.apply`, combining the model's mask and score_mod with any given."""
        method = options.get("method") or "__call__"
        method = getattr(method, "__name__", method)
        context = inputs[1] if len(inputs) > 1 else options.get("context")
        is_self_attention = context is None and method in _METHODS_WITH_CONTEXT
        if self.cross and (is_self_attention or method == "decode"):
            raise ValueError("This is cross-attention: call it with (x, the encoder's output).")
        if method not in _UNMASKED_METHODS:
            for name, join in (("mask", operator.and_), ("score_mod", chain)):
                own, given = getattr(self, name), options.get(name)
                if own is not None:
                    options[name] = own if given is None else join(own, given)
        return self.module.apply(self.variables, *inputs, **options)

    def to_nnx(self, *, rngs: Rngs | None = None) -> NnxAttention:
        """The NNX layer with the same settings and parameters. `rngs` seeds its dropout.

        A layer holds no mask: pass this record's `mask` and `score_mod` to its calls.
        """
        # Only here, as NNX can fail to import where linen works. Our module says why.
        from jattn.nnx import MultiHeadAttention as Layer
        from jattn.nnx import nnx

        fields = {field.name for field in dataclasses.fields(self.module)} - {"parent", "name"}
        params = self.variables["params"]
        layer = Layer(
            in_features=len(params["query"]["kernel"]),
            in_kv_features=len(params["key"]["kernel"]),
            rngs=nnx.Rngs(0) if rngs is None else rngs,
            **{name: getattr(self.module, name) for name in fields},
        )
        nnx.update(layer, params)
        return layer


class Linear(NamedTuple):
    """A projection as PyTorch stores it: `weight` is [outputs, inputs], all heads joined."""

    weight: np.ndarray
    bias: np.ndarray | None


def assemble(
    projections: Mapping[str, Linear],
    num_heads: int,
    param_dtype: DTypeLike | None,
    others: Mapping[str, Any] | None = None,
    **options: Any,
) -> Converted:
    """Builds the layer from its "query", "key", "value", "out" and maybe "gate", and `others`."""
    d_k = len(projections["query"].weight) // num_heads
    params: dict[str, dict[str, np.ndarray]] = {}
    for name, (weight, bias) in projections.items():
        outputs, inputs = weight.shape
        shape = (num_heads, d_k, outputs) if name == "out" else (inputs, outputs // d_k, d_k)
        params[name] = {"kernel": weight.T.reshape(shape)}
        if bias is not None:
            params[name]["bias"] = bias if name == "out" else bias.reshape(shape[1:])
    biased = tuple(name for name in params if "bias" in params[name])
    params |= others or {}

    dtype = _storage_dtype(projections["query"].weight, param_dtype)
    module = MultiHeadAttention(
        num_heads=num_heads,
        d_k=d_k,
        num_kv_heads=len(projections["key"].weight) // d_k,
        use_bias=biased if 0 < len(biased) < len(projections) else bool(biased),
        gate="gate" in projections,
        param_dtype=dtype,
        **options,
    )
    return Converted(module, {"params": jax.tree.map(lambda w: jnp.array(w, dtype), params)})


def _storage_dtype(weight: ArrayLike, param_dtype: DTypeLike | None) -> np.dtype:
    """The type asked for, or else float32, or float64 if both the weight and JAX have it."""
    if param_dtype is None:
        return jnp.dtype(jnp.float64 if jnp.result_type(weight) == jnp.float64 else jnp.float32)
    if not jnp.issubdtype(param_dtype, jnp.floating):
        raise TypeError(f"param_dtype must be a float type such as jnp.float32, got {param_dtype}.")
    return jnp.dtype(param_dtype)


def check_weight(name: str, weight: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if not jnp.issubdtype(weight.dtype, jnp.floating):
        raise TypeError(f"Weight {name!r} must be floating, got {weight.dtype}. Dequantize it.")
    if weight.shape != shape:
        raise ValueError(
            f"Weight {name!r} has shape {weight.shape}, but the layer's sizes call for {shape}. "
            "Check that the weights and their configuration belong to the same model."
        )
    return weight
