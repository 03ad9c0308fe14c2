"""What `auto` gives compiles in every type, on six cards that are not here. Nothing is run.

The T4 has no bfloat16 arithmetic, so it gets every program. The others get every type, and
a few of the programs.
"""

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax import ShapeDtypeStruct as Type

import jattn
from jattn._check.cases import CHECKS
from tests.compiled import programs
from tests.support import gpus


def result_types(report):
    """From the first line of the compiled program."""
    return report.hlo.splitlines()[0].split("->")[1]


def compile_on(gpu, fn, *args):
    mesh = gpus.mesh(gpu)
    return result_types(gpus.compile_for(mesh, fn, *gpus.placed(mesh, P(), args)))


def every_type(gpu):
    def attend(arrays):
        return [jattn.attention(x, x, x, mask=jattn.masks.causal()) for x in arrays]

    types = ("bfloat16", "float16", "float32", "float64")
    with jax.enable_x64(True):
        return compile_on(gpu, attend, [Type((2, 3, 70, 64), each) for each in types])


def _layer(dtype):
    layer = jattn.MultiHeadAttention(num_heads=4, num_kv_heads=2, d_k=64, dtype=dtype)
    return layer, jax.eval_shape(layer.init, jax.random.key(0), Type((3, 1, 96), dtype))


def layer_gradient(gpu, dtype):
    layer, params = _layer(dtype)

    def loss(params, x):
        return layer.apply(params, x, mask=jattn.masks.causal()).astype(jnp.float32).var()

    return compile_on(gpu, jax.grad(loss), params, Type((3, 131, 96), dtype))


def decoding_step(gpu, stored):
    dtype = "bfloat16" if stored == "int8" else stored
    layer, params = _layer(dtype)
    sizes = {"batch": 3, "capacity": 1001, "num_kv_heads": 2, "d_k": 64}
    cache = jax.eval_shape(lambda: jattn.KVCache.create(**sizes, dtype=stored))

    def step(params, x, cache):
        return layer.apply(params, x, cache, method="decode")

    return compile_on(gpu, step, params, Type((3, 1, 96), dtype), cache)


def checked_case(gpu, name):
    case = CHECKS[name]
    return compile_on(
        gpu, lambda *inputs: case.results(*inputs, backend="tiled"), *case.draw(jnp.bfloat16)
    )


@pytest.mark.parametrize("gpu", gpus.GPUS)
def test_every_type(apart, gpu):
    results = apart(every_type, gpu)
    assert all(f"{each}[2,3,70,64]" in results for each in ("bf16", "f16", "f32", "f64"))


@pytest.mark.parametrize(
    ("gpu", "dtype"),
    [
        ("T4", "bfloat16"),
        ("T4", "float16"),
        ("T4", "float32"),
        ("L4", "float16"),
    ],
)
def test_the_layer(apart, gpu, dtype):
    assert "f32[96,4,64]" in apart(layer_gradient, gpu, dtype)


@pytest.mark.parametrize(
    ("gpu", "stored", "in_hlo"),
    [
        ("T4", "bfloat16", "bf16"),
        ("T4", "float16", "f16"),
        ("T4", "float32", "f32"),
        ("T4", "int8", "s8"),
        ("B200", "int8", "s8"),
    ],
)
def test_decoding(apart, gpu, stored, in_hlo):
    assert f"{in_hlo}[3,2,1001,64]" in apart(decoding_step, gpu, stored)


@pytest.mark.parametrize(("gpu", "name"), [*(("T4", name) for name in CHECKS), ("H100", "alibi")])
def test_the_cases_of_python_m_jattn(apart, gpu, name):
    like_the_output = "v" if name.startswith("linear") else "q"
    output = ",".join(map(str, CHECKS[name].shapes()[like_the_output]))
    assert f"bf16[{output}]" in apart(checked_case, gpu, name)


def test_the_training_step(apart):
    assert "f32[512,8,64]" in result_types(apart(programs.training_step, "T4", devices=1))
