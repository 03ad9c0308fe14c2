"""The methods that the softmax layers share, in linen and NNX: project, attend, project back."""

from typing import Any, NamedTuple

import jax
from jax import Array
from jax.typing import DTypeLike

from jattn._core.checks import check_count
from jattn._core.statistics import Statistics
from jattn._dispatch.options import Options
from jattn._layer import decoding, heads
from jattn._layer.heads import QKV, Intermediates, Projected
from jattn._layer.inputs import Inputs
from jattn._layer.parameters import cache_dtype
from jattn._layer.parts import Parts
from jattn._layer.trace import Trace
from jattn.cache import KVCache

Source = tuple[Array, Array | None]
"""A projection's input and, if it may hold padding, which of its tokens were finite."""


class Prepared(NamedTuple):
    """A plain call, up to its attention."""

    x: Array  # in the type to compute in
    qkv: QKV
    gate: Projected | None
    options: Options
    is_self: bool  # are the queries and the keys the same tokens?
    chosen: Array | None = None  # the keys that an indexer chose


class Steps(Parts):
    """A subclass says how it projects."""

    def call(self, inputs: Inputs) -> tuple[Array, Intermediates, Array | None]:
        """The output, what to sow, and the keys that an indexer chose."""
        _, qkv, gate, options, is_self, chosen = self._prepare(inputs)
        gated, sown = heads.attend_heads(qkv, gate, options, sow=inputs.sow, is_self=is_self)
        return self._out(gated, inputs.out_sharding), sown, chosen

    def statistics(self, inputs: Inputs, top: int, map_size: int) -> Statistics:
        check_count("top", top)
        check_count("map_size", map_size)
        _, qkv, _, options, is_self, _ = self._prepare(inputs, with_gate=False)
        return heads.statistics(qkv, options, top=top, map_size=map_size, is_self=is_self)

    def trace(self, inputs: Inputs) -> Trace:
        x, qkv, gate, options, *_ = self._prepare(inputs)
        split, limit = heads.to_heads(qkv), self.settings.max_weight_bytes
        *scores, outputs = heads.trace_heads(*split, options, weight_bytes=limit)
        gated = heads.apply_gate(outputs, gate)
        by_token = [e.values if isinstance(e, Projected) else e.swapaxes(-2, -3) for e in qkv]
        *joined, joined_heads = (jax.lax.collapse(each, x.ndim - 1) for each in (*by_token, gated))
        output = self._out(gated, inputs.out_sharding)
        return Trace(*(x, *joined, *split, *scores, outputs, joined_heads, output))

    def init_cache(self, dtype: DTypeLike | None, **sizes: Any) -> KVCache:
        kv_heads, d_k, d_v = self._head_sizes
        dtype = cache_dtype(self.settings) if dtype is None else dtype
        return KVCache.create(num_kv_heads=kv_heads, d_k=d_k, d_v=d_v, dtype=dtype, **sizes)

    def _prepare(self, inputs: Inputs, with_gate: bool = True) -> Prepared:
        raise NotImplementedError

    @property
    def _head_sizes(self) -> tuple[int, int, int]:
        """The cache's (num_kv_heads, d_k, d_v)."""
        raise NotImplementedError

    def _with_norm(self, raw: Projected, kind: bool | str, name: str) -> Projected:
        learned = self.params.get(name, {})  # a scale, and perhaps a bias
        return raw.replace(norm=kind, epsilon=self.settings.norm_epsilon, **learned)

    def _run_projection(self, name: str, source: Source) -> Projected:
        x, finite = source
        return Projected(self._apply(name, x), finite)

    def _finish_step(self, gated: Array, inputs: Inputs, before: KVCache, after: KVCache) -> Array:
        inputs.step.raise_if_failed(before, after, inputs.options)
        y = self._out(gated, inputs.out_sharding)
        return decoding.zero_padding(y, inputs.step, after) if inputs.step.is_ragged else y


def cast(x: Array, dtype: DTypeLike) -> Array:
    return x if x.dtype == dtype else x.astype(dtype)
