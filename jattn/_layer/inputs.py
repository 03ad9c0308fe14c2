"""The arguments of one layer call, checked."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeVar

from flax import struct
from jax import Array

from jattn._core.checks import as_array, check_floating, check_keywords
from jattn._core.qwix import without_qwix
from jattn._dispatch.options import Options
from jattn._layer.heads import Sow
from jattn.cache import KVCache
from jattn.cache._step import StepArguments
from jattn.masks._kinds import Mask
from jattn.masks._normal_form import is_window

Function = TypeVar("Function", bound=Callable[..., Any])

_SOWING = ("sow_weights", "sow_statistics")
_COMMON = ("mask", "bias", "score_mod", "positions", "deterministic", *_SOWING, "out_sharding")
SELF_KEYWORDS = (*_COMMON, "q_offset")
CALL_KEYWORDS = (*SELF_KEYWORDS, "context")
DECODE_KEYWORDS = (*_COMMON, "lengths", "causal", "layer", "example_ids")


class ProjectedContext(struct.PyTreeNode):
    """A context's keys and values, from `project_context`. Pass it as `context` to reuse them."""

    k: Array
    v: Array
    features: int = struct.field(pytree_node=False)
    had_positions: bool = struct.field(pytree_node=False, default=False)


class Tokens(NamedTuple):
    """What the projections read."""

    x: Array
    context: Array | ProjectedContext | None
    positions: Array | None

    @classmethod
    def of(cls, settings: Any, x: Any, context: Any, positions: Any) -> "Tokens":
        x = as_sequence("x", x)
        if isinstance(context, ProjectedContext):
            _check_batch(x, context.k.shape[:-3])
        elif context is not None:
            context = as_sequence("context", context)
            _check_batch(x, context.shape[:-2])
        return cls(x, context, as_positions(settings, positions))

    @property
    def features(self) -> tuple[int, int]:
        """The number of features of x, and of the context."""
        if isinstance(self.context, ProjectedContext):
            return self.x.shape[-1], self.context.features
        return self.x.shape[-1], (self.x if self.context is None else self.context).shape[-1]

    @property
    def k_len(self) -> int:
        keys = self.context.k if isinstance(self.context, ProjectedContext) else self.context
        return (self.x if keys is None else keys).shape[-2]


class Inputs(NamedTuple):
    """All that one call was given."""

    tokens: Tokens
    options: Options
    sow: Sow
    out_sharding: Any
    step: Any = None  # of `decode`

    @classmethod
    @without_qwix  # users' functions are traced here
    def of(
        cls,
        settings: Any,
        dropout_rng: Callable[[], Array] | None,
        x: Any,
        context: Any,
        step: StepArguments | None = None,
        /,
        *,
        positions: Any = None,
        deterministic: bool | None = None,
        sow_weights: bool | None = None,
        sow_statistics: bool | None = None,
        out_sharding: Any = None,
        **options: Any,
    ) -> "Inputs":
        """Check a call's arguments, and join them with the settings that `attention` takes."""
        tokens = Tokens.of(settings, x, context, positions)
        deterministic = settings.deterministic if deterministic is None else deterministic
        if settings.dropout_rate and deterministic is None:
            raise ValueError(
                f"With dropout_rate={settings.dropout_rate}, say whether to drop: pass "
                "deterministic=False in training and deterministic=True otherwise."
            )
        if settings.dropout_rate and not deterministic:
            if dropout_rng is None:
                raise ValueError("Dropout needs random numbers: pass rngs=nnx.Rngs(dropout=seed).")
            options |= {"dropout_rate": settings.dropout_rate, "rng": dropout_rng()}
        options |= {name: getattr(settings, name) for name in ("scale", "precision", "backend")}
        weights = settings.sow_weights if sow_weights is None else sow_weights
        statistics = settings.sow_statistics if sow_statistics is None else sow_statistics
        sow = Sow(settings.max_weight_bytes if weights else None, bool(statistics))
        if step is None:
            checked = Options.of(tokens.x.shape[:-1], tokens.k_len, **options)
            return cls(tokens, checked, sow, out_sharding)
        stores = not getattr(settings, "shared_kv", False)
        checked, known = step.check(tokens.x.shape[:-1], stores, options)
        return cls(tokens, checked, sow, out_sharding, known)

    @property
    def padded(self) -> bool:
        """Might some token be padding? Not in self-attention with a window: each reads itself."""
        others = self.tokens.context, self.options.bias, self.options.q_offset
        is_ragged = self.step is not None and self.step.is_ragged
        return is_ragged or not is_window(self.options.mask) or any(x is not None for x in others)


def for_decoding(layer: Any, options: dict[str, Any], *more: str) -> dict[str, Any]:
    """The keywords of `decode`, with dropout off unless the layer or the call says otherwise."""
    if "q_offset" in options:
        raise TypeError("decode takes no q_offset: the cache places the tokens.")
    check_keywords(f"{type(layer).__name__}.decode", options, (*DECODE_KEYWORDS, *more))
    if options.get("deterministic") is None and layer.deterministic is None:
        return options | {"deterministic": True}
    return options


def for_statistics(layer: Any, options: dict[str, Any], *known: str) -> dict[str, Any]:
    """The keywords of `statistics`. They describe the weights before dropout, so none is drawn."""
    check_keywords(f"{type(layer).__name__}.statistics", options, (*known, "top", "map_size"))
    return options | {"deterministic": True}


def with_selected(wanted: bool, chosen: Array | None, *results: Any) -> Any:
    """A method's results, followed by the indexer's choice if `return_selected` is set."""
    if not wanted:
        return results if len(results) > 1 else results[0]
    if chosen is None:
        raise ValueError(
            "return_selected needs an indexer, and this layer has none. Set index_top."
        )
    return *results, chosen


def checks_keywords(fn: Function) -> Function:
    """Make the error for a mistyped keyword suggest the nearest right one."""
    known = tuple(inspect.signature(fn).parameters)

    @wraps(fn)
    def checked(self: Any, *args: Any, **keywords: Any) -> Any:
        name = f"{type(self).__name__}.{fn.__name__}".removesuffix(".__init__")
        check_keywords(name, keywords, known)
        return fn(self, *args, **keywords)

    return checked  # type: ignore[return-value]


def as_positions(settings: Any, positions: Any) -> Array | None:
    if positions is None:
        return None
    if all(getattr(settings, name, None) is None for name in ("rope", "index_rope", "query_scale")):
        raise ValueError(
            "positions are for RoPE, and this layer has none. Give it rope=jattn.Rope(...). "
            "To move the queries for masks and modifiers, pass q_offset."
        )
    return as_array("positions", positions)


def as_sequence(name: str, value: Any) -> Array:
    if isinstance(value, Mask | KVCache) or getattr(value, "dtype", None) == "bool":
        raise TypeError(
            f"{name} must be a floating array. Pass a mask as mask=, and a cache to decode."
        )
    x = as_array(name, value)
    check_floating(**{name: x})
    if x.ndim < 2:
        raise ValueError(f"{name} must have shape [..., seq, features], got {x.shape}.")
    return x


def _check_batch(x: Array, batch: tuple[int, ...]) -> None:
    pairs = zip(batch, x.shape, strict=False)
    if len(batch) != x.ndim - 2 or any(size not in (1, full) for size, full in pairs):
        raise ValueError(
            f"The context has batch axes {batch}, but x has {x.shape[:-2]}. Give it the same "
            "ones, or size 1 for an axis along which it is shared: context[None]."
        )
