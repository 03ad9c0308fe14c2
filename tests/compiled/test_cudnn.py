"""`auto` on a call that suits cuDNN, compiled for GPUs that are not here. Nothing is run."""

import re

import jax
import pytest
from jax import P

import jattn
from jattn import masks
from tests.support import gpus
from tests.support.cudnn_stand_ins import pretend_installed

pytestmark = pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="its XLA needs the library")


def sharded_step(kind):
    def loss(q, k, v, n):
        return jattn.attention(q, k, v, mask=masks.causal() & masks.lengths(n)).astype("f4").var()

    mesh = gpus.mesh("H100", kind, data=2, model=2)
    qkv = [jax.ShapeDtypeStruct((4, heads, 256, 64), "bfloat16") for heads in (8, 2, 2)]
    n = gpus.placed(mesh, P("data"), jax.ShapeDtypeStruct((4,), "int32"))
    with pytest.MonkeyPatch.context() as patch:
        pretend_installed(patch)
        step = jax.grad(loss, (0, 1, 2))
        return gpus.compile_for(mesh, step, *gpus.placed(mesh, P("data", "model"), qkv), n).hlo


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_each_of_four_gpus_calls_it_on_its_own_share(apart, kind):
    text = apart(sharded_step, kind)
    calls = [line for line in text.splitlines() if 'target="__cudnn$fmha' in line]
    assert len(calls) == 2
    assert all("bf16[2,4,256,64]" in line and "s32[2]" in line for line in calls)
    assert not re.search("all-gather|all-to-all|collective-permute", text)


def decoding_step(batch, capacity):
    """Of the layer, with 32 heads on 8, and the cache's size in bytes."""
    layer = jattn.MultiHeadAttention(num_heads=32, num_kv_heads=8, d_k=128, dtype="bfloat16")
    x = jax.ShapeDtypeStruct((batch, 1, 64), "bfloat16")
    params = jax.eval_shape(layer.init, jax.random.key(0), x)
    sizes = {"capacity": capacity, "num_kv_heads": 8, "d_k": 128, "dtype": "bfloat16"}
    cache = jax.eval_shape(lambda: jattn.KVCache.create(batch=batch, **sizes))

    def step(params, x, cache):
        return layer.apply(params, x, cache, method="decode")

    mesh = gpus.mesh("A100")
    arguments = gpus.placed(mesh, P(), (params, x, cache))
    with pytest.MonkeyPatch.context() as patch, jax.default_matmul_precision(None):
        pretend_installed(patch)
        return gpus.compile_for(mesh, step, *arguments, donate=2), 4 * cache.k.size


@pytest.mark.parametrize(("batch", "capacity"), [(8, 8192), (3, 8191)])
def test_a_decoding_step_gives_it_the_cache_without_a_copy(apart, batch, capacity):
    report, cache_bytes = apart(decoding_step, batch, capacity)
    assert report.hlo.count('target="__cudnn$fmha') == 1
    assert report.temporary_bytes < cache_bytes / 10
