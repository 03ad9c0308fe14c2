"""`KVCache`: how one is made, and the checks on its methods' arguments."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jattn._core.checks import Shape, as_counts, check_count, concrete
from jattn.cache import _decode, _edits, _formats, _insert, _pool
from jattn.cache._arguments import (
    as_batch,
    as_index_lists,
    as_layer,
    as_order,
    as_place,
    as_reset_flags,
    check_sizes,
    fit_in_all_layers,
    per_example,
    raise_if_overflowed,
)
from jattn.cache._codecs import codec_for
from jattn.cache._state import State, sizes
from jattn.cache._storage import check_pool, with_pool_guard

_SHARED_PAGES = ", and the pool needs free pages to copy those that are shared"


class KVCache(State):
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
        fills. Give `capacity` at least `keep + window + 1`.

        With `pages`, the examples draw on one pool of that many pages of `page_size` tokens, and
        `capacity` is the most that one example may hold. Each layer of a stack has its own pool.

        With `dtype=jnp.int8`, the values are `v * v_scale[..., None]` and the keys are
        `k * k_scale[..., None] * k_spread + k_mean`.
        """
        d_v = d_k if d_v is None else d_v
        batch = as_batch(batch)
        check_count("num_kv_heads", num_kv_heads)
        check_count("d_k", d_k)
        check_count("d_v", d_v, minimum=0)
        check_sizes(capacity, window, keep, pages, page_size)
        codec, heads = codec_for(dtype), (*batch, num_kv_heads)
        slots = (*heads, capacity)
        if pages is not None:
            slots = (*batch[:-1], num_kv_heads, pages, page_size)
        k, v = jnp.zeros((*slots, d_k), dtype), jnp.zeros((*slots, d_v), dtype) if d_v else None
        more: dict[str, Any] = {}
        if codec.has_scales:
            more["k_scale"] = jnp.zeros(slots, jnp.float32)
            more["v_scale"] = jnp.zeros(slots, jnp.float32) if d_v else None
        more |= codec.empty_calibration(heads, d_k)
        if pages is not None:
            table = jnp.full((*batch, -(-capacity // page_size)), -1, jnp.int32)
            more |= {"page_table": table, "max_tokens": int(capacity)}
            more |= {"oldest": None if window is None else jnp.zeros(batch, jnp.int32)}
        lengths, overflowed = jnp.zeros(batch, jnp.int32), jnp.zeros(batch, bool)
        return with_pool_guard(cls(k, v, lengths, overflowed, window, keep=keep, **more))

    @property
    def free_pages(self) -> Array | None:
        """How many pages of the pool no example holds: one number a layer. None without pages."""
        return _pool.count_free(self.k.shape[-3], self.page_table) if self._is_paged else None

    def append(
        self,
        k: ArrayLike,
        v: ArrayLike | None,
        lengths: ArrayLike | None = None,
        *,
        layer: ArrayLike | None = None,
        example_ids: ArrayLike | None = None,
    ) -> "KVCache":
        """Store new tokens as `decode` does, and attend to nothing."""
        return _decode.append(self, k, v, lengths, layer, example_ids)

    def read(self, layer: ArrayLike | None = None) -> tuple[Array, Array, Array]:
        """A copy of the keys and the values as floats, and the position in each slot, or -1.

        They are [batch, kv_heads, capacity, ...] in the order of the slots, whatever the storage.
        An empty slot gives zeros. Of a stack, it reads one `layer`, or else all.
        """
        check_pool(self)
        return _edits.read(self, as_layer(layer, self.lengths.shape))

    def fits(self, lengths: ArrayLike) -> Array:
        """[batch] flags: the examples that a step with this many tokens for each can serve.

        A step with `lengths * fits` never overflows, in any layer of a stack. If pages are short,
        those who need the fewest come first.
        """
        check_pool(self)
        return fit_in_all_layers(lengths, self.lengths.shape, partial(_edits.fits, self))

    def rewind(self, n: ArrayLike, keep: ArrayLike | None = None) -> "KVCache":
        """Forget the last `n` tokens: an int, or one per example.

        `keep`, [batch, m], lists those of the `n` that stay, such as a draft tree's accepted path.
        It counts from 0 and increases, with -1 at the end for none. They close up behind the
        earlier tokens.

        A rolling cache can go back `capacity - keep - window` tokens from its greatest length.
        """
        check_pool(self)
        count, batch = as_counts("n", n), self.lengths.shape
        count = per_example("n", count, batch)
        if concrete([n]) is not None and (known := concrete(self.lengths)) is not None:
            too_far = self.replace(overflowed=self.overflowed | (np.asarray(n) > known))
            raise_if_overflowed(self, too_far, "n must lie between 0 and each example's length")
        path = None if keep is None else as_index_lists("keep", keep, batch, (), limit=n)
        cache = _edits.rewind(self, count, path)
        why = "This rewind needs keys that the rolling cache has overwritten. Give it more capacity"
        if self._is_paged:
            why += ". With pages, it holds only its last step or a page behind the window"
        if keep is not None and self.window is None:
            why = "keep must list tokens among the last n, which select must have left whole"
        if keep is not None and self._is_paged:
            why += _SHARED_PAGES
        raise_if_overflowed(self, cache, why)
        return cache

    def select(self, slots: ArrayLike) -> "KVCache":
        """Keep only the tokens in `slots`, [batch, kv_heads or 1, n], and free the other slots.

        Each list increases, with -1 at the end for none. The tokens move to the first slots and
        keep their positions, so `lengths` does not change. The first call adds the field
        `positions`, [batch, kv_heads, capacity]: that of the token in each slot, or -1.
        """
        check_pool(self)
        batch, heads = self.lengths.shape, sizes(self)[0]
        lists = as_index_lists("slots", slots, batch, (heads,), limit=self.capacity)
        cache = _edits.select(self._with_positions(), lists)
        why = "slots must list only slots that are in use"
        raise_if_overflowed(self, cache, why + _SHARED_PAGES if self._is_paged else why)
        return cache

    def reorder(self, indices: ArrayLike) -> "KVCache":
        """Example i of the result is example `indices[i]`. Their number may change."""
        check_pool(self)
        return with_pool_guard(_edits.reorder(self, as_order(indices, self.lengths.shape)))

    def reset(self, where: ArrayLike) -> "KVCache":
        """Empty the examples where this is True, and clear their `overflowed`."""
        check_pool(self)
        return _edits.reset(self, as_reset_flags(where, self.lengths.shape))

    def insert(self, index: ArrayLike, other: "KVCache") -> "KVCache":
        """Put the examples of `other` in place from `index` on.

        `other` may be of any kind, as long as it holds the tokens that this cache is to read.
        """
        if not isinstance(other, KVCache):
            raise TypeError(f"other must be a KVCache, got {type(other).__name__}.")
        check_pool(self)
        check_pool(other)
        place = as_place(index, self.lengths.shape, other.lengths.shape)
        if sizes(self) != sizes(other):
            raise ValueError(
                "The caches must agree on (num_kv_heads, d_k, d_v), "
                f"got {sizes(self)} and {sizes(other)}."
            )
        target = self if other.positions is None else self._with_positions()
        cache = _insert.insert(target, place, other)
        if (known := concrete(cache.overflowed)) is not None:
            why = f"The examples to insert must fit in capacity={self.capacity}"
            if self._is_paged:
                why += f", and the pool may have too few pages for them: {self.free_pages} are free"
            if other.window is not None:
                why += ". Their rolling cache must still hold every key that this one reads"
            inserted = known[..., int(place) :][..., : other.lengths.shape[-1]]
            raise_if_overflowed(other, other.replace(overflowed=inserted), why)
        return cache

    def resize(self, capacity: int) -> "KVCache":
        """The same tokens in a cache of this capacity, which is a Python int."""
        check_pool(self)
        check_sizes(capacity, self.window, self.keep)
        if capacity == self.capacity:
            return self
        cache = _insert.resize(self, int(capacity))
        raise_if_overflowed(self, cache, f"The tokens stored do not fit in capacity={capacity}")
        return cache

    def __setstate__(self, fields: dict[str, Any]) -> None:
        has_arrays = hasattr(fields["k"], "shape")  # a tree of shardings has none
        vars(self).update(vars(_formats.upgraded(self._of(fields))) if has_arrays else fields)

    @property
    def _is_paged(self) -> bool:
        return self.page_table is not None

    def _with_positions(self) -> "KVCache":
        if self.positions is not None:
            return self
        return self.replace(positions=_edits.positions(self))


KVCache.__module__ = "jattn.cache"  # where pickles and help() name it
_formats.register(KVCache)
# Released pickles name these classes.
Int8Cache = PagedCache = PagedInt8Cache = EvictedCache = EvictedInt8Cache = KVCache
