"""Which tokens of self-attention are padding, so that its statistics can leave them out as queries.

A mask hides padding as keys only. But in self-attention the queries are the same tokens, and a
token that no query may read is padding.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jattn._core.additive import is_masked
from jattn._core.grid import Grid
from jattn._core.statistics import Statistics
from jattn._dispatch.attention import attend
from jattn._dispatch.options import Options, grid_of
from jattn._dispatch.statistics import attend_with_statistics
from jattn._engine.keys import Keys
from jattn.masks import _kinds as kinds
from jattn.masks._kinds import And, Dense, Mask, Or, intersect
from jattn.masks._normal_form import operands
from jattn.masks._selected import Selected

# These let each token read itself, or else choose keys by what they hold.
_HIDE_NO_PADDING = kinds.Window, kinds.TracedWindow, kinds.Chunked, kinds.Segments, Selected


def real_statistics(q: Array, keys: Keys, options: Options, top: int, map_size: int) -> Statistics:
    """Those of self-attention, in which a padded query reads nothing."""
    real = _real_queries(q, keys.k, options)
    return _statistics_of(real, q, keys, options, top, map_size)


def attend_with_real_statistics(
    q: Array, keys: Keys, options: Options, top: int, map_size: int
) -> tuple[Array, Statistics]:
    """Attention as it always is, and `real_statistics`."""
    output, of_all = attend_with_statistics(q, keys, options, top, map_size)
    if (real := _real_queries(q, keys.k, options)) is None:
        return output, of_all
    again = functools.partial(_statistics_of, real, q, keys, options, top, map_size)
    found = jax.lax.cond(real.all(), lambda: of_all, again) if _is_opaque(options) else again()
    # The forward pass has this one, so it needs no second pass.
    return output, found.replace(max_score=jnp.where(real[..., 0], of_all.max_score, -jnp.inf))


def _statistics_of(
    real: Array | None, q: Array, keys: Keys, options: Options, top: int, map_size: int
) -> Statistics:
    if real is not None:
        options = _on_any_mask(options).replace(mask=intersect(options.mask, Dense(real)))
        q, keys, options = jax.lax.stop_gradient((q, keys, options.replace(rng=None)))
    return attend_with_statistics(q, keys, options, top, map_size)[1]


def _real_queries(q: Array, k: Array, options: Options) -> Array | None:
    """[..., heads or 1, seq, 1], or None if no token can be padding."""
    if _is_opaque(options):
        return _search(q, k, options)
    return _from_flags(grid_of(q, k, None), options.mask)


def _from_flags(grid: Grid, mask: Mask | None) -> Array | None:
    if (flags := intersect(*filter(_is_per_key, operands(mask, And)))) is None:
        return None
    valid = flags.on_grid(grid).allows(grid.positions(None))
    if valid.shape[-4] > 1:  # one row for each key/value head
        valid = jnp.broadcast_to(valid, (*valid.shape[:-3], grid.group, *valid.shape[-2:]))
    return jax.lax.collapse(valid, len(grid.batch), len(grid.batch) + 2).swapaxes(-1, -2)


def _search(q: Array, k: Array, options: Options) -> Array:
    """Find the unread tokens of an array, a function or a bias, by attending with equal scores.

    Only if each token that is read also reads itself do they count as padding. The last token
    under a strictly causal mask, say, is unread and yet real.
    """
    flags = _from_flags(grid_of(q, k, None), options.mask)
    mask = intersect(*(each for each in operands(options.mask, And) if type(each) is not Selected))
    if (bias := options.bias) is not None:
        bias = jnp.where(is_masked(bias), -jnp.inf, jax.lax.stop_gradient(bias))
    plain = _on_any_mask(options).replace(
        mask=mask, bias=bias, score_mod=None, sinks=None, rng=None
    )
    q, k = (jnp.zeros_like(x[..., :1], jnp.float32) for x in (q, k))
    reads_itself = (
        attend(q, Keys(k, k + 1), plain.replace(mask=intersect(mask, kinds.Window(0, 0)))) > 0
    )

    def without_unread() -> Array:
        is_read = attend_with_statistics(q, Keys(k, k), plain, 1, 1)[1].key_mass[..., None] > 0
        return reads_itself | (is_read & ~reads_itself).any(-2, keepdims=True)

    real = jax.lax.cond(reads_itself.all(), lambda: reads_itself, without_unread)
    return real if flags is None else real & flags


def _is_per_key(term: Mask) -> bool:
    is_one_row = type(term) is Dense and term.array.shape[-2:-1] == (1,)
    return is_one_row or type(term) in (kinds.Padding, kinds.Lengths)


def _is_opaque(options: Options) -> bool:
    """Might something hide padding that does not say so by its kind?"""
    if options.q_offset is not None and not options.q_offset_is_zero:
        return False  # no query stands at its own key
    return options.bias is not None or not all(
        _is_per_key(term) or any(type(each) in _HIDE_NO_PADDING for each in operands(term, Or))
        for term in operands(options.mask, And)
    )


def _on_any_mask(options: Options) -> Options:
    """An accelerator's kernel may refuse the masks that are added here."""
    takes_any = options.backend in ("reference", "tiled", "native")
    return options if takes_any else options.replace(backend="auto")
