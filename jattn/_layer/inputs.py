"""The arguments of one layer call, checked and gathered into a pytree."""

from collections.abc import Callable
from typing import Any

from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jattn._core.checks import as_array, check_floating
from jattn._dispatch.options import Options
from jattn._layer.settings import Settings
from jattn.cache import KVCache
from jattn.masks._kinds import Mask


class ProjectedContext(struct.PyTreeNode):
    """A context's keys and values, from `project_context`. Pass it as `context` to reuse them."""

    k: Array
    v: Array
    features: int = struct.field(pytree_node=False)


class Inputs(struct.PyTreeNode):
    x: Array
    context: Array | None
    projected: ProjectedContext | None
    positions: Array | None
    options: Options
    with_weights: bool = struct.field(pytree_node=False)

    @property
    def features(self) -> tuple[int, int]:
        """Those of x and of the context."""
        if self.projected is not None:
            return self.x.shape[-1], self.projected.features
        return self.x.shape[-1], (self.x if self.context is None else self.context).shape[-1]


def layer_call(
    settings: Settings,
    dropout_rng: Callable[[], Array] | None,
    x: ArrayLike,
    context: Any,
    /,
    *,
    mask: Any = None,
    bias: Any = None,
    score_mod: Any = None,
    positions: ArrayLike | None = None,
    q_offset: ArrayLike | None = None,
    deterministic: bool | None = None,
    sow_weights: bool | None = None,
) -> Inputs:
    """Check a call's arguments, and join them with the settings that `attention` takes."""
    x = as_sequence("x", x)
    projected = context if isinstance(context, ProjectedContext) else None
    if projected is not None:
        context = None
        _check_batch(x, projected.k.shape[:-3])
    elif context is not None:
        context = as_sequence("context", context)
        _check_batch(x, context.shape[:-2])
    if positions is not None:
        if settings.rope is None:
            raise ValueError(
                "positions only turn RoPE, and this layer has none. Give it rope=jattn.Rope(...). "
                "To move the queries for masks and modifiers, pass q_offset."
            )
        positions = as_array("positions", positions)

    options = {"mask": mask, "bias": bias, "score_mod": score_mod, "q_offset": q_offset}
    options |= {name: getattr(settings, name) for name in ("scale", "precision", "backend")}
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
    with_weights = settings.sow_weights if sow_weights is None else sow_weights
    return Inputs(
        x, context, projected, positions, Options.of(x.shape[:-1], **options), bool(with_weights)
    )


def for_decoding(settings: Settings, options: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `decode`, with dropout off unless the layer or the call says otherwise."""
    if refused := sorted(options.keys() & {"bias", "q_offset"}):
        raise TypeError(
            f"decode takes no {refused[0]}: the cache places the tokens. Use score_mod."
        )
    if options.get("deterministic") is None and settings.deterministic is None:
        return options | {"deterministic": True}
    return options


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
