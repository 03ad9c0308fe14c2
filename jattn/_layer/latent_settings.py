"""What `LatentAttention` is built from: its settings, and the parameters that they call for."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jattn._core.checks import check_count
from jattn._dispatch.attention import MAX_WEIGHT_BYTES
from jattn._layer.parameters import Axes, Initializer, Parameter, lecun_normal, norm, projection
from jattn._layer.settings import check_common
from jattn.positions import LogScale
from jattn.rope import Rope

# Not "key" and "value": a step moves those two over to the queries and the output.
_BIASED = ("query_down", "latent", "out")
_INDEXER = ("index_top", "index_heads", "index_d_k")


@dataclasses.dataclass(unsafe_hash=True)
class LatentSettings:
    """The fields of both layers. `jattn.LatentAttention` describes them."""

    num_heads: int
    _: dataclasses.KW_ONLY
    latent_rank: int
    d_k: int
    d_rope: int
    d_v: int
    rope: Rope | None
    query_rank: int | None = None
    index_top: int | None = None
    index_heads: int | None = None
    index_d_k: int | None = None
    index_rope: Rope | None = None
    out_features: int | None = None
    use_bias: bool | tuple[str, ...] = False
    scale: float | None = None
    query_scale: LogScale | None = None
    norm_epsilon: float = 1e-6
    dropout_rate: float = 0.0
    deterministic: bool | None = None
    sow_weights: bool = False
    sow_statistics: bool = False
    max_weight_bytes: int = MAX_WEIGHT_BYTES
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: PrecisionLike = None
    backend: str | tuple[str, ...] = "auto"
    kernel_init: Initializer = lecun_normal
    out_kernel_init: Initializer | None = None
    bias_init: Initializer = jax.nn.initializers.zeros
    logical_axes: bool = False


def check(settings: LatentSettings) -> None:
    check_common(settings, ("query_rank", *_INDEXER), _BIASED)
    for name in ("latent_rank", "d_k", "d_v"):
        check_count(name, getattr(settings, name))
    check_count("d_rope", settings.d_rope, minimum=0)
    if settings.rope is not None and (settings.d_rope % 2 or not settings.d_rope):
        raise ValueError(
            f"RoPE rotates pairs of features, got d_rope={settings.d_rope}. "
            "Give a positive even number, or pass rope=None."
        )
    if not isinstance(settings.index_rope, Rope | None):
        raise TypeError(f"index_rope must be None or a jattn.Rope, got {settings.index_rope!r}.")
    missing = [name for name in _INDEXER if getattr(settings, name) is None]
    if missing and (len(missing) < len(_INDEXER) or settings.index_rope):
        raise ValueError(f"An indexer needs {' and '.join(missing)} too.")
    names = () if isinstance(settings.use_bias, bool) else settings.use_bias
    if "query_down" in names and settings.query_rank is None:
        raise ValueError("use_bias names 'query_down', and there is none. Set query_rank.")


def parameters(settings: LatentSettings, features: int) -> dict[str, Any]:
    """The layer's parameter tree, with a `Parameter` at each leaf."""
    tree: dict[str, Any] = {}

    def add(name: str, inputs: Axes, outputs: Axes) -> None:
        group = projection(settings, name, inputs, outputs)
        tree[name] = group if name in _BIASED else {"kernel": group["kernel"]}

    x = query_source = {"embed": features}
    latent, heads = {"latent": settings.latent_rank}, {"heads": settings.num_heads}
    if settings.query_rank:
        query_source = {"query_latent": settings.query_rank}
        add("query_down", x, query_source)
        tree["query_norm"] = norm(query_source)
    add("query", query_source, heads | {"kv": settings.d_k + settings.d_rope})
    add("latent", x, {"latent": settings.latent_rank + settings.d_rope})
    tree["latent_norm"] = norm(latent)
    add("key", latent, heads | {"kv": settings.d_k})
    add("value", latent, heads | {"kv": settings.d_v})
    add("out", heads | {"kv": settings.d_v}, {"embed": settings.out_features or features})
    if settings.index_heads and settings.index_d_k:
        index_heads, width = {"index_heads": settings.index_heads}, {"kv": settings.index_d_k}
        add("index_query", query_source, index_heads | width)
        add("index_key", x, width)
        tree["index_key_norm"] = norm(width) | {"bias": Parameter.of(width, settings.bias_init)}
        add("index_weights", x, index_heads)
    return tree
