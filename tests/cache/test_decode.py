import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jattn
from jattn import KVCache, masks, scores
from jattn._backends.native import library
from tests.support import layers, oracle
from tests.support.problems import normal

X = normal(0, 3, 13, 10)
SIZES = {"num_heads": 4, "num_kv_heads": 2, "d_k": 6, "d_v": 5}


def empty(capacity, batch=3, **options):
    return KVCache.create(
        batch=batch, capacity=capacity, **{"num_kv_heads": 2, "d_k": 6, "d_v": 5} | options
    )


@pytest.fixture(scope="module")
def layer():
    return layers.Linen(10, rope=jattn.Rope("half"), use_bias=True, **SIZES)


@settings(max_examples=max(settings().max_examples // 6, 1))  # each compiles a layer twice
@given(
    backend=st.sampled_from(["auto", "small-tiles", "reference"]),
    kv_heads=st.sampled_from([2, 1, 4]),
    rope=st.booleans(),
    alibi=st.booleans(),
    sinks=st.booleans(),
    window=st.none() | st.integers(0, 5),
    spare=st.none() | st.integers(0, 4),
    chunk=st.integers(2, 9),
    seed=st.integers(0, 99),
)
@example(
    backend="auto",
    kv_heads=2,
    rope=True,
    alibi=False,
    sinks=True,
    window=3,
    spare=1,
    chunk=9,
    seed=0,
)
@example(
    backend="small-tiles",
    kv_heads=1,
    rope=True,
    alibi=True,
    sinks=True,
    window=4,
    spare=3,
    chunk=3,
    seed=1,
)
@example(
    backend="reference",
    kv_heads=2,
    rope=False,
    alibi=False,
    sinks=False,
    window=3,
    spare=1,
    chunk=2,
    seed=2,
)
def test_any_split_equals_the_full_pass(
    backend, kv_heads, rope, alibi, sinks, window, spare, chunk, seed
):
    """A window is the cache's own, with `spare` more slots, or else a further mask."""
    sizes = SIZES | {"num_kv_heads": kv_heads, "rope": jattn.Rope("half") if rope else None}
    layer = layers.Linen(10, sinks=sinks, backend=backend, **sizes)
    rolls = window is not None and spare is not None
    options = {"score_mod": scores.alibi(4) if alibi else None}
    if rolls:
        cache = empty(max(window + spare, 1), num_kv_heads=kv_heads, window=window)
    else:
        cache, options["mask"] = empty(13, num_kv_heads=kv_heads), masks.window(window)

    behind = np.arange(13)[:, None] - np.arange(13)
    slopes = np.array(oracle.alibi_slopes(4))[:, None, None] * alibi
    full = layers.expected(
        layer.params,
        X,
        positions=np.arange(13)[None] if rope else None,
        allowed=(behind >= 0) & (behind <= (13 if window is None else window)),
        bias=-slopes * behind,
    )
    rng, done = np.random.default_rng(seed), np.zeros(3, int)
    while done.min() < 13:
        width = rng.choice([1, chunk]) if done.any() else chunk
        counts = np.minimum(rng.integers(0, width + 2, 3), np.minimum(width, 13 - done))
        x, wanted = np.full((3, width, 10), np.nan, "f4"), np.zeros((3, width, 10))
        for i, (start, count) in enumerate(zip(done, counts, strict=True)):
            x[i, :count], wanted[i, :count] = X[i, start:][:count], full[i, start:][:count]
        y, cache = layer(x, cache, counts, method="decode", **options)
        done += counts
        oracle.assert_close(y, wanted)
        assert cache.lengths.tolist() == done.tolist()


def test_prefill_then_steps_with_left_padding(layer):
    valid = np.arange(13) >= np.array([[0], [2], [5]])
    full = layer(X, mask=masks.causal() & masks.padding(valid))
    first, cache = layer(X[:, :12], empty(13), mask=masks.padding(valid), method="decode")
    last, cache = layer(X[:, 12:], cache, mask=masks.padding(valid), method="decode")
    oracle.assert_close(jnp.concatenate([first, last], 1), full)


def test_positions_reach_rope(layer):
    positions = np.arange(13) * 3 % 7
    y, _ = layer(X, empty(13), positions=positions, method="decode")
    oracle.assert_close(y, layer(X, mask=masks.causal(), positions=positions))


def test_as_a_scan_carry_and_under_vmap():
    layer = layers.Linen(10, rope=jattn.Rope("interleaved"), **SIZES)

    def generate(x, cache):
        def step(cache, token):
            return layer(token[None], cache, method="decode")[::-1]

        return jax.lax.scan(step, cache, x)[1][:, 0]

    oracle.assert_close(jax.vmap(generate)(X, empty(4, window=3)), layer(X, mask=masks.window(3)))


@pytest.mark.new_jax
@pytest.mark.parametrize(
    ("backend", "change"),
    [
        ("tiled", {"window": 16383}),
        ("auto", {"batch": 1}),
        ("auto", {"num_kv_heads": 1, "dtype": "bfloat16"}),
        ("tiled", {"batch": 1, "num_kv_heads": 1, "dtype": "float16", "capacity": 65536}),
        # At 16384 slots, one tile in float32 would be an eighth of this cache.
        ("auto", {"dtype": "bfloat16", "batch": 1, "num_kv_heads": 1, "capacity": 65536}),
    ],
    ids=str,
)
def test_a_donated_cache_is_not_copied_and_filling_it_compiles_nothing(
    backend, change, compilations
):
    old_xla = jax.__version_info__ < (0, 11, 2) and (backend == "tiled" or library.missing())
    if change.get("dtype") == "bfloat16" and old_xla:
        pytest.skip("XLA on a CPU converts the whole array to float32")
    cache = empty(d_k=64, d_v=64, **{"capacity": 16384} | change)
    batch, kv_heads = cache.k.shape[:2]
    layer = layers.Linen(10, num_heads=4, num_kv_heads=kv_heads, d_k=64, backend=backend)
    step = jax.jit(lambda cache: layer(X[:batch, :1], cache, method="decode"), donate_argnums=0)
    if jax.default_backend() == "cpu":
        assert step.lower(cache).compile().memory_analysis().temp_size_in_bytes < cache.k.nbytes / 8
    address = cache.k.unsafe_buffer_pointer()
    _, cache = step(cache)
    compilations.clear()
    _, cache = step(step(cache)[1])
    assert not compilations
    assert cache.k.unsafe_buffer_pointer() == address


def test_overflow_is_an_error_or_else_marks_that_example_alone(layer):
    _, cache = layer(X[:, :4], empty(4), np.array([4, 2, 3]), method="decode")
    with pytest.raises(ValueError, match=r"capacity is 4 .* \[5, 3, 4\]"):
        layer(X[:, 4:5], cache, method="decode")
    variables = {"params": layer.params}
    linen = jattn.MultiHeadAttention(rope=jattn.Rope("half"), use_bias=True, **SIZES)
    step = jax.jit(lambda cache, n: linen.apply(variables, X[:, 4:5], cache, n, method="decode"))
    y, after = step(cache, np.array([1, 1, 1]))
    assert after.overflowed.tolist() == [True, False, False]
    assert after.lengths.tolist() == [4, 3, 4]
    assert np.isnan(y[0]).all()
    np.testing.assert_array_equal(y[1:], step(cache, np.array([0, 1, 1]))[0][1:])
    np.testing.assert_array_equal(after.k[0], cache.k[0])
    np.testing.assert_array_equal(after.v[0], cache.v[0])
    assert step(after, np.array([0, 2, 0]))[1].overflowed.tolist() == [True, True, False]


def test_a_half_precision_cache(layer):
    y, cache = layer(X, empty(16, dtype=jnp.bfloat16), method="decode")
    assert (y.dtype, cache.k.dtype, cache.v.shape) == (np.float32, jnp.bfloat16, (3, 2, 16, 5))
    oracle.assert_close(y, layer(X, mask=masks.causal()), jnp.bfloat16)


@pytest.mark.parametrize(
    ("cache", "options", "message"),
    [
        ({"batch": 2}, {}, "cache is for batch"),
        ({"num_kv_heads": 4}, {}, "layer's sizes"),
        ({}, {"lengths": np.array([1, 14, 1])}, "between 0 and"),
        ({}, {"lengths": np.array([1, 1])}, "one per example"),
        ({"window": 3}, {"mask": masks.padding(np.ones(16, bool))}, "rolling cache"),
        ({"window": 17}, {}, "capacity=18"),
    ],
)
def test_mistakes_are_named(layer, cache, options, message):
    with pytest.raises(ValueError, match=message):
        layer(X, empty(16, **cache), method="decode", **options)
