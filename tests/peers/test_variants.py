"""Variants that no converted checkpoint shows, against small random models in transformers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2_vl

import jattn
from jattn import masks
from tests.support import oracle
from tests.support.problems import normal

pytestmark = pytest.mark.usefixtures("promotion")
SIZES = {"hidden_size": 24, "intermediate_size": 20, "vocab_size": 50, "initializer_range": 0.3}
HEADS = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8}


def observe(family, **options):
    """Each layer's attention module, with what it was given and what it gave."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, pad_token_id=0, **SIZES, **options)
    model, seen = transformers.AutoModel.from_config(config, attn_implementation="eager"), []

    def record(module, args, kwargs, output):
        seen.append((module, kwargs["hidden_states"].numpy(), output[0].numpy()))

    model.eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter += 0.3 * torch.randn_like(parameter)
    for layer in model.layers:
        layer.self_attn.register_forward_hook(record, with_kwargs=True)
    model(torch.randint(1, 50, (2, 19)), use_cache=False)
    return seen


def parameters(module):
    matrices = {"query": module.q_proj, "key": module.k_proj, "value": module.v_proj}
    kernels = {name: each.weight.numpy().T.reshape(24, -1, 8) for name, each in matrices.items()}
    kernels["out"] = module.o_proj.weight.numpy().T.reshape(6, 8, 24)
    return {name: {"kernel": kernel} for name, kernel in kernels.items()}


def test_chunks_as_in_llama_4():
    options = {"attention_chunk_size": 5, "use_qk_norm": False, "moe_layers": []}
    options |= {"num_hidden_layers": 1, "intermediate_size_mlp": 20}
    ((module, x, y),) = observe("llama4_text", **HEADS, **options)
    layer = jattn.MultiHeadAttention(6, 8, num_kv_heads=2, rope=jattn.Rope("interleaved", 500_000))
    layer = layer.bind({"params": parameters(module)})
    oracle.assert_close(layer(x, mask=masks.chunked(5)), y)
    cache = layer.init_cache(batch=2, capacity=5, window=4)
    for part in np.s_[:, :13], np.s_[:, 13:14], np.s_[:, 14:]:
        output, cache = layer.decode(x[part], cache, mask=masks.chunked(5))
        oracle.assert_close(output, y[part])


def test_scanned_layers_alternate_their_windows_as_in_gemma_2():
    options = {"sliding_window": 4, "query_pre_attn_scalar": 8, "attn_logit_softcapping": 3.0}
    modules, x, y = zip(*observe("gemma2", num_hidden_layers=4, **HEADS, **options), strict=True)
    x, y, windows = np.stack(x), np.stack(y), np.array([3, 99, 3, 99])

    class Block(nn.Module):
        @nn.compact
        def __call__(self, stack, x, window, index):
            rope, how = jattn.Rope("half"), {"score_mod": jattn.scores.soft_cap(3.0)}
            attend = jattn.MultiHeadAttention(6, 8, num_kv_heads=2, rope=rope, name="attend")
            full = attend(x, mask=masks.window(window), **how)
            steps, stack = attend.decode(x, stack, layer=index, mask=masks.window(window), **how)
            return stack, (full, steps)

    params = jax.tree.map(lambda *each: np.stack(each), *map(parameters, modules))
    blocks = nn.scan(Block, variable_axes={"params": 0})().bind({"params": {"attend": params}})
    stack = jattn.KVCache.create(batch=(4, 2), capacity=40, num_kv_heads=2, d_k=8)
    stack, (full, first) = blocks(stack, x[:, :, :18], windows, jnp.arange(4))
    _, (_, last) = blocks(stack, x[:, :, 18:], windows, jnp.arange(4))
    oracle.assert_close(full, y[:, :, :18])
    oracle.assert_close(np.concatenate([first, last], 2), y)


def test_axial_rope_as_in_qwen2_vls_vision_tower():
    config = transformers.Qwen2VLVisionConfig(embed_dim=48, num_heads=3)
    x, positions = normal(0, 20, 3, 16), np.stack(np.divmod(np.arange(20), 5), -1)
    peer = torch.tensor(x)
    angles = qwen2_vl.Qwen2VLVisionRotaryEmbedding(config)(peer, torch.tensor(positions))
    wanted, _ = qwen2_vl.apply_rotary_pos_emb_vision(peer, peer, *angles)
    turned = jattn.Rope("half", sections=(4, 4), axial=True)(x.swapaxes(0, 1), positions)
    oracle.assert_close(turned.swapaxes(0, 1), wanted.numpy())


def test_latent_attention_is_deepseeks():
    theirs = {"q_lora_rank": 10, "kv_lora_rank": 12, "qk_nope_head_dim": 7, "qk_rope_head_dim": 4}
    theirs |= {"v_head_dim": 5, "num_attention_heads": 3, "num_key_value_heads": 3}
    ((module, x, y),) = observe("deepseek_v3", num_hidden_layers=1, **theirs)
    ours = {"query_rank": 10, "latent_rank": 12, "d_k": 7, "d_rope": 4, "d_v": 5}
    rope = jattn.Rope("interleaved")
    layer = jattn.nnx.LatentAttention(3, 24, **ours, rope=rope, rngs=nnx.Rngs(0))
    key, value = np.split(module.kv_b_proj.weight.numpy().T.reshape(12, 3, -1), [7], -1)
    layer.key.kernel[...], layer.value.kernel[...] = key, value
    for variable, peer in (
        (layer.query_down.kernel, module.q_a_proj),
        (layer.query_norm.scale, module.q_a_layernorm),
        (layer.query.kernel, module.q_b_proj),
        (layer.latent.kernel, module.kv_a_proj_with_mqa),
        (layer.latent_norm.scale, module.kv_a_layernorm),
        (layer.out.kernel, module.o_proj),
    ):
        variable[...] = jnp.asarray(peer.weight.numpy().T).reshape(variable.shape)
    oracle.assert_close(layer(x, mask=masks.causal()), y)
    _, cache = layer.decode(x, layer.init_cache(batch=2, capacity=19), np.array([18, 11]))
    step, cache = layer.decode(x[[0, 1], [18, 11], None], cache)
    oracle.assert_close(step, y[[0, 1], [18, 11], None])
    assert cache.k.size + cache.v.size == 2 * 19 * (12 + 4)
