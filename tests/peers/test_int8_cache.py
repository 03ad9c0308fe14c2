"""What an int8 cache costs published models. `pytest -s` shows the figures."""

import functools
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jattn
from examples import generate as example
from jattn import convert

PYTHIA = "EleutherAI/pythia-70m"
TEXT = topics["objects"] + topics["execmodel"] + topics["types"]  # from Python's manual

pytestmark = pytest.mark.usefixtures("promotion")


def rounded_by_token(x):
    step = abs(x).max(-1, keepdims=True) / 127
    return jnp.round(x / step) * step


@functools.partial(jax.jit, static_argnames="way")
def attend(layer, x, way):
    q, k, v = layer(x, method="project_heads")
    sizes = {"batch": 1, "capacity": x.shape[1], "num_kv_heads": k.shape[1], "d_k": k.shape[-1]}
    cache = jattn.KVCache.create(**sizes, dtype=jnp.int8)
    if way == "float32":
        heads = jattn.attention(q, k, v, mask=jattn.masks.causal())
    elif way == "one scale a token":
        heads = jattn.attention(q, *map(rounded_by_token, (k, v)), mask=jattn.masks.causal())
    elif way == "one prompt":
        heads, _ = jattn.decode(q, k, v, cache)
    else:
        tokens = [jnp.moveaxis(each, 2, 0)[:, :, :, None] for each in (q, k, v)]
        _, rows = jax.lax.scan(lambda cache, qkv: jattn.decode(*qkv, cache)[::-1], cache, tokens)
        heads = jnp.moveaxis(rows[:, :, :, 0], 0, 2)
    return layer(heads, method="project_output")


def pythia():
    folder = example.fetch(PYTHIA)
    saved = load_file(folder / "model.safetensors")
    tensors = {name.removeprefix("gpt_neox."): x.astype("f4") for name, x in saved.items()}
    layers = [convert.from_pretrained(folder, index) for index in range(6)]

    def norm(name, x):
        unit = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return unit * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    def linear(name, x):
        return x @ tensors[f"{name}.weight"].T + tensors[f"{name}.bias"]

    def logits(tokens, way):
        x = jnp.asarray(tensors["embed_in.weight"][tokens])
        for index, layer in enumerate(layers):
            block = f"layers.{index}"
            h = linear(f"{block}.mlp.dense_h_to_4h", norm(f"{block}.post_attention_layernorm", x))
            h = linear(f"{block}.mlp.dense_4h_to_h", jax.nn.gelu(h, approximate=False))
            x += h + attend(layer, norm(f"{block}.input_layernorm", x), way)
        return norm("final_layer_norm", x) @ tensors["embed_out.weight"].T

    return logits


def smollm2():
    model = example.load()

    def logits(tokens, way):
        x = model.embedding[tokens]
        for block in model.blocks:
            x += attend(block.attention, block.attention_norm(x), way)
            h = block.mlp_norm(x)
            x += (jax.nn.silu(h @ block.gate.T) * (h @ block.up.T)) @ block.down.T
        return model.norm(x) @ model.unembedding.T

    return logits


def compare(name, logits, length, ways):
    """For each way: its perplexity over float32's, and its KL divergence from float32."""
    tokenizer = Tokenizer.from_file(str(example.fetch(name) / "tokenizer.json"))
    tokens = np.array([tokenizer.encode(TEXT).ids[:length]])
    assert tokens.shape == (1, length)

    def perplexity(log_probs):
        return float(jnp.exp(-log_probs[np.arange(length - 1), tokens[0, 1:]].mean()))

    exact, figures = jax.nn.log_softmax(logits(tokens, "float32")[0]), {}
    print(f"\n{name}, {length} tokens: perplexity {perplexity(exact):.2f} in float32")
    assert perplexity(exact) < 60
    for way in ways:
        got = jax.nn.log_softmax(logits(tokens, way)[0])
        divergence = float((jnp.exp(exact) * (exact - got)).sum(-1).mean())
        figures[way] = perplexity(got) / perplexity(exact), divergence
        print(f"  {way}: perplexity {perplexity(got):.2f}, KL divergence {divergence:.4f}")
    return figures


@pytest.mark.parametrize("length", [512, 2048])
def test_pythia_keeps_its_perplexity(length):
    figures = compare(PYTHIA, pythia(), length, ["one prompt", "token by token"])
    assert all(0 < abs(ratio - 1) < 0.01 for ratio, _ in figures.values())


def test_smollm2_is_no_worse_than_with_one_scale_a_token():
    ways = ["one scale a token", "one prompt", "token by token"]
    figures = compare(example.MODEL, smollm2(), 512, ways)
    _, limit = figures.pop("one scale a token")
    assert all(abs(ratio - 1) < 0.01 and 0 < kl <= limit for ratio, kl in figures.values())
