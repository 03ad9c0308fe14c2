"""Converters, on checkpoints written here. tests/peers compares them with transformers itself."""

import json
import sys

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from jattn import convert, masks
from jattn.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling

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


def test_torch_joined_projections():
    state = random_weights(
        in_proj_weight=(72, 24), in_proj_bias=72, out_proj__weight=(24, 24), out_proj__bias=24
    )
    q, k, v = np.split(X @ state["in_proj_weight"].T + state["in_proj_bias"], 3, axis=-1)
    expected = linear(state, "out_proj", attend(q, k, v, CAUSAL))
    assert_computes(convert.from_torch(state, HEADS), expected, mask=masks.causal())


def test_torch_narrower_context_without_biases():
    shapes = {"q_proj_weight": (24, 24), "k_proj_weight": (24, 9), "v_proj_weight": (24, 9)}
    state, context = random_weights(**shapes, out_proj__weight=(24, 24)), normal(5, 9)
    q, k, v = (x @ state[name].T for x, name in zip((X, context, context), shapes, strict=True))
    expected = linear(state, "out_proj", attend(q, k, v))
    assert_computes(convert.from_torch(state, HEADS), expected, context)


@pytest.mark.parametrize(
    ("shapes", "heads", "message"),
    [
        ({"in_proj_weight": (72, 24), "bias_k": (1, 1, 24)}, 4, "add_bias_kv"),
        ({"in_proj_weight": (72, 24), "gate": 24}, 4, "unknown weights .'gate'"),
        ({}, 4, "missing weights .'in_proj_weight'"),
        ({"in_proj_weight": (48, 24)}, 4, r"in_proj_weight.*\(48, 24\)"),
        ({"in_proj_weight": (72, 24)}, 5, "num_heads.*24, got 5"),
        ({f"{n}_proj_weight": (24, d) for n, d in zip("qkv", (24, 9, 8), strict=True)}, 4, "vdim"),
    ],
)
def test_torch_refusals(shapes, heads, message):
    with pytest.raises(ValueError, match=message):
        convert.from_torch(random_weights(**shapes, out_proj__weight=(24, 24)), heads)


def test_gpt2(tmp_path):
    config = {"model_type": "gpt2", "n_embd": WIDTH, "n_head": HEADS, "n_layer": 3}
    config["scale_attn_by_inverse_layer_idx"] = True
    shapes = {"c_attn__weight": (24, 72), "c_attn__bias": 72, "c_proj__weight": (24, 24)}
    tensors = random_weights("h.2.attn.", **shapes, c_proj__bias=24, bias=(1, 1, 8, 8))
    w_qkv, b_qkv, w_out, b_out, _ = tensors.values()
    heads = attend(*np.split(X @ w_qkv + b_qkv, 3, axis=-1), CAUSAL, scale=6**-0.5 / 3)
    converted = convert.from_pretrained(write(tmp_path, config, tensors), 2)
    assert_computes(converted, heads @ w_out + b_out)
    assert converted.module.dropout_rate == 0.1


@pytest.mark.parametrize(
    ("options", "more", "keys_read"),
    [
        ({"model_type": "mistral", "sliding_window": 3}, {}, 3),
        (
            {"model_type": "qwen2", "sliding_window": 3, "max_window_layers": 0},
            {"q_proj__bias": 40, "k_proj__bias": 20, "v_proj__bias": 20},
            LENGTH,
        ),
        (
            {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 2}
            | {"max_window_layers": 1, "rms_norm_eps": 0.5},
            {"q_norm__weight": 10, "k_norm__weight": 10},
            2,
        ),
    ],
)
def test_llama_style(tmp_path, options, more, keys_read):
    tensors = llama_weights(**more)

    def normalize_and_rotate(x, name):
        if (scale := tensors.get(f"model.layers.1.self_attn.{name}_norm.weight")) is not None:
            x = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 0.5) * scale
        angles = np.outer(range(LENGTH), 100 ** -(np.arange(5) / 5))
        z = (x[..., :5] + 1j * x[..., 5:]) * np.exp(1j * angles)
        return np.concatenate([z.real, z.imag], -1)

    valid = np.arange(LENGTH) != 3
    allowed = np.triu(CAUSAL, 1 - keys_read) & valid
    qkv = (linear(tensors, f"{name}_proj", X) for name in "qkv")
    expected = linear(tensors, "o_proj", attend(*qkv, allowed, prepare=normalize_and_rotate))
    write(tmp_path, LLAMA | {"architectures": None} | options, tensors)
    assert_computes(convert.from_pretrained(tmp_path, 1), expected, mask=masks.padding(valid))


def test_bert(tmp_path):
    config = {"model_type": "bert", "hidden_size": WIDTH, "num_attention_heads": HEADS}
    names = ["self.query", "self.key", "self.value", "output.dense"]
    shapes = {f"{n}.weight": (24, 24) for n in names} | {f"{n}.bias": 24 for n in names}
    tensors = random_weights(
        "bert.encoder.layer.1.attention.", **shapes, output__LayerNorm__beta=24
    )
    expected = linear(tensors, "dense", attend(*(linear(tensors, name, X) for name in names[:3])))
    write(tmp_path, config | {"num_hidden_layers": 2}, tensors)
    assert_computes(convert.from_pretrained(tmp_path, 1), expected)


def test_t5_is_unscaled_and_uses_the_first_layers_table(tmp_path):
    config = {"model_type": "t5", "d_model": WIDTH, "num_heads": HEADS, "d_kv": 5, "num_layers": 2}
    shapes = {f"{name}.weight": (20, 24) for name in "qkv"}
    tensors = random_weights("encoder.block.1.layer.0.SelfAttention.", **shapes, o__weight=(24, 20))
    table = normal(32, HEADS)
    tensors["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"] = table
    ahead = np.arange(LENGTH) - np.arange(LENGTH)[:, None]
    bias = table.T[:, abs(ahead) + 16 * (ahead > 0)]
    heads = attend(*(linear(tensors, f".{name}", X) for name in "qkv"), scale=1, bias=bias)
    converted = convert.from_pretrained(write(tmp_path, config, tensors), 1)
    assert_computes(converted, linear(tensors, ".o", heads))


@pytest.mark.parametrize(
    ("options", "scaling"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 2}}, LinearScaling(2)),
        (
            {"rope_parameters": {"rope_type": "yarn", "factor": 4}, "max_position_embeddings": 64},
            YarnScaling(4, 64),
        ),
        (
            {
                "rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 64}
                | {"factor": 8.0, "low_freq_factor": 2.0, "high_freq_factor": 3.0}
            },
            Llama3Scaling(8, 64, 2, 3),
        ),
    ],
)
def test_rope_in_old_and_new_spellings(tmp_path, options, scaling):
    converted = convert.from_pretrained(write(tmp_path, LLAMA | options, llama_weights()), 1)
    assert converted.module.rope == Rope("half", 100, scaling=scaling)


@pytest.mark.parametrize(
    "stored", [np.float64, np.float16, jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2]
)
def test_every_float_type_is_read_exactly(tmp_path, stored):
    tensors = {name: (w.astype(float) / 3).astype(stored) for name, w in llama_weights().items()}
    with jax.enable_x64():
        converted = convert.from_pretrained(write(tmp_path, LLAMA, tensors), 1)
    kernel = np.asarray(converted.variables["params"]["value"]["kernel"])
    assert kernel.dtype == (np.float64 if stored is np.float64 else np.float32)
    expected = tensors["model.layers.1.self_attn.v_proj.weight"].astype(float)
    np.testing.assert_array_equal(kernel.reshape(WIDTH, 20).T, expected)


def test_param_dtype(tmp_path):
    write(tmp_path, LLAMA, llama_weights())
    converted = convert.from_pretrained(tmp_path, 1, param_dtype=jnp.bfloat16)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(converted.variables)} == {"bfloat16"}


def test_only_the_layers_shards_are_fetched(tmp_path, monkeypatch):
    tensors = llama_weights()
    shards = dict(zip(tensors, ["a.safetensors"] * 3 + ["b.safetensors"], strict=True))
    for shard in set(shards.values()):
        save_file({n: w for n, w in tensors.items() if shards[n] == shard}, tmp_path / shard)
    shards["model.layers.11.self_attn.q_proj.weight"] = "c.safetensors"
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (tmp_path / "config.json").write_text(json.dumps(LLAMA), encoding="utf-8-sig")
    asked = []

    def download(name, file, revision):
        assert (name, revision) == ("owner/model", "v2")
        asked.append(file)
        if not (tmp_path / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return tmp_path / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    params = convert.from_pretrained("owner/model", 1, revision="v2").variables["params"]
    assert asked[-3:] == ["model.safetensors.index.json", "a.safetensors", "b.safetensors"]
    expected = tensors["model.layers.1.self_attn.o_proj.weight"]
    np.testing.assert_array_equal(np.reshape(params["out"]["kernel"], (40, WIDTH)).T, expected)


@pytest.mark.parametrize(
    ("options", "more", "message"),
    [
        ({"model_type": "gemma2"}, {}, "gemma2"),
        ({"architectures": ["LlamaBiModel"]}, {}, "LlamaBiModel"),
        ({"attn_logit_softcapping": 50.0}, {}, "attn_logit_softcapping"),
        ({"quantization_config": {"bits": 4}}, {}, "quantization_config"),
        ({"sliding_window": 4}, {}, "sliding_window"),
        ({"rope_interleaved": True}, {}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor"),
        ({"pruned_heads": {"1": [0]}}, {}, "pruned_heads"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, {}, "dynamic"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "alpha": 3}}, {}, "alpha"),
        ({"hidden_size": "24"}, {}, "hidden_size='24'"),
        ({"hidden_size": None}, {}, "no 'hidden_size'"),
        ({"num_key_value_heads": 3}, {}, "num_key_value_heads=3"),
        ({"num_hidden_layers": 1}, {}, "layers 0 to 0, got layer=1"),
        ({"head_dim": 8}, {}, r"q_proj.weight.*\(40, 24\).*\(32, 24\)"),
        ({"attention_bias": True}, {}, "no weight.*q_proj.bias"),
        ({}, {"q_proj__bias": 40}, "not understand.*q_proj.bias"),
        ({}, {"sinks": 4}, "not understand.*sinks"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, options, more, message):
    with pytest.raises(ValueError, match=message):
        convert.from_pretrained(write(tmp_path, LLAMA | options, llama_weights(**more)), 1)


def test_the_caller_can_vouch_for_an_unknown_option(tmp_path):
    write(tmp_path, LLAMA | {"trained_on": "poems"}, llama_weights())
    assert convert.from_pretrained(tmp_path, 1, ignore=["trained_on"]).module.d_k == 10


def test_bad_files(tmp_path):
    def refused(error, message, source=tmp_path, layer=1):
        with pytest.raises(error, match=message):
            convert.from_pretrained(source, layer)

    refused(FileNotFoundError, "not a folder", tmp_path / "nowhere")
    refused(FileNotFoundError, "config.json")
    write(tmp_path, LLAMA, {name: w.astype(np.int8) for name, w in llama_weights().items()})
    refused(TypeError, "q_proj.weight.*I8")
    refused(ValueError, "layers.2.self_attn.*none", layer=2)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    refused(ValueError, "Cannot read.*model.safetensors")
    weights.rename(tmp_path / "pytorch_model.bin")
    refused(FileNotFoundError, "Pickled")
    (tmp_path / "config.json").write_text("{")
    refused(ValueError, "not valid JSON")


def test_a_missing_package_names_the_extra(tmp_path, monkeypatch):
    write(tmp_path, LLAMA, llama_weights())
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match=r"jattn\[convert\]"):
        convert.from_pretrained(tmp_path, 1)
