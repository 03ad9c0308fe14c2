"""The options that recent models need, and defaults that must be right unasked."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks
from jattn.positions import LogScale
from tests.support import layers, oracle
from tests.support.problems import normal

X, POSITIONS, CAUSAL = normal(0, 2, 7, 12), np.arange(7)[None], np.tri(7, dtype=bool)
SIZES = {"num_heads": 6, "num_kv_heads": 3, "d_k": 4}
ROPE = jattn.Rope("half")


def rms(x):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)


def output(params, q, k, v, gate=1):
    heads = oracle.attention(q, k, v, allowed=CAUSAL)[0] * gate
    return np.einsum("bhsd,hdf->bsf", heads, np.asarray(params["out"]["kernel"], float))


def decoded(layer, x, **options):
    cache, rows = layer(method="init_cache", batch=len(x), capacity=8), []
    for chunk in np.split(x, [6], 1):
        y, cache = layer(chunk, cache, method="decode", **options)
        rows.append(y)
    return np.concatenate(rows, 1)


@pytest.mark.parametrize("build", layers.BOTH)
def test_norms_a_growing_query_and_a_gate_for_each_head(build):
    options = {"qk_norm": "unscaled", "value_norm": True, "gate": "head", "d_v": 5}
    layer = build(12, **SIZES, **options, query_scale=LogScale(0.7, 3, offset=1))
    params = layer.params
    assert set(params) == {"query", "key", "value", "out", "gate", "value_norm"}
    q, k, v = layers.expected_heads(params, X)  # which applies value_norm
    q = rms(q) * (1 + 0.7 * np.log1p([0, 0, 1, 1, 1, 2, 2]))[:, None]
    logits = np.einsum("bsf,fh->bhs", X, np.asarray(params["gate"]["kernel"])[..., 0])
    wanted = output(params, q, rms(k), v, 1 / (1 + np.exp(-logits[..., None])))
    oracle.assert_close(layer(X, mask=masks.causal()), wanted)
    oracle.assert_close(decoded(layer, X), wanted)


def test_the_query_scale_follows_positions_without_rope():
    layer = layers.Linen(12, **SIZES, query_scale=LogScale(0.5, 10))
    positions = np.array([[0], [25]]) + POSITIONS
    q, k, v = layers.expected_heads(layer.params, X)
    q = q * (1 + 0.5 * np.log1p(positions // 10))[:, None, :, None]
    wanted = output(layer.params, q, k, v)
    oracle.assert_close(layer(X, mask=masks.causal(), positions=positions), wanted)
    with pytest.raises(ValueError, match=r"shape \(2, 7\)"):
        layer(X, positions=positions[:, :1])
    with pytest.raises(ValueError, match="query_scale needs to know"):
        layer(X[:, :2], X)


def test_values_from_keys_get_neither_the_keys_scale_nor_rope():
    options = {"qk_norm": True, "value_norm": "unscaled", "values_from_keys": True, "rope": ROPE}
    layer = layers.Linen(2, num_heads=1, **options)
    assert "value" not in layer.params
    layer.params["key"]["kernel"] = jnp.eye(2)[:, None]
    _, k, v = layer(np.float32([[3, 4]]), positions=np.array([1]), method="project_heads")
    np.testing.assert_allclose(v[0, 0], [0.849, 1.131], atol=1e-3)
    turned = np.dot([1, 1j], v[0, 0] * layer.params["key_norm"]["scale"]) * np.exp(1j)
    np.testing.assert_allclose(k[0, 0], [turned.real, turned.imag], atol=1e-6)


@pytest.mark.parametrize("build", layers.BOTH)
def test_a_layer_reads_the_keys_of_another(build):
    settings = SIZES | {"rope": ROPE, "qk_norm": True}
    owner, reader = build(12, **settings), build(12, **settings, shared_kv=True)
    assert set(reader.params) == {"query", "query_norm", "out"}
    x, positions = normal(1, 2, 7, 12), POSITIONS * np.array([[1], [3]])
    wanted = layers.expected(
        owner.params | reader.params, x, X, positions=positions, allowed=CAUSAL
    )
    shared = owner(X, positions=positions, method="project_context")
    oracle.assert_close(reader(x, shared, positions=positions, mask=masks.causal()), wanted)
    with pytest.raises(ValueError, match=r"owner\.project_context"):
        reader(x)
    with pytest.raises(ValueError, match="same positions"):
        reader(x, shared)
    with pytest.raises(ValueError, match="same positions"):
        reader(x, owner(X, method="project_context"), positions=positions)
    with pytest.raises(ValueError, match="no keys of its own"):
        reader(method="init_cache", batch=2, capacity=8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"value_norm": "layer"}, "value_norm must be"),
        ({"gate": "heads"}, "'head'"),
        ({"query_scale": 2.0}, "LogScale"),
        ({"shared_kv": True, "value_norm": True}, "another layer"),
        ({"values_from_keys": True, "use_bias": ("value",)}, "there is none"),
        ({"values_from_keys": True, "d_v": 5}, "d_v must equal"),
    ],
)
def test_options_that_conflict_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        layers.Linen(12, **SIZES, **options)


@pytest.mark.parametrize("build", layers.BOTH)
def test_the_default_cache_does_not_round_float32_keys_to_the_parameters_type(build):
    layer = build(12, **SIZES, param_dtype=jnp.bfloat16)
    oracle.assert_close(decoded(layer, X), layers.expected(layer.params, X, allowed=CAUSAL))


@pytest.mark.parametrize("shift", [1_000_000, 10_000_000, 2**31 - 8])
def test_shifting_every_position_changes_nothing(shift):
    layer = layers.Linen(12, **SIZES, rope=ROPE)
    wanted = layers.expected(layer.params, X, positions=POSITIONS)
    oracle.assert_close(layer(X, positions=POSITIONS + shift), wanted)


def test_a_linen_layer_pickles():
    layer = jattn.MultiHeadAttention(3, rope=ROPE, use_bias=True, query_scale=LogScale(0.1, 2))
    copy = pickle.loads(pickle.dumps(layer))
    assert copy == layer
    ours, theirs = (each.init_with_output(jax.random.key(0), X) for each in (copy, layer))
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


@pytest.mark.parametrize("build", layers.BOTH)
def test_shared_keys_decoded_in_chunks_give_the_full_pass(build):
    settings = SIZES | {"rope": ROPE, "qk_norm": True}
    owner, reader = build(12, **settings), build(12, **settings, shared_kv=True)
    x, cache, rows = normal(1, 2, 7, 12), owner(method="init_cache", batch=2, capacity=8), []
    for chunk in np.s_[:, :6], np.s_[:, 6:]:
        _, cache = owner(X[chunk], cache, method="decode")
        y, after = reader(x[chunk], cache, method="decode")
        jax.tree.map(np.testing.assert_array_equal, after, cache)
        rows.append(y)
    params = owner.params | reader.params
    wanted = layers.expected(params, x, X, positions=POSITIONS, allowed=CAUSAL)
    oracle.assert_close(np.concatenate(rows, 1), wanted)


@pytest.mark.parametrize("build", layers.BOTH)
def test_a_packed_step_rotates_each_token_to_its_own_position(build):
    settings = SIZES | {"rope": ROPE, "gate": True, "use_bias": True}
    owner, reader = build(12, **settings), build(12, **settings, shared_kv=True)
    cache = owner(method="init_cache", batch=2, capacity=8)
    _, cache = owner(X[:, :6], cache, np.array([6, 2]), method="decode")
    ids = np.array([1, 1, 1, -1, 0])

    def packed(rows, padding):
        return np.concatenate([rows[1, 2:5], np.full((1, 12), padding, "f4"), rows[0, 6:]])

    for layer in owner, reader:
        y, cache = layer(packed(X, np.nan), cache, example_ids=ids, method="decode")
        full = layers.expected(owner.params | layer.params, X, positions=POSITIONS, allowed=CAUSAL)
        oracle.assert_close(y, packed(full, 0))
        assert cache.lengths.tolist() == [7, 5]
