"""The layer for Flax's linen API. It owns the parameters; `_layer/` does the computing."""

from functools import partial
from typing import Any

import flax.linen as nn
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jattn._layer import settings, steps
from jattn._layer.inputs import Inputs, ProjectedContext, as_sequence, for_decoding, layer_call
from jattn._layer.settings import Parameter, Params, Settings
from jattn._layer.trace import Trace
from jattn.cache import KVCache, count_new_tokens
from jattn.masks._kinds import Mask
from jattn.scores import ScoreMod


class MultiHeadAttention(Settings, nn.Module):
    """Multi-head attention with Flax's parameter tree.

    >>> attend, x = MultiHeadAttention(num_heads=4), jnp.ones((4, 16, 512))
    >>> variables = attend.init(jax.random.key(0), x)
    >>> attend.apply(variables, x, mask=jattn.masks.causal()).shape
    (4, 16, 512)

    Attributes:
        num_heads: the number of query heads.
        d_k: the width of a head's queries and keys; by default d_model / num_heads.
        d_v: the width of a head's values; by default d_k.
        num_kv_heads: the number of key/value heads, a divisor of num_heads and by default equal.
        out_features: the output's width; by default d_model.
        use_bias: True for all projections, or some of ("query", "key", "value", "out").
        scale: multiplies the scores; by default 1 / sqrt(d_k).
        rope: a `jattn.Rope` that turns queries and keys.
        qk_norm: normalize each head's queries and keys before RoPE: True for an RMS norm,
            "layer" for the layer norm of Flax's `normalize_qk`.
        dropout_rate: the share of weights dropped, drawn from the "dropout" random stream.
        sow_weights: put the weights in the "intermediates" collection as "attention_weights".
        dtype: the type to compute in; by default that of the inputs and parameters together.
        param_dtype: the type of new parameters.
        precision: that of all matrix products.
        backend: as in `jattn.attention`.
        kernel_init, out_kernel_init, bias_init: initializers; the second defaults to the first.
        sinks: learn one logit per head that joins the softmax's denominator.
        norm_epsilon: added to the mean square in `qk_norm`.
        deterministic: whether to leave out dropout, if a call does not say.
        logical_axes: name the parameters' axes "embed", "heads", "kv_heads" and "kv".
        max_weight_bytes: the largest weights that `trace` and `sow_weights` may build.
    """

    def __post_init__(self) -> None:
        settings.check(self)
        super().__post_init__()

    def __call__(
        self,
        x: ArrayLike,
        context: ArrayLike | ProjectedContext | None = None,
        *,
        mask: Mask | ArrayLike | None = None,
        bias: ArrayLike | None = None,
        score_mod: ScoreMod | None = None,
        positions: ArrayLike | None = None,
        q_offset: ArrayLike | None = None,
        deterministic: bool | None = None,
        sow_weights: bool | None = None,
    ) -> Array:
        """Attend from x, [..., seq, d_model], to `context`, by default x itself.

        `mask`, `bias`, `score_mod` and `q_offset` are those of `jattn.attention`. `positions`,
        [..., seq], are x's positions for RoPE alone; a context's count from 0. `deterministic`
        and `sow_weights` default to the layer's.
        """
        inputs = self._inputs(
            x,
            context,
            mask=mask,
            bias=bias,
            score_mod=score_mod,
            positions=positions,
            q_offset=q_offset,
            deterministic=deterministic,
            sow_weights=sow_weights,
        )
        y, weights = steps.apply(self, self._params(*inputs.features), inputs)
        self._sow(weights)
        return y

    def decode(
        self, x: ArrayLike, cache: KVCache, lengths: ArrayLike | None = None, **options: Any
    ) -> tuple[Array, KVCache]:
        """Causal attention for the next tokens: a prompt, a chunk or a single one.

        The first `lengths[b]` tokens of `x[b]` are real; the others are not stored and give zeros.
        The keywords are a plain call's, less `bias` and `q_offset`. A `mask` applies on top, with
        the cache's slots as its keys. Dropout is off unless `deterministic` is False, here or on
        the layer. Returns the output and the cache with the tokens added.
        """
        inputs = self._inputs(x, None, **for_decoding(self, options))
        counts = count_new_tokens(cache, inputs.x.shape, lengths)
        y, cache, weights = steps.decode(
            self, self._params(*inputs.features), inputs, cache, counts
        )
        self._sow(weights)
        return y, cache

    def trace(
        self, x: ArrayLike, context: ArrayLike | ProjectedContext | None = None, **options: Any
    ) -> Trace:
        """Like a plain call, but through the step functions, and returning every step."""
        inputs = self._inputs(x, context, **options)
        return steps.trace_layer(self, self._params(*inputs.features), inputs)

    def project_context(self, context: ArrayLike) -> ProjectedContext:
        """Work out a context's keys and values once, to pass as `context` to many calls."""
        context = as_sequence("context", context)
        if not self.has_variable("params", "query"):
            raise ValueError("project_context needs the parameters: initialize with a plain call.")
        features = nn.unbox(self.get_variable("params", "query"))["kernel"].shape[0]
        return steps.project_context(self, self._params(features, context.shape[-1]), context)

    def _inputs(self, x: Any, context: Any, **options: Any) -> Inputs:
        if not self.is_mutable_collection("intermediates"):
            options["sow_weights"] = False
        return layer_call(self, partial(self.make_rng, "dropout"), x, context, **options)

    @nn.compact
    def _params(self, features: int, context_features: int) -> Params:
        wanted = settings.parameters(self, features, context_features)
        if stored := self.variables.get("params"):
            settings.check_parameters(nn.unbox(stored), wanted)
        return _declare(self, wanted, self.param_dtype, self.logical_axes)

    def _sow(self, weights: Array | None) -> None:
        if weights is not None:
            self.sow("intermediates", "attention_weights", weights)


class _Group(nn.Module):
    """One level of the parameter tree, such as "query"."""

    @nn.compact
    def declare(self, wanted: Params, dtype: DTypeLike, logical_axes: bool) -> Params:
        return _declare(self, wanted, dtype, logical_axes)


def _declare(module: nn.Module, wanted: Params, dtype: DTypeLike, logical_axes: bool) -> Params:
    params: dict[str, Any] = {}
    for name, item in wanted.items():
        if isinstance(item, Parameter):
            init = nn.with_logical_partitioning(item.init, item.axes) if logical_axes else item.init
            params[name] = module.param(name, init, item.shape, dtype)
        else:
            params[name] = _Group(name=name).declare(item, dtype, logical_axes)
    return params
