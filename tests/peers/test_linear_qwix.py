"""Qwix finds `LinearAttention`'s projections, and leaves its recurrence alone."""

import jax
import numpy as np
import pytest
import qwix

import jattn
from tests.support.linear import assert_close, layer_output


@pytest.mark.usefixtures("promotion")
def test_lora_equals_the_merged_kernels():
    rule = qwix.LoraRule(module_path="query|beta|out", rank=2, alpha=2.0)
    layer = jattn.LinearAttention(2, d_k=5, d_v=7, backend="tiled")
    model = qwix.apply_lora_to_model(layer, qwix.LoraProvider([rule]))
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, 9)).astype(np.float32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    params = jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(x.dtype), shapes)["params"]
    merged = dict(params)
    for name in ("query", "beta", "out"):
        kernel, a, b = (params[name][f"kernel{end}"] for end in ("", "_lora_a", "_lora_b"))
        merged[name] = {
            "kernel": kernel + (a.reshape(-1, 2) @ b.reshape(2, -1)).reshape(kernel.shape)
        }
    assert_close(jax.jit(model.apply)({"params": params}, x), layer_output(merged, x))
