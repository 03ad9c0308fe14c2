"""`masks.selected` as a list of keys to gather, so that the cost follows what is chosen.

Each block of queries becomes an entry along a new axis of the grid, with a list of its own. The
rest of the mask then applies to the listed keys alone.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._engine.call import Call, KeyList
from jattn.masks._kinds import And, Mask, Or, intersect
from jattn.masks._normal_form import operands
from jattn.masks._selected import Selected

_ROWS_OF_A_TILE = 64  # with fewer queries in a block, the heads of a group join them
# A shorter list is cheap to compare with every key.
_LONG_LIST = 16
# A boolean array may stand in for a list only if it is at most this many times as large.
_MOST_FLAGS_PER_INDEX = 32
# What the loops take to gather a key, in the time of one query and one key. Measured on a CPU.
_GATHERING_IN_LOOPS = 32


class Part(NamedTuple):
    """Attention over some of a call's keys."""

    call: Call
    restore: Callable[[Array], Array] = lambda x: x  # a result per query, to the whole call's grid
    # The other way. With `zeros`, those are what the queries get that only fill the last block.
    regroup: Callable[..., Array] = lambda x, zeros=False: x


def lists_in(call: Call) -> list[Selected]:
    return [] if call.mask is None else [x for x in call.mask.parts() if type(x) is Selected]


def has_selected(call: Call) -> bool:
    return call.mask is not None and _first_gatherable(call.mask) is not None


def split(call: Call, in_loops: bool = False) -> list[Part]:
    """Parts that read disjoint keys. Without `masks.selected`, that is the call itself.

    In `window | selected`, one part reads the window, and the other the listed keys outside it.
    `in_loops` says that no kernel will run the parts.
    """
    call = _with_arrays_for_long_lists(call, in_loops)
    selected = None if call.mask is None else _first_gatherable(call.mask)
    if call.mask is None or selected is None or selected.sizes[1] != call.shape[-1]:
        return [Part(call)]  # a device that sees some of the keys evaluates the mask
    on_list, elsewhere = (_assume(call.mask, selected, value) for value in (True, False))
    terms = [on_list, ~elsewhere if isinstance(elsewhere, Mask) else None]
    listed = _gathered(
        call.replace(mask=intersect(*(x for x in terms if isinstance(x, Mask)))), selected
    )
    if not isinstance(elsewhere, Mask):
        return [listed]
    return [listed, *split(call.replace(mask=elsewhere), in_loops)]


def with_length(x: Array, axis: int, length: int, zeros: bool = False) -> Array:
    """Cuts the queries short, or fills them up with copies of the last, which read no other keys.

    XLA cancels filling and cutting only if both see the same shape, so axes of size 1 come off.
    """
    old = x.shape[axis]
    if length == old:
        return x
    ones = [i for i, size in enumerate(x.shape) if size == 1 and i != axis]
    x, axis = x.squeeze(ones), axis - sum(i < axis for i in ones)
    if length < old:
        return lax.expand_dims(lax.slice_in_dim(x, 0, length, axis=axis), ones)
    last = lax.stop_gradient(lax.slice_in_dim(x, old - 1, old, axis=axis))
    filler = jnp.repeat(jnp.zeros_like(last) if zeros else last, length - old, axis)
    return lax.expand_dims(jnp.concatenate([x, filler], axis), ones)


def _with_arrays_for_long_lists(call: Call, in_loops: bool) -> Call:
    """Only one list can be gathered. For any other, each index is compared with each key."""
    lists = lists_in(call)
    if call.mask is None or not lists:
        return call
    group = call.shape[-3]
    is_gathered = len(lists) == 1 and has_selected(call)

    def faster(part: Any) -> Any:
        if type(part) is not Selected:
            return part
        q_len, k_len = part.sizes  # of the whole call, so that each device does as was foreseen
        heads, *_, rows, n = part.indices.shape[call.positions.rank - 3 :]
        if n < _LONG_LIST or q_len * k_len > _MOST_FLAGS_PER_INDEX * rows * n:
            return part
        sharers = group // heads * min(part.q_block, q_len)
        pays = n * part.k_block * (sharers + _GATHERING_IN_LOOPS) < k_len * sharers
        # One block of queries, as in a step of decoding, is better off reading fewer keys.
        return part if is_gathered and (pays or rows == 1 or not in_loops) else part.as_array()

    return call.replace(mask=jax.tree.map(faster, call.mask, is_leaf=lambda x: type(x) is Selected))


def _first_gatherable(mask: Mask) -> Selected | None:
    """Not one under `~`, which reads nearly all keys."""
    if type(mask) not in (And, Or):
        return mask if type(mask) is Selected and mask.indices.shape[-1] else None
    found = (_first_gatherable(each) for each in operands(mask, type(mask)))
    return next((each for each in found if each is not None), None)


def _assume(mask: Mask, part: Mask, value: bool) -> Mask | bool:
    """What is left of a mask where one of its parts has this value."""
    if not isinstance(mask, And | Or):
        return value if mask is part else mask
    first, second = _assume(mask.first, part, value), _assume(mask.second, part, value)
    for known, other in (first, second), (second, first):
        if isinstance(known, bool):
            return other if known == isinstance(mask, And) else known
    return mask.replace(first=first, second=second)


def _gathered(call: Call, selected: Selected) -> Part:
    axis, q_len = call.positions.rank - 2, call.shape[-2]
    # A device's share of the queries may begin in the middle of a block.
    size = min(selected.q_block, q_len) if selected.sizes[0] == q_len else 1
    count = -(-q_len // size)
    heads_as_rows = size < _ROWS_OF_A_TILE and selected.indices.shape[axis - 1] == 1

    def place(x: Array) -> Array:
        """From [..., group, blocks, queries, ...] to a grid with the blocks as its kv_heads."""
        return x.swapaxes(axis - 1, axis) if heads_as_rows else jnp.expand_dims(x, axis + 1)

    def regroup(x: Any, zeros: bool = False) -> Array:
        if x.shape[axis] == 1:
            return place(jnp.expand_dims(x, axis))
        x = with_length(x, axis, count * size, zeros)
        return place(x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :]))

    def restore(x: Array) -> Array:
        x = x.swapaxes(axis - 1, axis) if heads_as_rows else x.squeeze(axis + 1)
        return with_length(lax.collapse(x, axis, axis + 2), axis, q_len)

    assert selected.rows is not None
    if selected.sizes[0] == q_len:
        blocks = selected.indices[..., 0, 0, :, None, :]
    else:
        blocks = selected.of_rows(selected.rows)
    size_of_keys = min(selected.k_block, call.shape[-1])
    key_list = KeyList(place(jnp.expand_dims(blocks, axis + 1)), size_of_keys, q_len)
    regrouped = jax.tree.map(regroup, call)
    return Part(
        regrouped.replace(key_list=key_list, in_order_at=None, seq_major=False), restore, regroup
    )
