"""The attention of encoders of text, images and speech, and of the decoders that some have."""

from jattn.convert._family import Family, always, separate

TEXT: dict[str, Family] = {}
VISION: dict[str, Family] = {}
PARTS: dict[str, dict[str, Family]] = {}  # a model's first part is its default

TEXT["bert"] = TEXT["roberta"] = TEXT["xlm-roberta"] = Family(
    "encoder.layer.{}.attention",
    separate("self.query self.key self.value output.dense"),
    biases="qkvo",
    # This norm follows the residual sum, so it belongs to the block.
    unused_weights=" ".join(f"output.LayerNorm.{x}" for x in ("weight", "bias", "gamma", "beta")),
    options={"attention_dropout": 0.1},
    keys={"attention_dropout": "attention_probs_dropout_prob"},
    causal=lambda config, layer: config.flag("is_decoder"),
)
TEXT["camembert"] = TEXT["electra"] = TEXT["ernie"] = TEXT["data2vec-text"] = TEXT["bert"]
TEXT["rembert"] = TEXT["bert"].replace(options={"attention_dropout": 0.0})
# These have the block's norm before attention.
for _name, _norm in {
    "megatron-bert": "ln",
    "roberta-prelayernorm": "LayerNorm",
    "xlm-roberta-xl": "self_attn_layer_norm",
}.items():
    TEXT[_name] = TEXT["bert"].replace(unused_weights=f"{_norm}.weight {_norm}.bias")
TEXT["mpnet"] = TEXT["bert"].replace(
    module="encoder.layer.{}.attention.attn",
    projections=separate("q k v o"),
    causal=always(False),
    options={"relative_attention_num_buckets": 32},
    bias_table="encoder.relative_attention_bias",
    buckets_used=32,
)
TEXT["distilbert"] = Family(
    "transformer.layer.{}.attention",
    separate("q_lin k_lin v_lin out_lin"),
    biases="qkvo",
    options={"attention_dropout": 0.1},
    keys={"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"},
)
TEXT["modernbert"] = Family(
    "layers.{}.attn",
    {"Wqkv": "qkv", "Wo": "o"},
    optional_biases="qkvo",
    options={"rope_theta": 1.6e5, "local_rope_theta": 1e4}
    | {"sliding_window": 128, "layer_types": None, "global_attn_every_n_layers": 3},
    keys={"rope_theta": "global_rope_theta", "local_rope_scaling": "rope_scaling"}
    | {"sliding_window": "local_attention"},
    unused_keys="deterministic_flash_attn position_embedding_type",
    has_window=lambda config, layer: layer % config.size("global_attn_every_n_layers"),
)

VISION["vit"] = VISION["dinov2"] = Family(
    "encoder.layer.{}.attention|layers.{}.attention",
    {"attention.query|q_proj": "q", "attention.key|k_proj": "k"}
    | {"attention.value|v_proj": "v", "output.dense|o_proj": "o"},
    biases="o",
    optional_biases="qkv",
    options={"attention_bias": True},
    keys={"attention_bias": "qkv_bias", "attention_dropout": "attention_probs_dropout_prob"},
)
_PLAIN = Family(
    "encoder.layers.{}.self_attn", separate("q_proj k_proj v_proj out_proj"), biases="qkvo"
)
TEXT["clip_text_model"] = _PLAIN.replace(causal=always(True))
TEXT["siglip_text_model"] = VISION["clip_vision_model"] = _PLAIN
VISION["siglip_vision_model"] = VISION["clip_vision_model"].replace(unused_keys="vision_use_head")
_WAV2VEC2 = _PLAIN.replace(module="encoder.layers.{}.attention", options={"attention_dropout": 0.1})
PARTS["wav2vec2"] = {"encoder": _WAV2VEC2.replace(unused_keys="adapter_attn_dim")}


def _bart(side: str, module: str) -> Family:
    return _PLAIN.replace(
        module=f"{side}.layers.{{}}.{module}",
        keys={"hidden_size": "d_model", "num_attention_heads": f"{side}_attention_heads"}
        | {"num_hidden_layers": f"{side}_layers"},
        unused_keys="encoder_attention_heads decoder_attention_heads",
    )


PARTS["bart"] = {
    "encoder": _bart("encoder", "self_attn"),
    "decoder": _bart("decoder", "self_attn").replace(causal=always(True)),
    "cross": _bart("decoder", "encoder_attn").replace(cross=True),
}
PARTS["mbart"] = PARTS["marian"] = PARTS["pegasus"] = PARTS["bart"]
PARTS["blenderbot-small"] = PARTS["bart"]
PARTS["blenderbot"] = {
    part: each if part == "encoder" else each.replace(options={"num_hidden_layers": 24})
    for part, each in PARTS["bart"].items()
}
PARTS["plbart"] = {
    part: each.replace(options={"attention_dropout": 0.1}) for part, each in PARTS["bart"].items()
}
PARTS["whisper"] = {part: each.replace(biases="qvo") for part, each in PARTS["bart"].items()}

_T5_ENCODER = Family(
    "encoder.block.{}.layer.0.SelfAttention",
    separate("q k v o"),
    options={"attention_dropout": 0.1, "head_dim": 64}
    | {"relative_attention_num_buckets": 32, "relative_attention_max_distance": 128},
    keys={"hidden_size": "d_model", "num_attention_heads": "num_heads", "head_dim": "d_kv"}
    | {"num_hidden_layers": "num_layers", "attention_dropout": "dropout_rate"},
    scale=always(1.0),
    bias_table="encoder.block.0.layer.0.SelfAttention.relative_attention_bias",
)
_T5_DECODER = _T5_ENCODER.replace(keys={"num_hidden_layers": "num_decoder_layers|num_layers"})
PARTS["t5"] = {
    "encoder": _T5_ENCODER,
    "decoder": _T5_DECODER.replace(
        module="decoder.block.{}.layer.0.SelfAttention",
        causal=always(True),
        bias_table="decoder.block.0.layer.0.SelfAttention.relative_attention_bias",
    ),
    "cross": _T5_DECODER.replace(
        module="decoder.block.{}.layer.1.EncDecAttention",
        unused_weights="relative_attention_bias.weight",  # the first T5 files have one, unused
        cross=True,
        bias_table=None,
    ),
}
