"""What release e0e68d9 promised. `write(folder)`, with that release's jattn, made version-2/."""

import importlib
import inspect
import pickle

import jax
import numpy as np
from flax import serialization

import jattn
from jattn import masks, scores
from tests.release import record

SPECIAL = ("__init__", "__call__", "__and__", "__or__", "__rand__", "__ror__", "__invert__")
CACHES = {
    "keep": {"capacity": 8, "window": 3, "keep": 2},
    "stacked": {"capacity": 14, "batch": (2, 3)},
    "int8": {"capacity": 14, "dtype": "int8"},
    "int8-rolling": {"capacity": 8, "window": 3, "keep": 2, "dtype": "int8"},
    "int8-stacked": {"capacity": 14, "batch": (2, 3), "dtype": "int8"},
}
_RNG = np.random.default_rng(2)
Q, K, V = (_RNG.normal(size=(3, h, 13, d)).astype("f4") for h, d in [(4, 6), (2, 6), (2, 5)])
PROMPT, LENGTHS = 11, np.array([11, 4, 7])


def methods(cls):
    """All that jattn's own classes define and users may call. A mask's others are internal."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("jattn")]
    internal = issubclass(cls, masks.Mask | scores.ScoreMod)
    return {
        name: [] if isinstance(value, property) else record.parameters(getattr(cls, name))
        for base in own
        for name, value in vars(base).items()
        if name in SPECIAL or not (internal or name.startswith("_"))
        if isinstance(value, property | classmethod) or inspect.isfunction(value)
        if name not in getattr(cls, "__dataclass_fields__", ())
        if not (internal and name == "__init__")
    }


def public_names():
    found = record.public_names()
    for path, entry in found.items():
        module, name = path.rsplit(".", 1)
        if "methods" in entry:
            entry["methods"] = methods(getattr(importlib.import_module(module), name))
    return found


def empty_cache(name):
    return jattn.KVCache.create(
        **{"batch": 3, "num_kv_heads": 2, "d_k": 6, "d_v": 5} | CACHES[name]
    )


def filled_cache(name):
    """A rolling one has wrapped around and been rewound, so some of its slots are marked lost."""
    cache, prompt = empty_cache(name), [x[:, :, :PROMPT] for x in (Q, K, V)]
    if "stacked" not in name:
        return jattn.decode(*prompt, cache, LENGTHS)[1].rewind(1)
    for layer in range(2):
        _, cache = jattn.decode(*(x * (layer + 1) for x in prompt), cache, LENGTHS - 1, layer=layer)
    return cache


def next_step(cache):
    layer = 1 if cache.lengths.ndim > 1 else None
    return jattn.decode(*(x[:, :, PROMPT:] for x in (Q, K, V)), cache, layer=layer)


def write(folder):
    record.write_names(folder, public_names())
    values = {}
    for name in CACHES:
        cache = filled_cache(name)
        (folder / f"{name}-cache.msgpack").write_bytes(serialization.to_bytes(cache))
        (folder / f"{name}-cache.pickle").write_bytes(pickle.dumps(jax.device_get(cache)))
        values[f"step after the {name} cache"] = next_step(cache)[0]
    (folder / "values.msgpack").write_bytes(serialization.to_bytes(values))
