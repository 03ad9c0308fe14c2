"""What release 4650772 promised. `write(folder)`, with that release's jattn, made version-3/."""

import pickle
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import serialization

import jattn
from tests.release import record, record_version_2
from tests.release.record_version_2 import LENGTHS, PROMPT, K, Q, V

PAGES, ROLLING = {"pages": 14, "page_size": 4}, {"capacity": 8, "window": 3, "keep": 2}
CACHES = {
    "plain": {},
    "rolling": ROLLING,
    "latent": {"d_v": 0},
    "paged": PAGES,
    "paged-stacked": PAGES | {"batch": (2, 3)},
    "paged-as-many-examples-as-heads": PAGES | {"batch": 2},
    "evicted": {},
    "evicted-rolling": ROLLING,
    "int8": {"dtype": "int8"},
    "int8-latent": {"dtype": "int8", "d_v": 0},
    "int8-paged": PAGES | {"dtype": "int8"},
    "int8-evicted-rolling": ROLLING | {"dtype": "int8"},
}


def empty_cache(name):
    sizes = {"batch": 3, "capacity": 14, "num_kv_heads": 2, "d_k": 6, "d_v": 5}
    cache = jattn.KVCache.create(**sizes | CACHES[name])
    return cache.select([[[-1]]]) if "evicted" in name else cache


def decode(cache, tokens, *lengths, layer=None):
    q, k, v = (x[: cache.lengths.shape[-1], :, tokens] for x in (Q, K, V))
    return jattn.decode(q, k, v if cache.v.size else None, cache, *lengths, layer=layer)


def filled_cache(name):
    """A rolling one has wrapped around and been rewound, and a paged one shares pages."""
    cache = empty_cache(name)
    lengths = LENGTHS[: cache.lengths.shape[-1]]
    for layer in range(2) if "stacked" in name else [None]:
        _, cache = decode(cache, np.s_[:PROMPT], lengths, layer=layer)
    if name in ("paged", "int8-paged"):
        cache = cache.reorder([0, 0, 2])
    cache = cache.rewind(1)
    return cache.select([[[0, 1, 2], [0, 2, -1]]]) if "evicted" in name else cache


def next_step(cache):
    return decode(cache, np.s_[PROMPT:], layer=1 if cache.lengths.ndim > 1 else None)


def nnx_layer():
    from flax import nnx  # only here, as it can fail to import where linen works

    settings = record.SETTINGS | {"rope": record.ROPE, "gate": True, "dropout_rate": 0.0}
    return jattn.nnx.MultiHeadAttention(in_features=10, rngs=nnx.Rngs(3), **settings)


def write(folder):
    record.write_names(folder, record_version_2.public_names())
    values, caches = {"nnx layer": nnx_layer()(record.X)}, {}
    (folder / "nnx-layer.pickle").write_bytes(pickle.dumps(nnx_layer()))
    for name in CACHES:
        cache = caches[name] = filled_cache(name)
        (folder / f"{name}-cache.msgpack").write_bytes(serialization.to_bytes(cache))
        (folder / f"{name}-cache.pickle").write_bytes(pickle.dumps(jax.device_get(cache)))
        values[f"step after the {name} cache"] = next_step(cache)[0]
    (folder / "values.msgpack").write_bytes(serialization.to_bytes(values))
    with tempfile.TemporaryDirectory() as scratch, ocp.StandardCheckpointer() as checkpointer:
        for name, cache in caches.items():
            if cache.v.size:  # that release could not give Orbax a cache without values
                checkpointer.save(Path(scratch, name), cache)
        checkpointer.wait_until_finished()
        shutil.make_archive(str(folder / "orbax"), "xztar", scratch)
