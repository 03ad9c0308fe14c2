"""The kernel's pass for `select_keys`, on each instruction set."""

import jax
import numpy as np
import pytest

from jattn import masks, select_keys
from tests.support.indexer import expected, whole_numbers


@pytest.mark.parametrize(
    ("heads", "q_len", "d", "top", "dtype"), [(5, 70, 19, 9, np.float16), (50, 3, 3, 300, "f4")]
)
def test_odd_sizes_in_a_window(isa, heads, q_len, d, top, dtype):
    jax.clear_caches()  # the instruction set is read when a call is lowered
    q, k, weights = whole_numbers((), heads, q_len, 1000, d, dtype)
    offset = 1000 - q_len
    found = select_keys(q, k, weights, top=top, mask=masks.window(850), q_offset=offset)
    allowed = np.tri(q_len, 1000, offset, bool) & ~np.tri(q_len, 1000, offset - 851, bool)
    np.testing.assert_array_equal(found, expected(q, k, weights, top, allowed))
