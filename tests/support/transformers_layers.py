"""Runs a model in transformers, and a converted layer on what the same layer was given there."""

import re

import jax
import numpy as np
import torch

from jattn import masks, positions

TOLERANCE = 5e-6  # times the largest output
LENGTH = 150  # beyond T5's last bucket
_BATCH = 3

# The last part of the name of each family's projections, in transformers.
_QUERY = "q_proj|q|query|q_lin|c_attn|qkv_proj|query_key_value|Wqkv"
_QUERY += "|q_gate_proj|q_a_proj|in_proj_qkv|in_proj_qkvz"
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
    if model.config.is_encoder_decoder:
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
    if config.is_encoder_decoder:
        short = torch.tensor(padding(40)).long()
        inputs = {"decoder_input_ids": ids[:, :40], "decoder_attention_mask": short}
        if config.model_type != "whisper":
            return inputs | {"input_ids": ids, "attention_mask": valid}
        frames = 2 * config.max_source_positions
        return inputs | {"input_features": normal(config.num_mel_bins, frames)}
    inputs = {"input_ids": ids, "attention_mask": valid}
    if rotary:
        axes = re.search("_vl_|qwen3_5", config.model_type)
        where = torch.tensor(_positions(axes)).long()
        inputs["position_ids"] = where.permute(2, 0, 1) if axes else where
    return inputs


def _pad_keys(module, args, kwargs):
    """For images and sound, which come without a mask."""
    keys = kwargs.get("key_value_states", args[0] if args else kwargs.get("hidden_states"))
    bias = torch.tensor(np.where(padding(keys.shape[1]), 0, -1e30), dtype=torch.float32)
    return args[:1], kwargs | {"attention_mask": bias[:, None, None]}


def observe(model, part, layer, rotary, **inputs):
    """The layer's input "x", its keys' input "context" if they have one, and its output "y".

    Any `inputs` go to the whole model. By default, the part runs on inputs of its own.
    """
    tower, stack = _tower(model.eval(), part)
    model, inputs = (model, inputs) if inputs else (tower, _inputs(tower, rotary))
    seen, hooks = {}, []
    in_layer = {
        name: module
        for name, module in stack.named_modules()
        if re.search(r"\d+|$", name)[0] == str(layer)
        and re.search("attn|[aA]ttention|mixer", name)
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
        model(**inputs, **{"use_cache": False} if "input_ids" in inputs else {})
    for hook in hooks:
        hook.remove()
    return seen


def error(out, expected):
    return np.abs(np.asarray(out) - expected).max() / np.abs(expected).max()


def has_rope(converted):
    return getattr(converted.module, "rope", None) is not None


def _where(converted):
    if has_rope(converted):
        return _positions(converted.module.rope.sections)
    if getattr(converted.module, "query_scale", None):  # transformers' Llama 4 counts the padding
        return np.tile(np.arange(LENGTH), (_BATCH, 1))
    return None


def full_pass_error(converted, seen, owner=None):
    """`owner` is the layer that lends its keys or its choice of them, and that layer's input."""
    x, context = seen["x"], seen.get("context")
    keys = masks.padding(padding((x if context is None else context).shape[1]))
    options = {"mask": keys, "positions": _where(converted)}
    if converted.kv_from is not None:
        context = owner[0].project_context(owner[1], positions=options["positions"])
    if converted.selection_from is not None:
        _, options["selected"] = owner[0](owner[1], return_selected=True, **options)
    out = converted(x, **options) if context is None else converted(x, context, **options)
    real = padding(x.shape[1])
    return error(np.asarray(out)[real], seen["y"][real])


def decoding_error(converted, seen, owner=None):
    """Each example's real tokens as a prompt, a token and a chunk, of other lengths in each."""
    valid, where = padding(seen["x"].shape[1]), _where(converted)
    order, total = np.argsort(~valid, axis=1, kind="stable"), valid.sum(1)
    cache = converted.kv_from is None and converted.init_cache(batch=_BATCH, capacity=len(valid.T))
    owners = owner and owner[0].init_cache(batch=_BATCH, capacity=len(valid.T))
    start, prompt, outputs, expected = 0 * total, 2 * total // 3, [], []
    for counts in (prompt, 1 + 0 * total, total - prompt - 1):
        steps = np.arange(1 if counts.max() == 1 else prompt.max())  # two shapes to compile
        tokens = np.take_along_axis(order, np.minimum(start[:, None] + steps, len(valid.T) - 1), 1)
        tokens = np.arange(_BATCH)[:, None], tokens
        options = {"positions": None if where is None else where[tokens]}
        if converted.kv_from is not None:
            cache = owners = owner[0].decode(owner[1][tokens], owners, counts, **options)[1]
        if converted.selection_from is not None:
            _, owners, options["selected"] = owner[0].decode(
                owner[1][tokens], owners, counts, return_selected=True, **options
            )
        out, cache = converted.decode(seen["x"][tokens], cache, counts, **options)
        real, start = steps < counts[:, None], start + counts
        outputs.append(np.asarray(out)[real])
        expected.append(seen["y"][tokens][real])
    return error(np.concatenate(outputs), np.concatenate(expected))


def assert_same(one, other):
    assert jax.tree.structure(one) == jax.tree.structure(other)
    jax.tree.map(np.testing.assert_array_equal, one, other)
