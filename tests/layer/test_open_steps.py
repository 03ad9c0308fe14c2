"""The ways into the layer: its submodules, its open steps and its variants."""

import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks
from jattn.rope import LongRopeScaling
from tests.support import layers, oracle
from tests.support.problems import normal

X, CONTEXT, KEY = normal(0, 2, 7, 12), normal(1, 2, 9, 10), jax.random.key(0)
CAUSAL = np.tri(7, dtype=bool)
SIZES = {"num_heads": 6, "num_kv_heads": 3, "d_k": 4, "d_v": 5, "out_features": 11}
VARIANTS = {"gate": True, "qk_norm": "full", "use_bias": True, "rope": jattn.Rope("half")}


def test_the_gate_and_the_full_norm_in_every_method():
    layer = layers.Linen(12, **SIZES, **VARIANTS)
    expected = layers.expected(layer.params, X, positions=np.arange(7)[None], allowed=CAUSAL)
    oracle.assert_close(layer(X, mask=masks.causal()), expected)
    oracle.assert_close(layer(X, mask=masks.causal(), method="trace").output, expected)
    cache = layer(method="init_cache", batch=2, capacity=8)
    oracle.assert_close(layer(X, cache, method="decode")[0], expected)
    heads = jattn.attention(*layer(X, method="project_heads"), mask=masks.causal())
    oracle.assert_close(layer(heads, X, method="project_output"), expected)
    with pytest.raises(ValueError, match="gate needs the layer's input"):
        layer(heads, method="project_output")
    with pytest.raises(ValueError, match=r"\[..., 6, seq, 5\]"):
        layer(heads.swapaxes(1, 2), X, method="project_output")


def test_the_open_steps_with_a_context():
    layer = layers.Linen(12, 10, **SIZES)
    heads = jattn.attention(*layer(X, CONTEXT, method="project_heads"))
    y = layer(heads, method="project_output")
    oracle.assert_close(y, layers.expected(layer.params, X, CONTEXT))


def test_ablating_a_head_takes_linear_memory():
    layer = layers.Linen(12, num_heads=3)

    def ablated(x):
        heads = jattn.attention(*layer(x, method="project_heads"), mask=masks.causal())
        return layer(heads.at[:, 1].set(0), method="project_output")

    x = jax.ShapeDtypeStruct((1, 16384, 12), jnp.float32)
    if jax.default_backend() == "cpu":
        assert jax.jit(ablated).lower(x).compile().memory_analysis().temp_size_in_bytes < 2**24
    without = jax.tree.map(np.copy, layer.params)
    without["out"]["kernel"][1] = 0
    oracle.assert_close(ablated(X), layers.expected(without, X, allowed=CAUSAL))


def test_a_cache_takes_its_sizes_and_type_from_the_layer():
    layer = layers.Linen(12, 10, dtype=jnp.bfloat16, **SIZES)
    cache = layer(method="init_cache", batch=(2, 7), capacity=9, window=6, keep=2)
    assert (cache.k.shape, cache.v.shape) == ((2, 7, 3, 9, 4), (2, 7, 3, 9, 5))
    assert (cache.k.dtype, cache.window, cache.keep) == (jnp.bfloat16, 6, 2)
    assert layer(method="init_cache", batch=2, capacity=9, dtype=jnp.int8).v.dtype == jnp.int8
    with pytest.raises(ValueError, match="method='init_cache'"):
        jattn.MultiHeadAttention(3).init_cache(batch=2, capacity=9)


def test_a_paged_cache():
    layer = layers.Linen(12, **SIZES, **VARIANTS)
    cache = layer(method="init_cache", batch=2, capacity=20, pages=7, page_size=3)
    assert (cache.k.shape, cache.v.shape) == ((3, 7, 3, 4), (3, 7, 3, 5))
    y, cache = layer(X, cache, method="decode")
    expected = layers.expected(layer.params, X, positions=np.arange(7)[None], allowed=CAUSAL)
    oracle.assert_close(y, expected)
    assert cache.free_pages == 1


def test_the_projections_are_captured_and_intercepted_as_flaxs_are():
    ours, theirs = jattn.MultiHeadAttention(3, use_bias=True), nn.MultiHeadDotProductAttention(3)
    variables = layers.random_like(jax.eval_shape(theirs.init, KEY, X))

    def double_the_keys(call, args, kwargs, context):
        is_key = (context.module.name, context.method_name) == ("key", "__call__")
        return 2 * call(*args, **kwargs) if is_key else call(*args, **kwargs)

    with nn.intercept_methods(double_the_keys):
        got = ours.apply(variables, X, capture_intermediates=True)
        with jax.numpy_rank_promotion("allow"):
            wanted = theirs.apply(variables, X, capture_intermediates=True)
    assert set(got[1]["intermediates"]) == {"__call__", "query", "key", "value", "out"}
    jax.tree.map(oracle.assert_close, got, wanted)


def test_tabulate_shows_each_projections_call_as_for_flaxs():
    def rows(module):
        with warnings.catch_warnings(record=True) as caught:  # Flax would swallow an error
            warnings.simplefilter("always")
            table = module.tabulate(KEY, X, console_kwargs={"width": 200, "force_terminal": False})
        assert not [each for each in caught if "jattn" in str(each.message)]
        cells = [[cell.strip() for cell in line.split("│")] for line in table.splitlines()]
        return {row[1]: row[3:5] for row in cells if len(row) > 1 and row[1]}  # input and output

    with jax.numpy_rank_promotion("allow"):
        wanted = rows(nn.MultiHeadDotProductAttention(3))
    assert set(wanted) == {"query", "key", "value", "out"}
    got = rows(jattn.MultiHeadAttention(3, qk_norm=True, sinks=True))
    assert got.pop("query_norm") == got.pop("key_norm") == ["", "scale: float32[4]"]
    assert got == wanted


@pytest.mark.parametrize("build", layers.BOTH)
def test_an_eager_call_compiles_once_however_often_the_layer_is_rebuilt(build, compilations):
    def call(seed):
        fresh = {"kernel_init": jax.nn.initializers.normal(0.02), "rope": jattn.Rope("half")}
        layer, mask = build(12, **SIZES, **VARIANTS | fresh), masks.lengths(np.array([seed, 3]))
        compilations.clear()
        return layer(normal(seed, 2, 5, 12), mask=mask)

    call(1)
    call(2)
    assert not compilations


def test_rope_sections_default_to_the_text_position():
    layer = layers.Linen(12, rope=jattn.Rope("half", sections=(1, 1)), **SIZES)
    expected = layers.expected(layer.params, X, positions=np.arange(7)[None], allowed=CAUSAL)
    oracle.assert_close(layer(X, mask=masks.causal()), expected)
    cache = layer(method="init_cache", batch=2, capacity=8)
    oracle.assert_close(layer(X, cache, method="decode")[0], expected)


def test_rope_sections_take_one_position_per_token_unless_that_is_ambiguous():
    layer = layers.Linen(12, rope=jattn.Rope("half", sections=(1, 1)), **SIZES)
    positions = jattn.positions.from_padding(np.arange(7) >= np.c_[[0, 3]])
    expected = layers.expected(layer.params, X, positions=np.asarray(positions), allowed=CAUSAL)
    oracle.assert_close(layer(X, mask=masks.causal(), positions=positions), expected)
    with pytest.raises(ValueError, match=r"could mean.*positions\[\.\.\., None\]"):
        layer(X[:, :2], positions=positions[:, :2])


def test_longrope_never_mixes_its_factors():
    def layer_with(long):
        scaling = LongRopeScaling((1, 1), (3, 5), original_length=7, long=long)
        return layers.Linen(12, rope=jattn.Rope("half", scaling=scaling), **SIZES)

    layer = layer_with(None)
    cache = layer(method="init_cache", batch=2, capacity=7)
    _, cache = layer(X[:, :4], cache, method="decode")
    y, _ = layer(np.pad(X[:, 4:], [(0, 0), (0, 1), (0, 0)]), cache, 3, method="decode")
    oracle.assert_close(y[:, :3], layer(X, mask=masks.causal())[:, 4:])
    for call in (
        lambda: layer(X[:, :1], cache.resize(8), method="decode"),
        lambda: layer(X, method="project_context"),
        lambda: layer(X, q_offset=3),
        lambda: layer(X, positions=np.arange(7), method="project_heads"),
    ):
        with pytest.raises(ValueError, match="long=True"):
            call()
    longer = np.concatenate([X, X], 1)
    y, _ = layer_with(True)(X, cache.reset(True).resize(14), method="decode")
    oracle.assert_close(y, layer(longer, mask=masks.causal())[:, :7])
