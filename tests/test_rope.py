import contextlib
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jattn.rope import LinearScaling, Llama3Scaling, LongRopeScaling, Rope, YarnScaling

PAIRINGS = ["half", "interleaved"]
X = np.random.default_rng(0).normal(size=(2, 3, 5, 12))
POSITIONS = np.array([[0, 1, 2, 3, 4], [9, -2, 30, 7, 7]])


def rotate_as_complex_numbers(x, positions, pairing, base, dims):
    out = x.copy()
    for pair in range(dims // 2):
        i, j = (pair, pair + dims // 2) if pairing == "half" else (2 * pair, 2 * pair + 1)
        turn = np.exp(1j * positions[:, None] / base ** (2 * pair / dims))
        z = (x[..., i] + 1j * x[..., j]) * turn
        out[..., i], out[..., j] = z.real, z.imag
    return out


def ratios_and_gains(scaling, width=64):
    """Each pair's frequency relative to the unscaled one, and its length."""
    x = np.repeat([1.0, 0.0], width // 2)[None, None]
    scaled, plain = (
        np.dot([1, 1j], np.reshape(Rope("half", scaling=s)(x, [1]), (2, -1)))
        for s in (scaling, None)
    )
    return np.angle(scaled) / np.angle(plain), np.abs(scaled)


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("dims", [None, 8])
def test_equals_complex_rotation_in_float64(pairing, dims):
    with jax.enable_x64():
        out = jax.jit(Rope(pairing, 500, dims))(X, POSITIONS)
    expected = rotate_as_complex_numbers(X, POSITIONS, pairing, 500, dims or 12)
    np.testing.assert_allclose(out, expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize(("pairing", "axis"), [("half", 2), ("interleaved", 1)])
def test_first_unit_vector_rotates_towards_its_partner(pairing, axis):
    out = Rope(pairing)(jnp.eye(4)[None, :1], [math.pi / 2])
    np.testing.assert_allclose(out[0, 0], np.eye(4)[axis], atol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_keeps_its_dtype_but_not_for_the_angles(dtype):
    x, positions = X.astype(dtype), POSITIONS + 4001
    out = jax.jit(Rope("half"))(x, positions)
    expected = rotate_as_complex_numbers(x.astype(float), positions, "half", 10_000, 12)
    assert out.dtype == dtype
    np.testing.assert_allclose(out.astype(float), expected, atol=3 * float(jnp.finfo(dtype).eps))


def test_one_row_of_positions_serves_the_whole_batch():
    out = jax.jit(Rope("half"))(X, POSITIONS[1])
    expected = rotate_as_complex_numbers(X, POSITIONS[[1, 1]], "half", 10_000, 12)
    np.testing.assert_allclose(out, expected, atol=1e-5)


def test_linear_scaling_slows_every_pair():
    np.testing.assert_allclose(ratios_and_gains(LinearScaling(4))[0], 0.25, rtol=1e-5)


def test_llama3_blends_by_wavelength():
    ratios, gains = ratios_and_gains(Llama3Scaling(8, 1024))
    wavelengths = math.tau * 10_000 ** (np.arange(32) / 32)
    np.testing.assert_allclose(ratios, np.interp(1024 / wavelengths, [1, 4], [1 / 8, 1]), rtol=1e-5)
    np.testing.assert_allclose(gains, 1, rtol=1e-6)


def test_yarn_blends_by_pair_and_lengthens():
    # In 1024 positions, pair 5.66 turns 32 times and pair 17.7 once.
    ratios, gains = ratios_and_gains(YarnScaling(4, 1024))
    np.testing.assert_allclose(ratios, np.interp(np.arange(32), [5, 18], [1, 0.25]), rtol=1e-5)
    np.testing.assert_allclose(gains, 1.138629, rtol=1e-6)
    ratios, gains = ratios_and_gains(YarnScaling(4, 1024, attention_factor=2, truncate=False))
    np.testing.assert_allclose(ratios, np.interp(range(32), [5.656, 17.697], [1, 0.25]), rtol=1e-3)
    np.testing.assert_allclose(gains, 2, rtol=1e-6)


def test_equal_settings_hash_alike():
    ropes = {Rope("half", scaling=YarnScaling(factor, 64)) for factor in (2, 2.0, 3)}
    assert len(ropes) == 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Rope("neox"), ValueError, "interleaved.*'neox'"),
        (lambda: Rope("half", base=math.nan), ValueError, "base"),
        (lambda: Rope("half", base="1e4"), TypeError, "base"),
        (lambda: Rope("half", dims=0), ValueError, "positive even"),
        (lambda: Rope("half", dims=0.5), ValueError, "positive even"),
        (lambda: Rope("half", scaling={"factor": 2}), TypeError, "LinearScaling"),
        (lambda: LinearScaling(0), ValueError, "factor"),
        (lambda: Llama3Scaling(8, 64, 4, 4), ValueError, "high_freq_factor"),
        (lambda: YarnScaling(8, 64, beta_fast=0.5), ValueError, "beta_fast"),
        (lambda: Rope("half", dims=14)(X, POSITIONS), ValueError, "14 features.*width 12"),
        (lambda: Rope("half")(X[..., :7], POSITIONS), ValueError, "even"),
        (lambda: Rope("half")(X.astype(int), POSITIONS), TypeError, "floating"),
        (lambda: Rope("half")(X[0, 0], POSITIONS[0]), ValueError, "heads"),
        (lambda: Rope("half")(X, POSITIONS > 0), TypeError, "from_padding"),
        (lambda: Rope("half")(X, POSITIONS[:, :1]), ValueError, r"shape \(2, 5\)"),
        (lambda: Rope("half")(X[:1], POSITIONS), ValueError, r"shape \(1, 5\)"),
        (lambda: Rope("half")(X[0], POSITIONS), ValueError, r"shape \(5,\)"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_each_section_rotates_with_its_own_axis(pairing):
    positions = np.stack([POSITIONS, POSITIONS[::-1] + 2, 3 * POSITIONS], -1)
    rope = Rope(pairing, 500, sections=[1, 3, 2])
    each = [rotate_as_complex_numbers(X, positions[..., i], pairing, 500, 12) for i in range(3)]
    axis = np.repeat(range(3), rope.sections)
    axis = np.tile(axis, 2) if pairing == "half" else axis.repeat(2)
    np.testing.assert_allclose(jax.jit(rope)(X, positions), np.choose(axis, each), atol=1e-4)
    np.testing.assert_allclose(jax.jit(rope)(X, positions[..., :1]), each[0], atol=1e-4)


def test_axial_sections_each_have_all_the_frequencies():
    positions = np.stack([POSITIONS, POSITIONS[::-1]], -1)
    out = jax.jit(Rope("interleaved", 500, sections=(2, 4), axial=True))(X, positions)
    parts = [
        rotate_as_complex_numbers(x, positions[..., i], "interleaved", 500, x.shape[-1])
        for i, x in enumerate(np.split(X, [4], -1))
    ]
    np.testing.assert_allclose(out, np.concatenate(parts, -1), atol=1e-4)


@pytest.mark.parametrize(("long", "slowed"), [(None, [2, 8]), (True, [8, 8]), (False, [2, 2])])
def test_longrope_chooses_its_factors_for_each_example(long, slowed):
    scaling = LongRopeScaling([2] * 6, [8] * 6, original_length=30, factor=900, long=long)
    out = jax.jit(Rope("half", scaling=scaling))(X, POSITIONS)
    expected = rotate_as_complex_numbers(X, POSITIONS / np.c_[slowed], "half", 10_000, 12)
    np.testing.assert_allclose(out, 3**0.5 * expected, atol=1e-4)


@pytest.mark.parametrize("positions", [POSITIONS, POSITIONS[1], POSITIONS[:1]])
def test_one_position_per_token_serves_every_section(positions):
    out = jax.jit(Rope("half", sections=(1, 3, 2)))(X, positions)
    expected = rotate_as_complex_numbers(X, np.broadcast_to(positions, (2, 5)), "half", 10_000, 12)
    np.testing.assert_allclose(out, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("tokens", "shape", "is_ambiguous"),
    [
        ((3, 3), (3, 3), True),
        ((3, 3, 3), (3, 3, 3), True),
        ((3, 3, 1), (3, 1, 1), True),
        ((3, 3), (3, 3, 1), False),
        ((3, 3), (1, 3, 3), False),
        ((2, 3), (3, 3), False),
        ((3, 1), (3, 1), False),
        ((1, 1), (1, 1), False),  # both readings agree
    ],
)
def test_positions_that_can_be_read_in_two_ways_are_refused(tokens, shape, is_ambiguous):
    *batch, seq = tokens
    given = np.zeros((*batch, 2, seq, 8), "f4"), np.zeros(shape, "i4")
    with (
        pytest.raises(ValueError, match="could mean") if is_ambiguous else contextlib.nullcontext()
    ):
        jax.eval_shape(Rope("half", sections=(1, 1, 2)), *given)


SCALINGS = [None, LinearScaling(3), Llama3Scaling(8, 64), YarnScaling(4, 64)]
SCALINGS += [LongRopeScaling([2] * 6, [7] * 6, 30, long=True)]


@pytest.mark.parametrize("scaling", SCALINGS)
def test_angles_are_exact_at_any_position(scaling):
    rope = Rope("half", scaling=scaling)
    positions = np.array([[-(2**31), -10_000_001, 1_000_003, 10_000_019, 2**31 - 1]] * 2, "i4")
    with jax.enable_x64():
        expected = np.asarray(rope(X, positions))
    np.testing.assert_allclose(jax.jit(rope)(X, positions), expected, rtol=0, atol=4e-6)


def test_floating_positions_are_exact_too_and_have_gradients():
    positions = np.float32(POSITIONS + 1_000_000.25)
    expected = rotate_as_complex_numbers(X, positions.astype(float), "half", 10_000, 12)
    np.testing.assert_allclose(jax.jit(Rope("half"))(X, positions), expected, rtol=0, atol=4e-6)
    sine = jax.grad(lambda p: Rope("half")(jnp.eye(2)[None, :1], p[None])[0, 0, 1])
    np.testing.assert_allclose(sine(1_000_000.25), math.cos(1_000_000.25), atol=1e-6)


def test_proportional_rope_keeps_the_pairing_of_the_whole_width():
    out = Rope("half", share=0.25)(np.ones((1, 1, 8), "f4"), [1])
    np.testing.assert_allclose(out[0, 0], [-0.301, 1, 1, 1, 1.382, 1, 1, 1], atol=1e-3)


def test_interleaved_sections_take_turns():
    rope = Rope("half", frequencies=[0.5] * 8, sections=(4, 2, 2), interleave_sections=True)
    out = rope(np.repeat([1.0, 0.0], 8)[None, None], np.array([[1, 2, 3]]))[0, 0]
    np.testing.assert_allclose(2 * np.arctan2(out[8:], out[:8]), [1, 2, 3, 1, 2, 3, 1, 1], 1e-6)


def test_a_section_may_be_empty():
    positions = np.stack([POSITIONS, POSITIONS[::-1], 3 * POSITIONS], -1)
    three = Rope("half", dims=4, sections=(1, 1, 0), interleave_sections=True)
    two = Rope("half", dims=4, sections=(1, 1))
    np.testing.assert_array_equal(three(X, positions), two(X, positions[..., :2]))


def test_frequencies_of_ones_own():
    rope = Rope("interleaved", scaling=LinearScaling(2), frequencies=np.array([7.0, 0, 0.25]))
    z = (X[..., 0:6:2] + 1j * X[..., 1:6:2]) * np.exp(
        1j * POSITIONS[:, None, :, None] * [3.5, 0, 0.125]
    )
    expected = np.concatenate([np.stack([z.real, z.imag], -1).reshape(2, 3, 5, 6), X[..., 6:]], -1)
    np.testing.assert_allclose(jax.jit(rope)(X, POSITIONS), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"share": 1.5}, "at most 1"),
        ({"share": 0}, "above 0"),
        ({"frequencies": [1, -1]}, "or zeros"),
        ({"frequencies": [1], "base": 500}, "place of base"),
        ({"frequencies": [1], "dims": 4}, "one for each pair"),
        ({"interleave_sections": True}, "needs sections"),
        ({"interleave_sections": True, "sections": (1, 4, 1)}, "cannot take turns"),
    ],
)
def test_options_that_conflict_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Rope("half", **options)
