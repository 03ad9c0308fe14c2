"""Rows by distance serve a device's share of the batch. A share of the sequence does without."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jattn
from tests.support import oracle
from tests.support.problems import normal


@pytest.mark.parametrize("spec", [P("x"), P(None, None, "x")], ids=["batch", "queries"])
def test_a_learned_bias_with_an_offset_for_each_example(native, spec):
    q, k, v = normal(0, 3, 4, 2, 136, 8)
    table, offsets = normal(1, 8, 2), np.int32([0, 3, -5, 40])

    @jax.jit(static_argnums=0)
    def gradients(backend, q, table):
        def loss(q, table):
            options = {"score_mod": jattn.scores.relative_bias(table), "q_offset": offsets}
            return jnp.sin(jattn.attention(q, k, v, **options, backend=backend)).sum()

        return jax.grad(loss, (0, 1))(q, table)

    wanted = gradients("reference", q, table)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (AxisType.Explicit,))):
        got = gradients(native, jax.device_put(q, spec), table)
    jax.tree.map(oracle.assert_close, got, wanted)
