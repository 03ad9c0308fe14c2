from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import NamedSharding

import jattn
from jattn import masks, parallel
from jattn._engine.loops.online import Tiled
from tests.devices.test_data_parallel import KINDS, mesh_of, put
from tests.support import oracle
from tests.support.problems import Problem, normal

SHAPE = {"batch": 2, "heads": 8, "kv_heads": 2, "q_len": 12, "k_len": 20}
SEQUENCE = {"seq_axis": "a"}, {"a": 4}
CASES = {
    "batch and heads": ({"batch_axis": "a", "head_axis": "b"}, {"a": 2, "b": 2}),
    "more devices than kv heads": ({"head_axis": ("a", "b")}, {"a": 2, "b": 2}),
    "sequence": SEQUENCE,
    "heads and sequence": ({"head_axis": "a", "seq_axis": "b"}, {"a": 2, "b": 2}),
}


def split(kind, axes, sizes):
    return partial(parallel.attention, mesh=mesh_of(kind, **sizes), **axes)


@pytest.mark.parametrize(
    ("case", "kind"), [*((case, "explicit") for case in CASES), ("heads and sequence", "auto")]
)
def test_matches_the_oracle(case, kind):
    problem = Problem(("&", "prefix", "segments"), sinks=True, q_offset=np.array([-2, 8]), **SHAPE)
    problem.check(problem.poisoned(), attention=split(kind, *CASES[case]))


@pytest.mark.parametrize("backend", ["tiled", "reference"])
def test_every_option_with_the_sequence_split(backend):
    mask = ("|", ("&", "from_fn", "array"), ("&", "causal", "padding"))
    problem = Problem(mask, ("alibi", "t5", "tilt"), (1, 0, 1, 1), True, **SHAPE)
    options = {"dropout_rate": 0.3, "rng": jax.random.key(0)}
    attention = split("explicit", *CASES["heads and sequence"])
    got = problem.solve(problem.poisoned(), attention=attention, backend=backend, **options)
    jax.tree.map(oracle.assert_close, got, problem.solve(backend="reference", **options))


@pytest.mark.parametrize("backend", ["tiled", "auto"])
def test_several_steps_that_do_not_divide_the_keys(backend):
    problem = Problem(
        "causal",
        batch=1,
        heads=2,
        kv_heads=1,
        q_len=4,
        k_len=1204,
        q_offset=1100,
        bias=(0, 0, 1, 1),
    )
    problem.check(attention=split("auto", *SEQUENCE), backend=backend)


def test_second_derivatives_with_the_sequence_split():
    q = normal(0, 2, 8, 4)

    def product(attention):
        gradient = jax.grad(lambda q: jnp.sin(attention(q, q, q, mask=masks.causal())).sum())
        return jax.jit(lambda q: jax.jvp(gradient, (q,), (q,)))(q)[1]

    oracle.assert_close(product(split("auto", *SEQUENCE)), product(jattn.attention))


@pytest.mark.usefixtures("cudnn_values")
def test_cudnn_trades_the_sequence_for_heads():
    sizes = {"heads": 8, "kv_heads": 4, "q_len": 20, "k_len": 20, "d_v": 8}
    problem = Problem("causal", q_offset=None, dtype=jnp.bfloat16, **sizes)
    problem.check(attention=split("explicit", *SEQUENCE), backend="cudnn")


@pytest.mark.parametrize("kind", KINDS)
def test_the_output_is_split_like_the_inputs(kind):
    mesh = mesh_of(kind, a=2, b=2)
    q = put(mesh, P(None, "a", "b"), normal(0, 3, 4, 6, 5))
    output = parallel.attention(q, q, q, mesh=mesh, head_axis="a", seq_axis="b")
    assert output.sharding.is_equivalent_to(q.sharding, 4)


@pytest.mark.parametrize(("backend", "heads"), [("tiled", 8), ("auto", 1), ("auto", 8)])
def test_memory_per_device_shrinks(backend, heads):
    def per_device(attention, sharding):
        def both(q, k, v, cotangent):
            attend = partial(attention, mask=masks.causal(), backend=backend)
            output, pullback = jax.vjp(attend, q, k, v)
            return output, pullback(cotangent)

        x = jax.ShapeDtypeStruct((1, heads, 16384, 64), jnp.float32, sharding=sharding)
        memory = jax.jit(both).lower(x, x, x, x).compile().memory_analysis()
        return (
            memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
        )

    sharding = NamedSharding(mesh_of("auto", a=4), P(None, None, "a"))
    ratio = per_device(split("auto", *SEQUENCE), sharding) / per_device(jattn.attention, None)
    assert ratio <= 0.4


def test_causal_work_is_balanced(monkeypatch):
    work, rows = np.zeros(4, int), Tiled.rows

    def counting(backend, call):
        readable = call.mask.allows(call.positions).sum()
        jax.debug.callback(partial(np.add.at, work), jax.lax.axis_index("a"), readable)
        return rows(backend, call)

    monkeypatch.setattr(Tiled, "rows", counting)
    q = normal(0, 1, 64, 3)
    split("auto", *SEQUENCE)(q, q, q, mask=masks.causal(), backend="tiled").block_until_ready()
    jax.effects_barrier()
    assert work.tolist() == [64 * 65 / 2 / 4] * 4


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"seq_axis": "a"}, "queries, 10, .* such as 8 or 12"),
        ({"head_axis": "a"}, "heads, 6, .* such as 4 or 8"),
        ({"batch_axis": "a"}, "batch, 3, .* such as 4"),
        ({"seq_axis": "b"}, "different axes of the mesh"),
        ({"seq_axis": "a", "head_axis": "a"}, "different axes of the mesh"),
    ],
)
def test_sizes_that_do_not_divide_are_refused_with_some_that_do(axes, message):
    q = normal(0, 3, 6, 10, 5)
    with pytest.raises(ValueError, match=message):
        split("auto", axes, {"a": 4})(q, q, q)


@pytest.mark.parametrize(("case", "kind"), [("batch and heads", "auto"), ("sequence", "explicit")])
def test_the_log_sum_exp(case, kind):
    def with_lse(attention):
        def both(*qkv, **options):
            output, lse = attention(*qkv, return_lse=True, **options)
            return output * lse[..., None]

        return both

    problem = Problem("causal", sinks=True, **SHAPE)
    got = problem.solve(attention=with_lse(split(kind, *CASES[case])))
    wanted = problem.solve(attention=with_lse(jattn.attention), backend="reference")
    jax.tree.map(oracle.assert_close, got, wanted)
