"""The layer keeps to the habits of JAX and Flax, and to the rules of `attention`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks, scores
from tests.support import layers, oracle
from tests.support.flax_nnx import nnx
from tests.support.problems import normal

X = normal(0, 2, 7, 12)
ALL = {"num_heads": 3, "use_bias": True, "gate": True, "sinks": True, "rope": jattn.Rope("half")}


@pytest.mark.parametrize(
    ("dtype", "huge_value", "norm", "cross"),
    [
        ("f2", 6e4, True, False),
        ("f2", 6e4, False, True),
        ("f4", 3e38, "layer", True),
        ("f4", 1e30, "full", False),
    ],
)
def test_padding_that_overflows_stays_out_of_the_gradients(dtype, huge_value, norm, cross):
    layer, valid = layers.Linen(12, dtype=dtype, qk_norm=norm, **ALL), np.arange(7) < 4
    mask = masks.padding(valid) if cross else masks.padding(valid) & valid[:, None]

    @jax.jit
    @jax.value_and_grad
    def gradients(params, padded):
        inputs = (X, padded) if cross else (padded,)
        return layer.module.apply({"params": params}, *inputs, mask=mask).astype("f4").var()

    huge = np.where(valid[:, None], X, np.sign(X) * np.float32(huge_value))
    got, wanted = (gradients(layer.params, x) for x in (huge, X))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(got))
    jax.tree.map(np.testing.assert_array_equal, got, wanted)


@pytest.mark.parametrize("settings", [{"dtype": jnp.bfloat16}, {"param_dtype": jnp.bfloat16}])
def test_strict_modes(settings):
    layer = layers.Linen(12, qk_norm="full", **ALL, **settings)
    wanted = layer(X, mask=masks.causal())
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        positions = jattn.positions.from_segments(np.zeros((2, 7), int))
        valid = jattn.positions.from_padding(np.ones((2, 7), int))
        results = [layer(X, mask=masks.causal(), positions=positions)]
        for kind in ({}, {"dtype": jnp.int8, "window": 6, "keep": 1}):
            cache = layer(method="init_cache", batch=2, capacity=9, **kind)
            y, cache = layer(X, cache, np.array([7, 7]), positions=valid, method="decode")
            cache = cache.rewind(1).reorder([1, 0]).reset([False, True]).insert(0, cache).resize(8)
            results.append(y)
    for y in results:
        oracle.assert_close(y, np.asarray(wanted, float), jnp.bfloat16)


def test_export_with_symbolic_sizes():
    params = layers.Linen(12, qk_norm=True, **ALL).params

    def run(x):
        layer = layers.Linen(12, qk_norm=True, **ALL)
        cache = layer(method="init_cache", batch=x.shape[0], capacity=9, window=6, keep=1)
        decoded, cache = layer(x, cache, method="decode")
        y = layer(x, mask=masks.causal(), positions=jattn.positions.from_padding(x[..., 0] < 99))
        return y, decoded, cache.lengths

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, n, 12"), jnp.float32)
    y, decoded, lengths = jax.export.export(jax.jit(run))(shape).call(X)
    wanted = layers.expected(params, X, positions=np.c_[:7].T, allowed=np.tri(7, dtype=bool))
    oracle.assert_close(y, wanted)
    oracle.assert_close(decoded, wanted)
    assert lengths.tolist() == [7, 7]


@pytest.mark.parametrize("method", ["__call__", "decode"])
def test_users_functions_are_read_at_the_call(method):
    layer, state = layers.Linen(12, num_heads=3), {}
    mask = masks.from_fn(lambda h, i, j: (j <= i) & (i - j <= state["width"]))
    modifier = scores.from_fn(lambda s, h, i, j: s * state["width"])
    cache = [layer(method="init_cache", batch=2, capacity=7)] if method == "decode" else []
    for state["width"] in (1, 3):
        y = layer(X, *cache, mask=mask, score_mod=modifier, method=method)
        allowed = np.tri(7, dtype=bool) & ~np.tri(7, k=-1 - state["width"], dtype=bool)
        wanted = layers.expected(layer.params, X, allowed=allowed, scale=state["width"] / 2)
        oracle.assert_close(y[0] if cache else y, wanted)


@pytest.mark.parametrize("build", layers.BOTH)
@pytest.mark.parametrize(
    ("method", "args", "typed", "meant"),
    [
        ("__call__", [X], "masks", "mask"),
        ("trace", [X], "score_mode", "score_mod"),
        ("statistics", [X], "mapsize", "map_size"),
        ("decode", [X, None], "length", "lengths"),
        ("init_cache", [], "capcity", "capacity"),
        ("project_context", [], "contexts", "context"),
        ("project_heads", [X], "position", "positions"),
        ("project_output", [X], "out_shardings", "out_sharding"),
    ],
)
def test_a_mistyped_keyword(build, method, args, typed, meant):
    with pytest.raises(TypeError, match=f"MultiHeadAttention.{method} .*'{typed}'.*'{meant}'"):
        build(12, num_heads=3)(*args, method=method, **{typed: None})


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda **typed: jattn.MultiHeadAttention(3, **typed), id="linen"),
        pytest.param(
            lambda **typed: jattn.nnx.MultiHeadAttention(3, 12, rngs=nnx.Rngs(0), **typed),
            marks=pytest.mark.nnx,
            id="nnx",
        ),
    ],
)
def test_a_mistyped_setting(make):
    with pytest.raises(TypeError, match=r"MultiHeadAttention .*'kv_heads'.*'num_kv_heads'"):
        make(kv_heads=1)
    with pytest.raises(TypeError, match=r"trace .*'masks'.*'mask'"):
        jattn.trace(X, *[np.eye(12)] * 4, 3, masks=None)
