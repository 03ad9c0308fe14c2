"""A view of config.json that remembers what was read, so that the rest can be refused."""

from collections.abc import Collection, Mapping
from typing import Any

_REQUIRED: Any = object()

# Options that leave an attention layer as it is, by what they belong to.
_ELSEWHERE = {
    "provenance": "name_or_path is_llama_config transformers.js_config unsloth_fixed",
    "how PyTorch runs it": """dtype torch_dtype use_cache output_past return_dict torchscript
        output_attentions output_hidden_states output_scores gradient_checkpointing use_bfloat16
        tf_legacy_loss pretraining_tp reorder_and_upcast_attn chunk_size_feed_forward
        initializer_range initializer_factor""",
    "embeddings": """vocab_size type_vocab_size max_position_embeddings n_positions n_ctx n_special
        embd_pdrop tie_word_embeddings tokenizer_class predict_special_tokens""",
    "the rest of the block": """intermediate_size n_inner d_ff hidden_act activation_function
        feed_forward_proj dense_act_fn is_gated_act mlp_bias resid_pdrop hidden_dropout_prob
        rms_norm_eps layer_norm_eps layer_norm_epsilon add_cross_attention
        cross_attention_hidden_size""",
    "decoders": "is_encoder_decoder num_decoder_layers scale_decoder_outputs tie_encoder_decoder",
    "task heads": """id2label label2id num_labels problem_type finetuning_task classifier_dropout
        task_specific_params directionality summary_type summary_use_proj summary_activation
        summary_proj_to_labels summary_first_dropout pooler_fc_size pooler_num_attention_heads
        pooler_num_fc_layers pooler_size_per_head pooler_type""",
    "generation": """prefix max_length min_length do_sample early_stopping num_beams temperature
        top_k top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size
        encoder_no_repeat_ngram_size num_beam_groups diversity_penalty num_return_sequences
        return_dict_in_generate remove_invalid_values""",
}
_UNRELATED = frozenset(" ".join(_ELSEWHERE.values()).split())


class Config:
    def __init__(self, options: Mapping[str, Any], where: str = "config.json") -> None:
        self._options, self._where = options, where
        self._unread = set(options)

    def get(self, name: str, kind: type, default: Any = _REQUIRED, *, absent: Any = None) -> Any:
        """The option's value. Null gives `default`, as does no entry unless `absent` is set."""
        self._unread.discard(name)
        value = self._options.get(name, absent)
        if value is None:
            if default is _REQUIRED:
                raise ValueError(f"{self._where} has no {name!r}, which this layer needs. Add it.")
            return default
        if type(value) is not kind and (type(value), kind) != (int, float):
            raise self.refusal(name, f"a value of type {kind.__name__}")
        return value

    def size(self, name: str, default: Any = _REQUIRED, *, absent: int | None = None) -> Any:
        value = self.get(name, int, default, absent=absent)
        if value is not None and value < 1:
            raise self.refusal(name, "a positive integer")
        return value

    def require(self, name: str, value: Any) -> None:
        """Accepts an option only where it is unset or has this value."""
        if self.get(name, type(value), value) != value:
            raise self.refusal(name, repr(value))

    def refusal(self, name: str, supported: str) -> ValueError:
        return ValueError(
            f"{self._where} has {name}={self._options.get(name)!r}, but from_pretrained supports "
            f"only {supported}. Build a jattn.MultiHeadAttention yourself for such a model."
        )

    def refuse_unread(self, ignore: Collection[str]) -> None:
        unknown = sorted(
            name
            for name in self._unread - _UNRELATED - set(ignore)
            if self._options[name] is not None
            and not name.startswith("_")
            and not name.endswith(("_token_id", "_token_ids", "_version"))
        )
        if unknown:
            raise ValueError(
                f"{self._where} has options that from_pretrained does not understand: {unknown}. "
                f"If you know that they leave attention as it is, pass ignore={unknown}."
            )
