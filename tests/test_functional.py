import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from tests.support import oracle
from tests.support.problems import normal


def test_standard_example_step_by_step():
    x = normal(0, 4, 16, 512)
    w_q, w_k, w_v, w_o = normal(1, 4, 512, 512) / 512**0.5
    causal = np.tril(np.ones((16, 16), bool))
    joined = jattn.project_qkv(x, w_q, w_k, w_v)
    assert [each.shape for each in joined] == [(4, 16, 512)] * 3
    q, k, v = (jattn.split_heads(each, 4) for each in joined)
    assert q.shape == (4, 4, 16, 128)
    np.testing.assert_array_equal(q[:, 1], joined[0][..., 128:256])
    assert jattn.attention_scores(q, k).shape == (4, 4, 16, 16)
    heads, weights = jattn.scaled_dot_product_attention(q, k, v, causal)
    assert heads.shape == (4, 4, 16, 128)
    assert (weights[..., ~causal] == 0).all()
    assert (weights[..., 0, 0] == 1).all()
    output = jattn.project_output(jattn.merge_heads(heads), w_o)

    parts = (
        np.einsum("bsf,fhd->bhsd", x, w.reshape(512, 4, 128), dtype=float) for w in (w_q, w_k, w_v)
    )
    expected, _ = oracle.attention(*parts, allowed=causal)
    oracle.assert_close(output, np.einsum("bhsd,hdf->bsf", expected, w_o.reshape(4, 128, 512)))

    trace = jattn.trace(x, w_q, w_k, w_v, w_o, 4, mask=causal)
    oracle.assert_close(trace.output, output)
    oracle.assert_close(trace.weights, weights)


@pytest.mark.parametrize(
    ("scores", "weights"),
    [
        ([0.32, 1.87, 0.94, -np.inf], [0.132, 0.622, 0.246, 0]),
        ([1.0, 0.1, 0.2], [0.539, 0.219, 0.242]),
        ([100.0, 1.0, 2.0], [1, 0, 0]),
        ([-np.inf, -np.inf], [0, 0]),
    ],
)
def test_known_softmax_values(scores, weights):
    np.testing.assert_allclose(jattn.masked_softmax(jnp.array(scores)), weights, atol=5e-4)


def test_scale_brings_the_scores_to_unit_deviation():
    q, k = normal(0, 2, 300, 128)
    assert jattn.attention_scores(q, k, 1.0).std() == pytest.approx(128**0.5, rel=0.02)
    assert jattn.attention_scores(q, k).std() == pytest.approx(1, rel=0.02)


def test_context_and_widths_may_all_differ():
    x, context = normal(0, 2, 3, 7), normal(1, 2, 5, 11)
    q, k, v = jattn.project_qkv(x, normal(2, 7, 8), normal(3, 11, 8), normal(4, 11, 6), context)
    output, weights = jattn.scaled_dot_product_attention(q, k, v, scale=0.1)
    assert weights.shape == (2, 3, 5)
    oracle.assert_close(output, oracle.attention(q, k, v, scale=0.1)[0])


def test_unread_keys_and_empty_rows_do_no_harm():
    q, k, v = normal(0, 3, 2, 4)
    k[1] = v[1] = np.nan
    mask = np.array([[True, False], [False, False]])

    @jax.jit
    def output(*qkv):
        return jattn.scaled_dot_product_attention(*qkv, mask)[0]

    np.testing.assert_array_equal(output(q, k, v), [v[0], np.zeros(4)])
    gradients = jax.jit(jax.grad(lambda *qkv: output(*qkv).sum(), (0, 1, 2)))(q, k, v)
    assert np.isfinite(gradients).all()
    v[0] = np.nan
    assert (output(q, k, v)[1] == 0).all()


def test_steps_refuse_bad_input():
    x = normal(0, 5, 4)
    with pytest.raises(AssertionError):
        jattn.split_heads(x, 3)
    with pytest.raises(AssertionError):
        jattn.project_qkv(x, x, x, x)
    with pytest.raises(AssertionError):
        jattn.scaled_dot_product_attention(x, x, x[:4])
    with pytest.raises(TypeError, match="astype"):
        jattn.masked_softmax(x, x)
    with pytest.raises(TypeError, match=r"jattn\.attention"):
        jattn.scaled_dot_product_attention(x, x, x, jattn.masks.causal())
    with pytest.raises(ValueError, match="broadcast"):
        jattn.scaled_dot_product_attention(x, x, x, np.ones((3, 5, 5), bool))
