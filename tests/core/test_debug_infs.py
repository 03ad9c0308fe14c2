"""The -inf of a masked score stays inside jattn, where `jax.debug_infs` does not look."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import jattn
from jattn import compat, masks
from tests.support.problems import normal


@pytest.mark.usefixtures("promotion")
@pytest.mark.parametrize("ours", [True, False])
def test_sowing_masked_weights(ours):
    x, options = normal(0, 2, 5, 6), {"mask": masks.causal()}
    if ours:
        layer = jattn.MultiHeadAttention(num_heads=3)
    else:
        layer = nn.MultiHeadDotProductAttention(num_heads=3, attention_fn=compat.flax_attention_fn)
    variables = layer.init(jax.random.key(0), x)
    with jax.debug_infs(True):
        _, sown = layer.apply(variables, x, sow_weights=True, mutable="intermediates", **options)
    (weights,) = sown["intermediates"]["attention_weights"]
    np.testing.assert_array_equal(weights[0, 0] > 0, np.tri(5, dtype=bool))
