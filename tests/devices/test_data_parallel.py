"""With the batch sharded and nothing else said, each device computes its own examples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jattn
from jattn import masks
from jattn._engine.sharding import shards
from tests.support import layers, oracle
from tests.support.problems import Problem, normal

N = np.array([17, 0, 3, 9, 12, 1, 16, 5])
KINDS = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}


def mesh_of(kind, **sizes):
    types = (KINDS.get(kind.split()[0], AxisType.Explicit),) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=types)


def put(mesh, spec, arrays):
    return jax.device_put(arrays, NamedSharding(mesh, spec))


def compile_locally(fn, *args):
    compiled = jax.jit(fn).lower(*args).compile()
    for collective in ("all-gather", "all-to-all", "collective-permute"):
        assert collective not in compiled.as_text()
    return compiled


def check(backend, kind, spec, problem, **sizes):
    mesh, sinks = mesh_of(kind, **sizes), problem.arrays.get("sinks")
    problem.allowed = np.arange(17) < N[:, None, None, None]

    def attend(q, k, v, n):
        return jattn.attention(q, k, v, mask=masks.lengths(n), sinks=sinks, backend=backend)

    if "vmap" in kind:
        attend = jax.vmap(attend)
    if kind == "shard_map":
        attend = jax.shard_map(attend, mesh=mesh, in_specs=P("data"), out_specs=P("data"))

    def both(q, k, v, cotangent, n):
        output, pullback = jax.vjp(lambda *qkv: attend(*qkv, n), q, k, v)
        return output, *pullback(cotangent)

    args = (
        *put(mesh, spec, (*(problem.arrays[x] for x in "qkv"), problem.cotangent)),
        put(mesh, P("data"), N),
    )
    output, gradients = problem.expected()
    results = compile_locally(both, *args)(*args)
    for got, wanted in zip(results, (output, *(gradients[x] for x in "qkv")), strict=True):
        oracle.assert_close(got, wanted, problem.dtype)
        assert got.sharding.is_equivalent_to(args[0].sharding, 4)


@pytest.mark.parametrize(
    ("backend", "kind"),
    [
        *(
            ("auto", kind)
            for kind in ("auto", "explicit", "shard_map", "auto vmap", "explicit vmap")
        ),
        *(("tiled", kind) for kind in ("shard_map", "auto vmap", "explicit vmap")),
        *(("reference", kind) for kind in ("auto", "shard_map", "explicit vmap")),
    ],
)
def test_sharded_batch(backend, kind):
    check(backend, kind, P("data"), Problem(batch=8, sinks=True), data=4)


@pytest.mark.parametrize("backend", ["auto", "tiled"])
def test_an_automatic_part_of_a_program_on_an_explicit_mesh(backend):
    x = normal(0, 4, 2, 70, 6)

    def attend(x):
        return jattn.attention(x, x, x, mask=masks.causal(), backend=backend)

    with jax.set_mesh(mesh_of("explicit", data=2, model=2)):
        run = jax.jit(jax.sharding.auto_axes(attend, out_sharding=P("data")))
        output = run(jax.device_put(x, P("data", "model")))
    oracle.assert_close(output, oracle.attention(x, x, x, allowed=np.tri(70, dtype=bool))[0])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", ["tiled", "auto"])
def test_sharded_groups_of_heads(backend, kind):
    check(backend, kind, P("data", "model"), Problem(batch=8, kv_heads=2), data=2, model=2)


def test_an_accelerators_tiles_need_no_partitioning_rule(monkeypatch):
    monkeypatch.setattr(shards, "may_be_split_by_compiler", lambda mesh: False)
    check("wide-tiles", "auto", P("data", "model"), Problem(batch=8, kv_heads=2), data=2, model=2)


@pytest.mark.usefixtures("cudnn_values")
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map", "explicit vmap"])
def test_the_cudnn_adapter(kind):
    check("cudnn", kind, P("data"), Problem(batch=8, d_v=8, dtype=jnp.bfloat16), data=4)


@pytest.mark.usefixtures("cudnn_lowering")
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_cudnn_itself_lowers(kind):
    mesh = mesh_of(kind, data=4)

    def attend(q, n):
        return jattn.attention(q, q, q, mask=masks.causal() & masks.lengths(n))

    if kind == "shard_map":
        attend = jax.shard_map(attend, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    args = put(mesh, P("data"), (normal(0, 8, 2, 18, 16, dtype=jnp.bfloat16), N))
    step = jax.jit(jax.grad(lambda q, n: attend(q, n).astype("f4").var()))
    text = step.trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    # On an automatic mesh, JAX's partitioning rule stands in for the call until it is compiled.
    assert text.count("@CustomSPMDPartitioning" if kind == "auto" else "@__cudnn$fmha") == 2


@pytest.mark.parametrize("kind", KINDS)
def test_shared_parameters_sum_their_gradients_over_devices(kind):
    problem = Problem(("&", "causal", "from_fn"), ("t5",), bias=(0, 1, 1, 1), batch=8)
    arrays = problem.arrays | put(
        mesh_of(kind, data=4), P("data"), {x: problem.arrays[x] for x in "qkv"}
    )
    problem.check(arrays, backend="tiled")


def test_shardings_that_only_jit_knows_of():
    q, by_batch = normal(0, 8, 2, 600, 4), NamedSharding(mesh_of("auto", data=4), P("data"))
    attend = jax.jit(lambda q: jattn.attention(q, q, q), in_shardings=by_batch)
    assert "all-gather" not in attend.lower(q).compile().as_text()
    oracle.assert_close(attend(q), oracle.attention(q, q, q)[0])
    assert "custom_call @jattn" not in attend.trace(q).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("kind", KINDS)
def test_the_layer_and_its_cache(kind):
    mesh, x = mesh_of(kind, data=4), normal(0, 8, 5, 12)
    layer = layers.Linen(12, num_heads=3, rope=jattn.Rope("half"), qk_norm=True, use_bias=True)
    cache = jattn.KVCache.create(batch=8, capacity=7, num_kv_heads=3, d_k=4)
    args = put(mesh, P("data"), (x, cache))
    y, cache = compile_locally(lambda x, cache: layer(x, cache, method="decode"), *args)(*args)
    oracle.assert_close(y, layer(x, mask=masks.causal()))
    assert cache.k.sharding.is_equivalent_to(args[1].k.sharding, 4)
    oracle.assert_close(layer(args[0], mask=masks.causal(), method="trace").output, y)


@pytest.mark.parametrize(
    ("backend", "batch", "kv_heads"),
    [("auto", 3, 2), ("auto", 3, 1), ("tiled", 1, 2), ("tiled", 3, 2)],
)
def test_spare_devices_do_not_make_xla_copy_a_cache(backend, batch, kv_heads):
    layer = layers.Linen(12, num_heads=4, num_kv_heads=kv_heads, d_k=64, backend=backend)
    cache = jattn.KVCache.create(batch=batch, capacity=16384, num_kv_heads=kv_heads, d_k=64)
    step = jax.jit(lambda x, cache: layer(x, cache, method="decode"), donate_argnums=1)
    memory = step.lower(normal(0, batch, 1, 12), cache).compile().memory_analysis()
    assert memory.temp_size_in_bytes < cache.k.nbytes / 8


@pytest.mark.parametrize("backend", ["reference", "small-tiles"])
@pytest.mark.parametrize("kind", ["explicit", "shard_map"])
def test_users_functions_run_on_each_devices_share(kind, backend):
    mesh, q, table = mesh_of(kind, data=4), normal(0, 8, 2, 9, 4), jnp.arange(9.0)

    def modify(score, head, query, key, gain):
        found = jnp.searchsorted(table, 0.5 * key.astype("f4")).astype("f4")
        return jax.lax.cond(head > 0, lambda: gain * jax.nn.relu(score), lambda: score + found)

    def attend(q, n, gain):
        mask = masks.from_fn(lambda head, query, key, n: jnp.where(key > 0, key < n, True), n)
        modifier = jattn.scores.from_fn(modify, gain)
        return jattn.attention(q, q, q, mask=mask, score_mod=modifier, backend=backend)

    def gradients(attend, q, n):
        return jax.jit(jax.grad(lambda *args: jnp.sin(attend(*args)).sum(), (0, 2)))(q, n, 1.5)

    wanted, specs = gradients(attend, q, N), (P("data"), P("data"), P())
    if kind == "shard_map":
        attend = jax.shard_map(attend, mesh=mesh, in_specs=specs, out_specs=P("data"))
    with jax.set_mesh(mesh):
        got = gradients(attend, *put(mesh, P("data"), (q, N)))
    jax.tree.map(oracle.assert_close, got, wanted)


def test_explain_takes_sharded_arguments():
    q, n = put(mesh_of("explicit", data=4), P("data"), (normal(0, 8, 2, 20, 4), N))
    plan = jattn.explain(q, q, q, mask=masks.lengths(n), backend="small-tiles")
    assert plan.skipped == 1 - np.ceil(N / 5).mean() / 4


@pytest.mark.parametrize("kind", KINDS)
def test_more_devices_than_key_heads(kind):
    problem = Problem("causal", ("alibi",), heads=12, kv_heads=2, sinks=True)
    q = put(mesh_of(kind, model=4), P(None, "model"), problem.arrays["q"])
    arrays = problem.arrays | {"q": q}
    oracle.assert_close(compile_locally(problem.run, arrays)(arrays), problem.expected()[0])
    problem.check(arrays)
