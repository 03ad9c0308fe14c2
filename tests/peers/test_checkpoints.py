"""Published models against the same ones inside transformers. `pytest -s` shows the errors."""

import jax
import numpy as np
import pytest
import torch
import transformers
from transformers.models.t5.modeling_t5 import T5Attention

from jattn import attention, convert, masks, scores
from tests.support import transformers_layers as comparison
from tests.support.transformers_layers import LENGTH, TOLERANCE

ZERO_KEY = {"add_zero_attn": True, "dropout": 0.5}
VALID = comparison.padding(LENGTH)


@pytest.mark.parametrize(
    ("name", "layer", "parts"),
    [
        ("distilbert/distilgpt2", 3, "decoder"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 7, "decoder"),
        ("google-bert/bert-base-uncased", 5, "encoder"),
        ("distilbert/distilbert-base-uncased", 2, "encoder"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", 4, "encoder"),
        ("google/vit-base-patch16-224", 6, "vision"),
        ("google-t5/t5-small", 2, "encoder decoder cross"),
        ("openai/whisper-tiny", 1, "encoder decoder cross"),
    ],
)
def test_published_models(name, layer, parts):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = transformers.AutoModel.from_pretrained(name, **options)
    for part in parts.split():
        converted = convert.from_pretrained(name, layer, part=part)
        seen = comparison.observe(model, part, layer, rotary=converted.module.rope is not None)
        errors = [comparison.decoding_error(converted, seen)] if part == "decoder" else []
        for backend in ("auto", "reference", "tiled"):
            on_backend = converted.replace(module=converted.module.clone(backend=backend))
            errors.append(comparison.full_pass_error(on_backend, seen))
        print(f"\n{name} {part} {layer}: {max(errors):.1e}")
        assert all(error <= TOLERANCE for error in errors)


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


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"kdim": 9, "vdim": 9}, ZERO_KEY])
def test_torch_multihead_attention(options):
    torch.manual_seed(0)
    module = torch.nn.MultiheadAttention(24, 4, batch_first=True, **options).eval()
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    state = module.bfloat16().state_dict()
    x, context = torch.randn(3, 7, 24), torch.randn(3, LENGTH, module.kdim)
    with torch.no_grad():
        expected, _ = module.float()(x, context, context, key_padding_mask=torch.tensor(~VALID))
    layer = convert.from_torch(module) if options is ZERO_KEY else convert.from_torch(state, 4)
    assert layer.module.dropout_rate == module.dropout
    out = layer(x.numpy(), context.numpy(), mask=masks.padding(VALID))
    np.testing.assert_allclose(out, expected, rtol=0, atol=TOLERANCE * expected.abs().max().item())
