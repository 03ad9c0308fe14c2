"""Programs and files of the release keep working. `record.py` made version-1/ at commit 1bca73d."""

import dataclasses
import importlib
import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import serialization

from tests.release import record
from tests.support import oracle

FOLDER = Path(__file__).with_name("version-1")
NAMES = json.loads((FOLDER / "names.json").read_text())
VALUES = serialization.msgpack_restore((FOLDER / "values.msgpack").read_bytes())


def assert_takes_old_calls(function, old):
    new = record.parameters(function)
    positional = [each for each in old if "POSITIONAL" in each[1]]
    assert new[: len(positional)] == positional
    assert all(each in new for each in old)
    added = (each for each in new if each not in old and "VAR" not in each[1])
    assert all(default != "required" for _, _, default in added)


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, marks=[pytest.mark.nnx] if ".nnx." in path else []) for path in NAMES],
)
def test_a_public_name_keeps_its_places_and_its_signature(path):
    module, name = path.rsplit(".", 1)
    assert name in importlib.import_module(module).__all__
    value, old = getattr(importlib.import_module(module), name), NAMES[path]
    if not old:
        return
    assert getattr(importlib.import_module(old["module"]), name) is value
    assert_takes_old_calls(value, old["parameters"])
    for method, parameters in old.get("methods", {}).items():
        if callable(getattr(value, method)):
            assert_takes_old_calls(getattr(value, method), parameters)
    if "fields" in old:
        assert set(old["fields"]) <= {field.name for field in dataclasses.fields(value)}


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
