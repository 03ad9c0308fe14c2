"""Small inputs that other attention libraries have got wrong, on every backend."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks, scores
from tests.support import oracle
from tests.support.problems import normal


def weights(q_len, k_len, **options):
    """The weights that equal scores get."""
    q, k = np.zeros((1, q_len, 2), "f4"), np.zeros((1, k_len, 2), "f4")
    return np.asarray(jattn.attention(q, k, np.eye(k_len, dtype="f4")[None], **options)[0])


def test_an_empty_row_is_exactly_zero_whatever_other_rows_read(backend):
    q, k, v = normal(0, 3, 2, 3, 4)
    v[:, 0] = np.nan
    bias = np.zeros((3, 3), "f4")
    bias[1] = -np.inf
    mask = np.array([[False], [True], [True]])
    output, pullback = jax.vjp(
        lambda q: jattn.attention(q, k, v, mask=mask, bias=bias, backend=backend), q
    )
    assert (output[:, :2] == 0).all()
    assert (pullback(np.ones_like(q))[0][:, :2] == 0).all()
    assert np.isnan(output[:, 2]).all()


def test_a_nan_in_a_key_that_is_read_shows(backend):
    q, k, v = normal(0, 3, 2, 7, 4)
    k[0, 6, 1] = np.nan
    output = jattn.attention(q, k, v, backend=backend)
    assert np.isnan(output[0]).all()
    assert np.isfinite(output[1]).all()


def test_offset_and_window_edges(backend):
    def read(mask, q_offset):
        return np.flatnonzero(weights(1, 4, mask=mask, q_offset=q_offset, backend=backend)).tolist()

    assert read(masks.causal(), 3) == [0, 1, 2, 3]
    assert read(masks.causal(), -1) == []
    assert read(masks.window(1), 2) == [1, 2]
    assert read(masks.window(0), 2) == [2]
    assert read(masks.window(10**12, 1), 1) == [0, 1, 2]


def test_a_finite_minus_infinity_leaks_no_future_and_has_right_gradients(backend):
    q, k, v = normal(0, 3, 2, 9, 4)
    bias = np.where(np.arange(9) < 6, np.finfo("f4").min, 0).astype("f4")[None]
    expected, gradients = oracle.attention(q, k, v, allowed=np.tri(9, dtype=bool), bias=bias)
    output, pullback = jax.vjp(
        lambda v: jattn.attention(q, k, v, mask=masks.causal(), bias=bias, backend=backend), v
    )
    oracle.assert_close(output, expected)
    oracle.assert_close(pullback(q)[0], gradients(q)["v"])


def test_a_cap_does_not_unmask(backend):
    bias = np.array([[0, -np.inf]], "f4")
    got = weights(1, 2, bias=bias, score_mod=scores.soft_cap(1), backend=backend)
    assert got.tolist() == [[1, 0]]


def test_float16_scores_do_not_overflow(backend):
    q, k = (300 + normal(0, 2, 1, 7, 8)).astype("f2")
    v = normal(1, 1, 7, 3, dtype="f2")
    output = jattn.attention(q, k, v, backend=backend)
    oracle.assert_close(output, oracle.attention(q, k, v)[0], np.float16)


def test_bfloat16_scores_are_not_rounded(backend):
    q, k, v = (jnp.array([x], jnp.bfloat16) for x in ([[512, 1]], [[1, 0], [1, 1]], np.eye(2)))
    output = jattn.attention(q, k, v, scale=1, backend=backend)
    np.testing.assert_allclose(output[0, 0].astype("f4"), [0.269, 0.731], atol=2e-3)


def test_the_output_has_the_dtype_of_q(backend):
    q, k, v = normal(0, 3, 2, 7, 4)
    q, v = q.astype("f2"), v.astype(jnp.bfloat16)
    output = jattn.attention(q, k, v, backend=backend)
    assert output.dtype == np.float16
    oracle.assert_close(output, oracle.attention(q, k, v)[0], np.float16)


def test_neighbouring_query_heads_share_a_key_head(backend):
    v = np.arange(2, dtype="f4").reshape(2, 1, 1)
    output = jattn.attention(np.ones((4, 1, 1), "f4"), v, v, backend=backend)
    assert output.ravel().tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(("batch", "q_len", "k_len"), [(2, 3, 0), (2, 0, 3), (0, 3, 3)])
def test_nothing_there(backend, batch, q_len, k_len):
    q, k = normal(0, batch, 2, q_len, 4), normal(1, batch, 2, k_len, 4)

    def attend(q):
        return jattn.attention(q, k, k, mask=masks.causal(), q_offset=0, backend=backend)

    np.testing.assert_array_equal(attend(q), np.zeros_like(q))
    np.testing.assert_array_equal(jax.grad(lambda q: attend(q).sum())(q), np.zeros_like(q))
    assert jax.vmap(attend)(q[None]).shape == (1, *q.shape)


def test_precision_reaches_every_product(backend):
    if backend == "native":
        with pytest.raises(ValueError, match="precision"):
            weights(2, 2, precision="BF16_BF16_F32", backend=backend)
        return
    q = normal(0, 2, 7, 4)
    attend = jax.grad(lambda q: jattn.attention(q, q, q, precision="high", backend=backend).sum())
    lines = [x for x in jax.jit(attend).lower(q).as_text().splitlines() if "dot_general" in x]
    assert lines
    assert all("[HIGH, HIGH]" in line for line in lines)


def test_a_mask_may_have_one_entry_for_each_key_head(backend):
    q, k, allowed = normal(0, 6, 5, 4), normal(1, 2, 7, 4), normal(2, 2, 5, 7) > 0
    output = jattn.attention(q, k, k, mask=allowed, backend=backend)
    oracle.assert_close(output, oracle.attention(q, k, k, allowed=allowed.repeat(3, 0))[0])
