"""Programs traced here lower for accelerators. That is not yet compiling or running them."""

import jax
import numpy as np
import pytest

import jattn
from jattn._backends.tiled import accelerator_tile
from jattn._dispatch import choice
from jattn._dispatch.options import Options
from jattn._engine.device import Device
from tests.support import layers

X = np.zeros((2, 1500, 12), "f4")


def lowered(backend, platform):
    layer = layers.Linen(12, num_heads=3, rope=jattn.Rope("half"), backend=backend)
    step = jax.jit(jax.value_and_grad(lambda x: layer(x, mask=jattn.masks.causal()).var()))
    return step.trace(X).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("backend", ["auto", "tiled", "reference"])
def test_the_layer_lowers_without_the_cpu_kernel(backend, platform):
    text = lowered(backend, platform)
    assert "dot_general" in text
    assert "custom_call" not in text


def test_native_is_what_auto_runs_on_a_cpu_and_never_falls_back(native):
    assert lowered("auto", "cpu").count("custom_call @jattn") == 2
    with pytest.raises(ValueError, match="only on a CPU"):
        lowered(native, "cuda")


@pytest.mark.parametrize(("length", "backend"), [(2048, "reference"), (8192, "tiled")])
def test_on_an_accelerator_auto_uses_plain_xla_while_the_scores_fit(length, backend):
    q = jax.ShapeDtypeStruct((4, 8, length, 64), np.float32)
    call = jax.eval_shape(Options.of((4, length)).on_grid, q, q, q)
    assert choice.choose("auto", call, Device("tpu", "TPU v5 lite")).name == backend
    assert accelerator_tile(call) == (4, 8, 1, 1024, 1024)
