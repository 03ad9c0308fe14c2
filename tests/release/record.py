"""What release 1bca73d promised. In a checkout of it, `python record.py FOLDER` made version-1/."""

import dataclasses
import importlib
import inspect
import json
import pickle
import sys
from pathlib import Path

import jax
import numpy as np
from flax import serialization

import jattn

MODULES = ["masks", "scores", "positions", "rope", "parallel", "compat", "convert", "plot", "nnx"]
METHODS = {
    "KVCache": ["create", "capacity", "replace"],
    "MultiHeadAttention": ["__call__", "decode", "trace", "project_context"],
    "Rope": ["__call__"],
}
SETTINGS = {"num_heads": 4, "num_kv_heads": 2, "d_k": 6, "d_v": 5, "out_features": 9}
SETTINGS |= {"use_bias": True, "qk_norm": True, "sinks": True, "dropout_rate": 0.25}
ROPE = jattn.Rope("half", 500, 4, jattn.rope.YarnScaling(4.0, 16))
X = np.random.default_rng(0).normal(size=(3, 7, 10)).astype("f4")


def parameters(function):
    """[name, kind, default] for each. Only plain defaults are compared."""

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        return repr(value) if isinstance(value, int | float | str | None) else "optional"

    found = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, default(each.default)] for each in found]


def describe(name, value):
    entry = {"parameters": parameters(value)}
    if inspect.isclass(value):
        own = [each for each in vars(value) if name == "Converted" and not each.startswith("_")]
        methods = (each for each in METHODS.get(name, own) if hasattr(value, each))
        entry["methods"] = {
            each: parameters(getattr(value, each)) if callable(getattr(value, each)) else []
            for each in methods
        }
        if dataclasses.is_dataclass(value):
            entry["fields"] = [field.name for field in dataclasses.fields(value)]
    return entry


def public_names():
    found = {}
    for path in ["jattn", *(f"jattn.{name}" for name in MODULES)]:
        module = importlib.import_module(path)
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{path}.{name}"] = {} if inspect.ismodule(value) else describe(name, value)
    return found


def linen_layer():
    return jattn.MultiHeadAttention(rope=ROPE, **SETTINGS)


def initial_parameters():
    return linen_layer().init(jax.random.key(1), X, deterministic=True)["params"]


def empty_cache(window):
    sizes = {name: SETTINGS[name] for name in ("num_kv_heads", "d_k", "d_v")}
    return jattn.KVCache.create(batch=3, capacity=5 if window else 8, window=window, **sizes)


def decode(params, x, cache, lengths=None):
    return linen_layer().apply({"params": params}, x, cache, lengths, method="decode")


def from_keys():
    """Everything that a key decides outside NNX, by name."""
    params, key = initial_parameters(), jax.random.key(2)
    zeros, one_hot = np.zeros((2, 4, 7, 1), "f4"), np.tile(np.eye(7, dtype="f4"), (2, 4, 1, 1))
    flax_layout = (x.swapaxes(1, 2) for x in (zeros, zeros, one_hot))
    return {
        "linen parameters": params,
        "linen dropout": linen_layer().apply(
            {"params": params}, X, deterministic=False, rngs={"dropout": key}
        ),
        "attention dropout": jattn.attention(zeros, zeros, one_hot, dropout_rate=0.3, rng=key),
        "drop-in dropout": jattn.compat.flax_attention_fn(
            *flax_layout, dropout_rng=key, dropout_rate=0.3
        ),
    }


def from_nnx_keys():
    from flax import nnx  # only here, as it can fail to import where linen works

    module = jattn.nnx.MultiHeadAttention(in_features=10, rngs=nnx.Rngs(3), **SETTINGS)
    return {
        "nnx parameters": nnx.to_pure_dict(nnx.state(module, nnx.Param)),
        "nnx dropout": module(X, deterministic=False),
    }


def write_names(folder, names):
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in names.items())
    (folder / "names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write(folder):
    write_names(folder, public_names())
    values, params = from_keys() | from_nnx_keys(), initial_parameters()
    for name, window in {"plain": None, "rolling": 3}.items():
        _, cache = decode(params, X[:, :6], empty_cache(window), np.array([6, 2, 4]))
        (folder / f"{name}-cache.msgpack").write_bytes(serialization.to_bytes(cache))
        (folder / f"{name}-cache.pickle").write_bytes(pickle.dumps(jax.device_get(cache)))
        values[f"step after the {name} cache"] = decode(params, X[:, 6:], cache)[0]
    (folder / "rope.pickle").write_bytes(pickle.dumps(ROPE))
    values["rope"] = ROPE(X[None, :, :, :6], np.arange(7)[None])
    (folder / "values.msgpack").write_bytes(serialization.to_bytes(values))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
