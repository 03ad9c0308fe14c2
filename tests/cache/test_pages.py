"""What only a paged cache does. test_any_sequence.py checks its values and its pool at random."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import jattn
from jattn import KVCache, masks
from tests.cache.support import BEHIND, KEY, K, Q, V, decode, empty, full, temporaries
from tests.support import oracle
from tests.support.problems import normal

STEP = jax.jit(jattn.decode)


def paged(pages, batch=3, **options):
    return empty(13, batch, pages=pages, page_size=4, **options)


def test_beams_hold_their_prompt_once_and_need_no_spare_page():
    _, cache = decode(paged(5), 0, 12, np.array([9, 0, 0]))
    beams = cache.reorder([0, 0, 0])
    assert beams.k is cache.k
    assert (cache.free_pages, beams.free_pages) == (2, 2)
    output, beams = decode(beams, 9, 10)  # two of them copy the third page, and one keeps it
    assert beams.free_pages == 0
    k, v = (np.concatenate([x[[0] * 3, :, :9], x[:, :, 9:10]], 2) for x in (K, V))
    oracle.assert_close(output, oracle.attention(Q[:, :, 9:10], k, v)[0])
    assert beams.reset([True, True, False]).free_pages == 2
    assert beams.reset(True).free_pages == 5


def test_an_empty_pool_is_an_error_or_else_marks_those_who_found_no_page():
    lengths = np.array([12, 5, 4])
    with pytest.raises(ValueError, match=r"no free page.*examples \[0\]"):
        decode(paged(5), 0, 12, lengths)
    output, cache = decode(paged(5), 0, 12, lengths, fn=STEP)
    assert cache.overflowed.tolist() == np.isnan(output).all((1, 2, 3)).tolist() == [1, 0, 0]
    assert (cache.lengths.tolist(), cache.free_pages) == ([0, 5, 4], 2)
    oracle.assert_close(output[1:, :, :4], full(BEHIND >= 0)[1:, :, :4])
    with pytest.raises(ValueError, match="too few pages"):
        cache.insert(0, empty(13, 1).replace(lengths=jnp.array([9])))


def test_masks_and_biases_have_an_entry_for_each_slot_of_the_capacity():
    valid, ids, bias = np.array([[0], [2], [5]]) <= KEY, KEY[None] // 7, normal(3, 1, 4, 13, 13)
    blocks = np.array([[[[0, 1, 3]]]])
    mask = masks.padding(valid) & masks.segments(ids)
    mask &= masks.selected(blocks, q_block=13, k_block=4)
    allowed = (BEHIND >= 0) & valid[:, None, None] & (ids == ids.T) & (KEY // 4 != 2)
    oracle.assert_close(decode(paged(12), 0, 13, mask=mask, bias=bias)[0], full(allowed, bias=bias))
    with pytest.raises(ValueError, match="one entry per slot on its last axis, 13"):
        decode(paged(12), 0, 13, mask=masks.padding(np.ones(16, bool)))
    with pytest.raises(ValueError, match="among 13 keys"):
        decode(paged(12), 0, 1, mask=masks.selected([[[[13]]]]))


def test_each_layer_of_a_stack_has_a_pool():
    stack, beams = paged(12, (2, 3)), np.array([2, 0, 0])
    for layer, scale in enumerate((1.0, -2.0)):
        _, stack = STEP(Q[:, :, :11], scale * K[:, :, :11], V[:, :, :11], stack, layer=layer)
    stack = stack.reorder(beams).rewind([2, 2, 2])
    assert stack.free_pages.tolist() == [6, 6]
    for layer, scale in enumerate((1.0, -2.0)):
        output, stack = STEP(
            Q[:, :, 9:10], scale * K[:, :, 9:10], V[:, :, 9:10], stack, layer=layer
        )
        k, v = (np.concatenate([x[beams, :, :9], x[:, :, 9:10]], 2) for x in (scale * K, V))
        oracle.assert_close(output, oracle.attention(Q[:, :, 9:10], k, v)[0])
        assert stack.free_pages.tolist() == [5, 6 - layer]


@pytest.mark.parametrize("batch", [(), (3, 1)], ids=str)
@pytest.mark.slow
def test_any_number_of_batch_axes(batch):
    def shaped(x):
        return x[:, None] if batch else x[0]

    output, cache = jattn.decode(*map(shaped, (Q, K, V)), paged(4, batch))
    oracle.assert_close(output, shaped(full(BEHIND >= 0)))
    assert (cache.rewind(6, keep=np.full((*batch, 1), 5)).free_pages == 2).all()


def test_examples_move_between_plain_and_paged_caches_and_are_saved():
    _, plain = decode(empty(13), 0, 12)
    pool = paged(12).insert(0, plain)
    pool = serialization.from_bytes(paged(12), serialization.to_bytes(pool))
    jax.tree.map(np.testing.assert_array_equal, empty(13).insert(0, pool), plain)


def test_a_bfloat16_stack_copies_a_shared_page():
    stack, beams = paged(5, (2, 3), dtype=jnp.bfloat16), np.array([1, 1, 1])
    _, stack = decode(stack, 0, 1, layer=1)
    output, stack = decode(jax.vmap(lambda cache: cache.reorder(beams))(stack), 1, 2, layer=1)
    k, v = (np.concatenate([x[beams, :, :1], x[:, :, 1:2]], 2) for x in (K, V))
    oracle.assert_close(output, oracle.attention(Q[:, :, 1:2], k, v)[0], jnp.bfloat16)
    assert not stack.k[0].any()


def test_gradients_reach_the_keys_in_shared_pages():
    beams, cotangent = np.array([1, 1, 0]), normal(3, 3, 4, 1, 5)

    def loss(k):
        _, cache = jattn.decode(Q[:, :, :5], k, V[:, :, :5], paged(9))
        return (decode(cache.reorder(beams), 5, 6)[0] * cotangent).sum()

    k, v = (np.concatenate([x[beams, :, :5], x[:, :, 5:6]], 2) for x in (K, V))
    by_beam = oracle.attention(Q[:, :, 5:6], k, v)[1](cotangent)["k"][:, :, :5]
    wanted = np.stack([by_beam[2], by_beam[0] + by_beam[1], 0 * by_beam[0]])
    oracle.assert_close(jax.jit(jax.grad(loss))(K[:, :, :5]), wanted)


@pytest.mark.parametrize(
    ("dtype", "layers"), [("float32", ()), ("bfloat16", ()), ("bfloat16", (5,)), ("int8", (5,))]
)
@pytest.mark.slow
def test_a_step_copies_neither_the_pool_nor_an_example(dtype, layers, native):
    def step(cache, x):
        if not layers:
            return jattn.decode(x, x, x, cache.reorder(jnp.array([1, 1, 0])))
        return jax.lax.fori_loop(
            0, 5, lambda i, xs: jattn.decode(*[xs[0]] * 3, xs[1], layer=i), (x, cache)
        )

    sizes = {"batch": (*layers, 3), "capacity": 16384, "pages": 700, "dtype": dtype}
    keys_of_an_example = 2 * 16384 * 64 * jnp.dtype(dtype).itemsize
    assert temporaries(step, **sizes) < keys_of_an_example / 4


def test_forks_of_an_int8_prompt_keep_sharing_it():
    x = normal(0, 4, 2, 36, 6)
    cache = empty(36, 1, d_v=6, dtype="int8", pages=32, page_size=4)
    cache = cache.append(x[:1, :, :28], x[:1, :, :28]).reorder([0] * 4)
    for i in range(28, 36):
        _, cache = STEP(*[x[:, :, i : i + 1]] * 3, cache)
    assert not cache.overflowed.any()
    assert cache.free_pages == 32 - 7 - 4 * 2


@pytest.mark.parametrize(("page_size", "free"), [(4, 34), (3, 32)])
def test_insert_keeps_shared_pages_shared(page_size, free):
    x = normal(0, 1, 2, 24, 6)
    forks = empty(24, 1, d_v=6, pages=6, page_size=4).append(x, x).reorder([0] * 5)
    pool = empty(30, 7, d_v=6, pages=40, page_size=page_size).insert(1, forks)
    assert pool.free_pages == free
    np.testing.assert_array_equal(pool.read()[0][1:6, :, :24], np.repeat(x, 5, 0))


def test_a_rolling_cache_gives_its_old_pages_back_and_so_does_select():
    cache = empty(64, window=3, pages=12, page_size=2)
    for i in range(13):
        output, cache = decode(cache, i, i + 1)
    oracle.assert_close(output, full((BEHIND >= 0) & (BEHIND <= 3))[:, :, 12:])
    assert cache.free_pages == 3
    with pytest.raises(ValueError, match="overwritten"):
        cache.rewind(4)
    assert paged(12).append(K, V).select([[[0, 5, 12]]]).free_pages == 9


def test_a_request_that_does_not_fit_can_wait():
    cache, lengths = paged(5).append(K, V, np.array([8, 0, 0])), np.array([1, 13, 5])
    assert cache.fits(lengths).tolist() == [True, False, True]
    _, cache = STEP(Q, K, V, cache, lengths * np.asarray(cache.fits(lengths)))
    assert (cache.lengths.tolist(), cache.overflowed.any()) == ([9, 0, 5], False)
    assert cache.reset(np.array([True, False, True])).fits([0, 13, 14]).tolist() == [1, 1, 0]


def test_a_tree_map_that_slices_the_pools_heads_is_noticed():
    for batch, part in (2, np.s_[:1]), (2, np.s_[1:]), (3, np.s_[1:]), (3, 0):
        with pytest.raises(ValueError, match=r"cache\.reorder"):
            jax.tree.map(lambda x, part=part: x[part], paged(12, batch)).read()


@pytest.mark.parametrize(("batch", "order"), [(2, [1, 0]), (2, [0, 0]), (1, [0, 0]), (3, [2, 0])])
def test_a_tree_map_that_gathers_the_pools_heads_is_noticed(batch, order):
    cache = paged(12, batch).append(K[:batch], V[:batch], 5)
    beams = jax.tree.map(lambda x: x[np.array(order)], cache)
    for use in lambda: STEP(Q[:2], K[:2], V[:2], beams, 1), beams.read, lambda: beams.rewind(1):
        with pytest.raises(ValueError, match=r"cache\.reorder"):
            use()
    np.testing.assert_array_equal(cache.reorder(order).read()[0][:, :, :5], K[order, :, :5])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: paged(0), ValueError, "pages must be at least 1"),
        (lambda: paged(2**30), ValueError, "fewer than 2,147,483,647"),
        (lambda: empty(4, pages=2, page_size=1.5), TypeError, "page_size"),
        (lambda: jattn.decode(Q[0], K[0], V[0], paged(4), layer=0), ValueError, r"\(3, 1\)"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_cache_without_pages_has_no_free_ones():
    assert isinstance(paged(4), KVCache)
    assert empty(4).free_pages is None
