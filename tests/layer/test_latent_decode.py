"""`LatentAttention.decode` gives the rows of the full pass, expanded or absorbed, in any cache."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks, scores
from tests.support import latent, oracle
from tests.support.flax_nnx import nnx
from tests.support.latent import FULL, INDEXED, PLAIN
from tests.support.pairs import pairwise
from tests.support.problems import normal

X, CAUSAL = normal(0, 2, 41, latent.FEATURES), np.tri(41, dtype=bool)
CUTS = [20, 21]  # a prompt that runs expanded, a token, and a chunk as long as the prompt
KINDS = {
    "plain": {},
    "paged": {"pages": 22, "page_size": 4},
    "rolling": {"window": 6, "keep": 2, "capacity": 30},
    "int8": {"dtype": jnp.int8},
    "stacked": {"batch": (3, 2)},
}


def decoded(layer, cache, /, **options):
    rows = []
    for chunk in np.split(X, CUTS, 1):
        y, cache = layer(chunk, cache, method="decode", **options)
        rows.append(y)
    return np.concatenate(rows, 1), cache


def empty(layer, **kind):
    return layer(method="init_cache", **{"batch": 2, "capacity": 43} | kind)


@pytest.mark.parametrize("build", latent.BOTH)
def test_the_cache_holds_only_the_latent_and_the_rotary_key(build):
    layer = build(**FULL)
    y, cache = decoded(layer, empty(layer))
    oracle.assert_close(y, latent.expected(layer, X, CAUSAL))
    assert cache.k.size + cache.v.size == 2 * 43 * (7 + 4)


@pytest.mark.slow
@pairwise(kind=list(KINDS), settings=["plain", "indexed"])
def test_every_kind_of_cache(kind, settings):
    layer = latent.Linen(**{"plain": PLAIN | {"rope": None}, "indexed": INDEXED}[settings])
    y, _ = decoded(layer, empty(layer, **KINDS[kind]), **{"layer": 1} if kind == "stacked" else {})
    i, j = np.ogrid[:41, :41]
    wanted = latent.expected(layer, X, CAUSAL & ((i - j <= 6) | (j < 2) | (kind != "rolling")))
    if kind == "int8":  # rounding may change the indexer's choice in a few rows
        errors = np.abs(y - wanted).max(-1) / np.abs(wanted).max()
        assert np.quantile(errors, 0.9 if settings == "indexed" else 1) < 0.02
    else:
        oracle.assert_close(y, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [FULL, INDEXED])
def test_after_eviction(settings):
    layer, kept = latent.Linen(**settings), np.array([0, 3, 4, 9, 15, 16, 19])
    _, cache = layer(X[:, :20], empty(layer), method="decode")
    y, _ = layer(X[:, 20:21], cache.select(kept[None, None]), method="decode")
    allowed = CAUSAL & np.isin(np.arange(41), [*kept, 20])
    oracle.assert_close(y, latent.expected(layer, X, allowed)[:, 20:21])


@pytest.mark.slow
@pytest.mark.parametrize("settings", [FULL, INDEXED])
def test_a_prompt_beside_a_running_example_padded_or_packed(settings):
    layer = latent.Linen(**settings)
    wanted = latent.expected(layer, X, CAUSAL)
    _, cache = layer(X[:, :20], empty(layer), np.array([9, 0]), method="decode")
    x = np.stack([X[0, 9:29], X[1, :20]])
    x[0, 2:] = x[1, 17:] = np.nan
    y, _ = layer(x, cache, np.array([2, 17]), method="decode")
    oracle.assert_close(y[0, :2], wanted[0, 9:11])
    oracle.assert_close(y[1, :17], wanted[1, :17])
    assert not y[0, 2:].any() and not y[1, 17:].any()

    packed, ids = np.concatenate([x[1, :18], x[0, :2]]), np.repeat([1, -1, 0], [17, 1, 2])
    got, after = layer(packed, cache, example_ids=ids, method="decode")
    oracle.assert_close(got, np.concatenate([y[1, :18], y[0, :2]]))
    assert after.lengths.tolist() == [11, 17]


@pytest.mark.slow
def test_the_indexer_spends_no_choice_on_padding_that_a_finite_bias_hides():
    layer, valid = latent.Linen(**INDEXED), np.arange(43) >= np.array([[12], [0]])
    y, _ = decoded(layer, empty(layer), bias=np.where(valid, 0, -1e9).astype("f4")[:, None, None])
    wanted = latent.expected(layer, X, CAUSAL & valid[:, None, None, :41])
    oracle.assert_close(y[valid[:, :41]], wanted[valid[:, :41]])


@pytest.mark.slow
@pytest.mark.parametrize("settings", [FULL, INDEXED])
def test_a_mask_and_a_bias_by_slot_and_a_modifier(settings):
    layer, valid = latent.Linen(**settings), np.arange(43) >= np.array([[3], [0]])
    bias = normal(1, 2, 3, 1, 43)
    options = {"mask": masks.padding(valid), "bias": bias, "score_mod": scores.soft_cap(0.5)}
    y, _ = decoded(layer, empty(layer), **options)
    options |= {"mask": masks.causal() & masks.padding(valid[:, :41]), "bias": bias[..., :41]}
    oracle.assert_close(y, layer(X, **options))


@pytest.mark.slow
def test_a_layer_without_an_indexer_reads_anothers_choice():
    owner, reader = latent.Linen(**INDEXED), latent.Linen(**FULL)
    own, other, rows = empty(owner), empty(reader), []
    for chunk in np.split(X, CUTS, 1):
        _, own, chosen = owner(chunk, own, method="decode", return_selected=True)
        y, other = reader(chunk, other, mask=masks.selected(chosen), method="decode")
        rows.append(y)
    allowed = latent.expected_heads(owner, X, CAUSAL)[-1]
    oracle.assert_close(np.concatenate(rows, 1), latent.expected(reader, X, allowed))


def test_yarns_scale_is_the_same_absorbed_or_not():
    """DeepSeek-V2's widths, YaRN factor and mscales. Its scale is 0.11472, with no rotary gain."""
    scale = (0.1 * 0.707 * np.log(40) + 1) ** 2 / np.sqrt(128 + 64)
    rope = jattn.Rope("half", scaling=jattn.rope.YarnScaling(40, 4096, attention_factor=1))
    layer = latent.Linen(**PLAIN | {"d_k": 128, "d_rope": 64, "rope": rope, "scale": scale})
    trace = layer(X[:, :4], mask=masks.causal(), method="trace")
    np.testing.assert_allclose(trace.scaled_scores, 0.11472 * trace.raw_scores, rtol=1e-4)
    y, _ = layer(X[:, :4], empty(layer, capacity=4), method="decode", sow_weights=True)
    oracle.assert_close(layer.sown[0], trace.weights)
    oracle.assert_close(y, trace.output)


def test_an_overflowed_prompt_gives_nan_under_jit():
    layer = latent.Linen(**FULL)
    decode = jax.jit(lambda *args: layer(*args, method="decode"))
    y, cache = decode(X[:, :20], empty(layer, capacity=18), np.array([20, 18]))
    assert cache.overflowed.tolist() == [True, False] and np.isnan(y[0]).all()
    oracle.assert_close(y[1, :18], latent.expected(layer, X, CAUSAL)[1, :18])


@pytest.mark.parametrize("settings", [FULL, INDEXED])
def test_a_step_never_expands_the_cache(settings):
    layer = latent.Linen(**settings | {"num_heads": 16, "d_k": 64, "d_v": 64, "latent_rank": 32})
    cache = empty(layer, capacity=4096)
    step = jax.jit(lambda *args: layer(*args, method="decode"), donate_argnums=1)
    temporaries = step.lower(X[:, :1], cache).compile().memory_analysis().temp_size_in_bytes
    assert temporaries < 2 * 4096 * 16 * 64 * 4 / 10  # a tenth of the values alone


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize(("seq", "ways"), [(1, 1), (20, 2)])
def test_a_step_attends_once_and_a_prompt_in_one_of_two_ways(seq, ways):
    layer = latent.Linen(**FULL, backend="native")
    lowered = jax.jit(partial(layer, method="decode")).lower(X[:, :seq], empty(layer))
    assert lowered.as_text().count("custom_call @jattn_attend") == ways


def with_update(layer, name):
    """An update of rank 2 for one projection, and a layer with it merged in."""
    kernel, merged = layer.params[name]["kernel"], latent.Linen(**layer.settings)
    update = np.einsum("ra,ahd->rhd", normal(2, 7, 2), normal(3, 2, *kernel.shape[1:])) / 4
    merged.params[name]["kernel"] = kernel + update
    return lambda x, y: y + jnp.tensordot(x, update, 1), merged


def test_an_intercepted_up_projection_counts_in_a_step():
    layer = latent.Linen(**FULL)
    add, merged = with_update(layer, "key")

    def lora(call, args, keywords, context):
        y = call(*args, **keywords)
        is_key = context.module.name == "key" and context.method_name == "__call__"
        return add(args[0], y) if is_key else y

    with nn.intercept_methods(lora):
        oracle.assert_close(decoded(layer, empty(layer))[0], latent.expected(merged, X, CAUSAL))


@pytest.mark.nnx
def test_a_wrapped_up_projection_counts_in_a_step():
    layer = latent.Nnx(**FULL)
    add, merged = with_update(layer, "value")

    class WithLora(nnx.Module):
        def __init__(self, base):
            self.base = base

        def __call__(self, x):
            return add(x, self.base(x))

    layer.module.value = WithLora(layer.module.value)
    oracle.assert_close(decoded(layer, empty(layer))[0], latent.expected(merged, X, CAUSAL))


@pytest.mark.slow
def test_gradients_through_both_ways_are_the_plain_calls():
    layer, lengths = latent.Linen(**FULL), np.array([20, 18])
    real = (np.arange(20) < lengths[:, None])[..., None]

    def plain(params):
        y = layer.module.apply({"params": params}, X[:, :20], mask=masks.causal())
        return jnp.sin(jnp.where(real, y, 0)).sum()

    def through_cache(params):
        decode = partial(layer.module.apply, {"params": params}, method="decode")
        first, cache = decode(X[:, :2], empty(layer), np.array([2, 0]))
        x = np.stack([X[0, 2:20], X[1, :18]])
        y, _ = decode(np.pad(x, [(0, 0), (0, 2), (0, 0)], constant_values=np.nan), cache, 18)
        return jnp.sin(first).sum() + jnp.sin(y).sum()

    got, wanted = (jax.jit(jax.grad(each))(layer.params) for each in (through_cache, plain))
    jax.tree.map(oracle.assert_close, got, wanted)


@pytest.mark.parametrize("seq", [0, 1, 20])
@pytest.mark.parametrize("cache_dtype", [None, jnp.float32, jnp.int8])
def test_half_precision_keeps_its_type_at_any_length(seq, cache_dtype):
    layer = latent.Linen(**INDEXED, dtype=jnp.bfloat16)
    decode = partial(layer, method="decode")
    y, _ = jax.eval_shape(decode, X[:, :seq], empty(layer, dtype=cache_dtype))
    assert (y.shape, y.dtype) == ((2, seq, latent.FEATURES), jnp.bfloat16)


def test_without_rotary_features_or_a_batch_and_with_a_growing_query():
    growth = jattn.positions.LogScale(0.5, 2)
    layer = latent.Linen(**PLAIN | {"d_rope": 0, "rope": None, "query_scale": growth})
    y, _ = layer(X[0, :5], empty(layer, batch=()), method="decode")
    oracle.assert_close(y, layer(X[0, :5], mask=masks.causal()))


def test_an_indexer_refuses_a_chunk_that_overwrites_its_keys():
    layer = latent.Linen(**INDEXED)
    with pytest.raises(ValueError, match=r"keep \+ window \+ 20"):
        layer(X[:, :20], empty(layer, window=6, capacity=8), method="decode")


@pytest.mark.slow
def test_a_prompt_longer_than_a_rolling_cache():
    layer = latent.Linen(**FULL)
    y, _ = decoded(layer, empty(layer, window=6, capacity=8))
    oracle.assert_close(y, latent.expected(layer, X, CAUSAL & ~np.tri(41, k=-7, dtype=bool)))


@pytest.mark.nnx
def test_an_up_projection_with_a_bias_is_refused():
    layer, ones = latent.Nnx(**FULL).module, jax.nn.initializers.ones
    layer.value = nnx.LinearGeneral(7, (3, 6), bias_init=ones, rngs=nnx.Rngs(0))
    cache = layer.init_cache(batch=2, capacity=4)
    with jax.numpy_rank_promotion("allow"):
        with pytest.raises(ValueError, match="adds a bias"):
            layer.decode(X[:, :1], cache)
        y, _ = nnx.jit(lambda layer: layer.decode(X[:, :1], cache))(layer)
    assert np.isnan(y).all()


def test_the_cache_of_a_layer_without_an_indexer_is_refused():
    with pytest.raises(ValueError, match="this layer's init_cache"):
        latent.Linen(**INDEXED)(X, empty(latent.Linen(**FULL)), method="decode")
