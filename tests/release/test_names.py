"""Every public name of each release keeps its place, its signature and its methods."""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

import pytest

from tests.release import record

NAMES = [
    pytest.param(
        path, old, id=f"{file.parent.name}:{path}", marks=[pytest.mark.nnx] * (".nnx." in path)
    )
    for file in sorted(Path(__file__).parent.glob("version-*/names.json"))
    for path, old in json.loads(file.read_text()).items()
]


def assert_takes_old_calls(function, old):
    new = record.parameters(function)
    positional = [each[:2] for each in old if "POSITIONAL" in each[1]]
    assert [each[:2] for each in new[: len(positional)]] == positional
    defaults = {(name, kind): default for name, kind, default in new}
    assert all(default in ("required", defaults[name, kind]) for name, kind, default in old)
    assert all((name, kind) in defaults for name, kind, _ in old)
    added = (each for each in new if each[0] not in [x[0] for x in old] and "VAR" not in each[1])
    assert all(default != "required" for _, _, default in added)


@pytest.mark.parametrize(("path", "old"), NAMES)
def test_a_public_name_keeps_its_places_and_its_signature(path, old):
    module, name = path.rsplit(".", 1)
    assert name in importlib.import_module(module).__all__
    value = getattr(importlib.import_module(module), name)
    if not old:
        return
    assert_takes_old_calls(value, old["parameters"])
    for method, parameters in old.get("methods", {}).items():
        if callable(getattr(value, method)):
            assert_takes_old_calls(getattr(value, method), parameters)
    if "fields" in old:
        is_dataclass = dataclasses.is_dataclass(value)
        fields = value.__dataclass_fields__ if is_dataclass else inspect.signature(value).parameters
        assert set(old["fields"]) <= set(fields)
