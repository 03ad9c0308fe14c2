"""What mosaic takes and refuses. No kernel is traced, so any version of JAX will do."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from benchmarks.accelerator import MOSAIC_BLOCKS
from jattn import masks, scores
from jattn._backends.mosaic import backend as mosaic
from jattn._backends.mosaic import blocks, ptxas
from jattn._backends.mosaic.formula import Formula
from jattn._backends.mosaic.operations import OPERATIONS
from jattn._dispatch.options import Options
from jattn._engine.device import Device
from jattn._engine.keys import Keys
from tests.support import functions

TABLE = np.arange(1024, dtype="f4")


@pytest.fixture(autouse=True)
def _pretend(monkeypatch):
    monkeypatch.setenv("JATTN_INTERPRET", "1")
    monkeypatch.setattr(mosaic, "OLDEST_INTERPRETER", (0,))
    with jax.default_matmul_precision("default"):  # the suite asks for the highest
        yield


def explain(d_k=64, d_v=64, dtypes=("bfloat16",) * 3, backend="mosaic", **options):
    shapes = [(2, 512, width) for width in (d_k, d_k, d_v)]
    return jattn.explain(*map(jax.ShapeDtypeStruct, shapes, dtypes), backend=backend, **options)


def call(**options):
    q = jnp.zeros((2, 512, 64), jnp.bfloat16)
    return Options.of((512,), **options).on_grid(q, Keys(q, q))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtypes": ["float32"] * 3}, "bfloat16 or float16, not float32"),
        ({"dtypes": ["float16", "bfloat16", "bfloat16"]}, "in one dtype"),
        ({"d_v": 257}, "up to 256 wide, not 257"),
        ({"precision": "highest"}, "precision asks for more"),
        ({"score_mod": scores.relative_bias(np.zeros((8, 2), "f4"))}, "not relative_bias"),
        (
            {"score_mod": scores.from_fn(lambda s, h, i, j, table: s + table[i + j], TABLE)},
            "cannot compile a look-up in an array",
        ),
        ({"score_mod": scores.from_fn(lambda s, h, i, j: jnp.arctan(s))}, "cannot compile atan"),
        ({"mask": masks.from_fn(lambda h, i, j: (i - j).astype("f4") % 2.5 < 1)}, "rem on float32"),
    ],
)
def test_refusals_name_the_cause(options, reason):
    with pytest.raises(ValueError, match=f"backend='mosaic' cannot take this call: .*{reason}"):
        explain(**options)


def test_any_operation_will_do_on_the_query_or_the_key_alone():
    def modifier(score, head, query, key, table):
        return score * jnp.arctan(table[query]) + jnp.sort(table)[key + head]

    assert explain(score_mod=scores.from_fn(modifier, TABLE)).backend == "mosaic"


def test_the_functions_that_are_tested_use_every_operation():
    mask = masks.from_fn(functions.intricate_mask, np.arange(512))
    score_mod = scores.from_fn(functions.intricate_modifier, TABLE)
    formula = Formula(call(mask=mask, score_mod=score_mod), slope=True)
    assert {value.name for value in formula.operations} == OPERATIONS.keys()


@pytest.mark.parametrize(
    ("device", "version", "reason"),
    [
        (Device("cpu", "cpu"), (0, 12, 1), "Hopper GPU .* the device is cpu"),
        (Device("cuda", "NVIDIA A100", 8.0), (0, 12, 1), "the device is NVIDIA A100"),
        (Device("cuda", "NVIDIA X1"), (0, 12, 1), "the device is NVIDIA X1"),
        (Device("cuda", "NVIDIA H100", 9.0), (0, 11, 1), "needs JAX 0.11.2 or newer"),
    ],
)
def test_it_needs_hopper_and_a_recent_jax(device, version, reason, monkeypatch):
    monkeypatch.delenv("JATTN_INTERPRET")
    monkeypatch.setattr(jax, "__version_info__", version)
    assert re.search(reason, mosaic.make_kernel().refusal(call(), device))


@pytest.mark.parametrize(
    ("version", "refused"),
    [
        ("12.6.85", False),
        ("12.8.61", True),
        ("12.9.41", True),
        ("12.9.86", False),
        ("13.0.48", False),
    ],
)
def test_it_refuses_a_ptxas_that_miscompiles(version, refused, monkeypatch, tmp_path):
    program = tmp_path / "bin" / "ptxas"
    program.parent.mkdir()
    program.write_text(
        f"#!/bin/sh\necho Cuda compilation tools, release {version[:4]}, V{version}\n"
    )
    program.chmod(0o755)
    monkeypatch.setenv("CUDA_ROOT", str(tmp_path))
    monkeypatch.delenv("JATTN_INTERPRET")
    monkeypatch.setattr(mosaic, "OLDEST_JAX", (0,))
    monkeypatch.setattr(ptxas, "version", ptxas.version.__wrapped__)  # not cached
    reason = mosaic.make_kernel().refusal(call(), Device("cuda", "NVIDIA H100", 9.0))
    assert f"ptxas {version} miscompiles" in reason if refused else reason is None


def test_the_interpreter_refuses_an_automatic_mesh():
    mesh = jax.sharding.AbstractMesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    with jax.sharding.use_abstract_mesh(mesh), pytest.raises(ValueError, match="automatic meshes"):
        explain()


def test_auto_leaves_it_alone():
    explanation = explain(backend="auto")
    assert explanation.backend != "mosaic"
    assert "until it has passed on real hardware" in explanation.reasons["mosaic"]


def test_the_default_blocks_fit_at_every_width():
    widths = (64, 128, 192, 256)
    names = ("forward", "decode", "dq", "dkv")
    for name, d_k, d_v, busy in itertools.product(names, widths, widths, (False, True)):
        assert blocks.fits(name, d_k, d_v, blocks.choose(name, d_k, d_v, busy))


def test_the_blocks_that_the_benchmarks_try_all_fit():
    for name, sizes in MOSAIC_BLOCKS.items():
        for each in sizes:
            assert blocks.fits(name, 128, 128, blocks.Blocks(*map(int, each.split("x")))), each


def test_the_blocks_can_be_set_from_outside(monkeypatch):
    assert explain(mask=masks.causal()).skipped == 6 / 16
    monkeypatch.setenv(blocks.VARIABLE, "dq=64x64x2, forward=64x64x2")
    assert explain(mask=masks.causal()).skipped == 28 / 64
    for too_large in ("forward=128x256x4", "dkv=128x256x2"):  # for shared memory; for registers
        monkeypatch.setenv(blocks.VARIABLE, too_large)
        with pytest.raises(ValueError, match=f"{too_large} .* does not fit"):
            explain()
    monkeypatch.setenv(blocks.VARIABLE, "forward=128x128x1")
    with pytest.raises(ValueError, match=r"has the entry 'forward=128x128x1'.*\(2 to 8\)"):
        explain()


def test_decoding_splits_the_keys_only_to_fill_the_multiprocessors():
    assert blocks.key_splits(blocks=8, steps=256, multiprocessors=132) == 16
    assert blocks.key_splits(blocks=132, steps=256, multiprocessors=132) == 1
    assert blocks.key_splits(blocks=8, steps=1, multiprocessors=132) == 1
    assert blocks.key_splits(blocks=8, steps=252, multiprocessors=114) == 14  # an H100 PCIe


def test_it_takes_what_the_splitter_rewrites():
    def modifier(score, head, query, key, places):
        near = abs(places[query] - places[key]).max() < 2
        return jax.lax.cond(near, jax.lax.erf, jnp.expm1, score)

    plan = explain(score_mod=scores.from_fn(modifier, np.ones((512, 2), "i4")))
    assert plan.backend == plan.backward["q"] == "mosaic"


def test_a_slope_that_it_cannot_compile_leaves_only_the_backward_pass_to_the_loops():
    same = jax.custom_jvp(lambda x: x)
    same.defjvp(lambda xs, tangents: (xs[0], jnp.arctan(xs[0]) * tangents[0]))
    plan = explain(score_mod=scores.from_fn(lambda s, h, i, j: same(s)))
    assert (plan.backend, plan.backward["q"]) == ("mosaic", "tiled")
    assert "cannot compile atan" in plan.reasons["mosaic backward"]
