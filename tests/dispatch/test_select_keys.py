"""`select_keys` against a stable sort of float64 scores."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks, select_keys
from jattn._backends.native import library
from tests.support.indexer import expected, scores_of, whole_numbers


@pytest.fixture(params=["native", "loops"])
def select(request, monkeypatch):
    """Without the C++ library, the loops run, as they do on an accelerator."""
    if request.param == "native":
        request.getfixturevalue("native")
        yield select_keys
        return
    monkeypatch.setattr(library, "missing", lambda: "it is hidden")
    jax.clear_caches()
    yield select_keys
    jax.clear_caches()


@pytest.mark.parametrize(
    ("heads", "d", "top", "dtype"), [(3, 5, 7, np.float32), (13, 20, 170, jnp.bfloat16)]
)
def test_packed_documents_with_ties_and_short_rows(select, heads, d, top, dtype):
    q, k, weights = whole_numbers((2,), heads, 150, 150, d, dtype)
    ids = np.stack([np.arange(150) >= 20, np.arange(150) // 140]).astype(int)
    allowed = np.tri(150, dtype=bool) & (ids[:, None, :, None] == ids[:, None, None, :])
    found = select(q, k, weights, top=top, mask=masks.causal() & masks.segments(ids))
    assert found.dtype == jnp.int32
    np.testing.assert_array_equal(found, expected(q, k, weights, top, allowed))


@pytest.mark.parametrize(("batch", "q_len"), [(3, 2), (1, 1)])
def test_a_step_against_a_cache_whose_empty_slots_hold_nan(select, batch, q_len):
    q, k, weights = whole_numbers((batch,), 9, q_len, 5000, 16)
    lengths = np.array([4321, 0, 70])[:batch]
    offsets, keys = np.maximum(lengths - q_len, 0), np.arange(5000)
    stored = keys < lengths[:, None, None, None]
    allowed = stored & (keys <= offsets[:, None, None, None] + np.arange(q_len)[:, None])

    @jax.jit
    def step(k, lengths, offsets):
        mask = masks.causal() & masks.lengths(lengths)
        return select(q, k, weights, top=100, mask=mask, q_offset=offsets)

    found = step(np.where(stored.swapaxes(-1, -2), k, np.nan), lengths, offsets)
    np.testing.assert_array_equal(found, expected(q, k, weights, 100, allowed))


def test_real_scores_without_a_mask(select):
    rng = np.random.default_rng(1)
    shapes = (4, 70, 24), (1, 333, 24), (4, 70)
    q, k, weights = (rng.standard_normal(shape, np.float32) for shape in shapes)
    found, scores = np.asarray(select(q, k, weights, top=40)), scores_of(q, k, weights)
    assert (np.diff(np.sort(found)) > 0).all()
    np.testing.assert_allclose(
        np.take_along_axis(scores, found, -1), -np.sort(-scores)[..., :40], atol=1e-4
    )


def test_three_batch_axes(select):
    q, k, weights = whole_numbers((1, 2, 1), 6, 256, 256, 64)
    found = select(q, k, weights, top=9, mask=masks.causal())
    np.testing.assert_array_equal(found, expected(q, k, weights, 9, np.tri(256, dtype=bool)))


def test_vmap_over_mask_arrays_and_scales_of_each_sign(select):
    q, k, weights = whole_numbers((), 2, 11, 75, 6)
    allowed, scales = np.random.default_rng(2).random((3, 11, 75)) < 0.3, np.float32([0.3, -2, 0])
    found = jax.vmap(lambda x, s: select(q, k, weights, top=20, mask=x, scale=s))(allowed, scales)
    for each, mask, scale in zip(found, allowed, scales, strict=True):
        np.testing.assert_array_equal(each, expected(q, k, weights, 20, mask, np.sign(scale)))
    found = select(q, k, weights, top=20, scale=-0.7)
    np.testing.assert_array_equal(found, expected(q, k, weights, 20, scale=-1))


def test_every_readable_key_can_be_chosen_whatever_its_score(select):
    k = np.float32([1, np.inf, np.nan, 2, np.nan, -1]).reshape(1, 6, 1)
    mask = masks.padding([1, 1, 0, 1, 1, 1])
    found = select(np.ones((1, 2, 1), "f4"), k, np.float32([[1, -1]]), top=6, mask=mask)
    assert found[0].tolist() == [[1, 4, 3, 0, 5, -1], [4, 5, 0, 3, 1, -1]]


def test_attention_on_the_result_has_gradients_and_shows_an_invalid_example():
    q, k, weights = whole_numbers((2,), 3, 9, 9, 4)

    def attend(q, left):
        chosen = select_keys(q, k, weights, top=3, mask=masks.window(left))
        return jattn.attention(q, k, k, mask=masks.selected(chosen))

    output, gradient = jax.jit(lambda x: jax.jvp(lambda q: attend(q, x), (q,), (q,)))(
        jnp.array([4, -1])
    )
    assert np.isfinite(output[0]).all() and np.isfinite(gradient[0]).all()
    assert np.isnan(output[1]).all()


@pytest.mark.parametrize(
    ("q_len", "k_len", "dtype"),
    [(4096, 4096, jnp.bfloat16), (100_000, 100_000, jnp.float32), (1, 100_000, jnp.float32)],
)
def test_temporaries_are_at_most_twice_the_inputs_and_output(select, q_len, k_len, dtype):
    shapes = (1, 16, q_len, 64), (1, 1, k_len, 64), (1, 16, q_len)
    call = functools.partial(select, top=64, mask=masks.causal(), q_offset=k_len - q_len)
    program = jax.jit(call).lower(*(jax.ShapeDtypeStruct(x, dtype) for x in shapes)).compile()
    memory = program.memory_analysis()
    needed = memory.argument_size_in_bytes + memory.output_size_in_bytes
    assert memory.temp_size_in_bytes <= 2 * needed


@pytest.mark.parametrize(("q_len", "k_len"), [(0, 5), (3, 0)])
def test_no_queries_or_no_keys(q_len, k_len):
    found = select_keys(*whole_numbers((2,), 4, q_len, k_len, 6), top=7)
    np.testing.assert_array_equal(found, np.full((2, 1, q_len, 7), -1))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k": np.ones((2, 7, 3))}, ValueError, "one head"),
        ({"k": np.ones((7, 3))}, ValueError, "same rank"),
        ({"k": np.ones((1, 7, 2))}, ValueError, "same width"),
        ({"q": np.ones((0, 5, 3)), "weights": np.ones((0, 5))}, ValueError, "one head or more"),
        ({"weights": np.ones((5, 4))}, ValueError, "swap the last two"),
        ({"weights": np.ones((4, 5), int)}, TypeError, "weights must be float"),
        ({"top": 0}, ValueError, "top must be at least 1"),
        ({"top": 2.0}, TypeError, "top must be a Python int"),
        ({"mask": masks.causal()}, ValueError, "q_offset=2"),
        ({"mask": np.ones((4, 5, 7), bool)}, ValueError, r"shape \(1, 5, 7\)"),
    ],
)
def test_mistakes_are_named(changes, error, message):
    given = {"q": np.ones((4, 5, 3)), "k": np.ones((1, 7, 3)), "weights": np.ones((4, 5)), "top": 2}
    with pytest.raises(error, match=message):
        select_keys(**given | changes)
