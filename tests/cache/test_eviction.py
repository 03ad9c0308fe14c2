"""`select` and `rewind(keep=)` through a layer with RoPE, and what they refuse."""

import jax
import numpy as np
import pytest

import jattn
from jattn import KVCache, masks
from tests.cache.support import BEHIND, KEY, decode, empty
from tests.support import layers, oracle
from tests.support.problems import normal

X, SIZES = normal(0, 3, 13, 10), {"num_heads": 4, "num_kv_heads": 2, "d_k": 6, "d_v": 5}
NONE = [[[-1]]]


def test_later_steps_equal_the_whole_cache_with_the_dropped_tokens_masked():
    layer = layers.Linen(10, rope=jattn.Rope("half"), **SIZES)
    _, cache = layer(X[:, :9], empty(9), method="decode")
    cache = cache.select([[[0, 4, 7, 8], [2, 6, -1, -1]]])
    assert cache.positions[0, :, :4].tolist() == [[0, 4, 7, 8], [2, 6, -1, -1]]
    y, cache = layer(X[:, 9:], cache, mask=masks.window(6), method="decode")
    held = [np.isin(KEY, each) | (KEY >= 9) for each in ([0, 4, 7, 8], [2, 6])]
    allowed = np.repeat(held, 2, 0)[:, None] & (BEHIND >= 0) & (BEHIND <= 6)
    oracle.assert_close(
        y, layers.expected(layer.params, X, positions=KEY[None], allowed=allowed)[:, 9:]
    )
    assert cache.lengths.tolist() == [13] * 3
    with pytest.raises(ValueError, match=r"capacity is 9 .* \[12, 12, 12\]"):
        layer(X[:, 9:], cache, method="decode")


def test_longrope_cannot_take_the_capacity_for_the_longest_text():
    scaling = jattn.rope.LongRopeScaling(
        short_factors=(1.0,) * 3, long_factors=(2.0,) * 3, original_length=16, factor=2.0
    )
    layer = layers.Linen(10, rope=jattn.Rope("half", scaling=scaling), **SIZES)
    with pytest.raises(ValueError, match="long=True"):
        layer(X[:, :1], empty(13).select(NONE), method="decode")


def test_a_stack_takes_one_value_for_each_example():
    stack = empty(13, (2, 3)).replace(lengths=np.array([[5, 6, 7], [5, 6, 7]], "i4"))
    assert stack.rewind(np.array([1, 0, 3])).lengths.tolist() == [[4, 6, 4]] * 2
    assert stack.reset(np.array([False, True, False])).lengths.tolist() == [[5, 0, 7]] * 2
    assert (
        jax.jit(KVCache.rewind)(stack, 3, np.array([[2], [-1], [1]])).lengths.tolist()
        == [[3, 3, 5]] * 2
    )
    positions = stack.select(np.array([[[4]], [[5]], [[-1]]])).positions
    assert positions.max((-2, -1)).tolist() == [[4, 5, -1]] * 2


def holding(count):
    return empty(13).replace(lengths=np.full(3, count, "i4"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: holding(4).select([[0, 1]]), ValueError, "kv_heads or 1"),
        (lambda: holding(4).select([[[1, 1]]]), ValueError, "must increase"),
        (lambda: holding(4).select([[[-1, 1]]]), ValueError, "-1 at its end"),
        (lambda: holding(4).select([[[4]]]), ValueError, "slots that are in use"),
        (lambda: holding(4).select([[[0.0]]]), TypeError, "integers"),
        (lambda: holding(4).rewind(2, keep=[[2]]), ValueError, "less than 2"),
        (lambda: holding(4).rewind(2, keep=[0]), ValueError, r"\[batch, m\]"),
        (
            lambda: decode(holding(4).select(NONE), 0, 1, mask=KEY[None] < 5),
            ValueError,
            "After select",
        ),
        (
            lambda: decode(holding(4).select(NONE), 0, 1, bias=np.ones((1, 13))),
            ValueError,
            "After select",
        ),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
