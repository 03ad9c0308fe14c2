import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import KVCache, masks
from tests.cache.support import BEHIND, K, Q, V, decode, empty, full, in_calls, temporaries
from tests.support import oracle
from tests.support.problems import normal


@pytest.mark.parametrize("window", [None, 3])
def test_without_causality_the_mask_alone_decides(window):
    call = np.arange(13) // 6
    allowed = (call[:, None] >= call) & (BEHIND >= -2) & ((window or 13) >= BEHIND)
    cache = empty(5 if window else 13, window=window)
    output = in_calls(cache, (6, 12), mask=masks.window(None, 2), causal=False)
    oracle.assert_close(output, full(allowed)[:, :, :12])


def test_bias_sinks_scale_and_lse():
    options = {"bias": normal(3, 1, 4, 13, 13), "sinks": normal(4, 4), "scale": 0.7}
    lengths = np.array([13, 0, 5])
    (output, lse), _ = decode(empty(13), 0, 13, lengths, return_lse=True, **options)
    real = np.arange(13) < lengths[:, None, None]
    oracle.assert_close(output, full(BEHIND >= 0, **options) * real[..., None])
    _, wanted = jattn.attention(Q, K, V, mask=masks.causal(), return_lse=True, **options)
    np.testing.assert_allclose(lse, np.where(real, wanted, -np.inf), atol=1e-5)


def test_a_rewind_too_far_overflows_however_many_calls_it_took():
    _, cache = decode(empty(6, window=4), 0, 9)
    back = cache.rewind(1).rewind(np.array([1, 0, 1]))
    output, _ = decode(back.rewind(np.array([0, 1, 0])), 7, 9)
    oracle.assert_close(output, full((BEHIND >= 0) & (BEHIND <= 4))[:, :, 7:9])
    for again in (back, back.resize(12)):
        with pytest.raises(ValueError, match=r"overwritten.*examples \[0, 2\]"):
            again.rewind(1)
    assert jax.jit(KVCache.rewind)(back, 1).overflowed.tolist() == [True, False, True]
    assert cache.rewind(9).lengths.tolist() == [0, 0, 0]


def test_the_last_position_overflows():
    _, cache = decode(empty(4, window=3), 0, 8)
    cache = cache.replace(lengths=cache.lengths + np.array([0, 2**31 - 12, 2**31 - 16], "i4"))
    output, cache = decode(cache, 8, 11)
    oracle.assert_close(output, full((BEHIND >= 0) & (BEHIND <= 3))[:, :, 8:11])
    with pytest.raises(ValueError, match="2,147,483,647"):
        decode(cache, 11, 12)
    output, cache = decode(cache, 11, 12, fn=jax.jit(jattn.decode))
    assert cache.overflowed.tolist() == np.isnan(output).any((1, 2, 3)).tolist() == [0, 1, 0]


def test_traced_indices_out_of_range_overflow():
    reordered = jax.jit(KVCache.reorder)(empty(4), np.array([2, 3, -1, 0]))
    assert reordered.overflowed.tolist() == [False, True, True, False]
    assert jax.jit(KVCache.insert)(empty(4), 3, empty(4, 1)).overflowed.tolist() == [0, 0, 1]


@pytest.mark.parametrize(("dtype", "error"), [(jnp.float32, 1e-5), (jnp.int8, 0.04)])
def test_keys_that_are_the_values_too_are_stored_once(dtype, error):
    cache = KVCache.create(batch=3, capacity=13, num_kv_heads=2, d_k=6, d_v=0, dtype=dtype)
    output, cache = jattn.decode(Q, K, None, cache)
    assert cache.v.size == 0
    np.testing.assert_allclose(
        output, oracle.attention(Q, K, K, allowed=BEHIND >= 0)[0], atol=error
    )


def test_a_float_cache_has_the_releases_leaves():
    """Orbax checkpoints and trees of shardings must match them exactly."""
    leaves = jax.tree.leaves_with_path(empty(6, window=3, keep=1), is_leaf=lambda x: x is None)
    assert [path[0].name for path, _ in leaves] == ["k", "v", "lengths", "overflowed"]


@pytest.mark.parametrize("backend", ["auto", "tiled"])
def test_an_int8_cache_is_read_a_tile_at_a_time(backend):
    def step(cache, x):
        return jattn.decode(x, x, x, cache, backend=backend)

    assert temporaries(step, batch=3, capacity=2**19, dtype=jnp.int8) < 3 * 2 * 2**19 * 64 / 50


@pytest.mark.parametrize(
    ("backend", "kind"), [("tiled", {}), ("auto", {"window": 9000}), ("auto", {"dtype": "int8"})]
)
@pytest.mark.slow
def test_a_stack_is_not_copied(backend, kind):
    def step(stack, x):
        def block(layer, carry):
            x, stack = carry
            return jattn.decode(x, x, x, stack, layer=layer, backend=backend)

        return jax.lax.fori_loop(0, 5, block, (x, stack))

    keys_of_a_layer = 3 * 2 * 16384 * 64 * jnp.dtype(kind.get("dtype", "f4")).itemsize
    assert temporaries(step, batch=(5, 3), capacity=16384, **kind) < keys_of_a_layer / 4


@pytest.mark.parametrize("window", [None, 6])
def test_each_layer_of_a_stack_is_a_cache_of_its_own(window):
    stack, step = empty(8 if window else 13, batch=(2, 3), window=window), jax.jit(jattn.decode)
    for start, end in (0, 11), (11, 12), (12, 13):
        for layer, scale in enumerate((1.0, -2.0)):
            new = (x[:, :, start:end] for x in (Q, scale * K, V))
            output, stack = step(*new, stack, layer=layer)
            wanted = full((BEHIND >= 0) & ((window or 13) >= BEHIND), scale=scale * 6**-0.5)
            oracle.assert_close(output, wanted[:, :, start:end])
    for end in (1, 11):
        output, after = decode(stack.reset(True), 0, end, layer=-1, fn=step)
        assert np.isnan(output).all()
        assert not after.lengths.any()
    k, _, positions = jax.jit(KVCache.read)(stack, 2)
    assert np.isnan(k).all()
    assert (positions == -1).all()


@pytest.mark.parametrize("kind", [{}, {"window": 9000}, {"pages": 800}], ids=str)
@pytest.mark.slow
def test_two_steps_in_one_program_copy_nothing(kind, native):
    def steps(cache, x):
        first, cache = jattn.decode(x, x, x, cache)
        second, cache = jattn.decode(x, x + 1, x, cache)
        return first, second, cache

    assert temporaries(steps, batch=3, capacity=16384, **kind) < 2 * 16384 * 64


def test_append_and_a_step_that_only_reads_equal_one_step():
    lengths, (wanted, after) = np.array([5, 0, 2]), decode(empty(13), 0, 5, np.array([5, 0, 2]))
    cache = empty(13).append(K[:, :, :5], V[:, :, :5], lengths)
    output, same = jattn.decode(Q[:, :, :5], None, None, cache, lengths)
    assert same.k is cache.k
    np.testing.assert_array_equal(output, wanted)
    jax.tree.map(np.testing.assert_array_equal, same, after)


def test_a_step_that_only_reads_takes_selected_slots_of_a_ring():
    cache = empty(6, window=4).append(K[:, :, :9], V[:, :, :9])
    assert cache.read()[2][0, 0].tolist() == [6, 7, 8, 3, 4, 5]
    output, _ = jattn.decode(Q[:, :, 8:9], None, None, cache, mask=masks.selected([[[[1, 3, 4]]]]))
    oracle.assert_close(output, full(np.isin(np.arange(13), [7, 4])[None])[:, :, 8:9])
    with pytest.raises(ValueError, match="overwritten keys that these queries read"):
        jattn.decode(Q[:, :, 6:9], None, None, cache)


def test_what_a_ring_sows_has_one_entry_for_each_slot(promotion):
    layer = jattn.MultiHeadAttention(2, sow_weights=True, sow_statistics=True)
    x, rolling = normal(0, 3, 10, 12), empty(8, window=6, d_v=6)
    variables = {"params": layer.init(jax.random.key(0), x)["params"]}
    _, plain = layer.apply(variables, x, mask=masks.window(6), mutable="intermediates")
    (_, cache), sown = layer.apply(variables, x, rolling, method="decode", mutable="intermediates")
    weights = plain["intermediates"]["attention_weights"][0][..., cache.read()[2][0, 0]]
    oracle.assert_close(sown["intermediates"]["attention_weights"][0], weights)
    oracle.assert_close(sown["intermediates"]["attention_statistics"][0].key_mass, weights.sum(-2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: empty(4, keep=1), ValueError, "needs a window"),
        (lambda: empty(4, window=3, keep=2), ValueError, "capacity=6"),
        (lambda: empty(4, dtype=jnp.int32), TypeError, "or int8"),
        (lambda: empty(4).rewind(1), ValueError, "between 0 and"),
        (lambda: empty(4).rewind(-1), ValueError, "negative"),
        (lambda: empty(4).rewind([0, 0]), ValueError, "one per example"),
        (lambda: empty(4).reorder([0, 3]), ValueError, "between 0 and 2"),
        (lambda: empty(4, batch=()).reorder([0]), ValueError, "batch axis"),
        (lambda: empty(4).reset(1), TypeError, "boolean flags"),
        (lambda: empty(4, 2).reset([0, 1]), TypeError, "boolean flags"),
        (lambda: empty(2**31 + 5), ValueError, "less than 2,147,483,647"),
        (lambda: empty(4).resize(2**31), ValueError, "less than 2,147,483,647"),
        (lambda: empty(4, (2, 3)).insert(0, empty(4, 1)), ValueError, "same layers"),
        (lambda: empty(4).insert(2, empty(4, 2)), ValueError, "2 examples do not fit"),
        (lambda: empty(4).insert(0, empty(4, d_v=2)), ValueError, "must agree"),
        (lambda: decode(empty(4), 0, 4)[1].resize(3), ValueError, "capacity=3"),
        (lambda: empty(4, window=3).resize(2), ValueError, "capacity=4"),
        (lambda: jattn.decode(Q, None, None, empty(13)), ValueError, "Append those first"),
        (lambda: jattn.decode(Q, None, V, empty(13)), TypeError, "both k and v"),
        (lambda: empty(4).append(K, V), ValueError, "capacity is 4"),
        (lambda: empty(4).fits([1, 2]), ValueError, "one per example"),
        (lambda: empty(13).insert(0, empty(4, window=3).append(K, V)), ValueError, "still hold"),
        (lambda: decode(empty(4), 0, 1, q_offset=0), TypeError, "places the tokens"),
        (lambda: decode(empty(4), 0, 1, casual=False), TypeError, "decode.*'causal'"),
        (lambda: decode(empty(4), 0, 1, layer=0), ValueError, "layers, "),
        (lambda: decode(empty(4, (2, 3)), 0, 1, layer=2), ValueError, "between 0 and 1"),
        (lambda: decode(empty(4, window=2), 0, 1, bias=np.ones((1, 4))), ValueError, "rolling"),
        (lambda: jattn.decode(Q[:, :, :1], K, V, empty(13)), ValueError, "each new token"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
