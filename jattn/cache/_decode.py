"""One step of decoding: check it, append the new tokens, and attend to all that is held."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jattn._core.checks import as_array, check_floating, check_keywords
from jattn._core.grid import Grid
from jattn._core.qwix import without_qwix
from jattn._dispatch.options import Options, grid_of
from jattn._engine.sharding import shards
from jattn.cache import _append
from jattn.cache._arguments import head_sizes
from jattn.cache._attend import Queries
from jattn.cache._codecs import codec_for
from jattn.cache._later_keys import conflicts, may_hide_order, opening_terms, readable_slots
from jattn.cache._mask_arrays import for_group
from jattn.cache._slots import slots_of
from jattn.cache._state import (
    State,
    calibration,
    edit,
    of_layer,
    sizes,
    split_as,
    stored,
    with_auto_axes,
    with_layer,
)
from jattn.cache._step import Step, StepArguments, check_slots_are_positions
from jattn.cache._storage import Rows
from jattn.cache._tokens import Group, Tokens

_OPTIONS = ("mask", "bias", "score_mod", "sinks", "scale", "dropout_rate", "rng", "precision")
_KEYWORDS = (*_OPTIONS, "backend", "return_lse", "lengths", "causal", "layer", "example_ids")


@without_qwix
def decode(
    q: ArrayLike,
    k: ArrayLike | None,
    v: ArrayLike | None,
    cache: State,
    lengths: ArrayLike | None = None,
    *,
    causal: bool = True,
    layer: ArrayLike | None = None,
    example_ids: ArrayLike | None = None,
    **options: Any,
) -> tuple[Any, Any]:
    """Attention for the next tokens of each example: a prompt, a chunk or a single one.

    Args:
        q, k, v: the new tokens' own, as for `attention`. The first stands at `cache.lengths`, so
            rotate q and k with RoPE from there on. With `v=None` and a cache with `d_v=0`, the keys
            are the values too and are stored once, as in latent attention. With `k=None` and
            `v=None` nothing is stored, and the queries are those of the last tokens that were.
        cache: a `KVCache`.
        lengths: how many of each example's tokens are real. The others are not stored, and give
            zeros.
        causal: if False, the mask alone decides among the stored and new tokens.
        layer: which entry to use of a cache with `batch=(layers, ...)`. It may be traced.
        example_ids: [tokens], for a packed step, whose q, k and v have no batch axis. It gives each
            token's example, or -1 for padding. An example's tokens are adjacent.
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
    q, stores = as_array("q", q), k is not None or v is not None
    new = _as_keys_and_values(k, v) if stores else (q, q)
    grid = grid_of(q, *new)
    if (grid.q_len, grid.batch) != (grid.k_len, new[0].shape[:-3]):
        raise ValueError(
            f"decode needs a query, a key and a value for each new token, got q {q.shape} and "
            f"k {new[0].shape}, read as [..., heads, seq, d]. Earlier tokens come from the cache."
        )
    k, v = new if stores else (None, None)
    arguments = StepArguments(cache, lengths, causal, layer, example_ids)
    checked, step = arguments.check((*grid.batch, grid.q_len), stores, options)
    result, changes = _compiled_step(q, k, v, cache, step, checked)
    after = cache.replace(**changes)
    step.raise_if_failed(cache, after, checked)
    return result, after


@without_qwix
def append(cache: State, k: Any, v: Any, lengths: Any, layer: Any, example_ids: Any) -> Any:
    """`KVCache.append`"""
    k, v = _as_keys_and_values(k, v)
    grid = grid_of(k, k, v)
    arguments = StepArguments(cache, lengths, True, layer, example_ids)
    _, step = arguments.check((*grid.batch, grid.k_len), stores=True, options={})
    after = _compiled_append(k, v, cache, step)
    step.raise_if_failed(cache, after)
    return after


def _as_keys_and_values(k: Any, v: Any) -> tuple[Array, Array]:
    if k is None:
        raise TypeError("k is None. To read without storing, pass None for both k and v.")
    k = as_array("k", k)
    check_floating(k=k)
    return k, k[..., :0] if v is None else as_array("v", v)


@jax.jit
def _compiled_step(q: Array, k: Any, v: Any, cache: State, step: Step, options: Options) -> Any:
    with shards.on_mesh_of((q, k, v, cache, step, options)):
        result, after, _ = advance(q, k, v, cache, step, options)
    # Only what has changed, as whatever a compiled function returns is a copy.
    return result, {name: x for name, x in vars(after).items() if x is not vars(cache)[name]}


@jax.jit
def _compiled_append(*args: Any) -> State:
    with shards.on_mesh_of(args):
        return append_tokens(*args)


def append_tokens(k: Array, v: Array, stack: State, step: Step) -> Any:
    """`append` once its arguments are checked."""

    def run(k: Array, v: Array, stack: State, step: Step) -> State:
        cache, tokens = _checked(stack, step)
        return with_layer(stack, _encode_and_write(cache, None, k, v, tokens, None)[0])

    arguments = k, v, stack, step
    return (
        run(*arguments)
        if step.example_ids is None
        else with_auto_axes(run, split_as(stack), *arguments)
    )


def advance(
    q: Array, k: Any, v: Any, stack: State, step: Step, options: Options
) -> tuple[Any, Any, Any]:
    """`decode` once its arguments are checked. Also gives the `Queries`, unless they are packed."""
    if step.example_ids is None:
        return _store_and_attend(q, k, v, stack, step, options)
    specs = jax.P(*shards.type_spec(q)[:1]), split_as(stack)
    arguments = q, k, v, stack, step, options
    result, after = with_auto_axes(lambda *x: _store_and_attend(*x)[:2], specs, *arguments)
    return result, after, None


def _store_and_attend(
    q: Array, k: Any, v: Any, stack: State, step: Step, options: Options
) -> tuple[Any, State, Queries]:
    queries = store(q, k, v, stack, step, options)
    result, after = queries.attend(), with_layer(stack, queries.cache)
    ready = ready_after(jax.tree.leaves(result)[0], after)
    paddings = (0, -jnp.inf) if options.return_lse else 0
    result = jax.tree.map(lambda x, p: step.padded_with(x, p, after, q.ndim - 2), result, paddings)
    return result, ready, queries


def store(q: Array, k: Any, v: Any, stack: State, step: Step, options: Options) -> Queries:
    """Check a step and append its tokens, if it has any."""
    kv_heads, d_k, _ = sizes(stack)
    if q.shape[-1] != d_k or q.shape[-3] % kv_heads:
        raise ValueError(
            f"The cache has {kv_heads} key/value heads of width {d_k}, which do not suit q "
            f"{q.shape}, read as [..., heads, seq, d]. Create the cache with the layer's sizes."
        )
    if options.bias is not None:
        check_slots_are_positions(stack)
    grid = Grid(step.batch, kv_heads, q.shape[-3] // kv_heads, step.seq, stack.capacity)
    cache, tokens = _checked(stack, step)
    start, displaced = step.start(cache, tokens), None
    q = jnp.where(tokens.real[..., None, :, None], q, 0) if step.is_ragged else q
    if step.causal and (opening_terms(options.mask) or may_hide_order(options, step.seq)):
        cache = _refuse_unclear_masks(cache, tokens, start, options, grid=grid)
    tokens = tokens.replace(counts=jnp.where(cache.overflowed, 0, tokens.counts))
    if step.stores:
        readable = _readable(cache, tokens, options, grid)
        cache, tokens, displaced = _encode_and_write(
            cache, q, k, v, tokens, readable, sets_aside=True
        )
    return Queries(q, start, tokens, cache, displaced, step, grid, options)


def ready_after(output: Array, cache: State) -> State:
    """The same cache, but the next write to it has to wait for this output.

    XLA otherwise copies the cache, so that the write and the read can overlap. On several devices,
    waiting would cost a collective.
    """
    mesh = shards.mesh_of([jax.typeof(output)])
    is_alone = mesh.size <= 1 and not shards.may_be_split_by_compiler(mesh)
    if not is_alone or 0 in output.shape:
        return cache
    x = output[(0,) * output.ndim]
    return cache.replace(overflowed=cache.overflowed | ((x < 0) & (x > 0)))


def _checked(stack: State, step: Step) -> tuple[State, Tokens]:
    """This layer's cache, with the examples that cannot take the step marked as overflowed."""
    cache = of_layer(stack, step.layer)
    tokens = step.tokens(cache)
    failed = step.failures(stack, cache, tokens)
    return cache.replace(overflowed=failed), tokens.replace(
        counts=jnp.where(failed, 0, tokens.counts)
    )


def _grid_of(group: Group, grid: Grid) -> Grid:
    if group.tokens is None:
        return grid
    return replace(grid, batch=group.tokens.shape[:1], q_len=group.tokens.shape[1])


@edit
def _refuse_unclear_masks(
    cache: State, tokens: Tokens, start: Array, options: Options, *, grid: Grid
) -> State:
    def of_group(group: Group) -> tuple[Array, Array]:
        own, by_slot = for_group(options, group, grid), slots_of(cache).are_positions
        first, end = (
            group.of_examples(start) + group.offsets,
            group.of_examples(start + tokens.counts),
        )
        return conflicts(own, _grid_of(group, grid), by_slot, first, group.counts, end)

    opens, ordered = map(tokens.any_of, zip(*map(of_group, tokens.groups()), strict=True))
    return cache.replace(overflowed=cache.overflowed | (opens & ordered))


def _readable(cache: State, tokens: Tokens, options: Options, grid: Grid) -> Array | None:
    """For a codec that learns from the keys: the slots that are no padding, if any may be."""

    def find(start: Array, tokens: Tokens, options: Options) -> Array | None:
        group = tokens.with_last_token()
        own = for_group(options, group, grid)
        return readable_slots(own, _grid_of(group, grid), start + group.offsets, group.counts)

    if not calibration(cache):
        return None
    specs = jax.P(*shards.type_spec(cache.lengths))
    return with_auto_axes(find, specs, cache.lengths, tokens, options)


def _encode_and_write(
    cache: State,
    q: Any,
    k: Array,
    v: Array,
    tokens: Tokens,
    readable: Any,
    sets_aside: bool = False,
) -> tuple[State, Tokens, Rows | None]:
    """The cache with the tokens, those that found room, and the keys that they displaced."""
    if sizes(cache) != head_sizes(k, v):
        raise ValueError(
            f"The cache has (num_kv_heads, d_k, d_v) = {sizes(cache)}, but the new tokens have "
            f"{head_sizes(k, v)}. Create the cache with the layer's sizes."
        )
    codec, displaced = codec_for(cache.k.dtype), None
    cache, tokens = _append.reserve(cache, tokens)
    cache = codec.calibrate(cache, q, k, tokens, readable)
    rows = {n: x for n, x in codec.encode(cache, k, v, tokens).items() if n in stored(cache)}
    if cache.positions is not None:
        positions = (tokens.spread(cache.lengths) + tokens.offsets)[..., None, :]
        rows["positions"] = positions + jnp.zeros_like(k[..., 0], jnp.int32)
    if sets_aside and slots_of(cache).displaces(tokens.seq):
        rows, displaced = _append.set_aside(cache, rows, tokens)
    cache = _append.write(cache, rows, tokens)
    if cache.oldest is not None:
        cache = _append.release_old_pages(cache, tokens.counts)
    return cache, tokens, displaced
