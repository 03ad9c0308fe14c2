"""What an int8 cache costs a published model. `pytest -s` shows the figures."""

from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tokenizers import Tokenizer

from examples import generate as example

LENGTH = 512


def test_smollm2_keeps_its_perplexity_in_under_a_third_of_the_memory(promotion):
    model = example.load()
    tokenizer = Tokenizer.from_file(str(example.fetch(example.MODEL) / "tokenizer.json"))
    tokens = np.array([tokenizer.encode(topics["objects"]).ids[:LENGTH]])  # from Python's manual
    assert tokens.shape == (1, LENGTH)

    def measure(dtype):
        x, size = model.embedding[tokens], 0
        for block in model.blocks:
            cache = block.attention.module.apply(
                block.attention.variables,
                method="init_cache",
                batch=1,
                capacity=LENGTH,
                dtype=dtype,
            )
            x, cache = example.run_block(block, x, cache, jnp.array([LENGTH]))
            size += sum(array.nbytes for array in jax.tree.leaves(cache))
        logits = example.linear(model.unembedding, model.norm(x))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
        return np.exp(losses.mean()), size

    (exact, exact_bytes), (rounded, rounded_bytes) = measure(jnp.float32), measure(jnp.int8)
    print(f"\nperplexity {exact:.3f} -> {rounded:.3f}, memory {rounded_bytes / exact_bytes:.3f}x")
    assert exact < 40
    assert 0 < abs(rounded / exact - 1) < 0.01
    assert rounded_bytes <= 0.3 * exact_bytes
