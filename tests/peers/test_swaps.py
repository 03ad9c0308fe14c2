"""Keras's and Equinox's own layers give the same outputs and gradients when they run on jattn."""

import os

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.drop_ins import equinox_attention
from jattn import compat
from tests.support import layers, oracle
from tests.support.problems import normal

os.environ["KERAS_BACKEND"] = "jax"  # Keras reads it when it is imported
import keras

pytestmark = pytest.mark.usefixtures("promotion", "native")

X, CONTEXT = normal(0, 3, 37, 20), normal(1, 3, 41, 14)
MASK = (normal(2, 3, 37, 41) > 0) | np.eye(37, 41, dtype=bool)


def assert_swap_changes_nothing(swap, run, *arguments):
    def results():
        def with_gradients(*arguments):
            y, pull_back = jax.vjp(run, *arguments)
            return y, pull_back(jnp.cos(y))

        lowered = jax.jit(with_gradients).lower(*arguments)
        return lowered.compile()(*arguments), lowered.as_text().count("custom_call @jattn")

    theirs, kernels_before = results()
    swap()
    ours, kernels = results()
    # Keras would answer an error of ours by falling back to its own code.
    assert (kernels_before, kernels) == (0, 2)
    jax.tree.map(oracle.assert_close, ours, theirs)


# No biases: the key's has a gradient of exactly 0, so only rounding errors would be compared.
@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (lambda: keras.layers.MultiHeadAttention(4, 6, use_bias=False), {"use_causal_mask": True}),
        (lambda: keras.layers.MultiHeadAttention(4, 6, use_bias=False), {"attention_mask": MASK}),
        (
            lambda: keras.layers.GroupQueryAttention(6, 4, 2, use_bias=False),
            {"attention_mask": MASK},
        ),
    ],
    ids=["causal", "masked", "grouped"],
)
def test_keras(layer, options, monkeypatch):
    layer, context = layer(), X if "use_causal_mask" in options else CONTEXT
    layer.build(X.shape, context.shape)
    weights = layers.random_like([each.value for each in layer.trainable_variables])
    others = [each.value for each in layer.non_trainable_variables]
    assert_swap_changes_nothing(
        lambda: monkeypatch.setattr(jax.nn, "dot_product_attention", compat.dot_product_attention),
        lambda weights, *inputs: layer.stateless_call(weights, others, *inputs, **options)[0],
        *(weights, X, context),
    )


@pytest.mark.parametrize("mask", [None, MASK[0], MASK], ids=["plain", "masked", "masked per head"])
def test_equinox(mask, monkeypatch):
    sizes = {"key_size": 14, "value_size": 14, "qk_size": 6, "vo_size": 5}
    layer = eqx.nn.MultiheadAttention(3, 20, dropout_p=0.5, key=jax.random.key(0), **sizes)
    weights, rest = eqx.partition(eqx.nn.inference_mode(layer), eqx.is_array)

    def run(weights, x, context):
        return jax.vmap(lambda x, y: eqx.combine(weights, rest)(x, y, y, mask))(x, context)

    assert_swap_changes_nothing(
        lambda: monkeypatch.setattr(eqx.nn._attention, "dot_product_attention", equinox_attention),
        *(run, weights, X[:2], CONTEXT[:2]),
    )
    dropped = layer(X[0], CONTEXT[0], CONTEXT[0], mask, key=jax.random.key(1))
    assert np.abs(dropped - run(weights, X[:1], CONTEXT[:1])[0]).max() > 0.01
