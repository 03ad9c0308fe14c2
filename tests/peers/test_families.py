"""Every family, as a tiny random model, against transformers. `pytest -s` shows the errors."""

import copy
import json

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

from jattn import convert
from jattn.convert._config import Config
from jattn.convert._pretrained import FAMILIES, WRAPPERS
from jattn.convert._sizes import default_sizes
from jattn.convert._unknown_options import may_concern_attention
from tests.support import transformers_layers as comparison
from tests.support.tiny_models import OPTIONS, SIZES

WITH_HEAD = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    {"vit": "ViTForImageClassification", "dinov2": "Dinov2ForImageClassification"},
    {"clip": "CLIPModel", "siglip": "SiglipModel", "qwen2_vl_text": "Qwen2VLTextModel"},
    {"clip_text_model": "CLIPTextModelWithProjection", "clip_vision_model": "CLIPVisionModel"},
    {"siglip_text_model": "SiglipTextModel", "siglip_vision_model": "SiglipVisionModel"},
)


@pytest.fixture(autouse=True)
def one_thread():
    """On models this small, PyTorch's threads spend their time waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def build(folder, model_type, options):
    """Saves a model as it would be published, with a task head and a config typed by hand."""
    typed = json.dumps({"model_type": model_type} | SIZES[model_type] | options)
    folder.mkdir()
    (folder / "config.json").write_text(typed)
    config = transformers.AutoConfig.from_pretrained(folder, attn_implementation="eager")
    name = next(names[config.model_type] for names in WITH_HEAD if config.model_type in names)
    torch.manual_seed(0)
    model = getattr(transformers, name)(config)
    for name, parameter in model.named_parameters():  # by default, biases are 0 and scales 1
        is_scale = parameter.ndim == 1 and name.endswith("weight") and "gemma" not in model_type
        is_table = "relative_attention_bias" in name or "sinks" in name
        torch.nn.init.normal_(parameter, float(is_scale), 1 if is_table else 0.17)
        parameter.data = parameter.data.bfloat16().float()
    copy.deepcopy(model).bfloat16().save_pretrained(folder, max_shard_size="20KB")
    assert not (folder / "model.safetensors").exists()
    (folder / "config.json").write_text(typed)
    return model


def layers(folder, model):
    """(part, index, record) for each layer that has attention."""
    config = model.config
    parts = (WRAPPERS | FAMILIES)[config.model_type]
    for part in parts if config.model_type in WRAPPERS or "cross" in parts else [next(iter(parts))]:
        own = getattr(config, f"{part}_config", config)
        depth = own.num_hidden_layers
        if "cross" in parts and part != "encoder":
            depth = getattr(own, "decoder_layers", None) or own.num_decoder_layers
        with pytest.raises(ValueError, match=f"layers 0 to {depth - 1}"):
            convert.from_pretrained(folder, depth, part=part)
        for index, kind in enumerate(getattr(own, "layer_types", None) or [None] * depth):
            if kind == "linear_attention":
                with pytest.raises(ValueError, match=kind):
                    convert.from_pretrained(folder, index, part=part)
            else:
                yield part, index, convert.from_pretrained(folder, index, part=part)


def assert_other_files_give_the_same(tmp_path, model, records):
    """The config that transformers writes, with a head and without, under both sets of names."""
    model.save_pretrained(tmp_path / "original")
    model.base_model.save_pretrained(tmp_path / "bare", save_original_format=False)
    for part, index, record in records:
        for name in ("original", "bare"):
            comparison.assert_same(
                convert.from_pretrained(tmp_path / name, index, part=part), record
            )


def test_every_family_has_a_row():
    assert {case.partition(":")[0] for case in OPTIONS} == set(SIZES) == set(FAMILIES | WRAPPERS)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_default_sizes_are_those_of_transformers(model_type):
    def sizes(values, family, defaults):
        config = Config(values, keys=family.keys, defaults=defaults)
        width, heads = config.size("hidden_size"), config.size("num_attention_heads")
        return (
            (width, heads, config.size("num_hidden_layers")),
            (config.size("num_key_value_heads", heads), config.size("head_dim", width // heads)),
            "rope_theta" in family.options and config.size("max_position_embeddings"),
        )

    # With one head, a fixed default differs from one that follows the heads.
    for family in FAMILIES[model_type].values():
        heads = family.keys.get("num_attention_heads", "num_attention_heads").split("|")[0]
        for given in ({}, {heads: 1}):
            full = transformers.AutoConfig.for_model(model_type, **given).to_dict()
            ours = default_sizes(model_type) | family.options
            assert sizes(given, family, ours) == sizes(full, family, {})


def test_no_option_of_generation_is_taken_for_one_of_attention():
    assert not list(filter(may_concern_attention, vars(transformers.GenerationConfig())))


@pytest.mark.parametrize("case", OPTIONS)
def test_each_kind_of_layer(case, tmp_path):
    model = build(tmp_path / "typed", case.partition(":")[0], OPTIONS[case])
    records = list(layers(tmp_path / "typed", model))
    assert_other_files_give_the_same(tmp_path, model, records)
    rates = {value for key, value in OPTIONS[case].items() if "drop" in key}
    for part, index, record in records:
        assert rates <= {record.module.dropout_rate}
        seen = comparison.observe(model, part, index, rotary=record.module.rope is not None)
        errors = [comparison.full_pass_error(record, seen)]
        if record.mask is not None and record.mask.right == 0:
            errors.append(comparison.decoding_error(record, seen))
        print(f"\n{case} {part} {index}:", *(f"{error:.1e}" for error in errors), end="")
        assert all(error <= comparison.TOLERANCE for error in errors)


@pytest.mark.parametrize("model_type", SIZES)
def test_defaults_are_those_of_transformers(model_type, tmp_path):
    model = build(tmp_path / "typed", model_type, {})
    assert_other_files_give_the_same(tmp_path, model, list(layers(tmp_path / "typed", model)))
