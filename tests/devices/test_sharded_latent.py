"""With its heads and examples split over an explicit mesh, a layer gives what it gives whole."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jattn
from jattn import masks
from tests.support import latent, layers, oracle
from tests.support.problems import normal

X, LENGTHS = normal(0, 2, 17, latent.FEATURES), np.array([17, 9])


def assert_same_when_split(module, run):
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType.Explicit,) * 2)
    boxed = jax.eval_shape(module.init, jax.random.key(0), X)
    whole, rules = layers.random_like(nn.unbox(boxed)), [("heads", "model"), ("kv_heads", "model")]
    shardings = nn.logical_to_mesh_sharding(nn.get_partition_spec(boxed), mesh, rules)
    with jax.set_mesh(mesh):
        got = jax.jit(run)(
            jax.device_put(whole, shardings), *jax.device_put((X, LENGTHS), P("data"))
        )
    jax.tree.map(oracle.assert_close, got, jax.jit(run)(whole, X, LENGTHS))


@pytest.mark.parametrize("settings", [latent.FULL, latent.INDEXED])
def test_latent_attention_in_a_plain_call_and_through_its_cache(settings):
    module = jattn.LatentAttention(**settings | {"num_heads": 4}, logical_axes=True)

    def run(variables, x, lengths):
        cache = module.apply(variables, batch=2, capacity=20, method="init_cache")
        prompt, cache = module.apply(variables, x, cache, lengths, method="decode")
        step, _ = module.apply(variables, x[:, :1], cache, method="decode")
        return module.apply(variables, x, mask=masks.causal()), prompt, step

    assert_same_when_split(module, run)


def test_a_packed_step_of_latent_attention():
    module = jattn.LatentAttention(**latent.INDEXED | {"num_heads": 4}, logical_axes=True)

    def run(variables, x, lengths):
        cache = module.apply(variables, batch=2, capacity=8, method="init_cache")
        ids = np.array([1, 1, 1, 1, 1, 1, 0])
        return module.apply(variables, X[0, :7], cache, example_ids=ids, method="decode")[0]

    assert_same_when_split(module, run)


@pytest.mark.parametrize("as_function", [False, True])
def test_statistics_without_padded_queries(as_function):
    module = jattn.MultiHeadAttention(4, d_k=3, logical_axes=True)

    def run(variables, x, lengths):
        mask = (
            masks.from_fn(lambda h, i, j, n: j < n, lengths)
            if as_function
            else masks.lengths(lengths)
        )
        _, sown = module.apply(
            variables, x, mask=mask, sow_statistics=True, mutable="intermediates"
        )
        found = sown["intermediates"]["attention_statistics"][0]
        return found.key_mass, found.entropy

    assert_same_when_split(module, run)
