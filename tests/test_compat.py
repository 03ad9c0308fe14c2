import functools
import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jattn import compat, masks, scores
from tests.support import layers, oracle
from tests.support.flax_nnx import nnx

RNG = np.random.default_rng(0)
KEY = jax.random.key(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


Q, K, V = normal(3, 5, 4, 8), normal(3, 7, 2, 8), normal(3, 7, 2, 8)
MASK = (RNG.random((3, 4, 5, 7)) < 0.6) | np.eye(5, 7, dtype=bool)
BIAS = normal(3, 4, 5, 7)
X = normal(3, 5, 12)
PADDED = np.arange(5) < np.array([5, 2, 4])[:, None, None, None]


def assert_close(actual, expected):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5, strict=True), actual, expected
    )


def with_gradients(fn, *arguments):
    def run(*arguments):
        out, pull_back = jax.vjp(fn, *arguments)
        return out, pull_back(jnp.cos(out))

    return jax.jit(run)(*arguments)


def test_the_signature_is_jaxs():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(fn).parameters.values()]
        for fn in (compat.dot_product_attention, jax.nn.dot_product_attention)
    )
    added = "score_mod", "sinks", "q_offset", "backend"
    assert ours == [*theirs, *((name, inspect.Parameter.KEYWORD_ONLY, None) for name in added)]


@pytest.mark.parametrize("api", [nn, pytest.param(nnx, marks=pytest.mark.nnx)])
def test_no_flax_option_can_be_filtered_out(api):
    peer = api.dot_product_attention
    ours = inspect.signature(compat.flax_attention_fn).parameters
    assert set(inspect.signature(peer).parameters) <= set(ours)
    assert list(inspect.signature(peer).parameters)[:12] == list(ours)[:12]


@pytest.mark.parametrize(
    "options",
    [
        {"mask": MASK[0], "bias": BIAS[0, 0, 0], "is_causal": True},  # rank 3 means heads here
        {"local_window_size": 1, "bias": BIAS[:, :1], "implementation": "xla"},
        {"local_window_size": (2, 1), "scale": 0.7, "mask": MASK},
        {"query_seq_lengths": np.int32([5, 0, 3]), "key_value_seq_lengths": np.int32([2, 7, 4])},
    ],
    ids=lambda options: "+".join(options),
)
def test_values_and_gradients_equal_jax_nn(options):
    ours, theirs = (
        with_gradients(lambda *qkv, fn=fn: fn(*qkv, **options), Q, K, V)
        for fn in (compat.dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_close(ours, theirs)


def test_the_residual_without_a_batch_axis():
    arguments = Q[0], K[0], V[0], BIAS[0], MASK[:1]
    ours, theirs = (
        jax.jit(lambda fn=fn: fn(*arguments, return_residual=True))()
        for fn in (compat.dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_close(ours, theirs)


def test_wrong_shapes_are_reported_in_the_callers_layout():
    with pytest.raises(ValueError, match=r"\(3, 7, 2, 8\) and \(3, 6, 2, 8\)"):
        compat.dot_product_attention(Q, K, V[:, :6])


def test_empty_rows_are_zero_and_padded_queries_may_hold_anything():
    q, lengths = Q.copy(), {"query_seq_lengths": [5, 2, 5], "key_value_seq_lengths": [0, 7, 7]}
    q[1, 2:] = np.nan
    out, gradients = with_gradients(lambda *x: compat.dot_product_attention(*x, **lengths), q, K, V)
    assert not np.any(out[0]) and not np.any(out[1, 2:]) and np.all(out[2])
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"key_value_seq_lengths": [7.0, 7, 7]}, TypeError, "key_value_seq_lengths"),
        ({"implementation": "flash"}, ValueError, "implementation.*flash"),
        ({"implementation": "cudnn"}, ValueError, "cudnn"),
        ({"mask": MASK.astype(float)}, TypeError, "astype.bool"),
        ({"bias": MASK}, TypeError, "bias"),
        ({"query_seq_lengths": [5, 5]}, ValueError, "query_seq_lengths"),
        ({"local_window_size": (1, 2, 3)}, ValueError, "local_window_size"),
        ({"mask": masks.causal()}, ValueError, "5 queries.*7 keys. Pass q_offset"),
        ({"score_mod": scores.alibi(4)}, ValueError, "5 queries.*7 keys. Pass q_offset"),
        ({"mask": masks.selected(np.full((1, 5, 1), 7))}, ValueError, "among 7 keys"),
    ],
)
def test_jax_options_are_refused_by_name(options, error, message):
    with pytest.raises(error, match=message):
        compat.dot_product_attention(Q, K, V, **options)


def linen_twins(**options):
    theirs = nn.MultiHeadDotProductAttention(4, **options)
    return theirs.clone(attention_fn=compat.flax_attention_fn), theirs


@pytest.fixture(scope="module")
def variables():
    return layers.random_like(jax.eval_shape(linen_twins()[1].init, KEY, X))


@pytest.mark.usefixtures("promotion")
def test_linen_layer_with_its_float_mask_and_sown_weights(variables):
    mask = nn.combine_masks(nn.make_causal_mask(X[..., 0]), PADDED)
    ours, theirs = linen_twins()

    def run(layer, mask):
        options = {"mask": mask, "sow_weights": True, "mutable": "intermediates"}
        return jax.jit(lambda: layer.apply(variables, X, **options))()

    expected = run(theirs, mask)
    assert_close(run(ours, mask), expected)
    assert_close(run(ours, masks.causal() & masks.lengths([5, 2, 4])), expected)


def test_linen_decode_mode(variables):
    layer = linen_twins(decode=True)[0]
    cache = jax.tree.map(jnp.zeros_like, jax.eval_shape(layer.init, KEY, X)["cache"])

    def step(cache, x):
        out, state = layer.apply(variables | {"cache": cache}, x[:, None], mutable="cache")
        return state["cache"], out[:, 0]

    out = jax.lax.scan(step, cache, X.swapaxes(0, 1))[1].swapaxes(0, 1)
    assert_close(out, jax.jit(linen_twins()[1].apply)(variables, X, mask=np.tri(5)))


def test_linen_default_layer_trains_with_dropout(variables):
    layer = linen_twins(dropout_rate=0.5)[0]

    options = {"deterministic": False, "rngs": {"dropout": KEY}}
    dropped, gradients = with_gradients(lambda v: layer.apply(v, X, **options), variables)
    plain = jax.jit(layer.clone(deterministic=True).apply)(variables, X)
    assert_close(plain, jax.jit(linen_twins()[1].apply)(variables, X))
    assert np.abs(dropped - plain).max() > 0.1
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


@pytest.mark.usefixtures("promotion")
@pytest.mark.nnx
def test_nnx_layer_with_grouped_heads_is_causal_and_sown_weights():
    @jax.jit
    def run():
        results = []
        for fn in (compat.flax_attention_fn, nnx.dot_product_attention):
            options = {"num_kv_heads": 2, "decode": False, "attention_fn": fn}
            layer = nnx.MultiHeadAttention(4, 12, **options, rngs=nnx.Rngs(0))
            mask = np.broadcast_to(PADDED, (3, 1, 5, 5))
            call = nnx.capture(layer, nnx.Intermediate)
            out, sown = call(X, mask=mask, is_causal=True, sow_weights=True)
            results.append((out, jax.tree.leaves(sown)))
        return results

    ours, theirs = run()
    assert len(ours[1]) == 1
    assert_close(ours, theirs)


@pytest.mark.parametrize("shared", [True, False])
def test_dropout_keeps_mask_and_bias_and_is_shared_only_when_broadcast(shared):
    # With the identity as V, the output is the weights.
    identity = np.broadcast_to(np.eye(7, dtype=np.float32)[:, None], (3, 7, 2, 7))
    arguments = BIAS, MASK[0, 0], shared, KEY, 0.25
    out = jax.jit(lambda: compat.flax_attention_fn(Q, K, identity, *arguments))().swapaxes(1, 2)
    weights = jax.jit(nn.dot_product_attention_weights)(Q, K.repeat(2, 2), BIAS, MASK[0, 0])
    kept = np.asarray(out) != 0
    assert_close(out, np.asarray(weights) * kept / 0.75)
    assert 0.5 < kept[..., MASK[0, 0]].mean() < 1
    assert (kept == kept[:1]).all() == (kept == kept[:, :1]).all() == shared


def test_broadcast_dropout_is_shared_and_differentiable_in_tiles():
    q, k, v = np.zeros((2, 3, 4, 8), np.float32), normal(2, 1100, 2, 8), normal(1100, 1, 5)

    def run(v):
        v = jnp.broadcast_to(v, (2, 1100, 2, 5))
        return compat.flax_attention_fn(q, k, v, dropout_rng=KEY, dropout_rate=0.5)

    out, (gradient,) = with_gradients(run, v)
    assert_close(out, np.broadcast_to(out[:1, :, :1], out.shape))
    assert np.abs(out[0, 0] - out[0, 1]).max() > 0.01
    assert_close(np.vdot(gradient, v), np.vdot(np.cos(out), out))  # the output is linear in v


def test_dtype_and_precision_reach_the_computation():
    def run():
        return compat.flax_attention_fn(Q, K, V, dtype=jnp.bfloat16, precision="F32_F32_F32")

    assert jax.eval_shape(run).dtype == jnp.bfloat16
    assert "lhs_precision_type = f32" in jax.jit(run).lower().as_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"einsum_dot_general": jax.lax.dot_general}, "einsum_dot_general"),
        ({"qk_attn_weights_einsum": jnp.einsum}, "qk_attn_weights_einsum"),
        ({"attn_weights_value_einsum": jnp.einsum}, "attn_weights_value_einsum"),
        ({"dropout_rate": 0.1}, "dropout_rng"),
        ({"is_causal": True}, "is_causal.*first key"),
    ],
)
def test_flax_options_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        compat.flax_attention_fn(Q[:, :1], K, V, **options)


@pytest.mark.parametrize("drop_in", [compat.dot_product_attention, compat.flax_attention_fn])
def test_a_backend_can_be_named(drop_in, splash):
    oracle.assert_close(drop_in(Q, K, V, backend=splash), drop_in(Q, K, V, backend="reference"))
    bias = np.zeros((1, 1), "f4")
    with pytest.raises(ValueError, match="'splash' cannot take this call: it takes no bias"):
        drop_in(Q, K, V, bias=bias, backend=splash)
    with pytest.raises(ValueError, match=r"not cudnn, as .*not splash, as it takes no bias"):
        drop_in(Q, K, V, bias=bias, backend=("cudnn", splash))
    second = drop_in(Q, K, V, backend=["cudnn", "reference"])
    np.testing.assert_array_equal(second, drop_in(Q, K, V, backend="reference"))


def test_a_backend_reaches_the_function_through_flax_and_excludes_an_implementation():
    layer = nn.MultiHeadDotProductAttention(
        2, attention_fn=functools.partial(compat.flax_attention_fn, backend="cudnn")
    )
    with pytest.raises(ValueError, match="backend='cudnn' cannot take this call"):
        jax.eval_shape(layer.init, KEY, X)
    with pytest.raises(ValueError, match="Leave one out"):
        compat.dot_product_attention(Q, K, V, implementation="xla", backend="tiled")


@pytest.mark.parametrize("drop_in", [compat.dot_product_attention, compat.flax_attention_fn])
@pytest.mark.parametrize("name", ["mask", "bias"])
@pytest.mark.parametrize("batch", [3, 2])  # 2 is also the number of key/value heads
def test_an_array_per_example_is_reported_in_the_callers_shape(drop_in, name, batch):
    given = {name: {"mask": MASK, "bias": BIAS}[name][:batch, 0]}
    with pytest.raises(ValueError, match=rf"shape \({batch}, 5, 7\).*{name}\[:, None\]"):
        drop_in(Q[:batch], K[:batch], V[:batch], **given)


def test_xla_means_the_kernel_on_a_cpu_and_no_cudnn_on_a_gpu(native):
    def run(q, implementation="xla"):
        return compat.dot_product_attention(q, q, q, is_causal=True, implementation=implementation)

    q = jax.ShapeDtypeStruct((2, 128, 4, 64), jnp.bfloat16)
    assert "custom_call @jattn" in jax.jit(run).lower(q).as_text()
    gpu = jax.sharding.AbstractDevice("NVIDIA H100", 132, "gpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=gpu)):
        text = jax.jit(run).trace(q).lower(lowering_platforms=("cuda",)).as_text()
    assert "dot_general" in text and "cudnn" not in text


def test_a_step_on_the_callers_own_cache():
    offset, sinks = np.int32([2, 0, 1]), normal(4)
    behind = (offset[:, None] + np.arange(5))[:, None, :, None] - np.arange(7)
    slopes = np.reshape(oracle.alibi_slopes(4), (4, 1, 1))
    expected, gradients = oracle.attention(
        *(x.swapaxes(1, 2) for x in (Q, K, V)),
        allowed=(behind >= 0) & (behind <= 3),
        modify=lambda s: 2 * np.tanh(s / 2) - slopes * behind,
        sinks=sinks,
    )
    options = {"is_causal": True, "local_window_size": 3, "q_offset": offset}
    options["score_mod"] = scores.chain(scores.soft_cap(2), scores.alibi(4))
    output, got = with_gradients(
        lambda q, k, v, sinks: compat.dot_product_attention(q, k, v, sinks=sinks, **options),
        *(Q, K, V, sinks),
    )
    wanted = gradients(np.cos(expected))
    for x, y in zip((output, *got[:3]), (expected, *map(wanted.get, "qkv")), strict=True):
        oracle.assert_close(x.swapaxes(1, 2), y)
    oracle.assert_close(got[3], wanted["sinks"])


@pytest.mark.parametrize(
    ("query", "cache", "dtype"),
    [
        ((2, 1, 8, 128), (2, 8192, 8, 128), "float32"),
        ((3, 2, 6, 72), (3, 5003, 2, 72), "bfloat16"),
        ((1, 5, 40), (7001, 1, 40), "float16"),
    ],
)
def test_the_callers_cache_is_not_copied(query, cache, dtype, native):
    def step(q, k, v, offset):
        options = {"score_mod": scores.soft_cap(30), "sinks": jnp.zeros(query[-2])}
        return compat.dot_product_attention(q, k, v, is_causal=True, q_offset=offset, **options)

    q, k = jax.ShapeDtypeStruct(query, dtype), jax.ShapeDtypeStruct(cache, dtype)
    traced = jax.jit(step).trace(q, k, k, 999)
    memory = traced.lower().compile().memory_analysis()
    assert memory.temp_size_in_bytes < k.size * k.dtype.itemsize / 10
    # Without `jax.jit` each of these equations would run alone, and keep its result.
    assert max(x.aval.size for eqn in traced.jaxpr.eqns for x in eqn.outvars) < k.size / 10


def test_the_drop_in_can_replace_jax_nn_though_cudnn_is_reached_through_it(
    cudnn_values, monkeypatch
):
    monkeypatch.setattr(jax.nn, "dot_product_attention", compat.dot_product_attention)
    q = normal(2, 6, 3, 16).astype(jnp.bfloat16)
    output = jax.nn.dot_product_attention(q, q, q, implementation="cudnn")
    expected, _ = oracle.attention(*[q.swapaxes(1, 2)] * 3)
    oracle.assert_close(output.swapaxes(1, 2), expected, jnp.bfloat16)
