"""Every family, as a tiny random model, against transformers. `pytest -s` shows the errors."""

import copy
import json
import pickle
import re

import numpy as np
import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

from jattn import convert, masks
from jattn.convert._config import Config
from jattn.convert._families import FAMILIES, WRAPPERS
from jattn.convert._families.sizes import default_sizes
from jattn.convert._unknown_options import may_concern_attention
from tests.support import transformers_layers as comparison
from tests.support.checkpoints import normal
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
    {"qwen2_5_vl_text": "Qwen2_5_VLTextModel", "qwen3_vl_text": "Qwen3VLTextModel"},
    {"qwen3_vl_moe_text": "Qwen3VLMoeTextModel"},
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
        names = " ".join(name for name, _ in model.named_parameters())
        for index in range(depth):
            is_other = re.search(rf"\.layers\.{index}\.(mamba|conv|mixer)\.", names)
            if is_other and not re.search(rf"\.layers\.{index}\.\w+\.q_proj", names):
                with pytest.raises(ValueError, match=f"Layer {index} has no attention"):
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
    assert {case.partition(":")[0] for case in OPTIONS} == set(SIZES)
    assert set(FAMILIES | WRAPPERS) - set(SIZES) == {"gemma3n"}  # its vision tower needs timm


@pytest.mark.parametrize("model_type", FAMILIES)
def test_default_sizes_are_those_of_transformers(model_type):
    def sizes(values, family, defaults):
        config = Config(values, keys=family.keys, defaults=defaults)
        names = ["hidden_size", "num_attention_heads", "num_hidden_layers"]
        names += ["max_position_embeddings"] * ("rope_theta" in family.options)
        width, heads, *others = (config.size(name, None) for name in names)
        if "kv_lora_rank" not in family.options and "multi_query" not in family.options:
            others += (
                config.size("num_key_value_heads", heads),
                config.size("head_dim", width // heads),
            )
        return width, heads, others

    # With other heads, a fixed default differs from one that follows the heads.
    for family in FAMILIES[model_type].values():
        heads = family.keys.get("num_attention_heads", "num_attention_heads").split("|")[0]
        for given in ({}, {heads: 1 if model_type != "lara_mini" else 8}):
            full = transformers.AutoConfig.for_model(model_type, **given).to_dict()
            ours = default_sizes(model_type) | family.options
            assert sizes(given, family, ours) == sizes(full, family, {})


def test_no_option_of_generation_is_taken_for_one_of_attention():
    assert not list(filter(may_concern_attention, vars(transformers.GenerationConfig())))


@pytest.mark.parametrize("case", OPTIONS)
def test_each_kind_of_layer(case, tmp_path):
    model = build(folder := tmp_path / "typed", case.partition(":")[0], OPTIONS[case])
    records, seen = list(layers(folder, model)), {}
    assert_other_files_give_the_same(tmp_path, model, records)
    rates = {value for key, value in OPTIONS[case].items() if "drop" in key}
    assert rates <= {getattr(record.module, "dropout_rate", None) for *_, record in records}
    for part, index, record in records:
        seen[index] = comparison.observe(model, part, index, comparison.has_rope(record))
        lender = record.selection_from if record.kv_from is None else record.kv_from
        owner = None if lender is None else (records[lender][2], seen[lender]["x"])
        errors = [comparison.full_pass_error(record, seen[index], owner)]
        if record.mask is not None and getattr(record.mask, "right", 0) == 0:
            length = OPTIONS[case].get("original_max_position_embeddings")
            if length:  # a cache needs one of LongRoPE's two sets of frequencies
                record = convert.from_pretrained(
                    folder, index, long_rope=length < comparison.LENGTH
                )
            errors.append(comparison.decoding_error(record, seen[index], owner))
        print(f"\n{case} {part} {index}:", *(f"{error:.1e}" for error in errors), end="")
        assert all(error <= comparison.TOLERANCE for error in errors)


@pytest.mark.parametrize(
    ("case", "keyword"), [("gemma3", "token_type_ids"), ("gemma4", "mm_token_type_ids")]
)
def test_the_tokens_of_images(case, keyword, tmp_path):
    model = build(tmp_path / "typed", case, OPTIONS[case])
    flags = np.arange(30) % np.array([[15], [6]]) > 2
    flags[:, -1] = False
    inputs = {"input_ids": torch.randint(3, 40, flags.shape), keyword: torch.tensor(flags).long()}
    caches = {}
    for index in range(model.config.text_config.num_hidden_layers):
        record = convert.from_pretrained(tmp_path / "typed", index)
        seen = comparison.observe(model, "text", index, True, **inputs)
        if record.kv_from is None:
            context, cache = None, record.init_cache(batch=2, capacity=40)
        else:
            context, cache = caches[record.kv_from]
        decoded, cache = record.decode(seen["x"], cache, image_tokens=flags)
        if record.kv_from is None:
            caches[index] = record.project_context(seen["x"]), cache
        for y in (record(seen["x"], context, image_tokens=flags), decoded):
            assert comparison.error(y, seen["y"]) <= comparison.TOLERANCE


@pytest.mark.parametrize("case", ["kimi_linear", "deepseek_v32", "gemma4_text", "llama4"])
def test_every_kind_of_layer_takes_the_same_arguments(case, tmp_path):
    build(tmp_path / "typed", case, OPTIONS[case])
    record = pickle.loads(pickle.dumps(convert.from_pretrained(tmp_path / "typed", 0)))
    x, ids = normal(2, 17, 48), np.repeat([1, 0], 17)
    expected = np.asarray(record(x, positions=np.arange(17), deterministic=True))
    cache = record.init_cache(batch=2, capacity=20, pages=10, page_size=4)
    packed, _ = record.decode(x[::-1].reshape(34, 48), cache, example_ids=ids)
    for y in (record.to_nnx()(x, **record.keywords(x)), packed.reshape(2, 17, 48)[::-1]):
        assert comparison.error(y, expected) <= comparison.TOLERANCE
    assert record.init_cache(batch=2, capacity=20, dtype=np.int8).lengths.shape == (2,)


@pytest.mark.parametrize(
    ("case", "index", "remedy"),
    [("gemma4_text", 3, "layer 2.*project_context"), ("glm_moe_dsa", 2, "layer 1.*selected=")],
)
def test_a_layer_that_depends_on_another_says_so(case, index, remedy, tmp_path):
    build(tmp_path / "typed", case, OPTIONS[case])
    with pytest.raises(ValueError, match=remedy):
        convert.from_pretrained(tmp_path / "typed", index)(normal(2, 17, 48))


def test_bloom_with_padding_between_real_tokens(tmp_path):
    model, valid = build(tmp_path / "typed", "bloom", {}), np.arange(30) % [[7], [4]] > 1
    inputs = {"input_ids": torch.randint(50, valid.shape), "attention_mask": torch.tensor(valid)}
    seen = comparison.observe(model, "decoder", 1, False, **inputs)
    y = convert.from_pretrained(tmp_path / "typed", 1)(seen["x"], mask=masks.padding(valid))
    assert comparison.error(y[valid], seen["y"][valid]) <= comparison.TOLERANCE


@pytest.mark.parametrize("model_type", SIZES)
def test_defaults_are_those_of_transformers(model_type, tmp_path):
    model = build(tmp_path / "typed", model_type, {})
    assert_other_files_give_the_same(tmp_path, model, list(layers(tmp_path / "typed", model)))
