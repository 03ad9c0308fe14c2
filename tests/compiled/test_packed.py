"""A packed step on an A100, compiled and not run."""

import jax
import pytest
from jax import P
from jax import ShapeDtypeStruct as Type

import jattn
from tests.support import gpus, hlo


def steps(tokens, heads, batch, kinds=("packed",), **sizes):
    """Their reports, and the bytes of one layer's cache and of the tokens in float32."""
    cache = jax.eval_shape(lambda: jattn.KVCache.create(batch=batch, **sizes))
    layer, mesh = 1 if len(batch) > 1 else None, gpus.mesh("A100")

    def compiled(kind):
        def step(cache, q, k, ids):
            given = {"example_ids" if kind == "packed" else "lengths": ids}
            return jattn.decode(q, k, k, cache, layer=layer, **given)

        leading = () if kind == "packed" else batch[-1:]
        counts = heads, sizes["num_kv_heads"]
        q, k = (Type((*leading, n, tokens, sizes["d_k"]), "bfloat16") for n in counts)
        types = gpus.placed(mesh, P(), (cache, q, k, Type(leading or (tokens,), "int32")))
        return gpus.compile_for(mesh, step, *types, donate=0)

    stored = 2 * cache.k.size * cache.k.dtype.itemsize // (batch[0] if layer else 1)
    return (
        list(map(compiled, kinds)),
        stored,
        4 * tokens * (heads + 2 * sizes["num_kv_heads"]) * sizes["d_k"],
    )


ROUND = {"capacity": 8192, "num_kv_heads": 8, "d_k": 128, "dtype": "bfloat16"}
ODD = {"capacity": 9001, "num_kv_heads": 5, "d_k": 72, "dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        ((263, 32, (8,)), ROUND),
        ((207, 15, (3, 7)), ODD),
        ((263, 32, (8,)), ROUND | {"pages": 1024, "window": 8000}),
        ((207, 15, (3, 7)), ODD | {"pages": 1501, "page_size": 48, "dtype": "int8"}),
    ],
    ids=["round", "odd-stack", "paged-rolling", "paged-int8-stack"],
)
def test_temporaries_stay_under_a_tenth_of_the_cache_and_a_few_times_the_tokens(
    apart, shape, sizes
):
    (report,), stored, tokens = apart(steps, *shape, **sizes)
    assert report.temporary_bytes < stored / 10 + 4 * tokens


def test_trip_counts_are_known_where_the_padded_steps_are(apart):
    reports, _, _ = apart(steps, 70, 10, (5,), ("padded", "packed"), **ODD | {"capacity": 200})
    for report in reports:
        assert all(each.turns for each in hlo.writes(report.hlo))
