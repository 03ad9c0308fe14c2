import jax
import numpy as np
import pytest

from jattn import positions


@pytest.mark.parametrize("dtype", [bool, np.int8])
def test_padding_may_lie_anywhere(dtype):
    valid = np.array([[0, 1, 1, 1], [1, 1, 0, 0], [1, 0, 1, 1], [0, 0, 0, 0]], dtype)
    expected = [[0, 0, 1, 2], [0, 1, 1, 1], [0, 0, 1, 2], [0, 0, 0, 0]]
    assert jax.jit(positions.from_padding)(valid).tolist() == expected


@pytest.mark.parametrize("length", [0, 1, 300])
def test_a_position_counts_the_earlier_tokens_of_its_document(length):
    ids = np.random.default_rng(0).integers(-1, 3, (2, 3, length), np.int8)
    ids[0, 0] = 5
    expected = np.tril(ids[..., :, None] == ids[..., None, :], -1).sum(-1)
    np.testing.assert_array_equal(jax.jit(positions.from_segments)(ids), expected)


@pytest.mark.parametrize("helper", [positions.from_padding, positions.from_segments])
def test_floats_and_scalars_are_refused(helper):
    with pytest.raises(TypeError, match="astype"):
        helper(np.ones(3))
    with pytest.raises(ValueError, match="seq"):
        helper(1)
