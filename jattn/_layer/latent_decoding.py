"""A step of `LatentAttention`: its two ways to attend, and its indexer's choice among the slots.

Absorbed, the keys' projection moves to the queries and the values' to the output. All heads then
read the cache as it is, but each pair costs several times the arithmetic. So an example that has
nothing stored yet runs expanded, on keys and values made from its new tokens alone.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jattn._core.checks import INT32_MAX
from jattn._dispatch.attention import attend
from jattn._dispatch.options import Options
from jattn._dispatch.select_keys import choose_keys
from jattn._engine.keys import Keys
from jattn._engine.sharding.shards import type_spec
from jattn._layer.compressed import Compressed, join_rotary_key
from jattn._layer.decoding import placed, sown_by_slot
from jattn._layer.heads import Intermediates, Projected, Sow, compiled
from jattn._layer.indexer import Indexer, among_candidates, reading_only
from jattn._layer.projection import project
from jattn.cache import KVCache
from jattn.cache._attend import Queries
from jattn.cache._decode import ready_after, store
from jattn.cache._mask_arrays import with_more_slots
from jattn.cache._slots import slots_of
from jattn.cache._state import calibration, split_as, stored, with_auto_axes, with_layer
from jattn.cache._step import Step
from jattn.cache._storage import entry_for_each
from jattn.cache._tokens import Group
from jattn.masks._kinds import Mask, has_entry_per_key
from jattn.masks._selected import Selected

_SHORTEST_PROMPT = 16  # for fewer tokens, the projections outweigh attention either way


class UpProjections(NamedTuple):
    """From the latent to each head, as matrices of [latent_rank, heads, d]."""

    key: Array
    value: Array


@compiled
def decode_latent(
    new: Compressed,
    up: UpProjections,
    options: Options,
    cache: KVCache,
    step: Step,
    *,
    sow: Sow,
    top: int | None,
) -> tuple[Array, KVCache, Intermediates, Array | None]:
    """The output projection's input, the cache, what to sow, and the slots that were chosen."""
    positions = step.positions(cache)
    new = jax.tree.map(
        lambda x: placed(x, positions) if isinstance(x, Projected) else x,
        new,
        is_leaf=lambda x: isinstance(x, Projected),
    )
    if options.scale is None and options.array_scale is None:
        options = options.replace(scale=new.q.values.shape[-1] ** -0.5)  # not the absorbed width's
    run, arguments = partial(_decode, sow=sow, top=top), (new, up, options, cache, step)
    if step.example_ids is None:
        return run(*arguments)
    specs: Any = jax.P(*type_spec(new.q.values)), split_as(cache), {}, jax.P() if top else None
    return with_auto_axes(run, specs, *arguments)


def _decode(
    new: Compressed,
    up: UpProjections,
    options: Options,
    cache: KVCache,
    step: Step,
    sow: Sow,
    top: int | None,
) -> Any:
    latent = Projected(new.latent[0][..., None, :], new.latent[1])
    k = join_rotary_key(latent, new.rotary_key).heads()
    v = k[..., :0] if new.indexer is None else new.indexer.k.heads()
    # Only an int8 cache looks at the queries here, to calibrate.
    queries = store(_absorb(new.q, up, options), k, v, cache, step, options)
    chosen, among_stored = None, queries
    if new.indexer is not None and top:
        chosen = _choose_slots(new.indexer, queries, with_layer(cache, queries.cache), top)
        among_stored = queries._replace(
            cache=queries.cache.replace(**dict.fromkeys(stored(cache).keys() & {"v", "v_scale"})),
            options=reading_only(chosen, cache.capacity, options),
        )

    absorbed = partial(_attend_absorbed, new, up)
    if _may_expand(step, options, top):
        among_new = (
            queries
            if chosen is None
            else queries._replace(options=reading_only(chosen, step.seq, options))
        )
        is_first = queries.start == 0
        heads = _for_examples(~is_first, absorbed, among_stored)
        heads += _for_examples(is_first, partial(_attend_expanded, new, up), among_new)
    else:
        heads = absorbed(among_stored)
    after = with_layer(cache, ready_after(heads, queries.cache))
    sown = sown_by_slot(among_stored if step.example_ids is None else None, sow)
    return step.padded_with(heads, 0, after, heads.ndim - 3), after, sown, chosen


def _may_expand(step: Step, options: Options, top: int | None) -> bool:
    if jax.export.is_symbolic_dim(step.seq) or step.seq < _SHORTEST_PROMPT:
        return False
    # A packed step's new keys do not lie in the order of any example's slots.
    by_slot = has_entry_per_key(options.mask) or options.bias is not None
    return step.example_ids is None or not (by_slot or (top and top < step.seq))


def _for_examples(flags: Array, attend: Callable[[Queries], Array], queries: Queries) -> Array:
    """`attend` for these examples, and zeros for the others. It runs only if there are any."""
    tokens = queries.tokens.replace(counts=jnp.where(flags, queries.tokens.counts, 0))

    def run() -> Array:
        return jnp.where(tokens.real[..., None, None], attend(queries._replace(tokens=tokens)), 0)

    like = jax.eval_shape(run)
    return jax.lax.cond(tokens.counts.any(), run, lambda: jnp.zeros_like(like))


def _absorb(q: Projected, up: UpProjections, options: Options) -> Array:
    """The queries that give the same scores with the latents as q gives with the heads' keys."""
    plain, rotary = jnp.split(q.values, [q.unrotated], -1)
    key = up.key.astype(plain.dtype)
    moved = jnp.einsum("...hd,rhd->...hr", plain, key, precision=options.precision)
    return q.replace(values=jnp.concatenate([moved, rotary], -1), unrotated=len(key)).heads()


def _attend_absorbed(new: Compressed, up: UpProjections, queries: Queries) -> Array:
    """[..., seq, heads, d_v]"""
    options, real = queries.options, queries.tokens.real[..., None, :, None]
    queries = queries._replace(q=jnp.where(real, _absorb(new.q, up, options), 0))
    mean = calibration(queries.cache).get("k_mean")
    if mean is None or new.indexer is None:
        mixed = queries.attend()
    else:  # beside an indexer's keys, an int8 cache takes off the latents' mean
        mixed, lse = queries._replace(options=options.replace(return_lse=True)).attend()
        mean = queries.tokens.spread_heads(mean).astype(mixed.dtype)
        mixed += jnp.where(lse[..., None] == -jnp.inf, 0, mean)
    latents, value = jnp.where(real, mixed[..., : len(up.value)], 0), up.value.astype(mixed.dtype)
    return jnp.einsum("...hsr,rhd->...shd", latents, value, precision=options.precision)


def _attend_expanded(new: Compressed, up: UpProjections, queries: Queries) -> Array:
    """[..., seq, heads, d_v], for examples whose only tokens are the new ones."""
    (latent, finite), tokens, precision = new.latent, queries.tokens, queries.options.precision
    k, v = (
        Projected(project(latent, each, None, from_heads=False, precision=precision), finite)
        for each in up
    )
    q, keys = new.q.heads(), Keys(join_rotary_key(k, new.rotary_key).heads(), v.heads())

    def of_group(group: Group) -> Array:
        options = queries.options_for(group).replace(seq_major=True)
        if tokens.examples is None:
            return attend(q, keys, _first_slots(options, queries.cache.capacity, tokens.seq))
        examples = group.of_examples(jnp.arange(len(tokens.counts), dtype=jnp.int32))
        is_own = (examples[:, None] == tokens.examples[None]) & tokens.real[None]
        own = keys.map_stored(lambda x: x[None, None]).replace(
            positions=jnp.where(is_own, tokens.offsets[None], -1), entry=entry_for_each(examples, 0)
        )
        return attend(group.queries(q), own, options)

    return tokens.ungroup([of_group(group) for group in tokens.groups()]).swapaxes(-2, -3)


def _first_slots(options: Options, capacity: int, count: int) -> Options:
    """The mask and the bias for the first `count` slots."""

    def cut(part: Any) -> Any:
        if not isinstance(part, Selected):
            return part
        first = part.indices * part.k_block
        return part.replace(
            indices=jnp.where((first >= count) & (first < capacity), -1, part.indices)
        )

    mask = jax.tree.map(cut, options.mask, is_leaf=lambda x: isinstance(x, Selected))
    return with_more_slots(options.replace(mask=mask), capacity, count)


def _choose_slots(indexer: Indexer, queries: Queries, after: Any, top: int) -> Array:
    """[..., 1, seq, top], among all the tokens that the cache holds after the step."""
    step, tokens = queries.step, queries.tokens
    if queries.displaced is not None:
        raise ValueError(
            f"An indexer chooses among the keys that the cache holds, and these {step.seq} tokens "
            f"would overwrite some that they read. Give the cache a capacity of keep + window + "
            f"{step.seq}, or decode fewer tokens at a time."
        )
    _, k, positions = after.read(step.layer)
    keys, order = Keys(k, k), None
    if not slots_of(after).are_positions:  # a tie goes to the earlier token, wherever it lies
        order = jnp.argsort(jnp.where(positions < 0, INT32_MAX, positions)).astype(jnp.int32)
        k = jnp.take_along_axis(k, order[..., None], -2)
        keys = Keys(k, k, positions=jnp.take_along_axis(positions, order, -1))
    q, weights = indexer.q.heads(), indexer.weights.mT

    def of_group(group: Group, masked: Queries) -> Array:
        own, options = jax.tree.map(group.of_examples, keys), masked.options_for(group)
        chosen = choose_keys(group.queries(q), own, group.queries(weights), options, top)
        if order is None:
            return chosen
        slots = jnp.take_along_axis(group.of_examples(order)[..., None, :], chosen, -1)
        return jnp.where(chosen < 0, chosen, slots)

    def choose_by(mask: Mask | None) -> Array:
        masked = queries._replace(options=Options.of((*step.batch, step.seq)).replace(mask=mask))
        return tokens.ungroup([of_group(group, masked) for group in tokens.groups()])

    chosen = among_candidates(choose_by, queries.options)
    return jnp.where(tokens.real[..., None, :, None], chosen, -1)
