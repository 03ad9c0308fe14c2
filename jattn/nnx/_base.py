"""What NNX's `MultiHeadAttention` and `LatentAttention` have in common."""

from typing import Any

from flax import nnx
from jax.typing import DTypeLike

from jattn._core.checks import Shape
from jattn._layer.heads import Intermediates
from jattn._layer.inputs import Inputs, checks_keywords
from jattn._layer.parameters import Params
from jattn._layer.steps import Steps
from jattn.cache import KVCache
from jattn.nnx._attributes import keep_settings
from jattn.nnx._submodules import declare


class SoftmaxAttention(nnx.Module):
    @checks_keywords
    def init_cache(
        self,
        *,
        batch: int | Shape,
        capacity: int,
        dtype: DTypeLike | None = None,
        window: int | None = None,
        keep: int = 0,
        pages: int | None = None,
        page_size: int = 64,
    ) -> KVCache:
        """`KVCache.create` with this layer's sizes. `dtype` is the layer's, or else float32."""
        sizes = {"batch": batch, "capacity": capacity, "window": window, "keep": keep}
        sizes |= {"pages": pages, "page_size": page_size}
        return self._layer().init_cache(dtype, **sizes)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Called by `nnx.view`.

        Args:
            deterministic: whether to leave out dropout.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _layer(self) -> Steps:
        raise NotImplementedError

    def _build(self, settings: Any, expected: Params, rngs: nnx.Rngs, keep_rngs: bool) -> None:
        keep_settings(self, settings, expected)
        self.rngs = rngs.dropout.fork() if settings.dropout_rate and keep_rngs else nnx.data(None)
        declare(self, expected, settings, rngs)

    def _inputs(
        self, parts: Steps, x: Any, context: Any, step: Any, rngs: Any = None, **options: Any
    ) -> Inputs:
        if not isinstance(rngs, nnx.Rngs | nnx.RngStream | None):
            raise TypeError(
                f"rngs must be an nnx.Rngs or one of its streams, got {type(rngs).__name__}."
            )
        stream = self.rngs if rngs is None else rngs
        draw = (lambda: stream.dropout()) if isinstance(stream, nnx.Rngs) else stream
        return Inputs.of(parts.settings, draw, x, context, step, **options)

    def _sow(self, sown: Intermediates) -> None:
        for name, value in sown.items():
            self.sow(nnx.Intermediate, name, value)
