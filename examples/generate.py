"""Completes a batch of prompts greedily, with a Llama-style decoder or Qwen3.5 built on jattn.

Needs the `examples` extra (pip install '.[examples]'), and no PyTorch.
"""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from jattn import convert

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_STYLE = ("llama", "mistral", "ministral", "qwen2", "qwen3", "smollm3", "qwen3_5_text")
PROMPTS = [
    "The capital of France is",
    "Once upon a time, in a village by the sea,",
    "def add(a, b):",
]


@struct.dataclass
class Norm:
    scale: jax.Array
    epsilon: float = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        unit = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.epsilon)
        return unit * self.scale[None, None]


@struct.dataclass
class Block:
    attention_norm: Norm
    attention: convert.Converted
    mlp_norm: Norm
    gate: jax.Array
    up: jax.Array
    down: jax.Array

    def feed_forward(self, x: jax.Array) -> jax.Array:
        h = self.mlp_norm(x)
        return x + linear(self.down, jax.nn.silu(linear(self.gate, h)) * linear(self.up, h))


@struct.dataclass
class Model:
    embedding: jax.Array
    blocks: list[Block]
    norm: Norm
    unembedding: jax.Array


@functools.cache
def fetch(name: str) -> Path:
    if Path(name).is_dir() or name.startswith((".", "/")):
        return Path(name)
    files = ["config.json", "adapter_config.json", "tokenizer.json", "model*.safetensors*"]
    return Path(snapshot_download(name, allow_patterns=files))


def load(name: str = MODEL) -> Model:
    """Loads a Llama-style model in float32, by hub name or from a folder."""
    folder = fetch(name)
    config = json.loads((folder / "config.json").read_bytes())
    is_tied, root = config.get("tie_word_embeddings"), "model"
    config = config.get("text_config", config)  # a multimodal model keeps its text model inside
    if config.get("model_type") not in LLAMA_STYLE:
        raise ValueError(f"{name} is not Llama-style: this example has the block of {LLAMA_STYLE}.")
    if config.get("hidden_act") != "silu" or config.get("mlp_bias"):
        raise ValueError(f"{name} is not Llama-style: this example has a SiLU MLP without biases.")
    tensors = {}
    for file in folder.glob("model*.safetensors"):
        tensors.update(load_file(file))
    if "model.language_model.norm.weight" in tensors:
        root = "model.language_model"
    offset = 1.0 if config["model_type"] == "qwen3_5_text" else 0.0  # its norms store scale - 1

    def weight(module: str) -> jax.Array:
        return jnp.asarray(tensors[f"{module}.weight"], jnp.float32)

    def norm(module: str) -> Norm:
        return Norm(weight(module) + offset, config["rms_norm_eps"])

    def block(index: int) -> Block:
        layer = f"{root}.layers.{index}"
        return Block(
            norm(f"{layer}.input_layernorm"),
            convert.from_pretrained(folder, index),
            norm(f"{layer}.post_attention_layernorm"),
            *(weight(f"{layer}.mlp.{part}_proj") for part in ("gate", "up", "down")),
        )

    blocks = [block(index) for index in range(config["num_hidden_layers"])]
    embedding = weight(f"{root}.embed_tokens")
    unembedding = embedding if is_tied else weight("lm_head")
    return Model(embedding, blocks, norm(f"{root}.norm"), unembedding)


def load_tokenizer(name: str = MODEL) -> Tokenizer:
    return Tokenizer.from_buffer((fetch(name) / "tokenizer.json").read_bytes())


def linear(weight: jax.Array, x: jax.Array) -> jax.Array:
    """`x @ weight.T`, in the order that XLA runs fastest on a CPU when tokens are few."""
    return jnp.moveaxis(jnp.einsum("oi,bti->obt", weight, x), 0, -1)


# Blocks of one kind share a compiled program, and donation updates each cache in place.
@functools.partial(jax.jit, donate_argnames="cache")
def run_block(block: Block, x: jax.Array, cache: Any, lengths: jax.Array) -> tuple[jax.Array, Any]:
    y, cache = block.attention.decode(block.attention_norm(x), cache, lengths)
    return block.feed_forward(x + y), cache


@jax.jit
def choose(norm: Norm, unembedding: jax.Array, x: jax.Array, lengths: jax.Array) -> jax.Array:
    """The likeliest token after each example's last real one."""
    last = x[jnp.arange(len(x)), lengths - 1, None]
    return jnp.argmax(linear(unembedding, norm(last)), axis=-1)


def generate(model: Model, token_lists: list[list[int]], steps: int) -> list[list[int]]:
    """Returns the `steps` tokens that follow each prompt, going on past any end-of-text token."""
    if not token_lists or not all(token_lists) or steps < 1:
        raise ValueError("Give at least one prompt, none of them empty, and at least one step.")
    batch, longest = len(token_lists), max(map(len, token_lists))
    lengths = jnp.array([len(tokens) for tokens in token_lists], jnp.int32)
    tokens = jnp.array([tokens + [0] * (longest - len(tokens)) for tokens in token_lists])
    # Each layer picks its own cache: keys for every token, a rolling window, or one state.
    caches = [b.attention.init_cache(batch=batch, capacity=longest + steps) for b in model.blocks]

    generated = []
    for _ in range(steps):  # the first round is the prompts, each later one a single token
        x = jnp.take(model.embedding, tokens, axis=0)
        for index, block in enumerate(model.blocks):
            x, caches[index] = run_block(block, x, caches[index], lengths)
        tokens, lengths = choose(model.norm, model.unembedding, x, lengths), jnp.ones_like(lengths)
        generated.append(tokens)
    return np.concatenate(generated, axis=1).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS, help="the texts to complete")
    parser.add_argument("--model", default=MODEL, help="hub name or folder (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=32, help="new tokens (default: %(default)s)")
    args = parser.parse_args()
    try:
        model = load(args.model)
        tokenizer = load_tokenizer(args.model)
        prompts = [tokenizer.encode(prompt).ids for prompt in args.prompts]
        completions = generate(model, prompts, args.steps)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    for prompt, tokens in zip(args.prompts, completions, strict=True):
        print(f"{prompt!r} -> {tokenizer.decode(tokens, skip_special_tokens=False)!r}")


if __name__ == "__main__":
    main()
