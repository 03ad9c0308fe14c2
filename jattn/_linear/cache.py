"""What a `LinearAttention` layer keeps between decoding steps."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import serialization, struct
from jax import Array, lax
from jax.typing import ArrayLike

from jattn._core.checks import as_counts
from jattn._core.export import register_for_export
from jattn._linear.layouts import take
from jattn.cache._arguments import (
    as_order,
    as_place,
    as_reset_flags,
    fit_in_all_layers,
    per_example,
    raise_if_overflowed,
)
from jattn.cache._rows import where_rows
from jattn.cache._state import split_as, with_auto_axes


class LinearCache(struct.PyTreeNode):
    """One linear layer's memory, whose size does not depend on length. Make it with `init_cache`.

    Its shapes never change, so it can be a `lax.scan` carry, and is updated in place if donated.
    Each method returns a new cache. What cannot be done raises a ValueError, or under `jax.jit`
    sets `overflowed` for the example concerned.

    Attributes:
        state: [batch, heads, d_k, d_v], after all but the last `rewindable` tokens.
        inputs: what the projections gave for the last tokens, [batch, n, heads, width]. The
            convolution needs a few, and the state is brought up to date from the others.
        lengths: [batch], the number of tokens that each example has had.
        rewindable: [batch], how many of those `rewind` can take back.
        overflowed: [batch]. Nothing more is stored for such an example, and its outputs are NaN
            until `reset`.
    """

    state: Array
    inputs: dict[str, Array]
    lengths: Array
    rewindable: Array
    overflowed: Array

    def fits(self, lengths: ArrayLike) -> Array:
        """Which examples a step of these lengths can serve: all that have not overflowed."""
        return fit_in_all_layers(lengths, self.lengths.shape, lambda n: ~self.overflowed & (n >= 0))

    def rewind(self, n: ArrayLike, keep: None = None) -> "LinearCache":
        """Forget the last `n` tokens: an int, or one per example.

        It can go back as far from an example's greatest length as `init_cache(rewind=)` allowed.
        """
        if keep is not None:
            raise ValueError(
                "A linear layer cannot keep some of the tokens that it takes back, as each one "
                "depends on all before it. Rewind them all, and decode the accepted ones again."
            )
        count = per_example("n", as_counts("n", n), self.lengths.shape)
        cache = _edit(_rewind, self, count)
        why = (
            f"n must lie between 0 and each example's length, and at most {self._most_rewound} "
            "tokens can be taken back. For more, make the cache with init_cache(rewind=...)"
        )
        raise_if_overflowed(self, cache, why)
        return cache

    def reset(self, where: ArrayLike) -> "LinearCache":
        """Empty the examples where this is True, and clear their `overflowed`."""
        return _edit(_reset, self, as_reset_flags(where, self.lengths.shape))

    def reorder(self, indices: ArrayLike) -> "LinearCache":
        """Example i of the result is example `indices[i]`. Their number may change."""
        return _edit(_reorder, self, as_order(indices, self.lengths.shape))

    def insert(self, index: ArrayLike, other: "LinearCache") -> "LinearCache":
        """Put the examples of `other` in place from `index` on."""
        if not isinstance(other, LinearCache):
            raise TypeError(f"other must be a LinearCache, got {type(other).__name__}.")
        place = as_place(index, self.lengths.shape, other.lengths.shape)
        kinds = [(cache.state.dtype.name, cache._sizes) for cache in (self, other)]
        if kinds[0] != kinds[1]:
            raise ValueError(
                "Both caches must come from the same layer's init_cache, with the same dtype and "
                f"rewind, got {kinds[0]} and {kinds[1]}."
            )
        return _edit(_insert, self, place, other)

    @property
    def _most_rewound(self) -> int:
        return self.inputs["beta"].shape[-3] if "beta" in self.inputs else 0

    @property
    def _sizes(self) -> dict[str, tuple[int, ...]]:
        return {name: x.shape[-3:] for name, x in {"state": self.state, **self.inputs}.items()}


def _edit(fn: Any, cache: LinearCache, *arguments: Any) -> LinearCache:
    return with_auto_axes(fn, split_as(cache), cache, *arguments)


@jax.jit
def _rewind(cache: LinearCache, count: Array) -> LinearCache:
    overflowed = cache.overflowed | (count < 0) | (count > cache.rewindable)
    count = jnp.where(overflowed, 0, count)

    def moved(x: Array) -> Array:
        return take(x, lax.broadcasted_iota(jnp.int32, x.shape[:-2], count.ndim) - count[..., None])

    inputs = jax.tree.map(moved, cache.inputs)
    return LinearCache(
        cache.state, inputs, cache.lengths - count, cache.rewindable - count, overflowed
    )


@jax.jit
def _reset(cache: LinearCache, flags: Array) -> LinearCache:
    return jax.tree.map(lambda x: where_rows(~flags, x, jnp.zeros_like(x)), cache)


@jax.jit
def _reorder(cache: LinearCache, indices: Array) -> LinearCache:
    axis = cache.lengths.ndim - 1
    missing = (indices < 0) | (indices >= cache.lengths.shape[axis])
    cache = jax.tree.map(lambda x: jnp.take(x, indices, axis, mode="clip"), cache)
    return cache.replace(overflowed=cache.overflowed | missing[(None,) * axis])


@jax.jit
def _insert(cache: LinearCache, index: Array, other: LinearCache) -> LinearCache:
    axis = cache.lengths.ndim - 1
    fits = (index >= 0) & (index <= cache.lengths.shape[axis] - other.lengths.shape[axis])
    other = other.replace(overflowed=other.overflowed | ~fits)
    return jax.tree.map(
        lambda x, new: lax.dynamic_update_slice_in_dim(x, new, index, axis), cache, other
    )


def _restore(template: LinearCache, saved: dict[str, Any]) -> LinearCache:
    """Flax itself would drop the inputs that the template lacks, and with them some tokens."""
    if saved.keys() != vars(template).keys():
        raise ValueError(f"The saved cache has {sorted(saved)}, so it is not a linear layer's.")
    cache = LinearCache(**saved)
    if cache._sizes != template._sizes:
        raise ValueError(
            f"The saved cache holds {cache._sizes} for each example, but this one "
            f"{template._sizes}. Restore it into one from the same layer, with the same rewind."
        )
    return cache


serialization.register_serialization_state(
    LinearCache, lambda cache: serialization.to_state_dict(vars(cache)), _restore, override=True
)
LinearCache.__module__ = "jattn"  # where pickles and help() name it
register_for_export(LinearCache)
