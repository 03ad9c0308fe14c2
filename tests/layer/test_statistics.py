"""`layer.statistics` and `sow_statistics`, against float64 weights."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import convert, masks
from tests.support import layers, oracle
from tests.support.flax_nnx import nnx
from tests.support.problems import normal

X, KEY, CAUSAL = normal(0, 2, 7, 12), jax.random.key(0), np.tri(7, dtype=bool)
SETTINGS = {"num_heads": 6, "num_kv_heads": 3, "d_k": 4, "d_v": 5, "scale": 0.8}
SETTINGS |= {"qk_norm": True, "sinks": True, "gate": True, "rope": jattn.Rope("half")}


def assert_describes(found, layer, allowed):
    """The layer's oracle gives the weights when each value is a key's one-hot vector."""
    q, k, _ = layers.expected_heads(layer.params, X, positions=np.arange(7)[None])
    one_hot = np.broadcast_to(np.eye(7), (2, 3, 7, 7))
    options = {"allowed": allowed, "scale": 0.8, "sinks": layer.params["sinks"]}
    weights, gradients = oracle.attention(q, k, one_hot, **options)
    largest = np.where(allowed, gradients(weights)["scaled"], -np.inf).max(-1)
    np.testing.assert_allclose(found.max_score, largest, atol=1e-5)
    oracle.assert_close(found.entropy, -(weights * np.log(weights + (weights == 0))).sum(-1))
    oracle.assert_close(found.key_mass, weights.sum(-2))
    oracle.assert_close(found.top_weights[..., :2], -np.sort(-weights)[..., :2])
    return weights


def test_statistics_describe_the_weights_before_dropout():
    layer = layers.Linen(12, dropout_rate=0.5, **SETTINGS)
    found = layer(X, mask=masks.causal(), method="statistics", top=2, map_size=1)
    weights = assert_describes(found, layer, CAUSAL)
    assert found.top_keys.shape == (2, 6, 7, 2)
    oracle.assert_close(found.weight_map[..., 0, 0], weights.sum(-1).mean(-1))
    with pytest.raises((TypeError, ValueError), match="top"):
        layer(X, method="statistics", top=[2])


def test_sowing_changes_no_output_and_can_be_set_for_one_call():
    layer = layers.Linen(12, dropout_rate=0.5, sow_statistics=True, **SETTINGS)
    options = {"mask": masks.causal(), "deterministic": False}
    y = layer(X, **options)
    (found,) = layer.intermediates["attention_statistics"]
    oracle.assert_close(found.weight_map, assert_describes(found, layer, CAUSAL))
    oracle.assert_close(layer(X, sow_statistics=False, **options), y)
    assert not layer.intermediates


@pytest.mark.parametrize("paging", [{}, {"pages": 5, "page_size": 3}])
def test_a_decoding_step_sows_those_of_its_real_tokens(paging):
    layer, lengths = layers.Linen(12, **SETTINGS), np.array([7, 4])
    real = np.arange(7)[:, None] < lengths[:, None, None]
    cache = layer(method="init_cache", batch=2, capacity=7, **paging)
    layer(np.where(real, X, np.nan), cache, lengths, method="decode", sow_statistics=True)
    (found,) = layer.intermediates["attention_statistics"]
    assert_describes(found, layer, CAUSAL & real[:, None])


def test_a_converted_layer_brings_its_own_mask():
    layer = layers.Linen(12, dropout_rate=0.5, **SETTINGS)
    converted = convert.Converted(layer.module, {"params": layer.params}, masks.causal())
    assert_describes(converted(X, method="statistics", top=2, map_size=1), layer, CAUSAL)
    with pytest.raises(ValueError, match="cross-attention"):
        converted.replace(cross=True)(X, method="statistics")


def linen_stack(params):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            layer = jattn.MultiHeadAttention(3, sow_statistics=True, name="attend")
            return x + layer(x, mask=masks.causal()), None

    stack = nn.scan(nn.remat(Block), variable_axes={"params": 0, "intermediates": 0}, length=2)()
    (y, _), state = stack.apply({"params": {"attend": params}}, X, None, mutable="intermediates")
    return y.var(), state["intermediates"]["attend"]["attention_statistics"][0].max_score


def nnx_stack(params):
    def create():
        return jattn.nnx.MultiHeadAttention(3, 12, sow_statistics=True, rngs=nnx.Rngs(0))

    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=(nnx.Carry, 0))
    @nnx.remat
    def run(x, layer):
        y, sown = nnx.capture(layer, nnx.Intermediate)(x, mask=masks.causal())
        return x + y, nnx.to_pure_dict(sown)["attention_statistics"][0].max_score

    stack = nnx.eval_shape(create)
    nnx.update(stack, params)
    y, max_score = run(jnp.asarray(X), stack)
    return y.var(), max_score


@pytest.mark.parametrize("stack", [linen_stack, pytest.param(nnx_stack, marks=pytest.mark.nnx)])
def test_max_score_is_sown_in_a_training_step_under_scan_and_remat(stack):
    one = layers.Linen(12, num_heads=3).params
    params = layers.random_like(jax.tree.map(lambda w: np.stack([w, w]), one))
    gradients, max_score = jax.jit(jax.grad(stack, has_aux=True))(params)
    x = X
    for i in range(2):
        own = jax.tree.map(lambda w, i=i: w[i], params)
        q, k, _ = layers.expected_heads(own, x)
        oracle.assert_close(max_score[i], np.where(CAUSAL, q @ k.mT / 2, -np.inf).max(-1))
        x = x + layers.expected(own, x, allowed=CAUSAL)
    assert all(np.isfinite(each).all() and each.any() for each in jax.tree.leaves(gradients))


VALID = np.array([[1, 1, 0, 1, 1, 0, 0], [1, 1, 1, 1, 1, 1, 0]], bool)
READABLE = CAUSAL & VALID[:, None, None]
PADDED = {
    "padding": {"mask": masks.causal() & masks.padding(VALID)},
    "array": {"mask": READABLE},
    "function": {"mask": masks.from_fn(lambda h, i, j, valid: (j <= i) & valid[j], VALID)},
    "bias": {"mask": masks.causal(), "bias": np.where(VALID, 0, -np.inf)[:, None, None]},
}


@pytest.mark.parametrize("low", [-1e4, np.finfo(np.float32).min])
def test_padding_by_a_finite_bias_is_left_out_too(low):
    layer, valid = layers.Linen(12, **SETTINGS), VALID[:, ::-1]  # some queries read padding alone
    bias = np.where(CAUSAL & valid[:, None, None], 0, low).astype(np.float32)
    real = CAUSAL & valid[:, None, None] & valid[:, None, :, None]
    assert_describes(layer(X, method="statistics", bias=bias), layer, real)


def test_a_bias_that_is_very_low_in_some_heads_makes_no_padding():
    layer = layers.Linen(12, **SETTINGS | {"sinks": False})
    slopes = np.geomspace(4000, 1, SETTINGS["num_heads"], dtype=np.float32)
    bias = slopes[None, :, None, None] * np.arange(-6, 1, dtype=np.float32)  # as MPT writes ALiBi
    found = layer(X, method="statistics", mask=masks.causal(), bias=bias)
    assert np.allclose(found.key_mass.sum(-1), 7, atol=0.05)


@pytest.mark.parametrize("spelling", PADDED)
def test_padded_queries_of_self_attention_are_left_out(spelling):
    layer, x = layers.Linen(12, **SETTINGS), np.where(VALID[..., None], X, np.nan)
    real = READABLE & VALID[:, None, :, None]
    assert_describes(layer(x, method="statistics", **PADDED[spelling]), layer, real)
    y = layer(X, sow_statistics=True, **PADDED[spelling])
    assert_describes(layer.intermediates["attention_statistics"][0], layer, real)
    positions = np.arange(7)[None]
    wanted = layers.expected(layer.params, X, positions=positions, allowed=READABLE, scale=0.8)
    oracle.assert_close(y, wanted)


def test_lengths_are_padding_too_but_not_those_of_a_context():
    layer, n = layers.Linen(12, **SETTINGS), np.array([7, 4])
    valid = (np.arange(7) < n[:, None])[:, None, None]
    assert_describes(layer(X, mask=masks.lengths(n), method="statistics"), layer, valid & valid.mT)
    assert_describes(layer(X, X, mask=masks.lengths(n), method="statistics"), layer, valid)


def test_the_last_token_of_a_strictly_causal_mask_is_not_padding():
    layer, earlier = layers.Linen(12, **SETTINGS), np.tri(7, k=-1, dtype=bool)
    assert_describes(layer(X, mask=earlier, method="statistics"), layer, earlier)
