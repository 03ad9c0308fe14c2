"""Masks, modifiers and statistics as the arguments and results of a saved program."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import jattn
from jattn import masks, scores
from tests.support import oracle
from tests.support.pages import ROOT
from tests.support.problems import normal

LOAD = """
import pathlib, sys
import jax, numpy as np
from tests.core.test_export import arguments
folder = pathlib.Path(sys.argv[1])
found, _ = jax.export.deserialize((folder / "saved").read_bytes()).call(*arguments())
np.save(folder / "key_mass.npy", found.key_mass)
"""


def arguments():
    ids = np.arange(9, dtype="i4") // 5
    near = masks.window(2) | masks.window(np.array(3)) | masks.chunked(4) | masks.lengths(1)
    far = masks.selected(np.zeros((1, 9, 1), "i4")) & ~masks.segments(ids)
    mask = (near | far) & masks.padding(np.arange(9) != 2) & np.tri(9, dtype=bool)
    table = scores.relative_bias(normal(1, 4, 2), False, 7)
    return normal(0, 2, 9, 3), mask, scores.chain(scores.soft_cap(3.0), scores.alibi(2), table)


@jax.jit
def step(q, mask, score_mod):
    return jattn.statistics(q, q, mask=mask, score_mod=score_mod, backend="reference"), mask


def test_a_saved_program_runs_in_another_process(tmp_path):
    (tmp_path / "saved").write_bytes(jax.export.export(step)(*arguments()).serialize())
    subprocess.run([sys.executable, "-c", LOAD, tmp_path], check=True, cwd=ROOT)
    oracle.assert_close(np.load(tmp_path / "key_mass.npy"), step(*arguments())[0].key_mass)


def test_a_function_among_the_arguments_is_refused_with_the_remedy():
    mask = masks.from_fn(lambda head, query, key: key <= query)
    exported = jax.export.export(step)(normal(0, 2, 9, 3), mask, None)
    with pytest.raises(TypeError, match="Call from_fn inside"):
        exported.serialize()
