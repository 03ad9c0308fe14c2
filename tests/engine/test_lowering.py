"""Programs traced here lower for accelerators. That is not yet compiling or running them."""

import jax
import numpy as np
import pytest

import jattn
from jattn._backends.tiled import accelerator_tile
from jattn._dispatch import choice
from jattn._dispatch.options import Options
from jattn._engine.device import Device
from jattn._engine.keys import Keys
from tests.support import layers, oracle
from tests.support.problems import normal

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
    call = jax.eval_shape(Options.of((4, length)).on_grid, q, Keys(q, q))
    assert choice.choose("auto", call, Device("tpu", "TPU v3")).name == backend
    assert accelerator_tile(call) == (4, 8, 1, 1024, 1024)


@pytest.mark.parametrize(
    ("platform", "dtype", "operand"),
    [("cuda", "bfloat16", "bf16"), ("cuda", "float16", "f16"), ("tpu", "bfloat16", "bf16")],
)
def test_an_accelerator_multiplies_half_precision_as_it_is(platform, dtype, operand):
    def products(platform):
        step = jax.jit(jax.grad(lambda q: jattn.attention(q, q, q, backend="tiled").sum()))
        with jax.default_matmul_precision("default"):
            traced = step.trace(jax.ShapeDtypeStruct((2, 2048, 16), dtype))
            text = traced.lower(lowering_platforms=(platform,)).as_text()
        return [line for line in text.splitlines() if "dot_general" in line]

    assert len(products(platform)) >= 7
    for line in products(platform):
        assert f"lhs_precision_type = {operand}, rhs_precision_type = {operand}" in line
        assert "accumulation_type = f32" in line
    assert not any("precision_type" in line for line in products("cpu"))


def linen_layer(backend):
    layer = layers.Linen(8, num_heads=2, rope=jattn.Rope("half"), backend=backend)
    return lambda x: layer(x, mask=jattn.masks.causal())


@pytest.mark.parametrize("shape", ["b, 6, 8", "b, n, 8", "3, 6, 8"])
@pytest.mark.parametrize(
    "build",
    [
        lambda: linen_layer("auto"),
        lambda: lambda x: jattn.compat.dot_product_attention(*[x[:, :, None]] * 3, is_causal=True),
        lambda: lambda x: jattn.compat.flax_attention_fn(*[x[:, :, None]] * 3),
        lambda: lambda x: jattn.attention(x, x, x, mask=jattn.masks.lengths(4), q_offset=1),
    ],
    ids=["layer", "jax.nn", "flax", "attention"],
)
def test_auto_exports_with_known_and_symbolic_sizes(build, shape):
    x, function = normal(0, 3, 6, 8), build()
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), x.dtype)
    oracle.assert_close(jax.export.export(jax.jit(function))(spec).call(x), function(x))


def test_a_symbolic_width_exports():
    x, function = normal(0, 3, 6, 8), jax.jit(lambda x: jattn.attention(x, x, x))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("h, n, d"), x.dtype)
    oracle.assert_close(jax.export.export(function)(spec).call(x), function(x))


@pytest.mark.parametrize("backend", ["tiled", "native"])
def test_a_named_backend_refuses_symbolic_sizes(backend):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 6, 8"), np.float32)
    with pytest.raises(ValueError, match=r"symbolic.*'reference'"):
        jax.export.export(jax.jit(linen_layer(backend)))(spec)
