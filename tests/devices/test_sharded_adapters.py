"""Rotation, positions and the drop-ins keep a sharded batch where it is."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from jattn import Rope, compat, positions

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 6, 6, 8)).astype(np.float32)  # valid with heads first or second
IDS = RNG.integers(0, 2, (4, 6))
CALLS = {
    "padding": lambda x, ids: Rope("half", dims=4)(x, positions.from_padding(ids)),
    "segments": lambda x, ids: Rope("interleaved")(x, positions.from_segments(ids)),
    "jax.nn": lambda x, ids: compat.dot_product_attention(
        x, x, x, is_causal=True, query_seq_lengths=ids.sum(-1)
    ),
    "flax": lambda x, ids: compat.flax_attention_fn(
        x, x, x, mask=ids[:, None, None], dropout_rng=jax.random.key(0), dropout_rate=0.5
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_on_an_explicit_mesh(name):
    run = jax.jit(CALLS[name])
    expected = run(X, IDS)
    with jax.set_mesh(jax.make_mesh((4,), ("batch",))):
        inputs = jax.device_put((X, IDS), PartitionSpec("batch"))
        compiled = run.lower(*inputs).compile()
        out = compiled(*inputs)
    assert out.sharding.spec[0] == "batch"
    assert "all-gather" not in compiled.as_text()
    np.testing.assert_allclose(out, expected, atol=1e-5)
