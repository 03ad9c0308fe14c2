"""What users stored with release e0e68d9 still opens, and gives the results that it gave then."""

import pickle
from pathlib import Path

import pytest
from flax import serialization

from tests.release import record_version_2 as record
from tests.support import oracle

FOLDER = Path(__file__).with_name("version-2")
VALUES = serialization.msgpack_restore((FOLDER / "values.msgpack").read_bytes())


@pytest.mark.parametrize("form", ["msgpack", "pickle"])
@pytest.mark.parametrize("name", record.CACHES)
def test_a_stored_cache_goes_on_decoding(name, form):
    data = (FOLDER / f"{name}-cache.{form}").read_bytes()
    empty = record.empty_cache(name)
    cache = pickle.loads(data) if form == "pickle" else serialization.from_bytes(empty, data)
    output, cache = record.next_step(cache)
    oracle.assert_close(output, VALUES[f"step after the {name} cache"])
    assert cache.lengths.tolist() == ([[10, 3, 6], [12, 5, 8]] if "stacked" in name else [12, 5, 8])
    assert not cache.overflowed.any()
