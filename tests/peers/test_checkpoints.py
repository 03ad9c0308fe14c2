"""Converted layers against the same ones inside transformers. `pytest -s` shows the errors."""

import jax
import numpy as np
import pytest
import torch
import transformers
from transformers.models.t5.modeling_t5 import T5Attention

from jattn import attention, convert, masks, positions, scores

TOLERANCE = 5e-6  # times the largest output
LENGTH = 150  # beyond T5's last bucket
VALID = np.ones((3, LENGTH), bool)
VALID[1, 97:] = VALID[2, :41] = False

# For each family: the module that receives the layer's input, and the one that gives its output.
TAPS = {
    "gpt2": ("h.{}.attn.c_attn", "h.{}.attn.c_proj"),
    "bert": ("encoder.layer.{}.attention.self.query", "encoder.layer.{}.attention.output.dense"),
    "t5": ("encoder.block.{}.layer.0.SelfAttention.q", "encoder.block.{}.layer.0.SelfAttention.o"),
    "llama": ("layers.{}.self_attn.q_proj", "layers.{}.self_attn.o_proj"),
}


def load(name):
    is_t5 = transformers.AutoConfig.from_pretrained(name).model_type == "t5"
    kind = transformers.T5EncoderModel if is_t5 else transformers.AutoModel
    return kind.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")


def assert_matches_transformers(name, layer, backends):
    model, seen = load(name), {}
    first, last = (
        model.get_submodule(path.format(layer))
        for path in TAPS.get(model.config.model_type, TAPS["llama"])
    )
    first.register_forward_hook(lambda _, args, out: seen.update(x=args[0].numpy().copy()))
    last.register_forward_hook(lambda _, args, out: seen.update(y=out.numpy().copy()))
    converted = convert.from_pretrained(name, layer)
    ours, theirs = {}, {}
    if converted.module.rope:
        ours["positions"] = positions.from_padding(VALID)
        theirs["position_ids"] = torch.tensor(VALID).cumsum(-1) - 1
    ids = np.random.default_rng(0).integers(model.config.vocab_size, size=VALID.shape)
    with torch.no_grad():
        model(input_ids=torch.tensor(ids), attention_mask=torch.tensor(VALID).long(), **theirs)

    expected = seen["y"][VALID]
    for backend in backends:
        on_backend = converted.replace(module=converted.module.clone(backend=backend))
        out = jax.jit(lambda f, x: f(x, mask=masks.padding(VALID), **ours))(on_backend, seen["x"])
        error = np.abs(np.asarray(out)[VALID] - expected).max() / np.abs(expected).max()
        print(f"\n{model.config.model_type} layer {layer}, {backend}: {error:.1e}")
        assert error <= TOLERANCE


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("distilbert/distilgpt2", 3),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 7),
        ("google-bert/bert-base-uncased", 5),
        ("google-t5/t5-small", 2),
    ],
)
def test_published_models(name, layer):
    assert_matches_transformers(name, layer, ["auto", "reference", "tiled"])


def rope(kind, **options):
    stretch = {"factor": 4.0} | (
        {} if kind == "linear" else {"original_max_position_embeddings": 64}
    )
    parameters = {"rope_type": kind, "rope_theta": 500.0} | stretch | options
    return {"rope_parameters": parameters, "max_position_embeddings": 256}


SLIDING = {"use_sliding_window": True, "sliding_window": 9}
TINY = {
    "llama-biases": ("llama", {"attention_bias": True}),
    "linear": ("llama", rope("linear")),
    "llama3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0)),
    "yarn": ("qwen2", rope("yarn")),
    "yarn-options": ("llama", rope("yarn", beta_fast=6.0, beta_slow=2.0, truncate=False)),
    "yarn-mscale": ("llama", rope("yarn", mscale=1.5, mscale_all_dim=0.7)),
    "yarn-gain": ("llama", rope("yarn", attention_factor=0.8)),
    "mistral": ("mistral", {"sliding_window": 9}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "qwen2-sliding": ("qwen2", SLIDING | {"max_window_layers": 1}),
    "qwen2-full-layer": ("qwen2", SLIDING | {"max_window_layers": 2}),
    "qwen3": ("qwen3", SLIDING | {"max_window_layers": 0, "rms_norm_eps": 0.1}),
    "gpt2-by-layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False}),
    "bert-decoder": ("bert", {"is_decoder": True}),
    "t5": ("t5", {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 40}),
}


@pytest.mark.parametrize("case", TINY)
def test_tiny_random_models_saved_in_shards(case, tmp_path):
    family, options = TINY[case]
    sizes = {"hidden_size": 48, "num_attention_heads": 6, "num_hidden_layers": 3, "vocab_size": 50}
    sizes |= {
        "gpt2": {"bos_token_id": 0, "eos_token_id": 0},
        "bert": {"intermediate_size": 20},
        "t5": {"d_kv": 10, "d_ff": 20},
    }.get(family, {"intermediate_size": 20, "num_key_value_heads": 2, "head_dim": 16})
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes, **options)
    model = transformers.AutoModel.from_config(config)
    for name, parameter in model.named_parameters():  # by default, biases are 0 and scales 1
        is_scale = parameter.ndim == 1 and name.endswith("weight")
        torch.nn.init.normal_(parameter, float(is_scale), 0.15)
    model.bfloat16().save_pretrained(tmp_path, max_shard_size="20KB")
    assert not (tmp_path / "model.safetensors").exists()
    assert_matches_transformers(tmp_path, 1, ["auto"])


@pytest.mark.parametrize("bidirectional", [True, False])
@pytest.mark.parametrize(
    ("buckets", "limit"), [(32, 128), (32, 256), (64, 256), (320, 800), (8, 20)]
)
def test_t5_buckets_at_every_distance(bidirectional, buckets, limit):
    ahead = np.arange(-2 * limit, 2 * limit + 1)
    expected = T5Attention._relative_position_bucket(
        torch.tensor(ahead), bidirectional, buckets, limit
    )
    # Each example reads its own key, whose score is its bucket, beside a sink whose score is 0.
    table = np.arange(buckets, dtype=np.float32)[:, None] / buckets
    zeros = np.zeros((len(ahead), 1, 1, 1), np.float32)
    bias = scores.relative_bias(table, bidirectional=bidirectional, max_distance=limit)
    out = attention(
        zeros, zeros, zeros + 1, score_mod=bias, sinks=np.zeros(1, np.float32), q_offset=-ahead
    )
    found = np.rint(buckets * jax.scipy.special.logit(out.ravel()))
    np.testing.assert_array_equal(found, expected.numpy())


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"kdim": 9, "vdim": 9}])
def test_torch_multihead_attention(options):
    torch.manual_seed(0)
    module = torch.nn.MultiheadAttention(24, 4, batch_first=True, **options)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    state = module.bfloat16().state_dict()
    x, context = torch.randn(3, 7, 24), torch.randn(3, LENGTH, module.kdim)
    with torch.no_grad():
        expected, _ = module.float()(x, context, context, key_padding_mask=torch.tensor(~VALID))
    out = convert.from_torch(state, 4)(x.numpy(), context.numpy(), mask=masks.padding(VALID))
    np.testing.assert_allclose(out, expected, rtol=0, atol=TOLERANCE * expected.abs().max().item())
