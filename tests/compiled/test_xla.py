"""What `auto` gives a GPU outside cuDNN, beside plain XLA. These are counts, not timings."""

import math

import jax
import jax.numpy as jnp
import pytest
from flax import linen
from jax import P
from jax import ShapeDtypeStruct as Type

import jattn
from jattn import masks, scores
from tests.support import gpus, hlo


def compiled(fn, *types, **options):
    mesh = gpus.mesh("A100")
    return gpus.compile_for(mesh, fn, *gpus.placed(mesh, P(), types), **options)


def both_passes(attend, shape):
    def run(q, k, v, d_output):
        output, pullback = jax.vjp(attend, q, k, v)
        return output, pullback(d_output)

    return compiled(run, *[Type(shape, "bfloat16")] * 4)


def causal_beside_its_peers(batch, heads, length, width):
    def ours(*qkv):
        return jattn.attention(*qkv, mask=masks.causal(), score_mod=scores.alibi(heads))

    def flax(*qkv):
        return linen.dot_product_attention(*qkv, mask=jnp.tri(length, dtype=bool)[None, None])

    def jax_nn(*qkv):
        return jax.nn.dot_product_attention(*qkv, is_causal=True)

    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        peers = [both_passes(each, (batch, length, heads, width)) for each in (flax, jax_nn)]
    return both_passes(ours, (batch, heads, length, width)), *peers


@pytest.mark.parametrize("shape", [(4, 16, 2048, 64), (3, 11, 1901, 72)], ids=str)
def test_causal_with_alibi_takes_no_more_than_its_peers_without(apart, shape):
    ours, flax, jax_nn = apart(causal_beside_its_peers, *shape)
    assert ours.temporary_bytes <= flax.temporary_bytes
    assert hlo.bytes_written(ours.hlo) <= hlo.bytes_written(jax_nn.hlo)


def capped_window(shape, left):
    options = {"mask": masks.window(left), "score_mod": scores.soft_cap(30.0)}
    return both_passes(lambda *qkv: jattn.attention(*qkv, **options), shape)


@pytest.mark.parametrize(("shape", "left"), [((1, 8, 32768, 64), 1023), ((2, 5, 30011, 72), 777)])
def test_a_known_mask_gives_known_trip_counts_and_writes_only_what_it_must(apart, shape, left):
    writes = hlo.writes(apart(capped_window, shape, left).hlo)
    assert all(each.turns for each in writes)
    in_loops = [each for each in writes if each.turns > 1]
    tile = max(each.bytes for each in in_loops)  # the scores in float32
    # The scores in each pass, and in half precision the weights twice and their two gradients.
    assert sum(each.bytes for each in in_loops if each.bytes > tile / 3) <= 4.1 * tile
    assert max(each.turns for each in in_loops) * tile < math.prod(shape[:3]) * 4 * 3 * (
        left + 1024
    )


def decoding_step(dtype, batch, heads, kv_heads, capacity, width):
    sizes = {"capacity": capacity, "num_kv_heads": kv_heads, "d_k": width, "dtype": dtype}
    cache = jax.eval_shape(lambda: jattn.KVCache.create(batch=batch, **sizes))

    def step(cache, q, k, layer):
        layer = layer if len(batch) > 1 else None
        return jattn.decode(q, k, k, cache, layer=layer, score_mod=scores.soft_cap(30.0))

    like = "bfloat16" if dtype == "int8" else dtype
    q, k = (Type((batch[-1], n, 1, width), like) for n in (heads, kv_heads))
    report = compiled(step, cache, q, k, Type((), "int32"), donate=0)
    return report, (cache.k.size + cache.v.size) * cache.k.dtype.itemsize // math.prod(batch[:-1])


@pytest.mark.parametrize(
    "case",
    [
        ("bfloat16", (8,), 32, 8, 8192, 128),
        ("int8", (8,), 32, 8, 8192, 128),
        ("float32", (7,), 15, 5, 9001, 88),
        ("bfloat16", (3, 7), 15, 5, 9001, 88),
        ("bfloat16", (5,), 48, 2, 30011, 128),
        ("bfloat16", (3,), 12, 1, 10000, 64),
        ("bfloat16", (5,), 3, 1, 10000, 64),
    ],
    ids=str,
)
def test_a_decoding_step_copies_no_cache(apart, case):
    report, bytes_of_a_layer = apart(decoding_step, *case)
    assert report.temporary_bytes < bytes_of_a_layer / 10
    # Nothing large is done outside the loop, whose turns follow the tokens stored.
    always = sum(each.bytes for each in hlo.writes(report.hlo) if each.turns)
    assert always < bytes_of_a_layer / 100
