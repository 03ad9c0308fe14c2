"""`MultiHeadAttention`'s own steps, for linen and NNX alike."""

from typing import Any

import jax
from jax import Array
from jax.typing import DTypeLike

from jattn._core.checks import as_array, check_floating
from jattn._dispatch.options import Options
from jattn._engine.sharding.shards import replicate
from jattn._layer import decoding, heads
from jattn._layer.common_steps import Prepared, Source, Steps, cast
from jattn._layer.heads import QKV, Intermediates, Projected
from jattn._layer.inputs import Inputs, ProjectedContext, Tokens, as_positions, as_sequence
from jattn._layer.rope_checks import check_placed, resolve_longrope, rope_for
from jattn._layer.settings import Settings, norm_names
from jattn.cache import KVCache
from jattn.rope import Rope


@jax.tree_util.register_static  # linen's `tabulate` takes each leaf of a result for an array
class Layer(Steps):
    settings: Settings

    def decode(self, inputs: Inputs, cache: KVCache) -> tuple[Array, KVCache, Intermediates]:
        _, qkv, gate = self._project(inputs.tokens, inputs.padded, cache=cache)
        options, step = self._with_sinks(inputs), inputs.step
        gated, after, sown = decoding.decode_heads(qkv, gate, options, cache, step, sow=inputs.sow)
        return self._finish_step(gated, inputs, cache, after), after, sown

    def project_context(self, context: Array, positions: Any) -> ProjectedContext:
        self._check_owns_keys("project_context")
        positions = as_positions(self.settings, positions)
        source = heads.zero_nonfinite_tokens(cast(context, self._dtype(context)))
        rope = resolve_longrope(self.settings.rope)
        k, v = heads.to_heads(self._keys_and_values(source, rope, positions))
        return ProjectedContext(k, v, context.shape[-1], positions is not None)

    def project_heads(self, tokens: Tokens) -> tuple[Array, Array, Array]:
        if tokens.positions is not None:  # the keys may be meant for a cache
            resolve_longrope(self.settings.rope)
        return heads.to_heads(self._project(tokens, padded=True, with_gate=False)[1])

    def project_output(self, outputs: Any, x: Any, out_sharding: Any) -> Array:
        outputs, gate = as_array("heads", outputs), None
        check_floating(heads=outputs)
        count, d_v, _ = self.expected["out"]["kernel"].shape
        if outputs.shape[-3::2] != (count, d_v) or outputs.ndim < 3:
            raise ValueError(
                f"heads must have shape [..., {count}, seq, {d_v}], as attention gives them, "
                f"got {outputs.shape}."
            )
        dtype = self._dtype(outputs)
        if self.settings.gate:
            features = self.expected["gate"]["kernel"].shape[0]
            shape = (*outputs.shape[:-3], outputs.shape[-2], features)
            if x is None or (x := as_sequence("x", x)).shape != shape:
                got = None if x is None else x.shape
                raise ValueError(
                    f"The gate needs the layer's input x, of shape {shape}, got {got}."
                )
            gate = self._run_projection("gate", heads.zero_nonfinite_tokens(cast(x, dtype)))
        return self._out(heads.apply_gate(cast(outputs, dtype), gate), out_sharding)

    def init_cache(self, dtype: DTypeLike | None, **sizes: Any) -> KVCache:
        self._check_owns_keys("init_cache")
        cache = super().init_cache(dtype, **sizes)
        return decoding.split_cache_as(self.params.get("key", {}).get("kernel"), cache)

    @property
    def _head_sizes(self) -> tuple[int, int, int]:
        kv_heads = self.settings.num_kv_heads or self.settings.num_heads
        query, out = (self.expected[name]["kernel"].shape for name in ("query", "out"))
        return kv_heads, query[2], out[1]

    def _check_owns_keys(self, method: str) -> None:
        if self.settings.shared_kv:
            raise ValueError(
                f"A layer with shared_kv=True has no keys of its own. Call {method} on the layer "
                "whose keys it reads."
            )

    def _check_head_sizes(self, what: str, sizes: tuple[int, int, int]) -> None:
        if sizes != self._head_sizes:
            raise ValueError(
                f"{what} (num_kv_heads, d_k, d_v) = {sizes}, but this layer has "
                f"{self._head_sizes}. Make it with the sizes of the layer that reads it."
            )

    def _prepare(self, inputs: Inputs, with_gate: bool = True) -> Prepared:
        tokens, options = inputs.tokens, self._with_sinks(inputs)
        x, qkv, gate = self._project(tokens, inputs.padded, options.q_offset, with_gate=with_gate)
        is_same_text = self.settings.shared_kv and tokens.k_len == x.shape[-2]
        return Prepared(x, qkv, gate, options, tokens.context is None or is_same_text)

    def _project(
        self,
        tokens: Tokens,
        padded: bool,
        q_offset: Array | None = None,
        cache: KVCache | None = None,
        with_gate: bool = True,
    ) -> tuple[Array, QKV, Projected | None]:
        """x in the type to compute in, its queries, the keys and values, and the gate's logits."""
        x, context, positions = tokens
        check_placed(self.settings, tokens, q_offset)
        dtype = self._dtype(x, *([context] if isinstance(context, Array) else []))

        def source(x: Array) -> Source:
            return heads.zero_nonfinite_tokens(x) if padded else (x, None)

        x, rope = cast(x, dtype), rope_for(self.settings.rope, tokens, q_offset, cache)
        from_x = source(x)
        raw, (query_norm, _) = self._run_projection("query", from_x), norm_names(self.settings)
        q = self._with_norm(raw, self.settings.qk_norm, query_norm).replace(
            rope=rope, positions=positions, start=q_offset, query_scale=self.settings.query_scale
        )
        kv: QKV
        if isinstance(context, ProjectedContext):
            kv = context.k, context.v
            sizes = context.k.shape[-3], context.k.shape[-1], context.v.shape[-1]
            self._check_head_sizes("The context was projected to", sizes)
        elif self.settings.shared_kv and cache is not None:
            kv = ()
            self._check_head_sizes("The cache has", decoding.head_sizes(cache))
        elif self.settings.shared_kv:
            raise ValueError(
                "A layer with shared_kv=True reads another layer's keys and values. "
                "Pass owner.project_context(owner_x) as its context, after x."
            )
        elif context is None:
            kv = self._keys_and_values(from_x, rope, positions)
        else:
            kv = self._keys_and_values(source(cast(context, dtype)), rope, None)
        has_gate = with_gate and self.settings.gate
        return x, (q, *kv), self._run_projection("gate", from_x) if has_gate else None

    def _keys_and_values(self, source: Source, rope: Rope | None, positions: Array | None) -> QKV:
        settings, raw = self.settings, self._run_projection("key", source)
        v = raw if settings.values_from_keys else self._run_projection("value", source)
        _, key_norm = norm_names(settings)
        k = self._with_norm(raw, settings.qk_norm, key_norm).replace(rope=rope, positions=positions)
        return k, self._with_norm(v, settings.value_norm, "value_norm")

    def _with_sinks(self, inputs: Inputs) -> Options:
        if not self.settings.sinks:
            return inputs.options
        return inputs.options.replace(sinks=replicate(self.params["sinks"]))
