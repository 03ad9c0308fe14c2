"""Masks that open later keys give `attention`'s result or a refusal, however they are spelled."""

import jax
import numpy as np
import pytest

import jattn
from jattn import masks, scores
from tests.cache.support import BEHIND, KEY, K, Q, V, decode, empty, full, in_calls
from tests.support import oracle

CAUSAL, FIRST_FOUR = masks.causal(), masks.from_fn(lambda h, i, j: j < 4)
PAST, PREFIX = BEHIND >= 0, (BEHIND >= 0) | (KEY < 4)
STREAMING = (PAST & (BEHIND <= 2)) | (KEY < 4)
IN_IMAGE = (KEY >= 5) & (KEY < 9)
IMAGE = IN_IMAGE[:, None] & IN_IMAGE
STEP = jax.jit(jattn.decode)


@pytest.mark.parametrize("window", [None, 3])
def test_a_prefix_is_opened(window):
    n = np.array([4, 0, 5])
    allowed = (PAST | (n[:, None, None, None] > KEY)) & ((window or 13) >= BEHIND)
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
    output, cache = decode(empty(13), 0, 4, np.array([4, 4, 0]), mask=mask, fn=STEP)
    assert cache.overflowed.tolist() == np.isnan(output).any((1, 2, 3)).tolist() == [0, 1, 0]


def look_up(h, i, j, table):
    return table[i, j]


def suppress(score, h, i, j, table):
    return score + table[i, j]


def as_function(pairs):
    return masks.from_fn(look_up, pairs[None])


def test_an_image_beside_a_window_is_opened_and_must_come_in_one_call():
    mask = masks.window(2) | as_function(IMAGE)
    wanted = full((PAST & (BEHIND <= 2)) | IMAGE)
    oracle.assert_close(in_calls(empty(13), (4, 9, 13), mask=mask), wanted)
    with pytest.raises(ValueError, match="past the tokens so far"):
        in_calls(empty(13), (4, 8), mask=mask)


def test_an_array_with_an_image_is_refused_until_the_mask_is_left_to_decide():
    with pytest.raises(ValueError, match=r"masks\.prefix_lm\(n\), or pass causal=False"):
        decode(empty(13), 0, 13, mask=PAST | IMAGE)
    output, _ = decode(empty(13), 0, 13, mask=PAST | IMAGE, causal=False)
    oracle.assert_close(output, full(PAST | IMAGE))


def test_a_union_of_causal_and_two_sided_windows_is_refused():
    for mask in CAUSAL | masks.window(2, 2), masks.window(3) | masks.window(0, 1):
        with pytest.raises(ValueError, match="causal=False"):
            decode(empty(13), 0, 13, mask=mask)


def test_a_function_with_an_image_is_refused_token_by_token_too():
    with pytest.raises(ValueError, match=r"causal in part.*lengths are \[5, 5, 5\]"):
        in_calls(empty(13), range(1, 13), mask=as_function(PAST | IMAGE))


def test_a_window_beside_the_first_keys_stays_causal_even_in_a_short_prompt():
    function = masks.from_fn(lambda h, i, j: ((j <= i) & (j >= i - 2)) | (j < 4))
    for mask in masks.window(2) | masks.lengths(4), function:
        output, _ = decode(empty(13), 0, 6, mask=mask)
        oracle.assert_close(output, full(STREAMING & PAST)[:, :, :6])


def draw_mask(rng):
    """A mask as kinds, its pairs, and whether it has an order of its own."""
    left, size, n = rng.integers(0, 5), rng.integers(2, 6), rng.integers(2, 7)
    ids, valid = np.sort(rng.integers(0, 3, 13)), rng.random(13) < 0.8
    inside = abs(KEY - rng.integers(3, 10)) < size - 1
    block, scatter = inside[:, None] & inside, rng.random((13, 13)) < 0.1
    recent = masks.window(3), PAST & (BEHIND <= 3)
    causal = [(CAUSAL, PAST), recent, (masks.chunked(4), PAST & (KEY[:, None] // 4 == KEY // 4))]
    causal.append((as_function(PAST & (BEHIND % 2 == 0)), PAST & (BEHIND % 2 == 0)))
    without_order = [
        (masks.padding(valid), np.tile(valid, (13, 1))),
        (masks.segments(ids[None]), ids[:, None] == ids),
        (masks.window(np.array(left + 1), np.array(2)), (left + 1 >= BEHIND) & (BEHIND >= -2)),
    ]
    opening = [(as_function(block), block), (scatter, scatter)]
    opening.append((masks.padding(inside), np.tile(inside, (13, 1))))

    def pick(choices):
        return choices[rng.integers(len(choices))]

    if rng.random() < 0.25:
        return *pick(without_order), False
    if rng.random() < 0.15:
        return recent[0] | masks.lengths(n), recent[1] | (n > KEY), False
    (mask, pairs), (more, opened) = pick(causal), pick(opening)
    if rng.random() < 0.8:
        mask, pairs = mask | more, pairs | opened
    if rng.random() < 0.3:
        fewer, kept = pick(without_order[:1])
        mask, pairs = mask & fewer, pairs & kept
    return mask, pairs, True


SPELLINGS = {
    "kinds": lambda mask, pairs: {"mask": mask},
    "array": lambda mask, pairs: {"mask": pairs},
    "function": lambda mask, pairs: {"mask": as_function(pairs)},
    "bias": lambda mask, pairs: {"bias": np.where(pairs, 0, -np.inf).astype("f4")},
    "modifier": lambda mask, pairs: {
        "score_mod": scores.from_fn(suppress, np.where(pairs, 0, -np.inf).astype("f4"))
    },
}


@pytest.mark.slow
def test_every_spelling_of_a_random_mask_gives_the_full_pass_or_is_refused():
    rng, refusals, opened = np.random.default_rng(0), 0, 0
    for _ in range(60):
        mask, pairs, has_order = draw_mask(rng)
        wanted, opens = full(pairs if has_order else pairs & PAST), (pairs & ~PAST).any()
        for name, spell in SPELLINGS.items():
            output, cache = STEP(Q, K, V, empty(13), **spell(mask, pairs))
            if cache.overflowed.any():
                assert opens, name
                assert np.isnan(output).all()
                refusals += 1
            else:
                np.testing.assert_allclose(
                    output, wanted, atol=1e-5, err_msg=f"{name}\n{pairs * 1}"
                )
                opened += has_order and opens
    assert refusals > 50
    assert opened > 10


@pytest.mark.parametrize("spelling", ["array", "function", "bias"])
def test_a_mask_without_an_order_stays_causal_however_it_is_spelled(spelling):
    same_half, padding = KEY[:, None] // 7 == KEY // 7, (KEY < 4) & (BEHIND < 99)
    for pairs in STREAMING, same_half, padding, BEHIND >= -2, BEHIND < 99:
        output, _ = decode(empty(13), 0, 13, **SPELLINGS[spelling](None, pairs))
        oracle.assert_close(output, full(pairs & PAST))


@pytest.mark.slow
def test_the_guard_sees_every_row_of_a_long_prompt():
    x, pairs = np.ones((1, 1, 300, 2), "f4"), np.tri(300, dtype=bool)
    cache = jattn.KVCache.create(batch=1, capacity=300, num_kv_heads=1, d_k=2)
    assert not STEP(x, x, x, cache, mask=pairs)[1].overflowed.any()
    for row in 3, 127, 128, 297:
        opened = pairs.copy()
        opened[row, row + 2] = True
        assert STEP(x, x, x, cache, mask=opened)[1].overflowed.all()
