"""`Converted`, which every converter returns."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jattn.convert._images import open_images
from jattn.convert._padding import count_real_tokens
from jattn.linen import LinearAttention, MultiHeadAttention
from jattn.masks import Mask, selected
from jattn.masks._kinds import UNBOUNDED, And, Chunked, Window, depends_on_position, intersect
from jattn.masks._normal_form import operands
from jattn.rope import LongRopeScaling
from jattn.scores import ScoreMod, chain

if TYPE_CHECKING:
    from flax.nnx import Rngs
else:
    Rngs = Any

_METHODS_WITH_CONTEXT = ("__call__", "trace", "statistics", "project_heads")
_UNMASKED_METHODS = ("project_context", "project_heads", "project_output", "init_cache")
_STORAGE = ("pages", "page_size", "window", "keep")


class Converted(struct.PyTreeNode):
    """One attention layer, with all that it needs to compute what it did in its model.

    It is a pytree, so it can be an argument of a jitted function.

    Attributes:
        module: a `jattn.MultiHeadAttention`, `LatentAttention` or `LinearAttention`.
        variables: its parameters, for `module.apply`.
        mask: what the model always masks in this layer, or None. Padding is the caller's.
        score_mod: the model's position bias or cap on the scores, or None.
        cross: whether it is cross-attention, to be called with `(x, context)`.
        two_sided_images: whether the tokens of one image read each other.
        kv_from: the index of the layer whose keys and values this one reads, or None.
        lends_kv: whether later layers read this one's keys and values.
        selection_from: the index of the layer whose indexer chooses this one's keys, or None.
    """

    module: Any = struct.field(pytree_node=False)
    variables: dict[str, Any]
    mask: Mask | None = None
    score_mod: ScoreMod | None = None
    cross: bool = struct.field(pytree_node=False, default=False)
    two_sided_images: bool = struct.field(pytree_node=False, default=False)
    kv_from: int | None = struct.field(pytree_node=False, default=None)
    lends_kv: bool = struct.field(pytree_node=False, default=False)
    selection_from: int | None = struct.field(pytree_node=False, default=None)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        """Calls `module.apply`, with the model's own mask and score_mod added to any given.

        Two keywords are the record's own. `image_tokens`, [..., seq], flags the tokens of images.
        `selected` is what the layer `selection_from` gave with `return_selected=True`.
        """
        return self.module.apply(self.variables, *inputs, **self.keywords(*inputs, **options))

    def decode(
        self, x: ArrayLike, cache: Any, lengths: ArrayLike | None = None, **options: Any
    ) -> tuple[Array, Any]:
        """The output for the next tokens, and the cache with them added."""
        is_two_sided = self.mask is None or (isinstance(self.mask, Window) and self.mask.right > 0)
        terms = operands(options.get("mask"), And)
        is_meant = "causal" in options or any(type(t) is Window and not t.right for t in terms)
        if is_two_sided and not (self.cross or is_meant):
            raise ValueError(
                "This layer's tokens read later ones, so it cannot decode. Call it on the whole "
                "sequence, or pass causal=True to decode as if it were causal."
            )
        if length := self._long_rope_threshold:
            is_short = cache.window is None and cache.capacity <= length
            if not is_short or options.get("positions") is not None:
                raise ValueError(
                    f"This model changes its RoPE for texts of over {length} tokens, and stored "
                    "keys cannot change. Give from_pretrained long_rope=True for such texts, or "
                    "long_rope=False for shorter ones."
                )
        return self(x, cache, lengths, method="decode", **options)

    def init_cache(self, *, batch: Any, capacity: int, rewind: int = 0, **options: Any) -> Any:
        """An empty cache for texts of up to `capacity` tokens, of the kind that this layer needs.

        A layer with a window gets a rolling cache, with room to take back `rewind` tokens. The
        other keywords are those of the module's `init_cache`.
        """
        if self.kv_from is not None:
            raise ValueError(
                f"This layer has no cache of its own. Give its decode the cache that layer "
                f"{self.kv_from} has just returned."
            )
        if isinstance(self.module, LinearAttention):  # one state of floats, for any length
            dtype = options.pop("dtype", None)
            options = {name: each for name, each in options.items() if name not in _STORAGE}
            options["dtype"] = dtype if dtype is None or jnp.dtype(dtype) != jnp.int8 else None
            return self(batch=batch, rewind=rewind, method="init_cache", **options)
        # Layers that borrow the keys need all that a prompt read, which a rolling cache drops.
        window = UNBOUNDED if self.lends_kv else _reach(self.mask)
        is_left_to_us = not (options.keys() & {"window", "keep"} or options.get("pages"))
        if is_left_to_us and window + rewind < capacity and not self._long_rope_threshold:
            options["window"], capacity = window, window + rewind + 1
        return self(batch=batch, capacity=capacity, method="init_cache", **options)

    def project_context(self, x: ArrayLike, **options: Any) -> Any:
        """The keys and values of x, to be the `context` of many calls."""
        return self(x, method="project_context", **options)

    def keywords(self, *inputs: Any, **options: Any) -> dict[str, Any]:
        """What a call with these arguments passes to the module: `options`, and the model's own."""
        method = options.get("method") or "__call__"
        method = getattr(method, "__name__", method)
        names = ("x", "cache", "lengths") if method == "decode" else ("x", "context")
        call = options | dict(zip(names, inputs, strict=False), num_heads=self.module.num_heads)
        self._check_call(method, call)
        for name in ("mask", "selected"):  # not every layer knows these
            if options.get(name) is None:
                options.pop(name, None)
        if not self._reads_positions:
            options.pop("positions", None)
        if method in _UNMASKED_METHODS:
            return options
        mask, bias = count_real_tokens(self.mask, self.score_mod, call)
        if options.pop("image_tokens", None) is not None and self.two_sided_images:
            mask = open_images(mask, call, is_stored=self.kv_from is not None)
        if self.selection_from is not None:
            if (indices := options.pop("selected", None)) is None:
                raise ValueError(
                    f"This layer reads the keys that layer {self.selection_from} chooses. Call "
                    "that with return_selected=True, and pass its last result here as selected=."
                )
            mask = intersect(mask, selected(indices))
        if isinstance(self.module, LinearAttention):  # it is causal by itself, and has no dropout
            options.pop("deterministic", None)
            return options
        if bias is not None:
            options["bias"] = bias
        if mask is not None:
            options["mask"] = intersect(mask, options.get("mask"))
        if (own := self.score_mod) is not None:
            given = options.get("score_mod")
            options["score_mod"] = own if given is None else chain(own, given)
        return options

    def to_nnx(self, *, rngs: Rngs | None = None) -> Any:
        """The NNX layer with the same settings and parameters. `rngs` seeds its dropout.

        A layer holds no mask, so call it as `layer(x, **self.keywords(x, ...))`.
        """
        # Only here, as NNX can fail to import where linen works. Our module says why.
        import jattn.nnx

        from flax import nnx  # isort: skip

        fields = {field.name for field in dataclasses.fields(self.module)} - {"parent", "name"}
        settings = {name: getattr(self.module, name) for name in fields}
        params = self.variables["params"]
        if isinstance(self.module, MultiHeadAttention) and "key" in params:
            settings["in_kv_features"] = len(params["key"]["kernel"])
        layer = getattr(jattn.nnx, type(self.module).__name__)(
            in_features=len(params.get("query_down", params["query"])["kernel"]),
            rngs=nnx.Rngs(0) if rngs is None else rngs,
            **settings,
        )
        nnx.update(layer, params)
        return layer

    def _check_call(self, method: str, call: dict[str, Any]) -> None:
        kind, has_context = type(self.module), call.get("context") is not None
        if method in (*_METHODS_WITH_CONTEXT, *_UNMASKED_METHODS) and not hasattr(kind, method):
            raise TypeError(
                f"This layer is a {kind.__name__}, which has no {method}. In a model with layers "
                "of several kinds, choose among them by type(layer.module)."
            )
        if method in _METHODS_WITH_CONTEXT and has_context and not hasattr(kind, "project_context"):
            raise TypeError(f"A {kind.__name__} reads only x. To use a cache, call decode.")
        if kind is LinearAttention and method == "decode" and call.get("mask") is not None:
            raise ValueError(
                "A linear layer stores no padding, so its decode takes no mask. Pad the prompts on "
                "the right, and give decode their lengths."
            )
        is_self_attention = method in _METHODS_WITH_CONTEXT and not has_context
        if self.cross and (is_self_attention or method == "decode"):
            raise ValueError("This is cross-attention: call it with (x, the encoder's output).")
        if self.kv_from is not None and is_self_attention:
            raise ValueError(
                f"This layer reads the keys of layer {self.kv_from}. Call it as "
                "layer(x, owner.project_context(owner_x))."
            )

    @property
    def _reads_positions(self) -> bool:
        """Some layers of a model have RoPE and some none, so all take the same `positions`.

        A bias by distance cannot follow them, and there the module refuses them.
        """
        has_use = any(getattr(self.module, name, None) for name in ("rope", "query_scale"))
        return has_use or depends_on_position(self.score_mod)

    @property
    def _long_rope_threshold(self) -> int | None:
        """The length beyond which LongRoPE changes its frequencies, if it still may."""
        scaling = getattr(getattr(self.module, "rope", None), "scaling", None)
        is_undecided = isinstance(scaling, LongRopeScaling) and scaling.long is None
        return scaling.original_length if scaling and is_undecided else None


def _reach(mask: Mask | None) -> int:
    """How many earlier keys a query may read."""
    if isinstance(mask, Chunked):
        return mask.size - 1
    return mask.left if isinstance(mask, Window) else UNBOUNDED
