"""A paged cache's step on an A100, compiled and not run."""

import functools

import jax
import pytest
from jax import P

import jattn
from tests.support import gpus


def step_of_beams(layers, heads, kv_heads, width, **sizes):
    """The bytes of its temporaries, and of one layer's pool."""
    create = functools.partial(jattn.KVCache.create, num_kv_heads=kv_heads, d_k=width, **sizes)
    cache, mesh = jax.eval_shape(functools.partial(create, batch=(*layers, 8))), gpus.mesh("A100")
    q, k = (jax.ShapeDtypeStruct((8, n, 1, width), "bfloat16") for n in (heads, kv_heads))

    def step(cache, q, k, parents):
        if layers:
            return jattn.decode(q, k, k, cache, layer=parents[0])
        return jattn.decode(q, k, k, cache.reorder(parents))

    arguments = gpus.placed(mesh, P(), (cache, q, k, jax.ShapeDtypeStruct((8,), "int32")))
    pool = 2 * cache.k.size * cache.k.dtype.itemsize // (layers or (1,))[0]
    return gpus.compile_for(mesh, step, *arguments, donate=0).temporary_bytes, pool


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        (((), 32, 8, 128), {"capacity": 8192, "pages": 1024, "dtype": "bfloat16"}),
        (((), 15, 5, 72), {"capacity": 9001, "pages": 1501, "page_size": 48, "dtype": "int8"}),
        (((3,), 32, 8, 128), {"capacity": 8192, "pages": 1024, "dtype": "bfloat16"}),
    ],
    ids=["bfloat16", "odd-int8", "stack"],
)
def test_temporaries_stay_under_a_tenth_of_the_pool(apart, shape, sizes):
    temporaries, pool = apart(step_of_beams, *shape, **sizes)
    assert temporaries < pool / 10
