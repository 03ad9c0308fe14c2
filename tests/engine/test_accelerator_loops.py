"""The loops that a GPU gets, run on this machine: strips, known tiles and steps of decoding."""

import jax
import numpy as np
import pytest

import jattn
from jattn import masks
from jattn._backends import tiled
from jattn._dispatch import choice
from jattn._dispatch.options import Options
from jattn._engine.device import Device
from jattn._engine.keys import Keys
from jattn._engine.loops.online import Tiled
from jattn._engine.plan.tiling import Tiling
from jattn._engine.primitive.sweep import Sweep
from tests.support import oracle
from tests.support.problems import Problem, normal

SQUARE = {"q_len": 17, "q_offset": None}
DECODING = {"q_len": 2, "k_len": 530, "heads": 4, "kv_heads": 2}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Gives a backend with this tile, or else with the one that a GPU would get."""
    run = Sweep.run
    monkeypatch.setattr(Sweep, "run", lambda self, _, *arrays: run(self, "cuda", *arrays))

    def backend(*tile):
        choose = (lambda call, _: (*call.shape[:-2], *tile)) if tile else tiled.tile_for
        monkeypatch.setitem(choice.BACKENDS, f"gpu{tile}", lambda: Tiled(choose))
        return f"gpu{tile}"

    return backend


@pytest.mark.parametrize(
    ("tile", "case"),
    [
        ((6, 5), {"mask": ("&", ("window", 4, 1), "padding"), "modifiers": ("alibi",), **SQUARE}),
        ((3, 5), {"mask": ("|", "chunked", ("window", 1, 2)), "sinks": True, **SQUARE}),
        ((4, 5), {"mask": ("&", "segments", "matrix"), "q_len": 11}),
        ((2, 100), {"mask": ("window", 230, 0), "q_offset": np.array([300, 527]), **DECODING}),
        ((), {"mask": ("&", "lengths", "padding"), "modifiers": ("cap",), **DECODING}),
    ],
    ids=["strips", "known tiles", "searched tiles", "decoding a window", "decoding"],
)
def test_matches_the_oracle(as_on_a_gpu, tile, case):
    problem = Problem(**case)
    problem.check(problem.poisoned(), backend=as_on_a_gpu(*tile))


def test_a_step_reads_about_what_one_layer_of_a_stack_has_stored(as_on_a_gpu):
    read = set()

    def note(score, head, query, key):
        jax.debug.callback(lambda key: read.add(int(key)), key)
        return score

    stack = jattn.KVCache.create(batch=(3, 1), capacity=2048, num_kv_heads=1, d_k=4)
    stack = stack.replace(lengths=np.int32([[2000], [40], [1000]]), v=normal(0, *stack.v.shape))
    q = normal(1, 1, 1, 1, 4)
    options = {"score_mod": jattn.scores.from_fn(note), "backend": as_on_a_gpu()}
    output, after = jattn.decode(q, q, q, stack, layer=1, **options)
    jax.block_until_ready(output)
    jax.effects_barrier()
    oracle.assert_close(
        output, oracle.attention(q, after.k[1, ..., :41, :], after.v[1, ..., :41, :])[0]
    )
    assert set(range(41)) <= read <= set(range(2 * 41))


@pytest.mark.parametrize(
    ("q_len", "k_len", "mask", "backend"),
    [
        (512, 512, masks.causal(), "reference"),
        (513, 513, masks.causal(), "tiled"),
        (2048, 2048, masks.lengths(5), "reference"),
        (2048, 4096, None, "reference"),
        (2048, 4097, None, "tiled"),
        (32, 512, masks.lengths(5), "reference"),
        (32, 513, masks.lengths(5), "tiled"),
        (33, 513, masks.lengths(5), "reference"),
    ],
)
def test_auto_builds_all_scores_only_where_there_is_little_to_skip(q_len, k_len, mask, backend):
    q, k = (jax.ShapeDtypeStruct((4, 8, n, 64), np.float32) for n in (q_len, k_len))
    call = jax.eval_shape(Options.of((4, q_len), mask=mask).on_grid, q, Keys(k, k))
    assert choice.choose("auto", call, Device("cuda", "Tesla T4", 7.5)).name == backend


def test_a_decoding_step_exports_for_a_gpu_and_runs_under_shard_map(as_on_a_gpu):
    q, k, n = normal(0, 2, 4, 1, 3), normal(1, 2, 2, 600, 3), np.int32([7, 300])
    backend, mesh = as_on_a_gpu(), jax.make_mesh((1,), ("data",))

    def attend(q, k, n):
        return jattn.attention(q, k, k, mask=masks.lengths(n), backend=backend)

    assert jax.export.export(jax.jit(attend), platforms=["cuda"])(q, k, n).platforms == ("cuda",)
    mapped = jax.shard_map(attend, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    output = jax.jit(mapped)(*jax.device_put((q, k, n), jax.NamedSharding(mesh, jax.P("data"))))
    allowed = np.arange(600) < n[:, None, None, None]
    oracle.assert_close(output, oracle.attention(q, k, k, allowed=allowed)[0])


@pytest.mark.parametrize("q_len", [33, 512])
def test_a_chunk_of_a_prompt_takes_few_steps(q_len):
    q, k = (jax.ShapeDtypeStruct((1, 8, n, 64), np.float32) for n in (q_len, 32768))
    call = jax.eval_shape(
        Options.of((1, q_len), mask=masks.causal(), q_offset=9).on_grid, q, Keys(k, k)
    )
    assert 8 <= np.prod(Tiling(call.shape, tiled.accelerator_tile(call)).counts) <= 16
