"""With its parameters split over devices, the layer trains and decodes as it does whole."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jattn
from jattn import masks
from tests.support import layers, oracle
from tests.support.flax_nnx import nnx
from tests.support.problems import normal

X, LENGTHS = normal(0, 4, 7, 12), np.array([7, 2, 0, 5])
SETTINGS = {"num_heads": 8, "d_k": 6, "d_v": 5, "use_bias": True, "gate": True, "sinks": True}
SETTINGS |= {"qk_norm": "full", "rope": jattn.Rope("half"), "logical_axes": True}
BY_HEAD = {"heads": "model", "kv_heads": "model"}
# The mesh's (data, model), the number of key/value heads, and the rules for the parameters.
PLANS = {
    "tensor-parallel": ((1, 4), 4, BY_HEAD),
    "fully-sharded": ((4, 1), 4, {"embed": "data"}),
    "both": ((2, 2), 4, BY_HEAD | {"embed": "data"}),
    "one-key-head": ((1, 4), 1, {"heads": "model"}),
    "two-key-heads": ((1, 4), 2, {"heads": "model"}),
}
# On an explicit mesh jattn works out each sharding itself, so that kind gets every plan.
KINDS_AND_PLANS = [
    *((AxisType.Explicit, plan) for plan in PLANS),
    *((AxisType.Auto, plan) for plan in ("both", "two-key-heads")),
]


def mesh_of(kind, shape=(2, 2)):
    return jax.make_mesh(shape, ("data", "model"), axis_types=(kind,) * 2)


@pytest.fixture(params=[AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def kind(request):
    return request.param


def sharded(kind, plan):
    """The module, its parameters whole and split, and the mesh."""
    shape, kv_heads, rules = PLANS[plan]
    mesh, module = mesh_of(kind, shape), jattn.MultiHeadAttention(num_kv_heads=kv_heads, **SETTINGS)
    boxed = jax.eval_shape(module.init, jax.random.key(0), X)
    whole = layers.random_like(nn.unbox(boxed))
    shardings = nn.logical_to_mesh_sharding(nn.get_partition_spec(boxed), mesh, list(rules.items()))
    return module, whole, jax.device_put(whole, shardings), mesh


@pytest.mark.parametrize(("kind", "plan"), KINDS_AND_PLANS)
def test_a_training_step(kind, plan):
    module, whole, split, mesh = sharded(kind, plan)

    @jax.jit
    def step(variables, x, lengths):
        def loss(variables):
            y = module.apply(variables, x, mask=masks.causal() & masks.lengths(lengths))
            return jnp.sin(x + y).mean()

        value, gradients = jax.value_and_grad(loss)(variables)
        return value, optax.apply_updates(variables, jax.tree.map(lambda g: -10 * g, gradients))

    with jax.set_mesh(mesh):
        value, updated = step(split, *jax.device_put((X, LENGTHS), P("data")))
    jax.tree.map(oracle.assert_close, (value, updated), step(whole, X, LENGTHS))
    new, old = (each["params"]["query"]["kernel"].sharding for each in (updated, split))
    assert new.is_equivalent_to(old, 3)


@pytest.mark.parametrize(
    ("kind", "plan", "options"),
    [
        *((kind, plan, {}) for kind, plan in KINDS_AND_PLANS),
        (AxisType.Explicit, "both", {"dtype": jnp.int8, "window": 3, "keep": 1}),
    ],
)
def test_decoding(kind, plan, options):
    module, whole, split, mesh = sharded(kind, plan)

    @jax.jit
    def run(variables, x, lengths):
        cache = module.apply(variables, method="init_cache", batch=4, capacity=8, **options)
        first, cache = module.apply(variables, x, cache, lengths, method="decode")
        return first, *module.apply(variables, x[:, :1], cache, method="decode")

    with jax.set_mesh(mesh):
        *outputs, cache = run(split, *jax.device_put((X, LENGTHS), P("data")))
    jax.tree.map(oracle.assert_close, outputs, list(run(whole, X, LENGTHS)[:2]))
    if "kv_heads" in PLANS[plan][2]:
        assert cache.k.addressable_shards[0].data.shape[1] == 4 // mesh.shape["model"]


def test_a_paged_cache_and_sown_statistics_are_split_by_heads(kind):
    module, whole, split, mesh = sharded(kind, "tensor-parallel")

    @jax.jit
    def run(variables, cache):
        options = {"sow_statistics": True, "mutable": "intermediates"}
        (y, _), sown = module.apply(variables, X, cache, LENGTHS, method="decode", **options)
        return y, sown["intermediates"]["attention_statistics"][0].key_mass

    sizes = {"method": "init_cache", "batch": 4, "capacity": 8, "pages": 7, "page_size": 3}
    with jax.set_mesh(mesh):
        cache = module.apply(split, **sizes)
        results = run(split, cache)
    assert cache.k.addressable_shards[0].data.shape == (1, 7, 3, 6)
    jax.tree.map(oracle.assert_close, results, run(whole, module.apply(whole, **sizes)))


def test_a_tensor_parallel_step_only_sums(kind):
    layer, mesh = layers.Linen(12, num_heads=4), mesh_of(kind, (1, 4))
    specs = {name: P("model") if name == "out" else P(None, "model") for name in layer.params}
    with jax.set_mesh(mesh):
        variables = {"params": {n: jax.device_put(layer.params[n], specs[n]) for n in specs}}
        cache = layer.module.apply(variables, method="init_cache", batch=4, capacity=16)
        step = jax.jit(lambda *args: layer.module.apply(*args, method="decode"))
        text = step.lower(variables, X[:, :1], cache).compile().as_text()
    assert "all-reduce" in text
    assert "all-to-all" not in text
    assert "all-gather" not in text


def test_eager_calls_and_out_sharding():
    module, whole, split, mesh = sharded(AxisType.Explicit, "both")
    x, wanted = jax.device_put(X, NamedSharding(mesh, P("data"))), module.apply(whole, X)
    y = module.apply(split, x)
    assert jax.typeof(y).sharding.spec == P("data", None, None)
    oracle.assert_close(y, wanted)
    assert not module.apply(split, method="init_cache", batch=4, capacity=8).k.is_fully_replicated
    with jax.set_mesh(mesh):
        spec = P("data", None, "model")
        y = module.apply(split, x, out_sharding=spec)
        assert jax.typeof(y).sharding.spec == spec
        cache = module.apply(split, method="init_cache", batch=4, capacity=8)
        step, _ = module.apply(split, x, cache, LENGTHS, out_sharding=spec, method="decode")
        assert jax.typeof(step).sharding.spec == spec
        oracle.assert_close(y, wanted)
        oracle.assert_close(module.apply(split, x, method="trace").output, wanted)


@pytest.mark.nnx
def test_nnx_shards_its_logical_axes_by_the_rules(kind):
    def build():
        return jattn.nnx.MultiHeadAttention(in_features=12, rngs=nnx.Rngs(0), **SETTINGS)

    mesh, wanted = mesh_of(kind), build()(X)
    with jax.set_mesh(mesh), nnx.logical_axis_rules(list(BY_HEAD.items())):
        module = build()
        oracle.assert_close(nnx.jit(lambda module: module(X))(module), wanted)
    assert module.key.kernel[...].addressable_shards[0].data.shape == (12, 4, 6)
    assert module.key.kernel.out_sharding == ("embed", "kv_heads", "kv")


@pytest.mark.parametrize(
    ("kind", "window"), [(AxisType.Explicit, None), (AxisType.Explicit, 3), (AxisType.Auto, 3)]
)
def test_a_sharded_caches_operations(kind, window):
    q, sizes = normal(0, 4, 2, 5, 6), {"num_kv_heads": 2, "d_k": 6, "window": window}
    cache, other = (jattn.KVCache.create(batch=n, capacity=6, **sizes) for n in (4, 1))

    def run(cache, other, q):
        cache = jattn.decode(q, q, q, cache)[1].rewind(np.array([1, 0, 2, 1])).reorder([3, 3, 0, 2])
        cache = cache.reset(np.arange(4) == 1).insert(2, other).resize(9)
        return jattn.decode(q[:, :, :1], q[:, :, :1], q[:, :, :1], cache)

    wanted, mesh = run(cache, other, q)[0], mesh_of(kind)
    by_example, by_head = (NamedSharding(mesh, spec) for spec in (P("data"), P("data", "model")))
    split = jax.device_put(cache, jattn.KVCache(by_head, by_head, by_example, by_example, window))
    for fn in (run, jax.jit(run)):
        output, after = fn(split, other, jax.device_put(q, by_head))
        oracle.assert_close(output, wanted)
        assert after.k.sharding.is_equivalent_to(by_head, 4)


@pytest.mark.parametrize("mapped", [False, True])
def test_a_sharded_bfloat16_cache_is_written_where_it_lies(kind, mapped):
    q, mesh = jnp.asarray(normal(0, 4, 2, 5, 6), jnp.bfloat16), mesh_of(kind)
    cache = jattn.KVCache.create(batch=4, capacity=7, num_kv_heads=2, d_k=6, dtype=q.dtype)
    by_example = NamedSharding(mesh, P("data"))
    rows = by_example if mapped else NamedSharding(mesh, P("data", "model"))
    split = jax.device_put((cache, q), (jattn.KVCache(rows, rows, *[by_example] * 2, None), rows))

    def write(cache, q):
        return jattn.decode(q, q, q, cache)[1].k

    step = jax.jit(jax.vmap(write) if mapped else write)
    np.testing.assert_array_equal(np.asarray(step(*split))[:, :, :5], q)
    assert "all-gather" not in step.lower(*split).compile().as_text()


def test_a_bfloat16_cache_is_not_gathered_on_a_mesh_of_both_kinds():
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType.Explicit, AxisType.Auto))
    q = jnp.asarray(normal(0, 4, 2, 5, 6), jnp.bfloat16)
    cache = jattn.KVCache.create(batch=4, capacity=7, num_kv_heads=2, d_k=6, dtype=q.dtype)
    rows, by_example = (NamedSharding(mesh, spec) for spec in (P("data", "model"), P("data")))
    split = jax.device_put((cache, q), (jattn.KVCache(rows, rows, *[by_example] * 2, None), rows))
    step = jax.jit(lambda cache, q: jattn.decode(q, q, q, cache)[1].k)
    np.testing.assert_array_equal(np.asarray(step(*split))[:, :, :5], q)
    assert "all-gather" not in step.lower(*split).compile().as_text()


def test_a_sharded_stack(kind):
    q, mesh = normal(0, 4, 2, 6, 3), mesh_of(kind)
    stack = jattn.KVCache.create(batch=(3, 4), capacity=6, num_kv_heads=2, d_k=3)
    wanted = jattn.attention(q, q, q, mask=masks.causal())
    with jax.set_mesh(mesh):
        specs = jattn.KVCache(*[P(None, "data", "model")] * 2, *[P(None, "data")] * 2, None)
        stack, split = jax.device_put(stack, specs), jax.device_put(q, P("data", "model"))
        for part in np.s_[..., :5, :], np.s_[..., 5:, :]:
            output, stack = jattn.decode(*[split[part]] * 3, stack, layer=1)
            oracle.assert_close(output, np.asarray(wanted)[part])
