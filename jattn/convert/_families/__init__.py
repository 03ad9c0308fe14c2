"""Every `model_type` that `from_pretrained` knows, with its parts."""

from jattn.convert._families import deepseek, encoders, gemma, gpt, hybrids, llama, qwen

_DECODERS = gpt.DECODER | llama.DECODER | qwen.DECODER | gemma.DECODER
_DECODERS |= deepseek.DECODER | hybrids.DECODER

FAMILIES = {name: {"decoder": each, "text": each} for name, each in _DECODERS.items()}
FAMILIES |= {name: {"encoder": each, "text": each} for name, each in encoders.TEXT.items()}
FAMILIES |= {name: {"encoder": each, "vision": each} for name, each in encoders.VISION.items()}
FAMILIES |= encoders.PARTS

# Multimodal models: each part's `model_type`, unless its own section of the config names one.
WRAPPERS = {
    "clip": {"text": "clip_text_model", "vision": "clip_vision_model"},
    "gemma3": {"text": "gemma3_text", "vision": "siglip_vision_model"},
    "kimi_k25": {"text": "deepseek_v3"},
    "llava": {"text": "llama", "vision": "clip_vision_model"},
    "mistral3": {"text": "mistral"},
    "siglip": {"text": "siglip_text_model", "vision": "siglip_vision_model"},
}
_TEXT_ONLY = """gemma3n gemma4 gemma4_unified llama4 qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe
    qwen3_5 qwen3_5_moe"""
WRAPPERS |= {name: {"text": f"{name}_text"} for name in _TEXT_ONLY.split()}

ALIASES = {"kimi_k2": "deepseek_v3", "gpt-sw3": "gpt2"}
