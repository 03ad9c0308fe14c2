"""cuDNN, through JAX's own partitioner, and splash, interpreted, on every kind of mesh."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jattn
from jattn import masks
from tests.devices.test_data_parallel import N, check, compile_locally, mesh_of, put
from tests.support import oracle
from tests.support.problems import Problem
from train import steps
from train.config import Config
from train.tasks import make_task

HALF = {"d_v": 8, "dtype": jnp.bfloat16}


@pytest.fixture(params=["cudnn", "splash"])
def kernel(request):
    request.getfixturevalue({"cudnn": "cudnn_values", "splash": "splash"}[request.param])
    return request.param


@pytest.mark.parametrize("kind", ["shard_map", "auto vmap", "explicit vmap"])
def test_splash_with_a_sharded_batch(splash, kind):
    check(splash, kind, P("data"), Problem(batch=8, heads=2, kv_heads=1, sinks=True), data=4)


@pytest.mark.parametrize(("kind", "kv_heads"), [("auto", 1), ("auto", 2), ("explicit", 2)])
def test_a_sharded_batch_and_heads(kernel, kind, kv_heads):
    problem = Problem("lengths", batch=4, heads=4, kv_heads=kv_heads, **HALF)
    mesh, by_head = mesh_of(kind, data=2, model=2), P("data", "model")
    keys = by_head if kv_heads > 1 else P("data")
    solve(problem, mesh, {"q": by_head, "k": keys, "v": keys}, kernel, locally=True)


def solve(problem, mesh, specs, backend, locally=False):
    """The mask's arrays are constants inside the program."""
    arrays = {name: put(mesh, specs.get(name, P()), x) for name, x in problem.arrays.items()}
    cotangent = put(mesh, specs["q"], problem.cotangent)

    def both(arrays, cotangent):
        output, pullback = jax.vjp(lambda x: problem.run(x, backend=backend), arrays)
        return output, pullback(cotangent)[0]

    run = compile_locally(both, arrays, cotangent) if locally else jax.jit(both)
    jax.tree.map(
        lambda got, wanted: oracle.assert_close(got, wanted, problem.dtype),
        run(arrays, cotangent),
        problem.expected(),
    )


@pytest.mark.usefixtures("cudnn_values")
@pytest.mark.parametrize("mask", ["lengths", ("&", "segments", "padding")])
def test_each_example_gets_its_own_part_of_a_constant_mask(mask):
    specs = dict.fromkeys("qkv", P("data"))
    solve(Problem(mask, batch=8, **HALF), mesh_of("auto", data=4), specs, "auto", locally=True)


@pytest.mark.usefixtures("cudnn_values")
@pytest.mark.parametrize(
    ("sizes", "specs"),
    [
        ({"heads": 4, "kv_heads": 1}, {"q": P(None, "x")}),
        ({"heads": 4, "kv_heads": 2}, {"q": P(None, "x")}),
        ({"batch": 4}, {"q": P("x")}),
        ({"q_len": 12, "k_len": 20}, dict.fromkeys("qkv", P(None, None, "x"))),
    ],
    ids=["one key head", "two key heads", "only q", "the sequence"],
)
def test_shardings_that_cudnn_itself_refuses(sizes, specs):
    solve(Problem("lengths", **sizes, **HALF), mesh_of("auto", x=4), specs, "auto")


@pytest.mark.parametrize("backend", ["auto", "tiled"])
def test_one_mesh_axis_may_split_both_the_key_heads_and_their_groups(backend):
    problem = Problem("lengths", heads=4, kv_heads=2)
    solve(problem, mesh_of("auto", x=4), {"q": P(None, "x")}, backend)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_keys_shared_by_a_sharded_batch(kernel, kind):
    problem = Problem(batch=4, heads=2, kv_heads=1, **HALF)
    problem.arrays |= {name: problem.arrays[name][:1] for name in "kv"}
    solve(problem, mesh_of(kind, x=4), {"q": P("x")}, kernel, locally=True)


def test_inside_a_shard_map_over_part_of_the_mesh(kernel):
    mesh = mesh_of("auto", data=2, model=2)
    problem = Problem(batch=4, heads=2, kv_heads=2, **HALF)
    arrays = put(mesh, P("data", "model"), problem.arrays)

    def attend(arrays):
        return problem.run(arrays, backend=kernel)

    attend = jax.shard_map(
        attend, mesh=mesh, in_specs=P("data"), out_specs=P("data"), axis_names={"data"}
    )
    output = compile_locally(attend, arrays)(arrays)
    oracle.assert_close(output, problem.expected()[0], problem.dtype)


def test_higher_derivatives_on_a_mesh(cudnn_values):
    q = Problem(batch=8, **HALF).arrays["q"]

    def product(backend, q):
        def loss(q):
            output = jattn.attention(q, q, q, mask=masks.lengths(N), backend=backend)
            return jnp.sin(output.astype("f4")).sum()

        return jax.jit(lambda q: jax.jvp(jax.grad(loss), (q,), (q,))[1])(q)

    for kind in ("auto", "explicit"):
        got = product("auto", put(mesh_of(kind, data=4), P("data"), q))
        oracle.assert_close(got, product("tiled", q), jnp.bfloat16)


def four_tpus(axis_type):
    device = jax.sharding.AbstractDevice("TPU v5 lite", 1, "tpu")
    return jax.sharding.AbstractMesh((4,), ("data",), (axis_type,), abstract_device=device)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("data"), P()])
def test_splash_lowers_for_four_tpus_with_no_partitioning_rule(axis_type, spec):
    mesh = four_tpus(axis_type)
    q = jax.ShapeDtypeStruct((8, 2, 1024, 64), jnp.float32, sharding=NamedSharding(mesh, spec))
    step = jax.jit(jax.grad(lambda q: jattn.attention(q, q, q, mask=masks.causal()).var()))
    with jax.sharding.use_abstract_mesh(mesh):
        text = step.trace(q).lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("@tpu_custom_call") == 3
    assert "CustomSPMDPartitioning" not in text


def test_splash_says_so_when_only_jit_knows_of_the_mesh(splash):
    by_batch = NamedSharding(mesh_of("auto", data=4), P("data"))
    q = np.ones((4, 1, 5, 4), "f4")

    def attend(q):
        output = jattn.attention(q, q, q, backend=splash)
        return jax.lax.with_sharding_constraint(output, by_batch)

    with pytest.raises(ValueError, match="set_mesh"):
        jax.jit(attend)(q)


def test_the_training_step_lowers_for_four_tpus_with_splash_in_it():
    sizes = {"d_model": 128, "num_heads": 2, "num_layers": 1, "batch_size": 8, "length": 600}
    config, mesh = Config(dtype="bfloat16", **sizes), four_tpus(AxisType.Auto)

    def placed(spec, tree):
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )

    state, batch = steps.initial_state.eval_shape(config), make_task(config).training_batch(1)
    with jax.sharding.use_abstract_mesh(mesh), jax.default_matmul_precision(None):
        traced = steps.train_step.trace(config, placed(P(), state), placed(P("data"), batch))
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    calls = [line for line in text.splitlines() if "@tpu_custom_call" in line]
    assert len(calls) == 3
    assert all("tensor<2x2x1280x64xbf16>" in line for line in calls), "two examples on each"


def test_splash_trades_the_sequence_for_heads(splash):
    sizes = {"heads": 4, "kv_heads": 4, "q_len": 12, "k_len": 20, "batch": 1}
    attention = partial(jattn.parallel.attention, mesh=mesh_of("explicit", x=4), seq_axis="x")
    Problem("causal", ("cap",), q_offset=8, **sizes).check(attention=attention, backend=splash)


@pytest.mark.usefixtures("cudnn_values")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("options", [{"q_len": 1}, {"bias": (0, 1, 1, 1)}], ids=str)
def test_cudnn_with_one_query_or_a_bias(kind, options):
    problem = Problem("lengths", batch=4, heads=4, kv_heads=2, **HALF | options)
    mesh = mesh_of(kind, data=2, model=2)

    def placed(arrays):
        specs = {name: P(None if name == "bias" else "data", "model") for name in arrays}
        return {name: put(mesh, specs[name], x) for name, x in arrays.items()}

    run = compile_locally(partial(problem.run, backend="cudnn"), placed(problem.arrays))
    for arrays in problem.arrays, problem.poisoned():
        oracle.assert_close(run(placed(arrays)), problem.expected()[0], problem.dtype)
