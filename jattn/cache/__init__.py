"""The keys and values of the tokens so far, for decoding."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jattn._core.checks import Shape, as_counts, as_flags, as_integers, check_count, concrete
from jattn.cache import _edits
from jattn.cache._checks import check_per_example, check_sizes, head_sizes, raise_if_overflowed
from jattn.functional import widen

__all__ = ["KVCache"]


class KVCache(struct.PyTreeNode):
    """One layer's keys and values. Make it with `KVCache.create` and pass it to `decode`.

    Its shapes never change as it fills, so it can be a `lax.scan` carry, and is updated in place
    if donated. Each method returns a new cache. What cannot be done raises a ValueError, or under
    `jax.jit` sets `overflowed` for the example concerned.

    Attributes:
        k: [batch, kv_heads, capacity, d_k]. The token at position p is in slot p, until a rolling
            cache starts again from slot `keep`.
        v: [batch, kv_heads, capacity, d_v].
        lengths: [batch], the number of tokens that each example has had.
        overflowed: [batch], set once an example was given more tokens than fit under `jax.jit`.
            Nothing more is stored for that example, and its outputs are NaN until `reset`.
    """

    k: Array
    v: Array
    lengths: Array
    overflowed: Array
    window: int | None = struct.field(pytree_node=False)
    keep: int = struct.field(pytree_node=False, default=0, kw_only=True)

    @classmethod
    def create(
        cls,
        *,
        batch: int | Shape,
        capacity: int,
        num_kv_heads: int,
        d_k: int,
        d_v: int | None = None,
        dtype: DTypeLike = jnp.float32,
        window: int | None = None,
        keep: int = 0,
    ) -> "KVCache":
        """An empty cache. `batch` is a size, or a tuple of the input's leading axes.

        With `window`, each token reads itself and the `window` tokens before it, as with
        `masks.window(window)`, and the first `keep` tokens too. The cache then rolls, so it never
        fills. A call with more than `capacity - keep - window` tokens copies it: give `capacity`
        at least `keep + window + 1`.

        With `dtype=jnp.int8` it also has `k_scale` and `v_scale`, [batch, kv_heads, capacity].
        """
        d_v = d_k if d_v is None else d_v
        batch = batch if isinstance(batch, tuple) else (batch,)
        for size in batch:
            if not jax.export.is_symbolic_dim(size):
                check_count("batch", size, minimum=0)
        check_count("num_kv_heads", num_kv_heads)
        check_count("d_k", d_k)
        check_count("d_v", d_v, minimum=0)
        check_sizes(capacity, window, keep)
        slots = (*batch, num_kv_heads, capacity)
        k, v = jnp.zeros((*slots, d_k), dtype), jnp.zeros((*slots, d_v), dtype)
        fields = k, v, jnp.zeros(batch, jnp.int32), jnp.zeros(batch, bool), window
        if k.dtype == jnp.int8:
            return Int8Cache(*fields, jnp.zeros(slots, "f4"), jnp.zeros(slots, "f4"), keep=keep)
        if k.dtype not in (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64):
            raise TypeError(
                f"dtype must be float16, bfloat16, float32, float64 or int8, got {k.dtype}."
            )
        return cls(*fields, keep=keep)

    @property
    def capacity(self) -> int:
        return self.k.shape[-2]

    def rewind(self, n: ArrayLike) -> Self:
        """Forget the last `n` tokens: an int, or one per example.

        A rolling cache can go back `capacity - keep - window` tokens from the furthest it has been.
        """
        count = check_per_example("n", as_counts("n", n), self.lengths.shape)
        overflowed = self.overflowed | (count < 0) | (count > self.lengths)
        lengths = self.lengths - jnp.where(overflowed, 0, count)
        cache = self.replace(overflowed=overflowed)
        raise_if_overflowed(self, cache, "n must lie between 0 and each example's length")
        if self.window is None:
            return cache.replace(lengths=lengths)
        cache = _edits.rewind_ring(cache, lengths)
        why = "This rewind needs keys that the rolling cache has overwritten. Give it more capacity"
        raise_if_overflowed(self, cache, why)
        return cache

    def reorder(self, indices: ArrayLike) -> Self:
        """Example i of the result is example `indices[i]`. Their number may change."""
        array, examples = as_integers("indices", indices), self._examples("reorder")
        if array.ndim != 1:
            raise ValueError(f"indices must have one axis, got shape {array.shape}.")
        if (known := concrete(indices)) is not None and ((known < 0) | (known >= examples)).any():
            raise ValueError(
                f"indices must lie between 0 and {examples - 1}, got {known.tolist()}."
            )
        return _edits.reorder(self, array)

    def reset(self, where: ArrayLike) -> Self:
        """Empty the examples where this is True, and clear their `overflowed`."""
        where = check_per_example("where", as_flags("where", where), self.lengths.shape)
        lengths = jnp.where(where, 0, self.lengths)
        return self.replace(lengths=lengths, overflowed=self.overflowed & ~where)

    def insert(self, index: ArrayLike, other: "KVCache") -> Self:
        """Put the examples of `other`, whatever its capacity, in place from `index` on."""
        if not isinstance(other, KVCache):
            raise TypeError(f"other must be a KVCache, got {type(other).__name__}.")
        room = self._examples("insert") - other._examples("insert")
        kinds = [(*head_sizes(c.k, c.v), c.k.dtype.name, c.window, c.keep) for c in (self, other)]
        if kinds[0] != kinds[1]:
            raise ValueError(
                "The caches must agree on (num_kv_heads, d_k, d_v, dtype, "
                f"window, keep), got {kinds[0]} and {kinds[1]}."
            )
        at, known = as_integers("index", index), concrete(index)
        if at.ndim or room < 0 or (known is not None and not 0 <= known <= room):
            raise ValueError(
                f"{len(other.lengths)} examples do not fit among {len(self.lengths)} from index "
                f"{index}. Give one index, between 0 and their difference."
            )
        return _edits.insert(self, at, other.resize(self.capacity))

    def resize(self, capacity: int) -> Self:
        """The same tokens in a cache of this capacity, which is a Python int."""
        check_sizes(capacity, self.window, self.keep)
        if capacity == self.capacity:
            return self
        cache = _edits.resize(self, capacity=int(capacity))
        raise_if_overflowed(self, cache, f"The tokens stored do not fit in capacity={capacity}")
        return cache

    def _examples(self, method: str) -> int:
        if not self.lengths.ndim:
            raise ValueError(f"{method} needs a batch axis, and this cache has batch=().")
        if self.lengths.ndim > 1:  # the first may be a stack's layers
            raise ValueError(
                f"{method} needs one batch axis, and this cache has batch={self.lengths.shape}. "
                f"Map over the others: jax.vmap(lambda cache: cache.{method}(...))(stack)."
            )
        return self.lengths.shape[0]

    @property
    def _contents(self) -> dict[str, Array]:
        """The fields with an entry per slot."""
        return {"k": self.k, "v": self.v}

    def _encode(self, k: Array, v: Array) -> dict[str, Array]:
        """New keys and values in the form of `_contents`."""
        return {"k": k.astype(self.k.dtype), "v": v.astype(self.v.dtype)}

    # A rolling cache notes which slots hold no usable key in the keys themselves, as NaN. A field
    # for it would change the tree that checkpoints and shardings are matched against.
    @property
    def _marks(self) -> Array:
        return self.k[..., 0]

    def _mark_lost(self, slots: Array) -> Self:
        marks = jnp.where(slots[..., None, :], np.nan, self._marks)
        return self.replace(k=jnp.asarray(self.k).at[..., 0].set(marks))


class Int8Cache(KVCache):
    """The keys are `k * k_scale[..., None]`, and the values likewise."""

    k_scale: Array
    v_scale: Array

    @property
    def _contents(self) -> dict[str, Array]:
        return {"k": self.k, "v": self.v, "k_scale": self.k_scale, "v_scale": self.v_scale}

    def _encode(self, k: Array, v: Array) -> dict[str, Array]:
        contents: dict[str, Any] = {}
        for name, rows in {"k": k, "v": v}.items():
            rows = widen(jax.lax.stop_gradient(rows))
            scale = jnp.abs(rows).max(-1, keepdims=True, initial=0) / 127
            contents[name] = jnp.round(rows / jnp.where(scale == 0, 1, scale)).astype(jnp.int8)
            contents[f"{name}_scale"] = scale[..., 0].astype(jnp.float32)
        return contents

    @property
    def _marks(self) -> Array:
        return self.k_scale

    def _mark_lost(self, slots: Array) -> Self:
        return self.replace(k_scale=jnp.where(slots[..., None, :], np.nan, self.k_scale))
