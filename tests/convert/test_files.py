"""Reading a folder: types, shards, adapters and broken files."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors

from jattn import convert
from tests.support.checkpoints import LLAMA, WIDTH, llama_weights, normal, write, write_shards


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


def layer_shards():
    return {
        f"{index}.safetensors": {
            name.replace(".1.", f".{index}."): weight for name, weight in llama_weights().items()
        }
        for index in range(3)
    }


@pytest.mark.parametrize("sharded", [False, True])
def test_reading_all_layers_opens_each_file_once(tmp_path, monkeypatch, sharded):
    shards, opened, safe_open = layer_shards(), [], safetensors.safe_open
    if sharded:
        write_shards(tmp_path, LLAMA, shards)
    else:
        write(tmp_path, LLAMA, {name: w for each in shards.values() for name, w in each.items()})

    def count(path, **options):
        opened.append(path)
        return safe_open(path, **options)

    monkeypatch.setattr(safetensors, "safe_open", count)
    for index in range(3):
        convert.from_pretrained(tmp_path, index)
    assert sorted(opened) == sorted(tmp_path.glob("*.safetensors"))


def test_a_file_saved_again_is_read_again(tmp_path):
    before = convert.from_pretrained(write(tmp_path, LLAMA, llama_weights()), 1)
    doubled = {name: 2 * weight for name, weight in llama_weights().items()}
    after = convert.from_pretrained(write(tmp_path, LLAMA, doubled), 1)
    kernels = [each.variables["params"]["key"]["kernel"] for each in (before, after)]
    np.testing.assert_array_equal(2 * kernels[0], kernels[1])


@pytest.mark.parametrize("shard", ["1.safetensors", "2.safetensors"])
def test_a_weight_that_the_index_leaves_out_is_noticed(tmp_path, shard):
    shards, bias = layer_shards(), "model.layers.1.self_attn.o_proj.bias"
    shards[shard][bias] = normal(WIDTH)
    with pytest.raises(ValueError, match=r"not understand.*o_proj\.bias"):
        convert.from_pretrained(write_shards(tmp_path, LLAMA, shards, [bias]), 1)


def test_other_layers_shards_may_be_missing_or_incomplete(tmp_path):
    write_shards(tmp_path, LLAMA, layer_shards())
    (tmp_path / "0.safetensors").unlink()
    (tmp_path / "2.safetensors").write_text("version https://git-lfs")
    assert convert.from_pretrained(tmp_path, 1).module.d_k == 10
    with pytest.raises(ValueError, match=r"Cannot read.*2\.safetensors"):
        convert.from_pretrained(tmp_path, 2)


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
@pytest.mark.parametrize("with_model", [True, False])
def test_an_adapter_in_the_folder_is_refused(tmp_path, file, with_model):
    if with_model:
        write(tmp_path, LLAMA, llama_weights())
    (tmp_path / file).write_text("{}")
    with pytest.raises(ValueError, match=f"adapter such as LoRA .{file}"):
        convert.from_pretrained(tmp_path, 1)


def key_weight(converted):
    return converted.variables["params"]["key"]["kernel"].reshape(WIDTH, -1).T


KEY = "model.layers.1.self_attn.k_proj.weight"


def test_a_model_in_a_subfolder(tmp_path):
    (tmp_path / "text_encoder").mkdir()
    write(tmp_path / "text_encoder", LLAMA, llama_weights())
    for wrong in (None, "text"):
        with pytest.raises(FileNotFoundError, match=r"subfolder=.*text_encoder"):
            convert.from_pretrained(tmp_path, 1, subfolder=wrong)
    converted = convert.from_pretrained(tmp_path, 1, subfolder="text_encoder")
    np.testing.assert_array_equal(key_weight(converted), llama_weights()[KEY])


@pytest.mark.parametrize(
    ("usual", "name", "variant"),
    [
        ("model.safetensors", "model.fp16.safetensors", "fp16"),
        ("model.safetensors.index.json", "model.safetensors.index.fp16.json", "fp16"),
        ("model.safetensors", "weights/hf.safetensors", None),
        ("model.safetensors.index.json", "hf.safetensors.index.json", None),
    ],
)
def test_weights_under_another_name(tmp_path, usual, name, variant):
    config = LLAMA if variant else LLAMA | {"transformers_weights": name}
    write_shards(tmp_path, config, {"model.safetensors": llama_weights()})
    (tmp_path / "weights").mkdir()
    (tmp_path / usual).rename(tmp_path / name)
    if usual.endswith(".json"):
        (tmp_path / name).write_text((tmp_path / name).read_text().replace('"model.saf', '"1.saf'))
        (tmp_path / "model.safetensors").rename(tmp_path / "1.safetensors")
    else:
        (tmp_path / "model.safetensors.index.json").unlink()
    if variant:
        with pytest.raises(FileNotFoundError, match=f"{name}.*variant=") as failure:
            convert.from_pretrained(tmp_path, 1)
        assert "Pickled" not in str(failure.value)
    write(tmp_path, config, {name: 2 * weight for name, weight in llama_weights().items()})
    converted = convert.from_pretrained(tmp_path, 1, variant=variant)
    np.testing.assert_array_equal(key_weight(converted), llama_weights()[KEY])


@pytest.mark.parametrize(
    ("named", "options", "message"),
    [
        (None, {"subfolder": "../other"}, "subfolder must"),
        (None, {"variant": "a/b"}, "variant must"),
        (None, {"variant": 16}, "variant must"),
        ("../model.safetensors", {}, "transformers_weights=.*inside"),
        ("pytorch_model.bin", {}, "transformers_weights=.*safetensors"),
        ("model.safetensors", {"variant": "fp16"}, "Leave out variant"),
    ],
)
def test_a_bad_name_for_the_weights_is_refused(tmp_path, named, options, message):
    write(tmp_path, LLAMA | {"transformers_weights": named}, llama_weights())
    with pytest.raises(ValueError, match=message):
        convert.from_pretrained(tmp_path, 1, **options)
