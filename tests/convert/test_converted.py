"""What a `Converted` record does."""

import pickle

import jax
import numpy as np
import pytest

from jattn import LinearAttention, attention, convert, masks
from tests.support.checkpoints import (
    HEADS,
    LLAMA,
    WIDTH,
    X,
    assert_computes,
    attend,
    linear,
    llama_weights,
    normal,
    random_weights,
    write,
)
from tests.support.flax_nnx import nnx


@pytest.fixture
def gated(tmp_path):
    config = LLAMA | {"model_type": "qwen3_next", "full_attention_interval": 2}
    config |= {"partial_rotary_factor": 0.4, "attention_dropout": 0.5, "rms_norm_eps": 0.5}
    tensors = llama_weights(q_proj__weight=(80, WIDTH), q_norm__weight=10, k_norm__weight=10)
    return convert.from_pretrained(write(tmp_path, config, tensors), 1)


@pytest.mark.nnx
def test_to_nnx_has_the_same_settings_and_parameters(gated):
    layer = gated.to_nnx()
    params = nnx.to_pure_dict(nnx.state(layer, nnx.Param))
    jax.tree.map(np.testing.assert_array_equal, params, gated.variables["params"])
    expected = np.asarray(gated(X))
    np.testing.assert_allclose(layer(X, mask=gated.mask), expected, atol=1e-6)
    layer.train()
    assert np.abs(layer(X, mask=gated.mask) - expected).max() > 0.1


@pytest.mark.nnx
def test_to_nnx_with_a_narrower_context():
    shapes = {"q_proj_weight": (24, 24), "k_proj_weight": (24, 9), "v_proj_weight": (24, 9)}
    converted = convert.from_torch(random_weights(**shapes, out_proj__weight=(24, 24)), HEADS)
    context = normal(5, 9)
    np.testing.assert_allclose(converted.to_nnx()(X, context), converted(X, context), atol=1e-6)


def test_cross_attention_needs_its_context(tmp_path):
    config = {"model_type": "t5", "d_model": WIDTH, "num_heads": HEADS, "d_kv": 5, "num_layers": 2}
    shapes = {f"{name}.weight": (20, 24) for name in "qkv"} | {"o.weight": (24, 20)}
    tensors = random_weights("decoder.block.1.layer.1.EncDecAttention.", **shapes)
    cross = convert.from_pretrained(write(tmp_path, config, tensors), 1, part="cross")
    context = normal(5, WIDTH)
    qkv = (linear(tensors, f".{n}", x) for n, x in zip("qkv", (X, context, context), strict=True))
    expected = linear(tensors, ".o", attend(*qkv, scale=1))
    assert_computes(cross, expected, cross(context, method="project_context"))
    with pytest.raises(ValueError, match="cross-attention"):
        cross(X)


def test_methods_that_take_no_mask_get_none(gated):
    q, k, v = gated(X, method="project_heads")
    y = gated(attention(q, k, v, mask=gated.mask), X, method="project_output")
    np.testing.assert_allclose(y, gated(X), atol=1e-5)
    cache = gated(batch=1, capacity=len(X), method="init_cache")
    np.testing.assert_allclose(gated(X[None], cache, method="decode")[0][0], y, atol=1e-5)


def test_a_record_pickles(gated):
    copy = pickle.loads(pickle.dumps(gated))
    np.testing.assert_array_equal(copy(X), gated(X))


def test_a_window_gets_a_rolling_cache_that_can_rewind(tmp_path):
    config = LLAMA | {"model_type": "mistral", "sliding_window": 3}
    layer = convert.from_pretrained(write(tmp_path, config, llama_weights()), 1)
    cache = layer.init_cache(batch=1, capacity=1000, rewind=2)
    assert cache.capacity == 5
    _, cache = layer.decode(X[None], cache)
    y, _ = layer.decode(X[None, -2:], cache.rewind(2))
    np.testing.assert_allclose(y[0], layer(X)[-2:], atol=1e-5)
    assert layer.init_cache(batch=1, capacity=9, window=None).capacity == 9


def test_a_layer_that_reads_later_tokens_does_not_decode_unasked():
    state = random_weights(in_proj_weight=(72, 24), out_proj__weight=(24, 24))
    layer = convert.from_torch(state, HEADS)
    cache = layer.init_cache(batch=1, capacity=len(X))
    with pytest.raises(ValueError, match="cannot decode"):
        layer.decode(X[None], cache, mask=masks.lengths(len(X)))
    y, _ = layer.decode(X[None], cache, causal=True)
    np.testing.assert_allclose(y[0], layer(X, mask=masks.causal()), atol=1e-5)


@pytest.mark.parametrize("length", [4, 7])
def test_long_rope_is_chosen_once_for_the_call_and_the_cache(tmp_path, length):
    scaling = {"type": "longrope", "short_factor": [1] * 5, "long_factor": [3] * 5}
    config = LLAMA | {"rope_scaling": scaling, "original_max_position_embeddings": 4}
    undecided = convert.from_pretrained(write(tmp_path, config, llama_weights()), 1)
    cache, x = undecided.init_cache(batch=1, capacity=9), X[None, :length]
    with pytest.raises(ValueError, match=r"over 4 tokens.*long_rope=True"):
        undecided.decode(x, cache)
    layer = convert.from_pretrained(tmp_path, 1, long_rope=length > 4)
    first, cache = layer.decode(x[:, :3], cache)
    rest, _ = layer.decode(x[:, 3:], cache)
    np.testing.assert_allclose(np.concatenate([first, rest], 1), undecided(x), atol=1e-5)


def test_a_linear_layer_says_what_it_cannot_do():
    layer = convert.Converted(LinearAttention(HEADS), {}, masks.causal())
    with pytest.raises(TypeError, match="LinearAttention, which has no trace"):
        layer(X, method="trace")
    with pytest.raises(TypeError, match="call decode"):
        layer(X, X)
    with pytest.raises(ValueError, match="on the right"):
        layer.decode(X, None, mask=masks.lengths(3))
