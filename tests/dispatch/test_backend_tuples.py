"""`backend=` as a tuple: the first that takes the call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
import jattn.compat
from tests.support import oracle
from tests.support.problems import normal

Q, K, V = normal(0, 3, 2, 4, 10, 8, dtype=jnp.bfloat16)
CAP = jattn.scores.soft_cap(2.0)


@pytest.mark.usefixtures("cudnn_values")
@pytest.mark.parametrize(
    ("backend", "score_mod", "chosen"),
    [
        (("cudnn", "tiled"), None, "cudnn"),
        (("tiled", "cudnn"), None, "tiled"),
        (("cudnn", "tiled"), CAP, "tiled"),
        (("splash", "auto"), None, "cudnn"),
        (["reference"], CAP, "reference"),
    ],
)
def test_the_first_that_takes_the_call_is_chosen(backend, score_mod, chosen):
    assert jattn.explain(Q, K, V, score_mod=score_mod, backend=backend).backend == chosen


def test_an_error_gives_each_ones_reason():
    with pytest.raises(ValueError, match=r"not mosaic, as .*float32.*; not splash, as .*TPU"):
        jattn.attention(*[Q.astype("f4")] * 3, backend=("mosaic", "splash"))


@pytest.mark.parametrize("backend", [(), ("tiled", "flash"), ("tiled", ("auto",)), None])
def test_a_bad_tuple_is_named(backend):
    with pytest.raises(ValueError, match="or a tuple of them, got"):
        jattn.attention(Q, K, V, backend=backend)


@pytest.mark.usefixtures("cudnn_values")
def test_with_tiled_in_it_a_kernel_gets_every_derivative():
    def tangent(backend):
        def attend(q):
            return jattn.attention(q, K, V, backend=backend)

        return jax.jit(lambda: jax.jvp(attend, (Q,), (V,))[1])()

    oracle.assert_close(tangent(("cudnn", "tiled")), tangent("reference"), jnp.bfloat16)
    with pytest.raises(ValueError, match="only first-order"):
        tangent(("cudnn", "reference"))


def test_it_goes_wherever_a_backend_is_named():
    backend, (q, k, v) = ("mosaic", "reference"), (x.astype("f4") for x in (Q, K, V))
    expected = oracle.attention(q, k, v, allowed=np.tri(10, dtype=bool))[0]
    cache = jattn.KVCache.create(batch=2, capacity=12, num_kv_heads=4, d_k=8)
    oracle.assert_close(jattn.decode(q, k, v, cache, backend=backend)[0], expected)
    swapped = (x.swapaxes(1, 2) for x in (q, k, v))
    output = jattn.compat.dot_product_attention(*swapped, is_causal=True, backend=backend)
    oracle.assert_close(output.swapaxes(1, 2), expected)
    layer = jattn.MultiHeadAttention(num_heads=2, backend=backend)
    output, _ = jax.eval_shape(layer.init_with_output, jax.random.key(0), q[0])
    assert output.shape == q[0].shape
