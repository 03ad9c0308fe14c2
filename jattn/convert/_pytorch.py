"""Converts a `torch.nn.MultiheadAttention`, or its state dict."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jattn.convert._converted import Converted
from jattn.convert._parameters import Kernel, build
from jattn.convert._weights import check_weight
from jattn.linen import MultiHeadAttention

_SEPARATE = ("q_proj_weight", "k_proj_weight", "v_proj_weight")


def from_torch(
    state_dict: Any, num_heads: int | None = None, *, param_dtype: DTypeLike | None = None
) -> Converted:
    """Converts a `torch.nn.MultiheadAttention`, or its `state_dict()` with `num_heads`.

    Only the module records `dropout` and `add_zero_attn`. The result takes [batch, seq, features],
    whatever `batch_first` was. `param_dtype` is as in `from_pretrained`.
    """
    settings: dict[str, Any] = {}
    params: dict[str, Any] = {}
    if hasattr(module := state_dict, "add_zero_attn"):
        if num_heads not in (None, module.num_heads):
            raise ValueError(f"The module has {module.num_heads} heads. Leave out {num_heads=}.")
        state_dict, num_heads = module.state_dict(), module.num_heads
        settings = {"dropout_rate": module.dropout, "deterministic": True}
        if module.add_zero_attn:  # a key and a value of zeros are a sink whose score is 0
            settings["sinks"], params["sinks"] = True, np.zeros(module.num_heads)
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"from_torch needs a torch.nn.MultiheadAttention or its state dict, got "
            f"{type(state_dict).__name__}."
        )
    _check_names(set(state_dict))
    weights = {name: _to_numpy(tensor) for name, tensor in state_dict.items()}
    d_model = len(np.atleast_1d(weights["out_proj.weight"]))
    if not isinstance(num_heads, int | np.integer) or num_heads < 1 or d_model % num_heads:
        raise ValueError(
            f"num_heads must be a positive integer that divides the width {d_model}, "
            f"got {num_heads!r}. Pass module.num_heads."
        )

    def take(name: str, *shape: int) -> np.ndarray:
        return check_weight(name, weights[name], shape)

    if "in_proj_weight" in weights:
        matrices = np.split(take("in_proj_weight", 3 * d_model, d_model), 3)
    else:
        kdim, vdim = (np.atleast_1d(weights[name]).shape[-1] for name in _SEPARATE[1:])
        if kdim != vdim:
            raise ValueError(
                f"kdim={kdim} differs from vdim={vdim}, but the layer takes its keys and values "
                "from one context. Project them yourself and call jattn.attention."
            )
        widths = zip(_SEPARATE, (d_model, kdim, vdim), strict=True)
        matrices = [take(name, d_model, width) for name, width in widths]
    matrices.append(take("out_proj.weight", d_model, d_model))

    biases: list[np.ndarray | None] = [None] * 4
    if "in_proj_bias" in weights:
        biases[:3] = np.split(take("in_proj_bias", 3 * d_model), 3)
    if "out_proj.bias" in weights:
        biases[3] = take("out_proj.bias", d_model)
    heads = int(num_heads), d_model // int(num_heads)
    for name, matrix, bias in zip(("query", "key", "value"), matrices, biases, strict=False):
        params |= Kernel(name, matrix.shape[1:], heads).params(matrix, bias)
    params |= Kernel("out", heads, (d_model,)).params(matrices[3], biases[3])
    settings |= {"num_heads": heads[0], "num_kv_heads": heads[0], "d_k": heads[1]}
    return build(MultiHeadAttention, params, param_dtype, **settings)


def _check_names(names: set[str]) -> None:
    if names & {"bias_k", "bias_v"}:
        raise ValueError(
            "The weights 'bias_k' and 'bias_v' (add_bias_kv=True) have no counterpart in the "
            "layer. Append them to your own keys and values and call jattn.attention."
        )
    separate = "in_proj_weight" not in names and not names.isdisjoint(_SEPARATE)
    required = {"out_proj.weight", *(_SEPARATE if separate else ["in_proj_weight"])}
    unknown = sorted(names - required - {"in_proj_bias", "out_proj.bias"})
    missing = sorted(required - names)
    if unknown or missing:
        raise ValueError(
            f"This is not the state dict of one torch.nn.MultiheadAttention: unknown weights "
            f"{unknown[:8]}{' and more' if unknown[8:] else ''}, missing weights {missing}. "
            "For a layer inside a model, pass its own, such as block.self_attn.state_dict()."
        )


def _to_numpy(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu()
        if tensor.is_floating_point() and tensor.element_size() < 4:
            tensor = tensor.float()  # exact, and PyTorch cannot hand bfloat16 to NumPy
        return tensor.numpy()
    return np.asarray(tensor)
