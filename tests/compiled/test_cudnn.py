"""`auto` on a call that suits cuDNN, compiled for GPUs that are not here. Nothing is run."""

import re

import jax
import pytest
from jax import P

import jattn
from jattn import masks
from tests.support import gpus
from tests.support.cudnn_stand_ins import pretend_installed


def compiled_text(gpu, kind, devices, with_cudnn):
    def loss(q, k, v, n):
        return jattn.attention(q, k, v, mask=masks.causal() & masks.lengths(n)).astype("f4").var()

    mesh = gpus.mesh(gpu, kind, data=devices, model=devices)
    qkv = [jax.ShapeDtypeStruct((4, heads, 256, 64), "bfloat16") for heads in (8, 2, 2)]
    n = gpus.placed(mesh, P("data"), jax.ShapeDtypeStruct((4,), "int32"))
    with pytest.MonkeyPatch.context() as patch:
        if with_cudnn:
            pretend_installed(patch)
        step = jax.grad(loss, (0, 1, 2))
        return gpus.compile_for(mesh, step, *gpus.placed(mesh, P("data", "model"), qkv), n).hlo


@pytest.mark.parametrize("gpu", ["A100", "B200"])
def test_without_the_library_another_backend_compiles(apart, gpu):
    assert "__cudnn$fmha" not in apart(compiled_text, gpu, "Auto", 1, with_cudnn=False)


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="its XLA needs the library itself")
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_each_of_four_gpus_calls_it_on_its_own_share(apart, kind):
    text = apart(compiled_text, "H100", kind, 2, with_cudnn=True)
    calls = [line for line in text.splitlines() if 'target="__cudnn$fmha' in line]
    assert len(calls) == 2
    assert all("bf16[2,4,256,64]" in line and "s32[2]" in line for line in calls)
    assert not re.search("all-gather|all-to-all|collective-permute", text)
