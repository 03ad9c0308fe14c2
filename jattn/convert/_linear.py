"""Reads a `LinearAttention`."""

import math
from typing import Any

import numpy as np

from jattn.convert._config import Config
from jattn.convert._family import LinearFamily
from jattn.convert._parameters import Kernel, Params, Plan, read_projections
from jattn.convert._weights import Weights, check_weight
from jattn.linen import LinearAttention


def plan_linear(family: LinearFamily, config: Config, layer: int) -> Plan:
    if config.get("hidden_act", str, "silu") not in ("silu", "swish"):  # it follows the convolution
        raise config.refusal("hidden_act", "'silu' in a layer of linear attention")
    heads, key_heads = config.size("linear_num_value_heads"), config.size("linear_num_key_heads")
    if heads % key_heads:
        raise config.refusal("linear_num_key_heads", f"a divisor of the {heads} value heads")
    settings: dict[str, Any] = {
        "num_heads": heads,
        "num_key_heads": key_heads,
        "d_k": config.size("linear_key_head_dim"),
        "d_v": config.size("linear_value_head_dim"),
        "conv_size": config.size("linear_conv_kernel_dim"),
        "norm_epsilon": config.get("rms_norm_eps", float, 1e-6),
    }
    settings |= family.settings(config, layer)
    kernels = _kernels(config.size("hidden_size"), settings)
    groups = key_heads if family.interleaved_heads else 1

    def read(module: Weights) -> Params:
        params = read_projections(module, family.projections, kernels, groups=lambda _: groups)
        norm = module.take(f"{module.spelling(family.norm)}.weight", settings["d_v"])
        params |= _convolutions(module, kernels, settings["conv_size"])
        return params | _decay(module, kernels["a"].outputs) | {"out_norm": {"scale": norm}}

    return Plan(LinearAttention, settings, family.module, read)


def _kernels(width: int, settings: dict[str, Any]) -> dict[str, Kernel]:
    heads, d_k, d_v = settings["num_heads"], settings["d_k"], settings["d_v"]
    rank, decays = settings.get("gate_rank"), d_k if settings.get("decay") == "feature" else 1
    kernels = {
        "q": Kernel("query", (width,), (settings["num_key_heads"], d_k)),
        "k": Kernel("key", (width,), (settings["num_key_heads"], d_k)),
        "v": Kernel("value", (width,), (heads, d_v)),
        "b": Kernel("beta", (width,), (heads, 1)),
        "a": Kernel("decay", (rank or width,), (heads, decays)),
        "g": Kernel("gate", (rank or width,), (heads, d_v)),
        "o": Kernel("out", (heads, d_v), (width,)),
    }
    if rank:
        kernels["A"] = Kernel("decay_down", (width,), (1, rank))
        kernels["G"] = Kernel("gate_down", (width,), (1, rank))
    return kernels


def _convolutions(module: Weights, kernels: dict[str, Kernel], taps: int) -> Params:
    """The file holds one convolution over q, k and v together, or one for each."""
    sizes = {letter: math.prod(kernels[letter].outputs) for letter in "qkv"}
    if module.has("q_conv1d.weight"):  # transformers saves three equal parts, whatever the sizes
        names = [f"{letter}_conv1d.weight" for letter in sizes]
        joined = np.concatenate([module.take(name, None, 1, taps) for name in names])
    else:
        joined = module.take("conv1d.weight", None, 1, taps)
    check_weight(f"{module.prefix}conv1d.weight", joined, (sum(sizes.values()), 1, taps))
    parts = np.split(joined, [sizes["q"], sizes["q"] + sizes["k"]])
    return {
        f"{kernels[letter].name}_conv": part.T.reshape(taps, *kernels[letter].outputs)
        for letter, part in zip(sizes, parts, strict=True)
    }


def _decay(module: Weights, shape: tuple[int, ...]) -> Params:
    heads, each = shape
    rate, bias = (module.spelling(f"{n}|forget_gate.{n}", "") for n in ("A_log", "dt_bias"))
    return {
        "A_log": module.take(rate, *((heads,) if each == 1 else (1, 1, heads, 1))).reshape(heads),
        "dt_bias": module.take(bias, heads * each).reshape(shape),
    }
