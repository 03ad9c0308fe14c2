"""NNX layers as earlier releases pickled them."""

import pickle

import pytest

import jattn
from tests.support import oracle
from tests.support.flax_nnx import nnx
from tests.support.problems import normal

X = normal(0, 2, 6, 8)


@pytest.mark.nnx
def test_an_nnx_layer_whose_projections_are_plain_groups_as_in_old_pickles():
    layer = jattn.nnx.MultiHeadAttention(2, 8, use_bias=True, rngs=nnx.Rngs(0))
    wanted = layer(X)
    for name in ("query", "key", "value", "out"):
        old, new = jattn.nnx._Group(), getattr(layer, name)
        old.kernel, old.bias = new.kernel, new.bias
        setattr(layer, name, old)
    oracle.assert_close(layer(X), wanted)


@pytest.mark.nnx
def test_an_nnx_layer_pickled_without_sow_statistics():
    layer = jattn.nnx.MultiHeadAttention(2, 8, rngs=nnx.Rngs(0))
    wanted = layer(X)
    del layer.sow_statistics
    oracle.assert_close(pickle.loads(pickle.dumps(layer))(X), wanted)
