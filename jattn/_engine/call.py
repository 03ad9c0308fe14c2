"""What a backend is given, what it must offer, and the mathematics that all of them share."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.lax import PrecisionLike

from jattn._core.checks import Shape
from jattn._core.dropout import Dropout
from jattn._core.grid import Positions, grid_shape
from jattn._core.nan import split_finite
from jattn._engine import decode_products
from jattn._engine.device import Device
from jattn._engine.keys import Keys
from jattn._engine.static_values import StaticValues
from jattn.functional import attention_scores
from jattn.masks._kinds import Dense, Mask, intersect
from jattn.scores import ScoreMod

Output = Any
"""[*batch, kv_heads, group, q_len, 1, d_v] in any floating type; if the call is `with_lse`, a pair
of that and the log-sum-exp, laid out alike with a width of 1."""

# Not JAX's presets: with those, XLA keeps bfloat16 operands in float32 until it multiplies.
_HALF_PRODUCTS = {
    "bfloat16": lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32),
    "float16": lax.DotAlgorithm(jnp.float16, jnp.float16, jnp.float32),
}


CHECKPOINT_NAME = "jattn"
"""What the backward pass needs carries this name, for `save_only_these_names`."""

FEW_QUERIES = 32
"""A call with no more is taken for a step of decoding, in which reading K and V is the work."""


class KeyList(struct.PyTreeNode):
    """The only keys that a call reads: `size` of them from `block * size` on, for each block."""

    blocks: Array  # [..., 1, 1, n]; one that is out of range names nothing
    size: int = struct.field(pytree_node=False)
    q_len: int = struct.field(pytree_node=False)  # before the queries were cut into blocks

    def without_repeats(self) -> "KeyList":
        blocks = jnp.sort(self.blocks, stable=False)
        return self.replace(blocks=jnp.where(jnp.diff(blocks, prepend=-1) == 0, -1, blocks))


class Call(struct.PyTreeNode):
    """One checked call, with every array laid out as `_core/grid.py` describes.

    A tile of a call, or one device's share of it, is again a call.
    """

    q: Array
    keys: Keys
    positions: Positions
    mask: Mask | None = None
    bias: Array | None = None
    score_mod: ScoreMod | None = None
    sinks: Array | None = None
    dropout: Dropout | None = None
    scale: float = struct.field(pytree_node=False, default=1.0)
    precision: PrecisionLike = struct.field(pytree_node=False, default=None)
    # The whole call's (q_len, k_len), if key i stands at position i.
    in_order_at: Shape | None = struct.field(pytree_node=False, default=None)
    with_lse: bool = struct.field(
        pytree_node=False, default=False, metadata={"public_name": "return_lse"}
    )
    key_list: KeyList | None = struct.field(default=None, metadata={"public_name": "selected"})
    # The rest are hints, which change no value.
    # q, k, v and the output lie in memory as [..., seq, heads, d].
    seq_major: bool = struct.field(pytree_node=False, default=False)
    # Every query reads a key and every key is read, so there is no padding that may hold NaN.
    all_read: bool = struct.field(pytree_node=False, default=False)
    fused_products: bool = struct.field(pytree_node=False, default=False)  # see decode_products.py
    capability: float | None = struct.field(pytree_node=False, default=None)  # of an NVIDIA GPU
    constants: StaticValues = struct.field(pytree_node=False, default=StaticValues())

    @property
    def k(self) -> Array:
        return self.keys.k

    @property
    def v(self) -> Array:
        return self.keys.v

    def with_arrays(self, **arrays: Any) -> "Call":
        """`replace`, which takes k and v too."""
        stored = {name: arrays.pop(name) for name in ("k", "v") if name in arrays}
        return self.replace(keys=self.keys.replace(**stored), **arrays)

    def leaf_names(self) -> list[str]:
        """For each leaf, the field of the call or of its keys that holds it."""
        paths = (path for path, _ in jax.tree.leaves_with_path(self))
        return [path[path[0].name == "keys"].name for path in paths]

    @property
    def in_order(self) -> bool:
        """Is a key's index known to be its position? Not in a tile, or a device's share."""
        return self.in_order_at == self.shape[-2:]

    @property
    def known_offset(self) -> int | None:
        """How far each query stands from the key of its index, if that is known while tracing."""
        return self.constants.offset if self.in_order else None

    @property
    def aligned(self) -> bool:
        return self.known_offset == 0

    @property
    def shape(self) -> Shape:
        """[*batch, kv_heads, group, q_len, k_len]"""
        return grid_shape(self, self.positions.rank)

    @property
    def has_symbolic_sizes(self) -> bool:
        return any(jax.export.is_symbolic_dim(n) for x in jax.tree.leaves(self) for n in x.shape)

    @property
    def key_count(self) -> int:
        """How many keys a row of tiles runs along."""
        listed = self.key_list
        return self.shape[-1] if listed is None else listed.blocks.shape[-1] * listed.size

    @property
    def dtype(self) -> jnp.dtype:
        """The type that scores are computed in."""
        wide = any(x.dtype == jnp.float64 for x in (self.q, self.k, self.v))
        return jnp.dtype(jnp.float64 if wide else jnp.float32)

    def keys_with_entries_first(self) -> Keys:
        """As they lie in memory. This retraces `Keys.on_grid` exactly, so that XLA cancels both."""
        rank = self.positions.rank

        def move(x: Array) -> Array:
            if self.key_list is None:
                return jnp.moveaxis(x, rank, 0)
            # A list has added an axis to the grid since.
            return jnp.expand_dims(jnp.moveaxis(x.squeeze(rank - 2), rank - 1, 0), rank - 1)

        return self.keys if self.keys.entry is None else self.keys.map_stored(move)

    def within_one_entry(self, tile: Shape) -> Shape:
        """The tile, less the examples that read other entries of the keys."""
        if (entry := self.keys.entry) is None:
            return tile
        return tuple(1 if n > 1 else size for n, size in zip(entry.shape, tile, strict=True))

    def for_platform(self, platform: str, exported: bool) -> "Call":
        """An accelerator multiplies half precision as it is, and adds in float32."""
        is_algorithm = isinstance(self.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
        if (
            platform == "cuda"
            and decode_products.suits(self.shape)
            and not (is_algorithm or exported)
        ):
            return self.replace(fused_products=True)
        stored = () if self.keys.is_quantized else (self.k, self.v)
        (name, *others) = {x.dtype.name for x in (self.q, *stored)}
        able = {"cuda": ("bfloat16", "float16"), "tpu": ("bfloat16",)}.get(platform, ())
        if self.capability is not None and self.capability < 8:
            able = ("float16",) if self.capability >= 7 else ()
        if others or name not in able or self.precision not in (None, lax.Precision.DEFAULT):
            return self
        return self.replace(precision=_HALF_PRODUCTS[name])

    def readable(self) -> Mask | None:
        """The mask, less the keys that a bias of -inf rules out."""
        if self.bias is None:
            return self.mask
        return intersect(self.mask, Dense(self.bias.astype(self.dtype) != -jnp.inf))

    def allowed(self) -> Array | None:
        return None if (mask := self.readable()) is None else mask.allows(self.positions)

    def with_gathered_keys(self) -> "Call":
        return self.replace(keys=self.keys.gathered())

    def zero_unread(self, allowed: Array) -> "Call":
        """Zero the keys that no query reads and the queries that read none, as 0 * NaN is NaN."""
        read, reads = allowed.any((-3, -2), keepdims=True), allowed.any(-1, keepdims=True)
        q = jnp.where(reads[..., None], self.q, 0)
        return self.replace(q=q, keys=self.keys.zeroed_unless(read))

    def split_finite(self) -> tuple["Call", Array, Array]:
        """With zeros for NaN and infinity. Also flags the queries and the keys that had any."""
        q, by_query = split_finite(self.q, self.positions.rank)
        keys, by_key = self.keys.split_finite(self.positions.rank)
        return self.replace(q=q, keys=keys), by_query, by_key

    def scaled_scores(self) -> Array:
        q, k = self.q[..., 0, :].astype(self.dtype), self.k[..., 0, :, :].astype(self.dtype)
        if self.fused_products:
            scores = decode_products.products(q * self.scale, k)
        elif self.precision in _HALF_PRODUCTS.values():  # a scaled q would be rounded again
            scores = attention_scores(q, k, 1.0, precision=self.precision) * self.scale
        else:
            scores = attention_scores(q, k, self.scale, precision=self.precision)
        k_scale = self.keys.k_scale
        return scores if k_scale is None else scores * k_scale.astype(self.dtype)

    def modified(self, scores: Array) -> Array:
        """Scaled scores after the modifier, then the bias. Our kernels translate this too."""
        if self.score_mod is not None:
            scores = self.score_mod.modify(scores, self.positions)
        return scores if self.bias is None else scores + self.bias.astype(scores.dtype)

    def masked_scores(self, allowed: Array | None) -> Array:
        """What the softmax sees: scale, then modifier, then bias, then mask."""
        scores = self.scaled_scores()
        if allowed is None:
            return self.modified(scores)
        if self.score_mod is not None:  # its derivative may be NaN at a masked score
            scores = jnp.where(allowed, scores, 0)
        return jnp.where(allowed, self.modified(scores), -jnp.inf)

    def weigh_values(self, weights: Array) -> Array:
        """Dropout, then weights @ V, shaped like q but for its last axis."""
        weights, v = self.value_weights(weights), self.v[..., 0, :, :].astype(self.dtype)
        if self.precision in _HALF_PRODUCTS.values():  # their gradient is then half precision too
            weights = weights.astype(self.q.dtype).astype(self.dtype)
        return jnp.einsum("...qk,...kd->...qd", weights, v, precision=self.precision)[..., None, :]

    def value_weights(self, weights: Array) -> Array:
        """What each stored value is multiplied by."""
        if self.dropout is not None:
            weights = self.dropout.apply(weights, self.positions)
        v_scale = self.keys.v_scale
        return weights if v_scale is None else weights * v_scale.astype(self.dtype)


class Backend(Protocol):
    def refusal(self, call: Call, device: Device) -> str | None:
        """Why it cannot take the call, judged from shapes, types and static options alone."""

    def drawback(self, call: Call, device: Device) -> str | None:
        """Why `auto` does without it on a call that it takes."""

    def run(self, call: Call) -> Output: ...

    def skipped(self, call: Call, device: Device) -> Array | None:
        """The share of the tiles that it skips, if that is known."""
