"""The sizes that transformers assumes where a config leaves them out, as nested configs do."""

_NAMES = (
    "hidden_size",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",  # None is as many as there are query heads
    "max_position_embeddings",  # only RoPE's scalings read it
)
_BERT_BASE = (768, 12, 12)
_SIZES: dict[str, tuple[int | None, ...]] = {
    "bart": (1024, 16, 12),
    "bert": _BERT_BASE,
    "bloom": (64, 8, 2),
    "clip_text_model": (512, 8, 12),
    "clip_vision_model": _BERT_BASE,
    "dinov2": _BERT_BASE,
    "distilbert": (768, 12, 6),
    "gemma": (3072, 16, 28, 16, 8192),
    "gemma2": (2304, 8, 26, 4, 8192),
    "gemma3_text": (2304, 8, 26, 4, 131072),
    "gpt2": _BERT_BASE,
    "gpt_neox": (6144, 64, 44, None, 2048),
    "gpt_oss": (2880, 64, 36, 8, 131072),
    "granite": (4096, 32, 32, None, 2048),
    "llama": (4096, 32, 32, None, 2048),
    "ministral": (4096, 32, 32, 8, 131072),
    "mistral": (4096, 32, 32, 8, 131072),
    "mixtral": (4096, 32, 32, 8, 131072),
    "modernbert": (768, 12, 22, None, 8192),
    "mpnet": _BERT_BASE,
    "olmo2": (4096, 32, 32, None, 2048),
    "opt": _BERT_BASE,
    "phi3": (3072, 32, 32, None, 4096),
    "qwen2": (4096, 32, 32, 32, 32768),
    "qwen2_moe": (2048, 16, 24, 16, 32768),
    "qwen2_vl_text": (8192, 64, 80, 8, 32768),
    "qwen3": (4096, 32, 32, 32, 32768),
    "qwen3_moe": (2048, 32, 24, 4, 32768),
    "qwen3_next": (2048, 16, 48, 2, 32768),
    "roberta": _BERT_BASE,
    "siglip_text_model": _BERT_BASE,
    "siglip_vision_model": _BERT_BASE,
    "smollm3": (2048, 16, 36, 4, 32768),
    "t5": (512, 8, 6),
    "vit": _BERT_BASE,
    "wav2vec2": _BERT_BASE,
    "whisper": (384, 6, 4),
    "xlm-roberta": _BERT_BASE,
}


def default_sizes(model_type: str) -> dict[str, int | None]:
    return dict(zip(_NAMES, _SIZES.get(model_type, ()), strict=False))
