"""`KVCache` and its variants: their fields, and the checks on their methods' arguments."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import serialization, struct
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jattn._core.checks import Shape, as_counts, as_flags, as_integers, check_count, concrete
from jattn.cache import _edits, _pages
from jattn.cache._checks import as_index_lists, check_sizes, per_example, raise_if_overflowed


class KVCache(struct.PyTreeNode):
    """One layer's keys and values. Make it with `KVCache.create` and pass it to `decode`.

    Its shapes never change as it fills, so it can be a `lax.scan` carry, and is updated in place
    if donated. Each method returns a new cache. What cannot be done raises a ValueError, or under
    `jax.jit` sets `overflowed` for the example concerned.

    Attributes:
        k: [batch, kv_heads, capacity, d_k]. The token at position p is in slot p, until `select`
            drops some or a rolling cache starts again from slot `keep`.
        v: [batch, kv_heads, capacity, d_v].
        lengths: [batch], the number of tokens that each example has had.
        overflowed: [batch], set once an example was given more tokens than fit under `jax.jit`.
            Nothing more is stored for that example, and its outputs are NaN until `reset`.
    """

    # A variant is a subclass, because one more field here, even a None, would change the tree that
    # users' checkpoints and shardings are matched against.
    k: Array
    v: Array
    lengths: Array
    overflowed: Array
    window: int | None = struct.field(pytree_node=False)
    keep: int = struct.field(pytree_node=False, default=0, kw_only=True)

    _is_int8: ClassVar[bool] = False
    _is_paged: ClassVar[bool] = False
    _has_positions: ClassVar[bool] = False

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
        pages: int | None = None,
        page_size: int = 64,
    ) -> "KVCache":
        """An empty cache. `batch` is a size, or a tuple of the input's leading axes.

        With `window`, each token reads itself and the `window` tokens before it, as with
        `masks.window(window)`, and the first `keep` tokens too. The cache then rolls, so it never
        fills. A call with more than `capacity - keep - window` tokens copies it: give `capacity`
        at least `keep + window + 1`.

        With `pages`, the examples draw on one pool of that many pages of `page_size` tokens, and
        `capacity` is the most that one example may hold. Each layer of a stack has its own pool.

        With `dtype=jnp.int8`, the values are `v * v_scale[..., None]` and the keys are
        `k * k_scale[..., None] * k_spread + k_mean`.
        """
        d_v = d_k if d_v is None else d_v
        batch = batch if isinstance(batch, tuple) else (batch,)
        for size in batch:
            if not jax.export.is_symbolic_dim(size):
                check_count("batch", size, minimum=0)
        check_count("num_kv_heads", num_kv_heads)
        check_count("d_k", d_k)
        check_count("d_v", d_v, minimum=0)
        check_sizes(capacity, window, keep, pages, page_size)
        slots = (*batch, num_kv_heads, capacity)
        fields: dict[str, Any] = {"window": window, "keep": keep}
        if pages is not None:
            slots = (*batch[:-1], num_kv_heads, pages, page_size)
            table = jnp.full((*batch, -(-capacity // page_size)), -1, jnp.int32)
            fields |= {"page_table": table, "max_tokens": int(capacity)}
        k, v = jnp.zeros((*slots, d_k), dtype), jnp.zeros((*slots, d_v), dtype)
        if k.dtype == jnp.int8:
            fields |= {"k_scale": jnp.zeros(slots, "f4"), "v_scale": jnp.zeros(slots, "f4")}
            fields |= _no_statistics((*batch, num_kv_heads), d_k)
        elif k.dtype not in (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64):
            raise TypeError(
                f"dtype must be float16, bfloat16, float32, float64 or int8, got {k.dtype}."
            )
        lengths, overflowed = jnp.zeros(batch, jnp.int32), jnp.zeros(batch, bool)
        if pages is None and k.dtype != jnp.int8:  # `cls` may be a user's subclass
            return cls(k, v, lengths, overflowed, **fields)
        return _from_fields(k=k, v=v, lengths=lengths, overflowed=overflowed, **fields)

    @property
    def capacity(self) -> int:
        return self.k.shape[-2]

    @property
    def free_pages(self) -> Array | None:
        """How many pages of the pool no example holds: one number a layer. None without pages."""
        return None

    def rewind(self, n: ArrayLike, keep: ArrayLike | None = None) -> "KVCache":
        """Forget the last `n` tokens: an int, or one per example.

        `keep`, [batch, m], lists those of the `n` that stay, such as a draft tree's accepted path.
        It counts from 0 and increases, with -1 at the end for none. They close up behind the
        earlier tokens.

        A rolling cache can go back `capacity - keep - window` tokens from its greatest length.
        """
        count = per_example("n", as_counts("n", n), self.lengths.shape)
        overflowed = self.overflowed | (count < 0) | (count > self.lengths)
        cache = self.replace(overflowed=overflowed)
        raise_if_overflowed(self, cache, "n must lie between 0 and each example's length")
        if keep is None:
            lengths = self.lengths - jnp.where(overflowed, 0, count)
        else:
            path = as_index_lists("keep", keep, self.lengths.shape, (), limit=n)
            cache, lengths = _edits.close_up(cache, count, path)
            why = "keep must list tokens among the last n"
            if self._is_paged:
                why += ", and the pool needs free pages to copy those that are shared"
            elif self._has_positions or self.window is not None:
                why += ", and the cache must still hold them as they were decoded"
            raise_if_overflowed(self, cache, why)
        cache = _edits.shorten(cache, lengths)
        why = "This rewind needs keys that the rolling cache has overwritten. Give it more capacity"
        raise_if_overflowed(self, cache, why)
        return cache

    def select(self, slots: ArrayLike) -> "KVCache":
        """Keep only the tokens in `slots`, [batch, kv_heads or 1, n], and free the other slots.

        Each list increases, with -1 at the end for none. The tokens move to the first slots and
        keep their positions, so `lengths` does not change. The first call adds the field
        `positions`, [batch, kv_heads, capacity]: that of the token in each slot, or -1.
        """
        if self._is_paged:
            raise ValueError("A paged cache cannot select. Create the cache without pages.")
        batch, heads = self.lengths.shape, self._head_sizes[0]
        lists = as_index_lists("slots", slots, batch, (heads,), limit=self.capacity)
        cache = _edits.select(self._with_positions(), lists)
        raise_if_overflowed(self, cache, "slots must list only slots that are in use")
        return cache

    def reorder(self, indices: ArrayLike) -> "KVCache":
        """Example i of the result is example `indices[i]`. Their number may change."""
        array, examples = as_integers("indices", indices), self._examples("reorder")
        if array.ndim != 1:
            raise ValueError(f"indices must have one axis, got shape {array.shape}.")
        if (known := concrete(indices)) is not None and ((known < 0) | (known >= examples)).any():
            raise ValueError(
                f"indices must lie between 0 and {examples - 1}, got {known.tolist()}."
            )
        pool = self._contents if self._is_paged else {}
        return _edits.reorder(self.replace(**dict.fromkeys(pool)), array).replace(**pool)

    def reset(self, where: ArrayLike) -> "KVCache":
        """Empty the examples where this is True, and clear their `overflowed`."""
        where = per_example("where", as_flags("where", where), self.lengths.shape)
        cache = self.replace(overflowed=self.overflowed & ~where)
        return _edits.with_lengths(cache, jnp.where(where, 0, self.lengths))

    def insert(self, index: ArrayLike, other: "KVCache") -> "KVCache":
        """Put the examples of `other` in place from `index` on. Capacity and pages may differ."""
        if not isinstance(other, KVCache):
            raise TypeError(f"other must be a KVCache, got {type(other).__name__}.")
        room = self._examples("insert") - other._examples("insert")
        kinds = [(*c._head_sizes, c.k.dtype.name, c.window, c.keep) for c in (self, other)]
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
        cache, other = self, other._without_pages()
        if self._is_paged:
            if other._has_positions:
                raise ValueError("A paged cache cannot take in a cache that has had select.")
            other = other.resize(min(other.capacity, self.capacity))
            cache, found_pages = _edits.insert_into_pages(self, at, other)
            if (found := concrete(found_pages)) is not None and not found.all():
                raise ValueError(
                    f"The pool has too few pages for examples of lengths {other.lengths.tolist()}: "
                    f"{self.free_pages} are free. Reset some examples, or give it more pages."
                )
            return cache
        if self._has_positions or other._has_positions:
            cache, other = self._with_positions(), other._with_positions()
        return _edits.insert(cache, at, other.resize(self.capacity))

    def resize(self, capacity: int) -> "KVCache":
        """The same tokens in a cache of this capacity, which is a Python int."""
        check_sizes(capacity, self.window, self.keep)
        if capacity == self.capacity:
            return self
        resize = _edits.resize_page_table if self._is_paged else _edits.resize
        cache = resize(self, capacity=int(capacity))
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
        names = "k", "v", "k_scale", "v_scale", "positions"
        return {name: getattr(self, name) for name in names if hasattr(self, name)}

    @property
    def _statistics(self) -> dict[str, Array]:
        """The fields with an entry per example, head and feature of the keys."""
        names = ("k_mean", "k_spread", "q_squares") if self._is_int8 else ()
        return {name: getattr(self, name) for name in names}

    @property
    def _head_axis(self) -> int:
        """In each of `_contents`."""
        return self.k.ndim - (4 if self._is_paged else 3)

    @property
    def _head_sizes(self) -> tuple[int, int, int]:
        return self.k.shape[self._head_axis], self.k.shape[-1], self.v.shape[-1]

    @property
    def _slots_are_positions(self) -> bool:
        """If so, no position reaches the capacity, and a mask may have an entry per slot."""
        return self.window is None and not self._has_positions

    def _with_positions(self) -> "KVCache":
        if self._has_positions:
            return self
        return _from_fields(**_fields(self), positions=_edits.positions_of_slots(self))

    def _without_pages(self) -> "KVCache":
        return self


class Int8Cache(KVCache):
    """Keys are `k * k_scale[..., None] * k_spread + k_mean`, values `v * v_scale[..., None]`."""

    k_scale: Array
    v_scale: Array
    k_mean: Array = struct.field(kw_only=True)  # [batch, kv_heads, 1, d_k]
    k_spread: Array = struct.field(kw_only=True)
    q_squares: Array = struct.field(kw_only=True)  # summed over the queries so far, for calibration

    _is_int8: ClassVar[bool] = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_upgraded(state))


class PagedCache(KVCache):
    """`k` and `v` are a pool, [kv_heads, pages, page_size, d], that the examples share."""

    page_table: Array = struct.field(kw_only=True)  # [batch, pages of an example], -1 for none
    max_tokens: int = struct.field(pytree_node=False, kw_only=True)

    _is_paged: ClassVar[bool] = True

    @property
    def capacity(self) -> int:
        return self.max_tokens

    @property
    def free_pages(self) -> Array:
        return _pages.count_free(self.page_table, self.k.shape[-3])

    def _without_pages(self) -> KVCache:
        fields = _fields(self) | _edits.gather_pages(self)
        del fields["page_table"], fields["max_tokens"]
        return _from_fields(**fields)


class EvictedCache(KVCache):
    """After `select`, a slot's index no longer says where its token stands."""

    positions: Array = struct.field(kw_only=True)  # [batch, kv_heads, capacity], -1 for none

    _has_positions: ClassVar[bool] = True


class PagedInt8Cache(PagedCache, Int8Cache):
    pass


class EvictedInt8Cache(EvictedCache, Int8Cache):
    pass


def _fields(cache: KVCache) -> dict[str, Any]:
    return {field.name: getattr(cache, field.name) for field in dataclasses.fields(cache)}


def _from_fields(**fields: Any) -> KVCache:
    """The variant that has these fields."""
    floating: Any
    int8: Any
    floating, int8 = KVCache, Int8Cache
    if "page_table" in fields:
        floating, int8 = PagedCache, PagedInt8Cache
    elif "positions" in fields:
        floating, int8 = EvictedCache, EvictedInt8Cache
    return (int8 if "k_scale" in fields else floating)(**fields)


def _no_statistics(heads: Shape, d_k: int) -> dict[str, Array]:
    shape = (*heads, 1, d_k)
    neutral = {"k_mean": 0, "k_spread": 1, "q_squares": 0}
    return {name: jnp.full(shape, value, jnp.float32) for name, value in neutral.items()}


def _upgraded(saved: dict[str, Any]) -> dict[str, Any]:
    """An int8 cache that an earlier release saved has no statistics."""
    if "k_mean" in saved or "k" not in saved:
        return saved
    return saved | _no_statistics(saved["k"].shape[:-2], saved["k"].shape[-1])


def _leaves(cache: KVCache) -> dict[str, Any]:
    names = "lengths", "overflowed", *cache._contents, *cache._statistics
    return {name: getattr(cache, name) for name in names}


def _restore_int8(target: KVCache, saved: dict[str, Any]) -> KVCache:
    leaves, saved = _leaves(target), _upgraded(saved)
    if saved.keys() != leaves.keys():
        raise ValueError(f"The saved cache has {sorted(saved)}, but this one has {sorted(leaves)}.")
    return target.replace(**serialization.from_state_dict(leaves, saved))


serialization.register_serialization_state(
    Int8Cache, lambda cache: serialization.to_state_dict(_leaves(cache)), _restore_int8, True
)
KVCache.__module__ = Int8Cache.__module__ = "jattn.cache"  # where pickles and help() name them
