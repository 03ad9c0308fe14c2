"""The keys and values of the tokens so far, for decoding."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import DTypeLike

from jattn import masks
from jattn._core.checks import Shape, as_integers, check_count, check_floating, concrete
from jattn._dispatch.options import Options
from jattn._engine.sharding import on_shards
from jattn.masks._kinds import Dense, Lengths, Padding, Segments, intersect


class KVCache(struct.PyTreeNode):
    """One layer's keys and values. Make it with `KVCache.create` and pass it to `decode`.

    Its shapes never change, so it can be a `lax.scan` carry, and is updated in place if donated.

    Attributes:
        k: [batch, kv_heads, capacity, d_k]. The token at position p is in slot `p % capacity`.
        v: [batch, kv_heads, capacity, d_v].
        lengths: [batch], the number of tokens that each example has had.
        overflowed: [batch], set once an example was given more tokens than fit under `jax.jit`.
            Nothing more is stored for that example, and its outputs are NaN.
    """

    k: Array
    v: Array
    lengths: Array
    overflowed: Array
    window: int | None = struct.field(pytree_node=False)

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
    ) -> "KVCache":
        """An empty cache. `batch` is a size, or a tuple of the input's leading axes.

        With `window`, each token reads itself and the `window` tokens before it, as with
        `masks.window(window)`, and the cache rolls, so it never overflows. A call with more than
        `capacity - window` tokens copies it: give `capacity` at least `window + 1`.
        """
        d_v = d_k if d_v is None else d_v
        batch = batch if isinstance(batch, tuple) else (batch,)
        for size in batch:
            check_count("batch", size, minimum=0)
        sizes = {"capacity": capacity, "num_kv_heads": num_kv_heads, "d_k": d_k, "d_v": d_v}
        for name, size in sizes.items():
            check_count(name, size)
        if window is not None:
            check_count("window", window, minimum=0)
            if capacity < window:
                raise ValueError(
                    f"capacity={capacity} cannot hold window={window}. Use capacity={window + 1}."
                )
        k = jnp.zeros((*batch, num_kv_heads, capacity, d_k), dtype)
        v = jnp.zeros((*batch, num_kv_heads, capacity, d_v), dtype)
        check_floating(dtype=k)
        return cls(k, v, jnp.zeros(batch, jnp.int32), jnp.zeros(batch, bool), window)

    @property
    def capacity(self) -> int:
        return self.k.shape[-2]


def head_sizes(k: Array, v: Array) -> tuple[int, int, int]:
    """(num_kv_heads, d_k, d_v), in which stored keys and values must match their layer."""
    return k.shape[-3], k.shape[-1], v.shape[-1]


def count_new_tokens(cache: KVCache, x_shape: Shape, lengths: Any) -> Array:
    """How many tokens of x are real, per example. Raises if they are known not to fit."""
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must come from KVCache.create, got {type(cache).__name__}.")
    batch, seq = x_shape[:-2], x_shape[-2]
    if batch != cache.lengths.shape:
        raise ValueError(
            f"x has shape {x_shape}, read as [..., seq, d_model], but the cache is for batch "
            f"{cache.lengths.shape}. One token per example is x[:, None], and x without a batch "
            "needs batch=()."
        )
    counts = as_integers("lengths", seq if lengths is None else lengths)
    if counts.shape not in ((), batch):
        raise ValueError(f"lengths must have shape {batch}, one per example, got {counts.shape}.")
    new, old = concrete(seq if lengths is None else lengths), concrete(cache.lengths)
    if new is not None and ((new < 0) | (new > seq)).any():
        raise ValueError(f"lengths must lie between 0 and x's {seq} tokens, got {new.tolist()}.")
    needed = None if new is None or old is None or cache.window is not None else old + new
    if needed is not None and needed.max(initial=0) > cache.capacity:
        raise ValueError(
            f"The cache would overflow: its capacity is {cache.capacity} and the examples need "
            f"{needed.tolist()}. Give it a larger capacity, or a window so that it rolls."
        )
    return jnp.broadcast_to(counts.astype(jnp.int32), batch)


def append(
    cache: KVCache, k: Array, v: Array, counts: Array, options: Options
) -> tuple[KVCache, Array, Array, Options]:
    """Store the first `counts` new tokens. Also returns what their queries attend to, and how."""
    _check_fits(cache, k, v, options)
    seq, capacity, start = k.shape[-2], cache.capacity, cache.lengths
    overflowed = cache.overflowed | (counts < 0) | (counts > seq)
    if cache.window is None:
        overflowed |= start + counts > capacity
    end = start + jnp.where(overflowed, 0, counts)

    new = start[..., None] + jnp.arange(seq, dtype=jnp.int32)
    kept = (new < end[..., None]) & (new >= end[..., None] - capacity)
    slots = jnp.where(kept, new % capacity, capacity)
    k, v = k.astype(cache.k.dtype), v.astype(cache.v.dtype)
    stored = KVCache(
        _write(cache.k, k, slots), _write(cache.v, v, slots), end, overflowed, cache.window
    )

    mask = intersect(options.mask, masks.window(cache.window), Lengths(end))
    options = options.replace(mask=mask, q_offset=start, q_offset_is_zero=False)
    if cache.window is None:
        return stored, stored.k, stored.v, options
    if cache.window + seq <= capacity:
        k, v, positions = stored.k, stored.v, _positions(stored)
    else:  # the later tokens have overwritten keys that the earlier ones need
        k, v = jnp.concatenate([cache.k, k], -2), jnp.concatenate([cache.v, v], -2)
        positions = jnp.concatenate([_positions(cache), new], -1)
    mask = intersect(mask, Padding(positions >= 0))
    return stored, k, v, options.replace(mask=mask, key_positions=positions)


def _positions(cache: KVCache) -> Array:
    """The position of the token in each slot: negative if there is none yet."""
    last = cache.lengths[..., None] - 1
    return last - (last - jnp.arange(cache.capacity, dtype=jnp.int32)) % cache.capacity


def _write(stored: Array, new: Array, slots: Array) -> Array:
    """Put the new rows in their slots, and drop those whose slot is the capacity."""

    def one_example(stored: Array, new: Array, slots: Array) -> Array:
        # One more row to drop: XLA turns a scatter of a single row into a copy of the cache.
        slots = jnp.append(slots, stored.shape[1])
        return stored.at[:, slots].set(jnp.pad(new, [(0, 0), (0, 1), (0, 0)]), mode="drop")

    write = one_example  # not through map_axes, whose squeezing makes XLA copy the cache too
    for _ in stored.shape[:-3]:
        write = jax.vmap(write)
    arrays = stored, new, slots[..., None, :]
    return on_shards(lambda arrays: write(*arrays), arrays, stored.ndim - 1)


def _check_fits(cache: KVCache, k: Array, v: Array, options: Options) -> None:
    held, given = head_sizes(cache.k, cache.v), head_sizes(k, v)
    if held != given:
        raise ValueError(
            f"The cache has (num_kv_heads, d_k, d_v) = {held}, but the layer makes {given}. "
            "Create the cache with the layer's sizes."
        )
    parts = () if options.mask is None or cache.window is None else options.mask.parts()
    if any(isinstance(part, Dense | Segments) for part in parts):
        raise ValueError(
            "A rolling cache reuses its slots, so it takes no mask with one entry per key. Pad on "
            "the right and pass lengths=, or look keys up by position with masks.from_fn."
        )
