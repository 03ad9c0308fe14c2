"""Masks that open later keys give `attention`'s result or a refusal, however they are spelled."""

import jax
import numpy as np
import pytest

import jattn
from jattn import masks
from tests.cache.support import BEHIND, KEY, decode, empty, full, in_calls
from tests.support import oracle

CAUSAL, FIRST_FOUR = masks.causal(), masks.from_fn(lambda h, i, j: j < 4)
PREFIX, STREAMING = (BEHIND >= 0) | (KEY < 4), ((BEHIND >= 0) & (BEHIND <= 2)) | (KEY < 4)


@pytest.mark.parametrize("window", [None, 3])
def test_a_prefix_is_opened(window):
    n = np.array([4, 0, 5])
    allowed = ((BEHIND >= 0) | (n[:, None, None, None] > KEY)) & ((window or 13) >= BEHIND)
    cache, mask = empty(5 if window else 13, window=window), masks.lengths(n) | CAUSAL
    oracle.assert_close(in_calls(cache, (5, 10), mask=mask), full(allowed)[:, :, :10])


@pytest.mark.parametrize(
    "mask",
    [CAUSAL | FIRST_FOUR, ~(~masks.padding(KEY < 4) & ~CAUSAL) | masks.lengths(2)],
    ids=["function", "negated"],
)
def test_any_union_with_causal_is_opened_or_else_reaches_too_far(mask):
    lengths = np.array([13, 4, 13])
    real = (lengths[:, None] > KEY)[:, None, :, None]
    oracle.assert_close(decode(empty(13), 0, 13, lengths, mask=mask)[0], full(PREFIX) * real)
    with pytest.raises(ValueError, match=r"past the tokens so far.*examples \[1\]"):
        decode(empty(13), 0, 13, np.array([13, 3, 0]), mask=mask)


def test_a_prefix_beyond_the_tokens_overflows():
    mask = masks.prefix_lm(np.array([4, 5, 5])) & masks.window(9, None)
    with pytest.raises(ValueError, match="whole prefix in one call"):
        decode(empty(13), 0, 4, mask=mask)
    step = jax.jit(jattn.decode)
    output, cache = decode(empty(13), 0, 4, np.array([4, 4, 0]), mask=mask, fn=step)
    assert cache.overflowed.tolist() == np.isnan(output).any((1, 2, 3)).tolist() == [0, 1, 0]


def look_up(h, i, j, table):
    return table[i, j]


@pytest.mark.parametrize("spell", [np.asarray, lambda x: masks.from_fn(look_up, x[None])])
def test_a_prefix_within_an_array_or_function_is_refused_and_the_rest_stay_causal(spell):
    with pytest.raises(ValueError, match=r"masks\.prefix_lm\(n\), or pass causal=False"):
        decode(empty(13), 0, 13, mask=spell(PREFIX))
    same_half, padding = KEY[:, None] // 7 == KEY // 7, (KEY < 4) & (BEHIND < 99)
    for allowed in STREAMING, same_half, padding, BEHIND >= -2, BEHIND < 99:
        output, _ = decode(empty(13), 0, 13, mask=spell(allowed))
        oracle.assert_close(output, full(allowed & (BEHIND >= 0)))


def test_a_window_beside_the_first_keys_stays_causal_even_in_a_short_prompt():
    function = masks.from_fn(lambda h, i, j: ((j <= i) & (j >= i - 2)) | (j < 4))
    for mask in masks.window(2) | masks.lengths(4), function:
        output, _ = decode(empty(13), 0, 6, mask=mask)
        oracle.assert_close(output, full(STREAMING & (BEHIND >= 0))[:, :, :6])
