"""A cache that is saved comes back whole, or is refused. tests/release has the earlier formats."""

import pickle

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jattn
from tests.cache.support import K, Q, V, decode, empty

ROLLING = {"capacity": 8, "window": 4, "keep": 2}
PAGES = {"pages": 12, "page_size": 2}


@pytest.mark.parametrize(
    "kind", [ROLLING | PAGES | {"batch": 2}, {"capacity": 13, "d_v": 0, "dtype": "int8"}], ids=str
)
def test_each_way_gives_the_same_cache_back(kind, tmp_path):
    batch = kind.get("batch", 3)
    cache = empty(**kind).append(K[:batch], None if "d_v" in kind else V[:batch])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "cache", cache)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "cache", empty(**kind))
    loaded = serialization.from_bytes(empty(**kind), serialization.to_bytes(cache))
    for each in restored, loaded, pickle.loads(pickle.dumps(cache)):
        jax.tree.map(np.testing.assert_array_equal, each, cache)


@pytest.mark.parametrize(
    ("saved", "target"),
    [
        (ROLLING, ROLLING | {"keep": 0}),
        (ROLLING, {"capacity": 8}),
        ({"capacity": 8}, ROLLING),
        ({"capacity": 7} | PAGES, {"capacity": 8} | PAGES),
        ({"capacity": 8}, {"capacity": 8, "dtype": "int8"}),
    ],
    ids=str,
)
def test_a_template_of_another_kind_is_refused(saved, target):
    with pytest.raises(ValueError, match="Create it as the saved one was"):
        serialization.from_bytes(empty(**target), serialization.to_bytes(empty(**saved)))


def test_orbax_keeps_the_settings_of_a_state_dict(tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "cache", serialization.to_state_dict(empty(**ROLLING)))
        checkpointer.wait_until_finished()
        saved = checkpointer.restore(tmp_path / "cache")
    assert serialization.from_state_dict(empty(**ROLLING), saved).keep == 2
    with pytest.raises(ValueError, match="'keep': 2"):
        serialization.from_state_dict(empty(8, window=4), saved)


def test_an_exported_step_is_saved_and_runs_when_loaded():
    cache, tokens = empty(**ROLLING, **PAGES), [x[:, :, :2] for x in (Q, K, V)]
    saved = jax.export.export(jax.jit(jattn.decode))(*tokens, cache).serialize()
    loaded = jax.export.deserialize(saved).call(*tokens, cache)
    jax.tree.map(np.testing.assert_allclose, loaded[1], decode(cache, 0, 2)[1])
    np.testing.assert_allclose(loaded[0], decode(cache, 0, 2)[0], atol=1e-5)


def test_an_int8_step_is_exported_for_any_length_and_a_packed_one_is_refused():
    cache, (n,) = empty(13, dtype="int8"), jax.export.symbolic_shape("n")
    types = [jax.ShapeDtypeStruct((*x.shape[:2], n, x.shape[3]), x.dtype) for x in (Q, K, V)]
    exported = jax.export.export(jax.jit(jattn.decode))(*types, cache)
    output, _ = exported.call(*(x[:, :, :5] for x in (Q, K, V)), cache)
    np.testing.assert_allclose(output, decode(cache, 0, 5)[0], atol=1e-5)

    def packed(q, k, v):
        return jattn.decode(q[0], k[0], v[0], cache, example_ids=q[0, 0, :, 0].astype(int))

    with pytest.raises(ValueError, match="no symbolic sizes"):
        jax.export.export(jax.jit(packed))(*types)
