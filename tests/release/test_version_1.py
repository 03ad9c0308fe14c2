"""What users stored with release 1bca73d, and what its random keys gave, stay as they were."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import serialization

from tests.release import record
from tests.support import oracle

FOLDER = Path(__file__).with_name("version-1")
VALUES = serialization.msgpack_restore((FOLDER / "values.msgpack").read_bytes())


@pytest.mark.parametrize(
    "draw", [record.from_keys, pytest.param(record.from_nnx_keys, marks=pytest.mark.nnx)]
)
def test_a_key_gives_the_same_parameters_and_dropout(draw):
    for name, value in draw().items():
        jax.tree.map(oracle.assert_close, value, VALUES[name])


@pytest.mark.parametrize("form", ["msgpack", "pickle"])
@pytest.mark.parametrize(("name", "window"), [("plain", None), ("rolling", 3)])
def test_stored_parameters_and_caches_go_on_decoding(name, window, form):
    data = (FOLDER / f"{name}-cache.{form}").read_bytes()
    empty = record.empty_cache(window)
    cache = pickle.loads(data) if form == "pickle" else serialization.from_bytes(empty, data)
    assert jax.tree.structure(cache) == jax.tree.structure(empty)
    y, cache = record.decode(VALUES["linen parameters"], record.X[:, 6:], cache)
    oracle.assert_close(y, VALUES[f"step after the {name} cache"])
    assert cache.lengths.tolist() == [7, 3, 5]


def test_a_pickled_rope():
    rope = pickle.loads((FOLDER / "rope.pickle").read_bytes())
    assert rope == record.ROPE
    oracle.assert_close(rope(record.X[None, :, :, :6], np.arange(7)[None]), VALUES["rope"])
