"""Models whose mask or positions depend on the input: on its padding, or on its images."""

import jax
import numpy as np
import pytest

from jattn import convert, masks
from tests.support.checkpoints import (
    CAUSAL,
    HEADS,
    LENGTH,
    LLAMA,
    WIDTH,
    llama_weights,
    normal,
    random_weights,
    write,
)

X = normal(2, LENGTH, WIDTH)
VALID = np.array([[1, 0, 0, 1, 1, 0, 1], [0, 1, 1, 0, 1, 1, 0]], bool)
SPELLINGS = {
    "padding": masks.padding(VALID),
    "row": VALID[:, None, None],
    "array": VALID[:, None, None] & CAUSAL,
    "function": masks.from_fn(lambda head, query, key, valid: valid[key], VALID),
    "negated": ~masks.padding(~VALID),
}


@pytest.fixture
def bloom(tmp_path):
    shapes = {"query_key_value__weight": (72, WIDTH), "query_key_value__bias": 72}
    shapes |= {"dense__weight": (WIDTH, WIDTH), "dense__bias": WIDTH}
    config = {"model_type": "bloom", "hidden_size": WIDTH, "n_head": HEADS}
    write(tmp_path, config, random_weights("h.1.self_attention.", **shapes))
    return convert.from_pretrained(tmp_path, 1)


def assert_as_without_padding(layer, y):
    alone = layer(X[VALID].reshape(2, -1, WIDTH))
    np.testing.assert_allclose(np.asarray(y)[VALID], alone.reshape(-1, WIDTH), atol=1e-5)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_blooms_alibi_skips_padding(bloom, spelling):
    y = jax.jit(lambda layer, mask: layer(X, mask=mask))(bloom, SPELLINGS[spelling])
    assert_as_without_padding(bloom, y)


def test_blooms_alibi_skips_padding_that_is_stored(bloom):
    cache, mask = bloom.init_cache(batch=2, capacity=LENGTH), SPELLINGS["padding"]
    first, cache = bloom.decode(X[:, :4], cache, mask=mask)
    rest, _ = bloom.decode(X[:, 4:], cache, mask=mask)
    assert_as_without_padding(bloom, np.concatenate([first, rest], 1))
    with pytest.raises(ValueError, match=r"masks\.padding"):
        bloom.decode(X[:, 4:], cache, mask=SPELLINGS["array"][:, :, 4:])


@pytest.mark.nnx
def test_the_nnx_layer_takes_the_records_keywords(bloom):
    y = bloom.to_nnx()(X, **bloom.keywords(X, mask=SPELLINGS["padding"]))
    assert_as_without_padding(bloom, y)


IMAGES = np.array([[0, 1, 1, 0, 1, 1, 0], [0, 0, 0, 1, 1, 1, 0]], bool)


@pytest.fixture(params=[2, LENGTH], ids=["window", "full"])
def gemma(request, tmp_path):
    kind = "sliding_attention" if request.param < LENGTH else "full_attention"
    config = LLAMA | {"model_type": "gemma3_text", "sliding_window": 2, "layer_types": [kind] * 3}
    write(tmp_path, config, llama_weights(q_norm__weight=10, k_norm__weight=10))
    return convert.from_pretrained(tmp_path, 1), request.param


def test_the_tokens_of_an_image_read_each_other(gemma):
    layer, window = gemma
    ids = np.where(IMAGES, np.cumsum(~IMAGES, 1), np.nan)
    allowed = np.triu(CAUSAL | (ids[:, :, None] == ids[:, None]), 1 - window)
    expected = layer.replace(mask=None)(X, mask=allowed[:, None])
    np.testing.assert_allclose(layer(X, image_tokens=IMAGES), expected, atol=1e-5)
    first, cache = layer.decode(X[:, :1], layer.init_cache(batch=2, capacity=LENGTH))
    step = jax.jit(lambda flags: layer.decode(X[:, 1:], cache, image_tokens=flags)[0])
    np.testing.assert_allclose(np.concatenate([first, step(IMAGES[:, 1:])], 1), expected, atol=1e-5)

    cut = IMAGES[:, 1:] | (np.arange(2) == 1)[:, None]
    assert np.isnan(step(cut)).all((1, 2)).tolist() == [False, True]
    with pytest.raises(ValueError, match="ends on a token of an image"):
        layer.decode(X[:, 1:], cache, image_tokens=cut)


def test_llama_4s_chunks_count_from_each_texts_start(tmp_path):
    config = LLAMA | {"model_type": "llama4_text", "attention_chunk_size": 3}
    layer = convert.from_pretrained(write(tmp_path, config, llama_weights()), 1)
    alone, is_last = layer(X[:, 2:]), np.arange(LENGTH) >= 2
    documents = masks.segments(np.array([0, 0, 1, 1, 1, 1, 1]))
    padded = masks.padding(is_last)
    for mask in (documents, padded, padded & masks.segments(np.zeros(LENGTH, int))):
        np.testing.assert_allclose(layer(X, mask=mask)[:, 2:], alone, atol=1e-5)
    cache = layer.init_cache(batch=2, capacity=LENGTH, window=None)
    np.testing.assert_allclose(layer.decode(X, cache, mask=padded)[0][:, 2:], alone, atol=1e-5)
    with pytest.raises(ValueError, match="each document"):
        layer.decode(X, cache, mask=documents)


@pytest.mark.nnx
def test_a_layer_that_borrows_its_keys_in_nnx(tmp_path):
    config = LLAMA | {"model_type": "gemma4_text", "num_kv_shared_layers": 1, "global_head_dim": 10}
    tensors = llama_weights(q_norm__weight=10, k_norm__weight=10)
    # Some files keep the unused key and value weights of the borrowing layer.
    tensors |= {name.replace(".1.", ".2."): 2 * weight for name, weight in tensors.items()}
    write(tmp_path, config | {"layer_types": ["full_attention"] * 3}, tensors)
    owner, layer = (convert.from_pretrained(tmp_path, index) for index in (1, 2))
    assert (owner.kv_from, layer.kv_from) == (None, 1)
    keys = owner.project_context(X[::-1])
    y = layer.to_nnx()(X, keys, **layer.keywords(X, keys))
    np.testing.assert_allclose(y, layer(X, keys), atol=1e-5)
    with pytest.raises(ValueError, match="no cache of its own"):
        layer.init_cache(batch=2, capacity=LENGTH)
