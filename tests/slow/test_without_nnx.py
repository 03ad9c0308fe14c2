"""A new JAX can break `import flax.nnx`. Then only jattn's NNX layer may stop working."""

import subprocess
import sys

PROGRAM = """
import pydoc, sys, typing
sys.modules["flax.nnx"] = None  # makes its import fail

import flax, flax.linen as nn, jax, numpy as np, pytest
import jattn, jattn.compat, jattn.convert, jattn.plot, jattn.__main__, train.cli, train.minimal

x = np.random.default_rng(0).normal(size=(2, 5, 12)).astype("f4")
theirs = nn.MultiHeadDotProductAttention(3)
ours = theirs.clone(attention_fn=jattn.compat.flax_attention_fn)
variables = theirs.init(jax.random.key(0), x)
results = [
    jax.tree.leaves(layer.apply(variables, x, sow_weights=True, mutable="intermediates"))
    for layer in (ours, theirs)
]
for got, wanted in zip(*results, strict=True):
    np.testing.assert_allclose(got, wanted, atol=1e-5)

converted = jattn.convert.Converted(jattn.MultiHeadAttention(3, use_bias=True), variables)
np.testing.assert_allclose(converted(x), theirs.apply(variables, x), atol=1e-5)

assert "merge_attention" in pydoc.render_doc(jattn)
for function in (jattn.compat.flax_attention_fn, converted.to_nnx):
    assert "return" in typing.get_type_hints(function)

message = f'Flax {flax.__version__} cannot import .* pip install "jax<{jax.__version__}"'
for needs_nnx in (lambda: jattn.nnx, converted.to_nnx):
    with pytest.raises(ImportError, match=message):
        needs_nnx()
"""


def test_the_rest_works_and_the_nnx_layer_says_why_not():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
