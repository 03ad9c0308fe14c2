"""One step of decoding: store the new keys and values, and attend to all that is held."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jattn import masks
from jattn._core.checks import check_keywords
from jattn._core.qwix import without_qwix
from jattn._dispatch.attention import attend
from jattn._dispatch.options import Options, as_qkv, grid_of
from jattn._engine import sharding
from jattn.cache import KVCache
from jattn.cache._checks import head_sizes
from jattn.cache._slots import Ring, count_from, write
from jattn.cache._step import Step, prefixes
from jattn.masks._kinds import Dense, Lengths, Padding, Segments, intersect

Reading = tuple[Array, Array, Options]
"""The keys and values that the new queries attend to, and how."""

_OPTIONS = ("mask", "bias", "score_mod", "sinks", "scale", "dropout_rate", "rng", "precision")
_KEYWORDS = (*_OPTIONS, "backend", "return_lse", "lengths", "causal", "layer")


@without_qwix
def decode(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | None,
    cache: KVCache,
    lengths: ArrayLike | None = None,
    *,
    causal: bool = True,
    layer: ArrayLike | None = None,
    **options: Any,
) -> tuple[Any, KVCache]:
    """Attention for the next tokens of each example: a prompt, a chunk or a single one.

    Args:
        q, k, v: the new tokens' own, as for `attention`. The first stands at `cache.lengths`, so
            turn q and k with RoPE from there on. With `v=None` and a cache with `d_v=0`, the keys
            are the values too and are stored once, as in latent attention.
        lengths: how many of each example's tokens are real. The others are not stored, and give
            zeros.
        causal: if False, the mask alone decides among the stored and new tokens.
        layer: which entry to use of a cache with `batch=(layers, ...)`. It may be traced.
        **options: those of `attention`, less `q_offset`. The keys of a mask or bias array are the
            cache's slots.

    Returns:
        What `attention` would, and the cache with the tokens added.

    >>> cache = jattn.KVCache.create(batch=2, capacity=16, num_kv_heads=4, d_k=8)
    >>> q = k = v = jnp.ones((2, 4, 5, 8))
    >>> output, cache = decode(q, k, v, cache, jnp.array([5, 3]))
    >>> output.shape, cache.lengths.tolist()
    ((2, 4, 5, 8), [5, 3])
    """
    if "q_offset" in options:
        raise TypeError("decode takes no q_offset: the cache places the tokens.")
    check_keywords("decode", options, _KEYWORDS)
    keys_only = v is None
    q, k, v = as_qkv(q, k, k if keys_only else v)
    v = v[..., :0] if keys_only else v
    grid = grid_of(q, k, v)
    if (grid.q_len, grid.batch) != (grid.k_len, k.shape[:-3]):
        raise ValueError(
            f"decode needs a query, a key and a value for each new token, got q {q.shape} and "
            f"k {k.shape}, read as [..., heads, seq, d]. The earlier tokens come from the cache."
        )
    checked = Options.of((*grid.batch, grid.q_len), **options)
    step = Step.of(cache, grid.batch, grid.q_len, lengths, causal, layer, checked.mask)
    return _compiled(q, k, v, cache, step, checked)


@jax.jit
def _compiled(*args: Any) -> tuple[Any, KVCache]:
    with sharding.on_mesh_of(args):
        return advance(*args)[:2]


def advance(
    q: Array, k: Array, v: Array, cache: KVCache, step: Step, options: Options
) -> tuple[Any, KVCache, Reading]:
    """`decode` once its arguments are checked. Also gives what the queries read."""
    _check_fits(cache, k, v, options)
    real = step.real(q.shape[-2])[..., None, :]
    q = jnp.where(real[..., None], q, 0)
    if step.layer is None:
        cache, reading = _append(cache, k, v, step, options)
        result = attend(q, *reading)
    else:
        result, cache, reading = _advance_in_stack(q, k, v, cache, step, options)
    loud = step.overflowed(cache)[..., None, None]

    def finish(rows: Array, padding: float) -> Array:
        own = range(real.ndim, rows.ndim)
        rows = jnp.where(jnp.expand_dims(real, own), rows, padding)
        return jnp.where(jnp.expand_dims(loud, own), jnp.nan, rows)

    paddings = (0, -jnp.inf) if isinstance(result, tuple) else 0
    return jax.tree.map(finish, result, paddings), cache, reading


def _append(
    cache: KVCache, k: Array, v: Array, step: Step, options: Options
) -> tuple[KVCache, Reading]:
    seq, start = k.shape[-2], cache.lengths
    overflowed = cache.overflowed
    for flags, _ in step.problems(cache, start, seq, options.mask):
        overflowed |= flags
    end = start + jnp.where(overflowed, 0, step.counts)

    new, positions = cache._encode(k, v), count_from(start, seq)
    ring = Ring(cache.capacity, cache.keep)
    slots = jnp.where(ring.holds(positions, end), ring.slots(positions), cache.capacity)
    contents = jax.tree.map(lambda old, rows: write(old, rows, slots), cache._contents, new)
    stored = cache.replace(**contents, lengths=end, overflowed=overflowed)

    # An example without new tokens reads nothing, so that it costs nothing.
    filled = Lengths(jnp.where(end > start, end, 0))
    mask = intersect(options.mask, _reach(cache, step.causal, options.mask), filled)
    options = options.replace(mask=mask, q_offset=start, q_offset_is_zero=False)
    if cache.window is not None:
        if not jax.export.is_symbolic_dim(seq) and cache.window + seq <= ring.size:
            positions = ring.positions(end)
        else:  # the later tokens have overwritten keys that the earlier ones need
            axis = start.ndim + 1
            contents = jax.tree.map(partial(_join, axis=axis), cache._contents, new)
            positions = jnp.concatenate([ring.positions(start), positions], -1)
        mask = intersect(mask, Padding(positions >= 0))
        options = options.replace(mask=mask, key_positions=positions)
    if cache.v.shape[-1] == 0:  # the keys are the values too
        contents = contents | {"v": contents["k"], "v_scale": contents.get("k_scale")}
    return stored, (contents.pop("k"), contents.pop("v"), options.replace(**contents))


def _join(old: Array, new: Array, axis: int) -> Array:
    return sharding.on_shards(lambda both: jnp.concatenate(both, axis), (old, new), axis + 1)


def _reach(cache: KVCache, causal: bool, mask: masks.Mask | None) -> masks.Mask | None:
    """The keys that a token may read, before the caller's mask takes any away."""
    opened = None
    for prefix, _ in prefixes(mask):
        opened = prefix if opened is None else opened | prefix
    in_order = causal and opened is None
    recent = masks.window(cache.window, 0 if in_order else None)
    if cache.keep:
        recent = (recent | masks.lengths(cache.keep)) & masks.window(None, 0 if in_order else None)
    return intersect(recent, opened if causal else None)


def _advance_in_stack(
    q: Array, k: Array, v: Array, stack: KVCache, step: Step, options: Options
) -> tuple[Any, KVCache, Reading]:
    """Taking a layer out of the stack copies it. So give the other layers no tokens instead."""
    layers, alone = len(stack.lengths), step.replace(layer=None)
    if layers * math.prod(q.shape[-3:-1]) > math.prod(stack.k.shape[-3:-1]):
        # So many queries that a set for each layer would outweigh the copy.
        cache, reading = _append(step.own(stack), k, v, alone, options)
        stack = jax.tree.map(lambda x, own: x.at[step.layer].set(own, mode="drop"), stack, cache)
        return attend(q, *reading), stack, reading

    def one_layer(cache: KVCache, index: Array) -> tuple[KVCache, Reading]:
        counts = jnp.where(index == step.layer, step.counts, 0)
        return _append(cache, k, v, alone.replace(counts=counts), options)

    stack, readings = jax.vmap(one_layer)(stack, jnp.arange(layers, dtype=jnp.int32))
    results = jax.vmap(lambda k, v, each: attend(q, k, v, each.replace(stacked=True)))(*readings)
    return step.own(results), stack, step.own(readings)


def _check_fits(cache: KVCache, k: Array, v: Array, options: Options) -> None:
    held, given = head_sizes(cache.k, cache.v), head_sizes(k, v)
    if held != given:
        raise ValueError(
            f"The cache has (num_kv_heads, d_k, d_v) = {held}, but the new tokens have {given}. "
            "Create the cache with the layer's sizes."
        )
    parts = () if options.mask is None else options.mask.parts()
    by_slot = options.bias is not None or any(isinstance(part, Dense | Segments) for part in parts)
    if by_slot and cache.window is not None:
        raise ValueError(
            "A rolling cache reuses its slots, so it takes no mask or bias with one entry per key. "
            "Pad on the right and pass lengths=, or look keys up by position with from_fn."
        )
