"""The packed step beside the full pass. test_any_sequence.py takes it through every kind."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import KVCache, masks, scores
from tests.cache.support import BEHIND, KEY, K, Q, V, decode, empty, full
from tests.support import oracle
from tests.support.problems import normal

STEP = jax.jit(jattn.decode)
START, IDS = np.array([2, 9, 0]), np.array([2, 2, 2, 2, -1, 1, 0, 0, 0, -1])
POSITIONS = np.array([0, 1, 2, 3, 0, 9, 2, 3, 4, 0])
REAL = IDS >= 0


def packed(x, padding=np.nan):
    """From [examples, heads, 13, ...] to [heads, tokens, ...]."""
    x = np.asarray(x)[IDS, :, POSITIONS]
    x[~REAL] = padding
    return x.swapaxes(0, 1)


def started(**kind):
    return decode(empty(13, **kind), 0, 9, START)[1]


@pytest.mark.parametrize("kind", [{}, {"pages": 12, "page_size": 4}], ids=["contiguous", "paged"])
def test_every_option_goes_by_example_or_by_token(kind):
    valid, bias = np.array([[1], [2], [0]]) <= KEY, normal(3, 3, 4, 13, 13)
    documents, left = np.array([[3], [5], [2]]) <= KEY, np.array([9, 6, 2])
    kept, sinks = normal(4, 3, 1, 13, 13) < 1, normal(5, 4)
    mask = masks.padding(valid) & masks.window(left) & packed(kept, False)
    mask &= masks.segments(documents[IDS, POSITIONS] * 1, documents * 1)
    mask &= masks.from_fn(lambda h, i, j, gap: i - j != gap, np.array([1, 3, 7]))
    options = {"bias": packed(bias, 0), "sinks": sinks, "scale": 0.7, "return_lse": True}
    tokens = map(packed, (Q, K, V))
    (output, lse), cache = jattn.decode(
        *tokens, started(**kind), example_ids=IDS, mask=mask, **options
    )

    allowed = (BEHIND >= 0) & (left[:, None, None] >= BEHIND) & valid[:, None]
    allowed &= (documents[:, :, None] == documents[:, None]) & (
        np.array([[[1]], [[3]], [[7]]]) != BEHIND
    )
    allowed = allowed[:, None] & kept
    oracle.assert_close(output, packed(full(allowed, bias=bias, sinks=sinks, scale=0.7), 0))
    wanted = jattn.attention(Q, K, V, mask=allowed, **options | {"bias": bias})[1]
    np.testing.assert_allclose(lse, packed(wanted, -np.inf), atol=1e-5)
    assert cache.lengths.tolist() == [5, 10, 4]


def test_selected_keys_are_listed_by_token():
    lists = np.random.default_rng(0).integers(-1, 13, (3, 1, 13, 5))
    mask = masks.selected(packed(lists, -1))
    output, _ = jattn.decode(*map(packed, (Q, K, V)), started(), example_ids=IDS, mask=mask)
    oracle.assert_close(output, packed(full((lists[..., None] == KEY).any(-2) & (BEHIND >= 0)), 0))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [{}, {"dtype": "int8"}, {"window": 21}], ids=str)
def test_prompts_of_several_blocks_equal_the_padded_step(kind):
    lengths, rng = np.array([1, 131, 0, 64, 2]), np.random.default_rng(1)
    ids = np.concatenate([[i] * lengths[i] for i in (3, 0, 4, 1)])
    offsets = np.concatenate([np.arange(lengths[i]) for i in (3, 0, 4, 1)])
    qkv = [rng.normal(size=(5, h, 131, d)).astype("f4") for h, d in ((4, 6), (2, 6), (2, 5))]
    cache = empty(30 if "window" in kind else 140, 5, **kind).append(*qkv[1:], np.arange(5))
    options = {"score_mod": scores.alibi(4)}
    wanted, after = STEP(*qkv, cache, lengths, **options)
    tokens = (x[ids, :, offsets].swapaxes(0, 1) for x in qkv)
    output, cache = STEP(*tokens, cache, example_ids=ids, **options)
    oracle.assert_close(output, np.asarray(wanted)[ids, :, offsets].swapaxes(0, 1))
    jax.tree.map(oracle.assert_close, cache.read(), after.read())


def test_one_compiled_step_serves_any_mix_and_keeps_nan_and_bad_ids_to_themselves(compilations):
    cache, (q, k, v) = started(), map(packed, (Q, K, V))
    wanted, good = STEP(q, k, v, cache, example_ids=IDS)
    compilations.clear()

    def check(ids, k, failed, overflowed):
        output, after = STEP(q, k, v, cache, example_ids=np.array(ids))
        assert np.isnan(np.asarray(output)[:, failed]).all()
        others = np.setdiff1d(np.arange(10), failed)
        np.testing.assert_array_equal(np.asarray(output)[:, others], np.asarray(wanted)[:, others])
        assert np.asarray(after.overflowed).tolist() == overflowed
        np.testing.assert_array_equal(np.asarray(after.k)[1], np.asarray(good.k)[1])

    check(IDS, np.where((IDS == 2)[:, None], np.nan, k), [0, 1, 2, 3], [0, 0, 0])
    check([2, 2, 2, 2, 3, 1, 0, 0, 0, -2], k, [4, 9], [0, 0, 0])
    check([2, 2, 2, 2, -1, 1, 0, 0, 0, 2], k, [0, 1, 2, 3, 9], [0, 0, 1])
    assert not compilations


@pytest.mark.parametrize("count", [0, 10])
def test_a_packed_append_and_then_a_step_that_only_reads(count):
    (q, k, v), ids = (packed(x)[:, :count] for x in (Q, K, V)), IDS[:count]
    cache = started().append(k, v, example_ids=ids)
    output, _ = jattn.decode(q, None, None, cache, example_ids=ids)
    oracle.assert_close(output, packed(full(BEHIND >= 0), 0)[:, :count])


def test_a_prefix_is_opened_and_an_unclear_mask_is_refused_for_its_example():
    tokens, n = list(map(packed, (Q, K, V))), np.array([4, 0, 3])
    output, _ = jattn.decode(*tokens, started(), example_ids=IDS, mask=masks.prefix_lm(n))
    prefix = (BEHIND >= 0) | (n[:, None, None, None] > KEY)
    oracle.assert_close(output, packed(full(prefix), 0))
    _, cache = STEP(*tokens, started(), example_ids=IDS, mask=packed(prefix, False))
    assert cache.overflowed.tolist() == [True, False, True]


@pytest.mark.slow
def test_gradients_reach_the_new_tokens():
    cotangent, cache = normal(6, 3, 4, 13, 5), started()

    def loss(*qkv):
        return (jattn.decode(*qkv, cache, example_ids=IDS)[0] * packed(cotangent, 0)).sum()

    is_new = np.zeros((3, 1, 13, 1), bool)
    is_new[IDS[REAL], :, POSITIONS[REAL]] = True
    wanted = oracle.attention(Q, K, V, allowed=BEHIND >= 0)[1](cotangent * is_new)
    found = jax.jit(jax.grad(loss, (0, 1, 2)))(*map(packed, (Q, K, V)))
    for got, name in zip(found, "qkv", strict=True):
        oracle.assert_close(got, packed(wanted[name], 0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layers", "kind"),
    [((), {}), ((3,), {"dtype": "bfloat16"}), ((3,), {"pages": 2048}), ((), {"window": 16380})],
    ids=str,
)
def test_a_step_copies_no_examples_cache(layers, kind, native):
    def step(cache, x, ids):
        return jattn.decode(x, x, x, cache, example_ids=ids, layer=1 if layers else None)

    sizes = {"batch": (*layers, 8), "capacity": 16384, "num_kv_heads": 2, "d_k": 64}
    cache = jax.eval_shape(lambda: KVCache.create(**sizes, **kind))
    arguments = cache, jnp.zeros((2, 70, 64)), jnp.zeros(70, jnp.int32)
    memory = jax.jit(step, donate_argnums=0).lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2 * 16384 * 64 * cache.k.dtype.itemsize


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"example_ids": IDS + 1}, ValueError, "between 0 and 2, or be -1"),
        ({"example_ids": np.r_[IDS[:-1], 2]}, ValueError, r"examples \[2\] in two places"),
        ({"example_ids": IDS[:4]}, ValueError, r"shape \(10,\)"),
        ({"example_ids": IDS > 0}, TypeError, "booleans"),
        ({"example_ids": np.zeros(10, int)}, ValueError, r"need \[10, 0, 0\]"),
        ({"lengths": START}, TypeError, "not both"),
        ({"cache": empty(9, (2, 3))}, ValueError, "the cache has one"),
        ({"mask": np.ones((7, 9), bool)}, ValueError, "does not broadcast"),
    ],
)
def test_mistakes_are_named(change, error, message):
    with pytest.raises(error, match=message):
        jattn.decode(*map(packed, (Q, K, V)), **{"cache": empty(9), "example_ids": IDS} | change)
