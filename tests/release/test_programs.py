"""Ways to build on the release's layers that new names must not disturb."""

import pickle

import flax.linen as nn
import jax
import pytest

import jattn
from tests.support import layers, oracle
from tests.support.flax_nnx import nnx
from tests.support.problems import normal

X, KEY = normal(0, 2, 6, 8), jax.random.key(0)


@pytest.mark.nnx
def test_an_nnx_subclass_keeps_its_own_gate():
    layer = jattn.nnx.MultiHeadAttention(2, 8, rngs=nnx.Rngs(0))
    ungated = layer(X)
    layer.gate = nnx.LinearGeneral(8, (2, 4), rngs=nnx.Rngs(1))
    oracle.assert_close(layer(X), ungated)


def test_a_linen_subclass_keeps_its_own_gate_but_a_gated_tree_is_not_ignored():
    class Gated(jattn.MultiHeadAttention):
        @nn.compact
        def __call__(self, x):
            return super().__call__(x), nn.Dense(8, name="gate")(x)

    variables = Gated(2).init(KEY, X)
    own = {name: each for name, each in variables["params"].items() if name != "gate"}
    oracle.assert_close(Gated(2).apply(variables, X)[0], layers.expected(own, X))
    with pytest.raises(ValueError, match="gate/kernel"):
        jattn.MultiHeadAttention(2).apply(jattn.MultiHeadAttention(2, gate=True).init(KEY, X), X)


@pytest.mark.nnx
def test_an_nnx_layer_whose_projections_are_plain_groups_as_in_old_pickles():
    layer = jattn.nnx.MultiHeadAttention(2, 8, use_bias=True, rngs=nnx.Rngs(0))
    wanted = layer(X)
    del layer._gated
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
