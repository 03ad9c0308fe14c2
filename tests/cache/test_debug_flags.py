"""JAX's debugging flags trip only on the user's own NaN."""

import jax
import numpy as np
import pytest

import jattn
from tests.cache.support import BEHIND, decode, empty, full
from tests.support import layers, oracle
from tests.support.problems import normal


def test_a_rolling_cache_rewinds_under_debug_nans():
    with jax.debug_nans(True):
        _, cache = decode(empty(6, window=4), 0, 9)
        output, _ = decode(cache.rewind(2), 7, 9)
    oracle.assert_close(output, full((BEHIND >= 0) & (BEHIND <= 4))[:, :, 7:9])


def test_nan_in_a_saved_rolling_cache_still_marks_a_lost_key():
    _, cache = decode(empty(6, window=4), 0, 9)
    saved = cache.rewind(2)
    saved = saved.replace(k=np.where(np.asarray(saved.k) < -1e38, np.nan, saved.k))
    with pytest.raises(ValueError, match="overwritten"):
        saved.rewind(1)


@pytest.mark.slow
def test_a_layer_decodes_without_jit_under_debug_nans():
    layer, x = layers.Linen(10, num_heads=2, d_k=6, d_v=5, gate=True), normal(0, 3, 2, 10)
    with jax.debug_nans(True), jax.disable_jit():
        y, _ = layer(
            x, empty(4), np.full(3, 2), mask=jattn.masks.window([1, 1, 1]), method="decode"
        )
    oracle.assert_close(y, layers.expected(layer.params, x, allowed=np.tri(2, dtype=bool)))
