"""Pages, eviction and int8 with the heads and the examples split over devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jattn
from jattn import masks
from jattn.cache._state import head_axis, stored
from tests.support import oracle
from tests.support.problems import normal

X = normal(0, 4, 2, 5, 6)
PATH, SLOTS = np.array([[1], [-1], [2], [0]]), np.array([[[0, 2], [1, -1]]])
SIZES = {"capacity": 7, "num_kv_heads": 2, "d_k": 6}
PAGES = {"pages": 16, "page_size": 2}


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind,) * 2)


def split(cache):
    def spec(path, x):
        if path[0].name in ("lengths", "overflowed", "page_table", "oldest"):
            return P("data")
        in_pool = cache.page_table is not None and path[0].name in stored(cache)
        return P("model") if in_pool else P("data", "model")

    return jax.device_put(cache, jax.tree.map_with_path(spec, cache))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (AxisType.Explicit, PAGES | {"dtype": jnp.int8}),
        (AxisType.Auto, PAGES | {"window": 4}),
        (AxisType.Explicit, {"window": 4}),
    ],
    ids=["explicit-paged-int8", "auto-paged-rolling", "explicit-rolling"],
)
def test_the_operations_give_what_they_do_on_one_device(kind, options):
    @jax.jit
    def run(cache, other, x, packed):
        mask = masks.causal() | masks.from_fn(lambda h, i, j: j < 2)
        cache = jattn.decode(x, x, x, cache, mask=mask)[1].reorder([3, 3, 0, 2]).rewind(3, PATH)
        cache = cache.select(SLOTS).reset(np.arange(4) == 1).insert(2, other).resize(9)
        in_a_row, cache = jattn.decode(*[packed] * 3, cache, example_ids=np.array([2, 2, -1, 0, 3]))
        token = x[:, :, :1]
        cache = cache.append(token, token, cache.fits(1).astype(int))
        output, cache = jattn.decode(token, None, None, cache)
        return (in_a_row, output, *cache.read()), cache, cache.free_pages

    cache, other = (jattn.KVCache.create(batch=n, **SIZES, **options) for n in (4, 1))
    wanted, _, free = run(cache, other, X, X[0])
    with jax.set_mesh(mesh_of(kind)):
        tokens = jax.device_put((X, X[0]), (P("data", "model"), P("model")))
        got, after, left = run(split(cache), other, *tokens)
    jax.tree.map(oracle.assert_close, got, wanted)
    assert left == free
    assert after.k.addressable_shards[0].data.shape[head_axis(after)] == 1


def test_a_paged_int8_cache_inside_a_shard_map_over_the_heads():
    def run(x):
        sizes = SIZES | {"num_kv_heads": x.shape[1]}
        cache = jattn.KVCache.create(batch=4, dtype=jnp.int8, **sizes, **PAGES)
        output, cache = jattn.decode(x, x, x, cache)
        return output, cache.page_table

    by_head, mesh = P(None, "model"), mesh_of(AxisType.Auto)
    output, table = jax.jit(
        jax.shard_map(run, mesh=mesh, in_specs=by_head, out_specs=(by_head, P()))
    )(X)
    wanted = oracle.attention(X, X, X, allowed=np.tri(5, dtype=bool))[0]
    np.testing.assert_allclose(output, wanted, atol=0.04)
    assert (table >= 0).sum() == 4 * 3


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def test_a_step_of_a_paged_stack_split_by_heads_gathers_nothing(kind):
    stack = jattn.KVCache.create(batch=(3, 4), **SIZES, **PAGES)
    step, x = jax.jit(lambda stack, x: jattn.decode(x, x, x, stack, layer=1)), X[:, :, :1]
    with jax.set_mesh(mesh_of(kind)):
        stack = stack.replace(**jax.device_put(stored(stack), P(None, "model")))
        arguments = stack, jax.device_put(x, P(None, "model"))
        compiled = step.lower(*arguments).compile()
        output, after = compiled(*arguments)
    assert "all-gather" not in compiled.as_text()
    assert after.k.addressable_shards[0].data.shape == (3, 1, 16, 2, 6)
    oracle.assert_close(output, x)  # one token reads only itself
