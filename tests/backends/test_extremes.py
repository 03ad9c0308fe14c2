"""Integers near their ends and extreme options give the right value, or are loud."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks, scores
from tests.support import oracle
from tests.support.problems import normal

Q, K, V = normal(0, 2, 3, 4), normal(1, 2, 7, 4), normal(2, 2, 7, 5)
PLAIN, GRADIENTS = oracle.attention(Q, K, V)
LAST = 2**31 - 1


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("n", [sys.maxsize, 2**40, 2**70, np.uint32(2**31 + 2), np.int64(2**32)])
def test_a_huge_number_of_keys_means_all(n, x64):
    with jax.enable_x64(x64):
        for mask in (masks.lengths(n), masks.prefix_lm(n), masks.window(n, n)):
            oracle.assert_close(jattn.attention(Q, K, V, mask=mask, q_offset=0), PLAIN)


@pytest.mark.parametrize("n", [np.uint32(2**31 + 2), np.int64(2**32 + 2)])
def test_so_does_a_traced_one(n):
    def attend(n):
        return jattn.attention(Q, K, V, mask=masks.lengths(n) & masks.window(n, n), q_offset=0)

    with jax.enable_x64():
        oracle.assert_close(jax.jit(attend)(n), PLAIN)


@pytest.mark.parametrize("q_offset", [2**30 + 9, LAST - 3, -(2**30)])
def test_far_queries(backend, q_offset):
    behind = q_offset + np.arange(3)[:, None] - np.arange(7)
    left = abs(q_offset) - 3
    for mask, allowed in (
        (masks.causal(), behind >= 0),
        (masks.window(left, 2**30 + 2), (behind <= left) & (behind >= -(2**30) - 2)),
    ):
        output = jattn.attention(Q, K, V, mask=mask, q_offset=q_offset, backend=backend)
        oracle.assert_close(output, oracle.attention(Q, K, V, allowed=allowed)[0])


@pytest.mark.parametrize("q_offset", [LAST - 1, -(2**30) - 1, 2**40])
def test_positions_beyond_int32_are_loud(q_offset):
    def attend(q_offset):
        return jattn.attention(Q, K, V, mask=masks.causal(), q_offset=q_offset)

    with pytest.raises(ValueError, match="q_offset must"):
        attend(q_offset)
    with jax.enable_x64():
        assert np.isnan(jax.jit(attend)(q_offset)).all()


def test_a_negative_window_is_loud():
    def attend(left):
        return jattn.attention(
            Q[:, None], K[:, None], V[:, None], mask=masks.window(left, None), q_offset=0
        )

    with pytest.raises(ValueError, match="negative"):
        attend(np.array([9, -1]))
    output = jax.jit(attend)(np.array([9, -1]))
    oracle.assert_close(output[0, 0], PLAIN[0])
    assert np.isnan(output[1]).all()


def test_ids_of_different_types_are_compared_by_value():
    ids, kv_ids = np.array([-1, 0, 0], "i1"), np.array([255] * 4 + [0] * 3, "u1")
    output = jattn.attention(Q, K, V, mask=masks.segments(ids, kv_ids))
    oracle.assert_close(output, oracle.attention(Q, K, V, allowed=ids[:, None] == kv_ids)[0])
    with pytest.raises(ValueError, match="fit in int32"):
        masks.segments([2**40, 0])


@pytest.mark.parametrize("cap", [1e30, 1e38, 1e300, 10**12, 1e-30, 1e-44])
def test_extreme_caps(backend, cap):
    def attend(q, modifier):
        return jattn.attention(q, K, V, score_mod=modifier, backend=backend)

    output, pullback = jax.vjp(attend, Q, scores.soft_cap(cap))
    dq, d_cap = pullback(jnp.ones_like(output))
    wanted, gradients = (PLAIN, GRADIENTS) if cap > 1 else oracle.attention(Q, K, V, scale=0)
    oracle.assert_close(output, wanted)
    oracle.assert_close(dq, gradients(np.ones_like(wanted))["q"])
    assert np.isfinite(d_cap.cap)


def test_an_infinite_sink_takes_all_the_weight(backend):
    def attend(q, sinks):
        return jattn.attention(q, K, V, sinks=sinks, backend=backend)

    sinks = np.float32([0.5, np.inf])
    output, pullback = jax.vjp(attend, Q, sinks)
    expected, gradients = oracle.attention(Q, K, V, sinks=[0.5, 1e4])
    assert not np.asarray(output[1]).any()
    oracle.assert_close(output, expected)
    for name, gradient in zip(("q", "sinks"), pullback(V[:, :3]), strict=True):
        oracle.assert_close(gradient, gradients(V[:, :3])[name])
    assert not np.asarray(jattn.statistics(Q, K, sinks=sinks).key_mass[1]).any()


@pytest.mark.parametrize("lengths", [(1, 2**31 + 5), (2**31, 1)])
def test_more_tokens_than_positions_is_refused_with_the_limit(lengths):
    q, k = (jax.ShapeDtypeStruct((1, n, 1), "f4") for n in lengths)
    with pytest.raises(ValueError, match="2,147,483,647"):
        jax.eval_shape(lambda q, k: jattn.attention(q, k, k, mask=masks.causal()), q, k)
