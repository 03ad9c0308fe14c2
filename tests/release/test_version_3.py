"""What users stored with release 4650772 still opens, and gives the results that it gave then."""

import pickle
import tarfile
from pathlib import Path

import jax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

from tests.release import record_version_3 as record
from tests.release.record import X
from tests.support import oracle

FOLDER = Path(__file__).with_name("version-3")
VALUES = serialization.msgpack_restore((FOLDER / "values.msgpack").read_bytes())


@pytest.fixture(scope="module")
def restore(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax")
    with tarfile.open(FOLDER / "orbax.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    with ocp.StandardCheckpointer() as checkpointer:
        yield lambda name, *target: checkpointer.restore(folder / name, *target)


@pytest.mark.parametrize("name", record.CACHES)
def test_a_stored_cache_goes_on_decoding(name, restore):
    empty = record.empty_cache(name)
    caches = [
        pickle.loads((FOLDER / f"{name}-cache.pickle").read_bytes()),
        serialization.from_bytes(empty, (FOLDER / f"{name}-cache.msgpack").read_bytes()),
    ]
    if "as-many" in name:  # it has gained a leaf, and CHANGELOG.md gives this step
        caches.append(serialization.from_state_dict(empty, restore(name)))
    elif "latent" not in name:  # that release could not give these to Orbax
        caches.append(restore(name, empty))
    for cache in caches:
        assert jax.tree.structure(cache) == jax.tree.structure(empty)
        output, cache = record.next_step(cache)
        oracle.assert_close(output, VALUES[f"step after the {name} cache"])
        assert not cache.overflowed.any()


@pytest.mark.nnx
def test_a_pickled_nnx_layer():
    layer = pickle.loads((FOLDER / "nnx-layer.pickle").read_bytes())
    oracle.assert_close(layer(X), VALUES["nnx layer"])
