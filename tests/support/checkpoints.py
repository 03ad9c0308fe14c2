"""Small checkpoints written without PyTorch, and what their layers should compute."""

import json

import jax
import numpy as np
from safetensors.numpy import save_file

WIDTH, HEADS, LENGTH = 24, 4, 7
CAUSAL = np.tri(LENGTH, dtype=bool)
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": WIDTH,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "num_hidden_layers": 3,
    "rope_theta": 100,
}


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def random_weights(prefix="", **shapes):
    rng = np.random.default_rng(0)
    return {
        prefix + name.replace("__", "."): rng.normal(0, 0.3, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def llama_weights(**more):
    shapes = {"q": (40, WIDTH), "k": (20, WIDTH), "v": (20, WIDTH), "o": (WIDTH, 40)}
    shapes = {f"{name}_proj__weight": shape for name, shape in shapes.items()}
    return random_weights("model.layers.1.self_attn.", **shapes | more)


X = normal(LENGTH, WIDTH)


def write(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def attend(q, k, v, allowed=True, scale=None, bias=0, prepare=lambda x, name: x):
    """Float64 attention from joined projections to joined heads."""
    d = q.shape[-1] // HEADS
    q, k, v = (x.astype(float).reshape(len(x), -1, d).swapaxes(0, 1) for x in (q, k, v))
    q, k = prepare(q, "q"), prepare(k, "k")
    k, v = (np.repeat(x, HEADS // len(x), 0) for x in (k, v))
    weights = np.exp(q @ k.swapaxes(1, 2) * (scale or d**-0.5) + bias) * allowed
    return np.concatenate(weights / weights.sum(-1, keepdims=True) @ v, axis=-1)


def linear(tensors, name, x):
    (weight,) = (key for key in tensors if key.endswith(f"{name}.weight"))
    return x @ tensors[weight].T + tensors.get(weight.removesuffix("weight") + "bias", 0)


def assert_computes(converted, expected, *inputs, **options):
    out = jax.jit(lambda layer: layer(X, *inputs, **options))(converted)
    np.testing.assert_allclose(out, expected, atol=1e-5 * np.abs(expected).max())


def write_shards(folder, config, shards, unlisted=()):
    """`shards` maps each file's name to its tensors. The index leaves out those in `unlisted`."""
    (folder / "config.json").write_text(json.dumps(config))
    for file, tensors in shards.items():
        save_file(tensors, folder / file)
    files = {name: file for file in shards for name in shards[file] if name not in unlisted}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder
