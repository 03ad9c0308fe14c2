"""`LinearAttention`'s methods, written once for linen and NNX: project, mix, project back."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jattn._core.checks import Shape, check_count
from jattn._core.qwix import without_qwix
from jattn._dispatch.options import as_precision
from jattn._engine.sharding import shards
from jattn._layer.parameters import cache_dtype
from jattn._layer.parts import Parts
from jattn._layer.projection import split_heads_as
from jattn._linear import decoding
from jattn._linear.attention import check_backend
from jattn._linear.block import CONVOLVED, GATES, Block, Choices, Inputs
from jattn._linear.cache import LinearCache
from jattn._linear.decoding import Step
from jattn._linear.masking import Masking
from jattn._linear.operands import state_type
from jattn._linear.settings import LinearSettings
from jattn.cache._arguments import as_batch
from jattn.cache._state import split_as, with_auto_axes


@jax.tree_util.register_static  # for linen's `tabulate`
class LinearLayer(Parts):
    settings: LinearSettings

    def call(self, x: Array, mask: Any, out_sharding: Any) -> Array:
        masking = Masking.of(mask, x.shape[:-2], x.shape[-2])
        block, inputs, gate = self._project(x, masking)
        return self._out(_call(block, inputs, gate, masking), out_sharding)

    def decode(
        self, x: Array, cache: Any, lengths: Any, layer: Any, example_ids: Any, out_sharding: Any
    ) -> tuple[Array, LinearCache]:
        self._check_cache(cache, self._dtype(x))
        step = Step.of(cache, x.shape[:-1], lengths, layer, example_ids)
        block, inputs, gate = self._project(x, step)
        heads, cache = _decode(block, inputs, gate, cache, step)
        return self._out(heads, out_sharding), cache

    def init_cache(self, batch: int | Shape, dtype: DTypeLike | None, rewind: int) -> LinearCache:
        batch = as_batch(batch)
        check_count("rewind", rewind, minimum=0)
        dtype = cache_dtype(self.settings) if dtype is None else dtype
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"dtype must be a floating type, got {jnp.dtype(dtype)}.")

        def zeros(name: str, shape: Shape) -> Array:
            source, axis = ("value", len(batch)) if name == "state" else (name, len(batch) + 1)
            empty = jnp.zeros((*batch, *shape), state_type(jnp.dtype(dtype)))
            return split_heads_as(self.params.get(source, {}).get("kernel"), empty, axis)

        inputs = {name: zeros(name, shape) for name, shape in self._cache_sizes(rewind).items()}
        counts = (jnp.zeros(batch, each) for each in (jnp.int32, jnp.int32, bool))
        return LinearCache(inputs.pop("state"), inputs, *counts)

    def _cache_sizes(self, rewind: int) -> dict[str, Shape]:
        """For one example. Orbax cannot save an empty array, so there is none."""
        counts = dict.fromkeys(CONVOLVED, rewind + self.settings.conv_size - 1)
        counts |= dict.fromkeys(GATES, rewind)
        sizes = {name: (n, *self._heads_of(name)) for name, n in counts.items() if n}
        (heads, d_v), (_, d_k) = self._heads_of("value"), self._heads_of("key")
        return {"state": (heads, d_k, d_v), **sizes}

    def _check_cache(self, cache: Any, dtype: DTypeLike) -> None:
        if not isinstance(cache, LinearCache):
            raise TypeError(
                f"cache must come from this layer's init_cache, got {type(cache).__name__}."
            )
        if cache._sizes != (sizes := self._cache_sizes(cache._most_rewound)):
            raise ValueError(
                f"The cache holds {cache._sizes} for each example, but this layer needs {sizes}. "
                "Make it with this layer's init_cache."
            )
        if cache.state.dtype != (wanted := jnp.dtype(state_type(dtype, cache.state.dtype))):
            raise TypeError(
                f"The cache is of {cache.state.dtype}, and this call needs {wanted}. Make it with "
                f"init_cache(dtype=jnp.{wanted})."
            )

    def _project(self, x: Array, tokens: Masking | Step) -> tuple[Block, Inputs, Array]:
        settings, params = self.settings, self.params
        dtype = jnp.dtype(self._dtype(x))
        x = _without_padding(x, tokens, dtype)

        def project(name: str, x: Array) -> Array:
            if f"{name}_down" in self.expected:
                x = project(f"{name}_down", x)[..., 0, :]
            return self._apply(name, x)

        choices = Choices(
            *(float(settings.max_beta), settings.gate_activation, float(settings.norm_epsilon)),
            *(dtype, as_precision(settings.precision), check_backend(settings.backend)),
        )
        taps = {name: params[f"{name}_conv"] for name in CONVOLVED}
        block = Block(
            taps, params["A_log"], params["dt_bias"], params["out_norm"]["scale"], choices
        )
        return block, {name: project(name, x) for name in (*CONVOLVED, *GATES)}, project("gate", x)


@partial(jax.jit, static_argnums=2, inline=True)
def _without_padding(x: Array, tokens: Masking | Step, dtype: DTypeLike) -> Array:
    """Zeros in its place, as a NaN there would reach the projections' gradients."""
    with shards.on_mesh_of((x, tokens)):
        valid = tokens.real_tokens(x.shape[-2])
        x = x if valid is None else jnp.where(valid[..., None], x, 0)
        return x.astype(dtype)


@without_qwix
@partial(jax.jit, inline=True)
def _call(block: Block, inputs: Inputs, gate: Array, masking: Masking) -> Array:
    def mix(block: Block, inputs: Inputs, gate: Array, masking: Masking) -> Array:
        valid = masking.real_tokens(gate.shape[-3])
        heads = block.call(inputs, gate, valid, masking.starts(valid), holes=bool(masking.valid))
        return masking.nan_if_refused(heads)

    return with_auto_axes(mix, split_as(gate), block, inputs, gate, masking)


@without_qwix
@partial(jax.jit, inline=True)
def _decode(
    block: Block, inputs: Inputs, gate: Array, cache: LinearCache, step: Step
) -> tuple[Array, LinearCache]:
    return with_auto_axes(
        decoding.decode, split_as((gate, cache)), block, inputs, gate, cache, step
    )
