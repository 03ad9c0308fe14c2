"""The layer for Flax's NNX API. It owns the parameters; `jattn._layer.steps` does the computing."""

import dataclasses
from typing import Any

from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jattn._core.checks import check_count
from jattn._layer import settings, steps
from jattn._layer.inputs import Inputs, ProjectedContext, as_sequence, for_decoding, layer_call
from jattn._layer.settings import Parameter, Params, Settings
from jattn._layer.trace import Trace
from jattn.cache import KVCache, count_new_tokens

__all__ = ["MultiHeadAttention"]

# The settings that are plain attributes. `sinks` and `gate` name their parameters.
_FIELDS = [
    field.name for field in dataclasses.fields(Settings) if field.name not in ("sinks", "gate")
]


class MultiHeadAttention(nnx.Module):
    """`jattn.MultiHeadAttention` for NNX: the same keywords, methods, parameters and results.

    `in_features` is d_model, and `in_kv_features` that of a context if it differs. Dropout
    follows `.train()` and `.eval()`, and draws from `rngs.dropout` or from a call's own `rngs`.

    >>> attend = MultiHeadAttention(4, in_features=512, rngs=nnx.Rngs(0))
    >>> attend(jnp.ones((4, 16, 512)), mask=jattn.masks.causal()).shape
    (4, 16, 512)
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        *,
        in_kv_features: int | None = None,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        given = Settings(num_heads, **options)
        settings.check(given)
        for name in _FIELDS:
            value = getattr(given, name)
            setattr(self, name, tuple(value) if isinstance(value, list) else value)
        self.in_features = in_features
        self.in_kv_features = in_features if in_kv_features is None else in_kv_features
        check_count("in_features", self.in_features)
        check_count("in_kv_features", self.in_kv_features)
        self.rngs = rngs.dropout.fork() if given.dropout_rate else nnx.data(None)
        _declare(self, settings.parameters(given, in_features, self.in_kv_features), given, rngs)

    def __call__(self, x: ArrayLike, context: Any = None, **options: Any) -> Array:
        """Attend from x to `context`, by default x itself.

        Takes `mask`, `bias`, `score_mod`, `positions`, `q_offset`, `deterministic` and
        `sow_weights` as the linen layer does, and `rngs`.
        """
        inputs = self._inputs(x, context, **options)
        y, weights = steps.apply(self._settings, self._params(*inputs.features), inputs)
        self._sow(weights)
        return y

    def decode(
        self, x: ArrayLike, cache: KVCache, lengths: ArrayLike | None = None, **options: Any
    ) -> tuple[Array, KVCache]:
        """Causal attention for the next tokens. See `jattn.MultiHeadAttention.decode`."""
        inputs = self._inputs(x, None, **for_decoding(self._settings, options))
        counts = count_new_tokens(cache, inputs.x.shape, lengths)
        params = self._params(*inputs.features)
        y, cache, weights = steps.decode(self._settings, params, inputs, cache, counts)
        self._sow(weights)
        return y, cache

    def trace(self, x: ArrayLike, context: Any = None, **options: Any) -> Trace:
        """Like a plain call, but through the step functions, and returning every step."""
        inputs = self._inputs(x, context, **options)
        return steps.trace_layer(self._settings, self._params(*inputs.features), inputs)

    def project_context(self, context: ArrayLike) -> ProjectedContext:
        """Work out a context's keys and values once, to pass as `context` to many calls."""
        context = as_sequence("context", context)
        params = self._params(self.in_features, context.shape[-1])
        return steps.project_context(self._settings, params, context)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Called by `nnx.view`.

        Args:
            deterministic: whether to leave out dropout.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    @property
    def _settings(self) -> Settings:
        fields = {name: getattr(self, name) for name in _FIELDS}
        return Settings(**fields, sinks=hasattr(self, "sinks"), gate=hasattr(self, "gate"))

    def _inputs(
        self, x: ArrayLike, context: Any, *, rngs: nnx.Rngs | None = None, **options: Any
    ) -> Inputs:
        if not isinstance(rngs, nnx.Rngs | None):
            raise TypeError(f"rngs must be an nnx.Rngs, got {type(rngs).__name__}.")
        stream = self.rngs if rngs is None else lambda: rngs.dropout()
        return layer_call(self._settings, stream, x, context, **options)

    def _params(self, *features: int) -> Params:
        built_for = self.in_features, self.in_kv_features
        if features != built_for:
            raise ValueError(
                f"x and its context have {features} features, but the layer was built for "
                f"(in_features, in_kv_features) = {built_for}."
            )
        params = nnx.to_pure_dict(nnx.state(self, nnx.Param))
        settings.check_parameters(params, settings.parameters(self._settings, *built_for))
        return params

    def _sow(self, weights: Array | None) -> None:
        if weights is not None:
            self.sow(nnx.Intermediate, "attention_weights", weights)


class _Group(nnx.Module):
    """One level of the parameter tree, such as "query"."""


def _declare(module: nnx.Module, wanted: Params, options: Settings, rngs: nnx.Rngs) -> None:
    for name, item in wanted.items():
        child: Any
        if isinstance(item, Parameter):
            value = item.init(rngs.params(), item.shape, options.param_dtype)
            # Logical names are not a mesh's axes, so there is nothing to shard by yet.
            names: Any = {"out_sharding": item.axes, "eager_sharding": False}
            child = nnx.Param(value, **names) if options.logical_axes else nnx.Param(value)
        else:
            child = _Group()
            _declare(child, item, options, rngs)
        setattr(module, name, child)
