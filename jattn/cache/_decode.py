"""One step of decoding: store the new keys and values, and attend to all that is held."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jattn._core.checks import check_keywords
from jattn._core.grid import Grid
from jattn._core.nan import nan_where
from jattn._core.qwix import without_qwix
from jattn._dispatch.attention import attend
from jattn._dispatch.options import Options, as_qkv, grid_of
from jattn._engine.keys import Keys
from jattn._engine.sharding import shards
from jattn.cache import _edits, _int8, _masks, _pages
from jattn.cache._cache import KVCache
from jattn.cache._calibration import calibrate
from jattn.cache._checks import head_sizes
from jattn.cache._slots import Ring, count_from, with_layer
from jattn.cache._step import Step, check_slots_are_positions
from jattn.masks._kinds import Lengths, intersect

Reading = tuple[Array, Keys, Options]
"""The arguments with which a step calls `attend`."""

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
            rotate q and k with RoPE from there on. With `v=None` and a cache with `d_v=0`, the keys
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
    result, after = _compiled(q, k, v, cache, step, checked)
    step.raise_if_failed(cache, after, grid.q_len, checked.mask)
    return result, after


@jax.jit
def _compiled(*args: Any) -> tuple[Any, KVCache]:
    with shards.on_mesh_of(args):
        return advance(*args)[:2]


def advance(
    q: Array, k: Array, v: Array, cache: KVCache, step: Step, options: Options
) -> tuple[Any, KVCache, Reading]:
    """`decode` once its arguments are checked. Also gives what the queries read."""
    _check_fits(cache, k, v, options)
    real = step.real(q.shape[-2])[..., None, :]
    q = jnp.where(real[..., None], q, 0)
    grid = Grid(step.batch, k.shape[-3], q.shape[-3] // k.shape[-3], q.shape[-2], k.shape[-2])
    failed = _find_problems(cache, step, grid, options)
    if cache._is_int8:
        start, counts = step.select_layer(cache.lengths), jnp.where(failed, 0, step.counts)
        readable = _masks.readable_slots(cache, grid, options, start, counts)
        cache = calibrate(cache, q, k, counts, readable, step)
    rows = _encode(cache, k, v, step)
    before, cache = (
        cache,
        (_append_to_pages if cache._is_paged else _append)(cache, rows, step, failed),
    )
    if cache._is_int8:
        result, reading = _attend_int8(q, before, cache, rows, step, options)
    else:
        result, reading = _attend(q, before, cache, rows, step, options)
    overflowed = step.overflowed(cache)[..., None, None]

    def finish(x: Array, padding: float) -> Array:
        own = range(real.ndim, x.ndim)
        x = jnp.where(jnp.expand_dims(real, own), x, padding)
        return nan_where(jnp.expand_dims(overflowed, own), x)

    paddings = (0, -jnp.inf) if isinstance(result, tuple) else 0
    return jax.tree.map(finish, result, paddings), cache, reading


def _find_problems(cache: KVCache, step: Step, grid: Grid, options: Options) -> Array:
    """The examples that have overflowed, or do so now. Only a lack of pages is found later."""
    (start, used), failed = step.progress(cache), step.select_layer(cache.overflowed)
    for flags, _ in step.problems(cache, start, used, grid.q_len, options.mask):
        failed |= flags
    return failed | _masks.is_refused(cache, grid, options.mask, step.causal, start, step.counts)


def _encode(cache: KVCache, k: Array, v: Array, step: Step) -> dict[str, Array]:
    """The new tokens in the form of the cache's `_contents`."""
    if cache._is_int8:
        rows = _int8.encode(cache, k, v, step)
    else:
        rows = {"k": k.astype(cache.k.dtype), "v": v.astype(cache.v.dtype)}
    if cache._has_positions:
        positions = count_from(step.select_layer(cache.lengths), k.shape[-2])
        rows["positions"] = positions[..., None, :] + jnp.zeros_like(k[..., 0], jnp.int32)
    return rows


def _append(cache: KVCache, rows: dict[str, Array], step: Step, failed: Array) -> KVCache:
    (start, used), counts = step.progress(cache), jnp.where(failed, 0, step.counts)
    ring, places = Ring(cache.capacity, cache.keep), count_from(used, rows["k"].shape[-2])
    slots = jnp.where(ring.holds(places, used + counts), ring.slots(places), cache.capacity)
    cache = _edits.write_rows(cache, rows, slots, step.layer)
    return _with_progress(cache, start + counts, failed, step)


@_edits.compiled
def _append_to_pages(cache: Any, rows: dict[str, Array], step: Step, failed: Array) -> KVCache:
    start, seq = step.select_layer(cache.lengths), rows["k"].shape[-2]
    end = start + jnp.where(failed, 0, step.counts)
    cache, found = _pages.reserve(cache, start, end, seq, 1, step.layer)
    end, places = jnp.where(found, end, start), count_from(start, seq)
    slots = jnp.where(places < end[..., None], places, cache.capacity)
    cache = _edits.write_rows(cache, rows, slots, step.layer)
    return _with_progress(cache, end, failed | ~found, step)


def _with_progress(cache: KVCache, lengths: Array, overflowed: Array, step: Step) -> KVCache:
    return cache.replace(
        lengths=with_layer(cache.lengths, lengths, step.layer),
        overflowed=with_layer(cache.overflowed, overflowed, step.layer),
    )


def _attend(
    q: Array, before: KVCache, cache: Any, rows: dict[str, Array], step: Step, options: Options
) -> tuple[Any, Reading]:
    start, end = step.select_layer((before.lengths, cache.lengths))
    seq, contents, layer = q.shape[-2], cache._contents, step.layer
    mask = intersect(options.mask, _masks.reach(cache, step.causal, options.mask))
    options = options.replace(mask=mask, q_offset=start, q_offset_is_zero=False)
    in_ring = None

    if cache._is_paged:
        slots = cache.page_table.shape[-1] * cache.k.shape[-2]
        options = _masks.with_more_slots(options, cache.capacity, slots)
        contents["page_table"] = cache.page_table
    if cache.window is not None:
        ring = Ring(cache.capacity, cache.keep)
        if not jax.export.is_symbolic_dim(seq) and cache.window + seq <= ring.size:
            positions = ring.positions(end)
        else:  # the later tokens have overwritten keys that the earlier ones need
            join = partial(_join, axis=start.ndim + 1)
            contents, layer = jax.tree.map(join, step.select_layer(before._contents), rows), None
            positions = jnp.concatenate([ring.positions(start), count_from(start, seq)], -1)
        if not cache._has_positions:
            in_ring = positions

    def reading(contents: dict[str, Array], readable: Array) -> Reading:
        fields: dict[str, Any] = dict(contents)
        if cache.v.shape[-1] == 0:  # the keys are the values too
            fields |= {"v": fields["k"], "v_scale": fields.get("k_scale")}
        if cache._is_paged and start.ndim > 1:
            fields = _in_one_pool(fields)
        keys = Keys(**{"positions": in_ring} | fields)
        return q, keys, options.replace(mask=intersect(options.mask, Lengths(readable)))

    readable = jnp.where(end > start, end, 0)  # an example without new tokens costs nothing
    if layer is None:
        own = reading(contents, readable)
        return attend(*own), own
    own = reading(step.select_layer(contents), readable)
    if cache._is_paged and start.ndim > 1:
        return attend(*own), own
    stack = Keys(**contents)
    stack = stack.replace(v=stack.k, v_scale=stack.k_scale) if cache.v.shape[-1] == 0 else stack
    return attend(q, own[1].replace(**stack.stored, entry=layer), own[2]), own


def _attend_int8(
    q: Array, before: KVCache, cache: Any, rows: dict[str, Array], step: Step, options: Options
) -> tuple[Any, Reading]:
    adapted, exact = _int8.adapt_query(cache, q, step, options)
    quicker = _int8.without_needless_shift(exact)
    result, (_, keys, read) = _attend(adapted, before, cache, rows, step, quicker)
    reading = adapted, keys, read.replace(score_mod=exact.score_mod)
    if options.return_lse:
        return (_int8.adapt_output(cache, result[0], q, step), result[1]), reading
    return _int8.adapt_output(cache, result, q, step), reading


def _join(old: Array, new: Array, axis: int) -> Array:
    return shards.on_shards(lambda both: jnp.concatenate(both, axis), (old, new), axis + 1)


def _in_one_pool(fields: dict[str, Any]) -> dict[str, Any]:
    """Join the pools of a cache with several batch axes, which copies them."""
    table = fields.pop("page_table")
    axes, pages = table.ndim - 2, fields["k"].shape[-3]
    pools = jnp.arange(math.prod(table.shape[:axes]), dtype=jnp.int32)
    table = jnp.where(table < 0, -1, table + pages * pools.reshape(*table.shape[:axes], 1, 1))
    joined = jax.tree.map(lambda x: lax.collapse(jnp.moveaxis(x, axes, 0), 1, axes + 2), fields)
    return joined | {"page_table": table}


def _check_fits(cache: KVCache, k: Array, v: Array, options: Options) -> None:
    held, given = cache._head_sizes, head_sizes(k, v)
    if held != given:
        raise ValueError(
            f"The cache has (num_kv_heads, d_k, d_v) = {held}, but the new tokens have {given}. "
            "Create the cache with the layer's sizes."
        )
    if options.bias is not None:
        check_slots_are_positions(cache)
