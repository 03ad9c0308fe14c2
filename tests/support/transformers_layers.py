"""Runs a model in transformers, and a converted layer on what the same layer was given there."""

import dataclasses
import re

import jax
import numpy as np
import torch

from jattn import KVCache, masks, positions
from jattn.rope import LongRopeScaling

TOLERANCE = 5e-6  # times the largest output
LENGTH = 150  # beyond T5's last bucket
_BATCH = 3

# The last part of the name of each family's projections, in transformers.
_QUERY = "q_proj|q|query|q_lin|c_attn|qkv_proj|query_key_value|Wqkv"
_KEY = "k_proj|k"
_OUT = "o_proj|out_proj|o|dense|out_lin|c_proj|Wo"


def padding(length):
    """Three examples: whole, padded on the right, and padded on the left."""
    valid = np.ones((_BATCH, length), bool)
    valid[1, 2 * length // 3 :] = valid[2, : length // 4] = False
    return valid


def _positions(axes):
    counted = np.asarray(positions.from_padding(padding(LENGTH)))
    return np.stack([counted, counted // 3, counted % 7], -1) if axes else counted


def _tower(model, part):
    """The module to run for a part, and the one inside it that holds the part's layers."""
    model = model.base_model
    towers = {"text": ["text_model", "language_model"], "vision": ["vision_model", "vision_tower"]}
    for name in towers.get(part, []):
        model = getattr(model, name, model)
    if model.config.model_type in ("t5", "bart", "whisper"):
        return model, model.encoder if part == "encoder" else model.decoder
    return model, model


def _inputs(model, rotary):
    config, rng = model.config, np.random.default_rng(0)

    def normal(*shape):
        return torch.tensor(rng.normal(size=(_BATCH, *shape)), dtype=torch.float32)

    if hasattr(config, "patch_size"):
        return {"pixel_values": normal(3, config.image_size, config.image_size)}
    if config.model_type == "wav2vec2":
        return {"input_values": normal(4000 if len(config.conv_dim) > 1 else 60)}
    ids = torch.tensor(rng.integers(3, config.vocab_size, size=(_BATCH, LENGTH)))
    valid = torch.tensor(padding(LENGTH)).long()
    if config.model_type in ("t5", "bart", "whisper"):
        short = torch.tensor(padding(40)).long()
        inputs = {"decoder_input_ids": ids[:, :40], "decoder_attention_mask": short}
        if config.model_type != "whisper":
            return inputs | {"input_ids": ids, "attention_mask": valid}
        frames = 2 * config.max_source_positions
        return inputs | {"input_features": normal(config.num_mel_bins, frames)}
    inputs = {"input_ids": ids, "attention_mask": valid}
    if rotary:
        axes = config.model_type == "qwen2_vl_text"
        where = torch.tensor(_positions(axes)).long()
        inputs["position_ids"] = where.permute(2, 0, 1) if axes else where
    return inputs


def _pad_keys(module, args, kwargs):
    """For images and sound, which come without a mask."""
    keys = kwargs.get("key_value_states", args[0] if args else kwargs.get("hidden_states"))
    bias = torch.tensor(np.where(padding(keys.shape[1]), 0, -1e30), dtype=torch.float32)
    return args[:1], kwargs | {"attention_mask": bias[:, None, None]}


def observe(model, part, layer, rotary):
    """The layer's input "x", its keys' input "context" if they have one, and its output "y"."""
    model, stack = _tower(model.eval(), part)
    inputs, seen, hooks = _inputs(model, rotary), {}, []
    in_layer = {
        name: module
        for name, module in stack.named_modules()
        if re.search(r"\d+|$", name)[0] == str(layer)
        and re.search("attn|[aA]ttention", name)
        and bool(re.search("encoder_attn|EncDec", name)) == (part == "cross")
    }

    def tap(names, hook):
        (name,) = (each for each in in_layer if re.fullmatch(names, each.rpartition(".")[2]))
        hooks.append(in_layer[name].register_forward_hook(hook))
        return name

    query = tap(_QUERY, lambda _, args, out: seen.update(x=args[0].numpy().copy()))
    tap(_OUT, lambda _, args, out: seen.update(y=out.numpy().copy()))
    if part == "cross":
        tap(_KEY, lambda _, args, out: seen.update(context=args[0].numpy().copy()))
    if "input_ids" not in inputs and part != "decoder":
        attention = in_layer[query.rpartition(".")[0]]
        hooks.append(attention.register_forward_pre_hook(_pad_keys, with_kwargs=True))
    with torch.no_grad():
        model(**inputs)
    for hook in hooks:
        hook.remove()
    return seen


def error(out, expected):
    return np.abs(np.asarray(out) - expected).max() / np.abs(expected).max()


def _where(converted):
    rope = converted.module.rope
    return _positions(rope.sections) if rope else None


def full_pass_error(converted, seen):
    x, context = seen["x"], seen.get("context")
    keys = masks.padding(padding((x if context is None else context).shape[1]))
    out = converted(x, context, mask=keys, positions=_where(converted))
    real = padding(x.shape[1])
    return error(np.asarray(out)[real], seen["y"][real])


def decoding_error(converted, seen):
    """Each example's real tokens in chunks, which end at other places in each."""
    rope = converted.module.rope
    if rope and isinstance(rope.scaling, LongRopeScaling):  # a cache needs one set of frequencies
        fixed = dataclasses.replace(rope.scaling, long=rope.scaling.original_length < LENGTH)
        module = converted.module.clone(rope=dataclasses.replace(rope, scaling=fixed))
        converted = converted.replace(module=module)
    valid = padding(seen["x"].shape[1])
    order = np.argsort(~valid, axis=1, kind="stable")
    x, y, where = (
        each if each is None else each[np.arange(_BATCH)[:, None], order]
        for each in (seen["x"], seen["y"], _where(converted))
    )
    _, kv_heads, d_k = converted.variables["params"]["key"]["kernel"].shape
    cache = KVCache.create(batch=_BATCH, capacity=x.shape[1], num_kv_heads=kv_heads, d_k=d_k)
    outputs, size = [], x.shape[1] // 5
    for start in range(0, x.shape[1], size):
        chunk, counts = slice(start, start + size), np.clip(valid.sum(1) - start, 0, size)
        at = None if where is None else where[:, chunk]
        out, cache = converted(x[:, chunk], cache, counts, positions=at, method="decode")
        outputs.append(out)
    real = np.sort(valid, axis=1)[:, ::-1]
    return error(np.concatenate(outputs, 1)[real], y[real])


def assert_same(one, other):
    assert jax.tree.structure(one) == jax.tree.structure(other)
    jax.tree.map(np.testing.assert_array_equal, one, other)
