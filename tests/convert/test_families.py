"""Families, on checkpoints written here. tests/peers compares all with transformers itself."""

import re

import numpy as np
import pytest

from jattn import convert, masks
from jattn.convert._families import FAMILIES, WRAPPERS
from jattn.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling
from tests.support import pages
from tests.support.checkpoints import (
    CAUSAL,
    HEADS,
    LENGTH,
    LLAMA,
    WIDTH,
    X,
    assert_computes,
    attend,
    linear,
    llama_weights,
    normal,
    random_weights,
    write,
)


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


def test_the_manual_lists_every_family_with_its_parts():
    page = (pages.ROOT / "docs" / "checkpoints.md").read_text()
    table = page.partition("### Families")[2].partition("\n#")[0]
    listed = {}
    for names, parts in re.findall(r"^\| (`.*?) \| (.*?) \|", table, re.MULTILINE)[1:]:
        listed |= dict.fromkeys(re.findall("`(.*?)`", names), parts.replace(" or ", ", "))
    assert listed == {name: ", ".join(parts) for name, parts in (FAMILIES | WRAPPERS).items()}


def test_the_manuals_new_family_works(tmp_path, monkeypatch):
    page = (pages.ROOT / "docs" / "checkpoints.md").read_text()
    namespace = vars(convert._families.llama) | {"DECODER": {}}
    exec(re.search(r"```py\n(DECODER.*?)```", page, re.DOTALL)[1], namespace)
    ((name, family),) = namespace["DECODER"].items()
    monkeypatch.setitem(FAMILIES, name, {"decoder": family})
    config = LLAMA | {"model_type": name, "use_bias": False, "sliding_window": 3}
    converted = convert.from_pretrained(write(tmp_path, config, llama_weights()), 1)
    assert (converted.mask, converted.module.use_bias) == (masks.window(2), False)


def test_a_wrapper_has_two_parts_with_layers_of_the_same_name(tmp_path):
    text = {f"language_model.{name}": w for name, w in llama_weights().items()}
    names = ["q_proj", "k_proj", "v_proj", "out_proj"]
    shapes = {f"{n}.weight": (24, 24) for n in names} | {f"{n}.bias": 24 for n in names}
    vision = random_weights("vision_tower.vision_model.encoder.layers.1.self_attn.", **shapes)
    tower = {"hidden_size": WIDTH, "num_attention_heads": HEADS}
    config = {"model_type": "llava", "text_config": LLAMA, "vision_config": tower}
    write(tmp_path, config, text | vision)
    assert convert.from_pretrained(tmp_path, 1).module.d_k == 10
    expected = linear(vision, "out_proj", attend(*(linear(vision, n, X) for n in names[:3])))
    assert_computes(convert.from_pretrained(tmp_path, 1, part="vision"), expected)
    with pytest.raises(ValueError, match=r"part must be one of .'text', 'vision'., got 'cross'"):
        convert.from_pretrained(tmp_path, 1, part="cross")
    write(tmp_path, config | {"quantization_config": {"bits": 4}}, text)
    with pytest.raises(ValueError, match="quantization_config"):
        convert.from_pretrained(tmp_path, 1)
