"""`statistics`: check the arguments, pick a backend, and take its answer off the grid."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jattn._backends import reference, tiled
from jattn._core.checks import as_array, check_count
from jattn._core.qwix import without_qwix
from jattn._core.statistics import Request, Statistics, from_weights
from jattn._dispatch import choice
from jattn._dispatch.attention import attend, off_grid
from jattn._dispatch.options import Options, grid_of, length_of, queries_of
from jattn._engine.call import Call
from jattn._engine.device import target
from jattn._engine.keys import Keys
from jattn._engine.loops.online import Tiled
from jattn._engine.loops.statistics import from_rows, weights_only
from jattn._engine.rows import finish
from jattn._engine.sharding import shards
from jattn.masks._kinds import Mask
from jattn.scores import ScoreMod


@without_qwix
def statistics(
    q: ArrayLike,
    k: ArrayLike,
    *,
    top: int = 8,
    map_size: int = 256,
    mask: Mask | ArrayLike | None = None,
    bias: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    sinks: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    q_offset: ArrayLike | None = None,
    precision: PrecisionLike = None,
    backend: str | tuple[str, ...] = "auto",
) -> Statistics:
    """Summarize the weights of `attention`, in memory linear in length.

    Args:
        q: [..., heads, q_len, d_k].
        k: [..., kv_heads, k_len, d_k].
        top: how many keys to list for each query.
        map_size: the most rows and columns that `weight_map` may have.
        backend: "auto", "reference", "tiled" or "native", or a tuple of names to try in turn.

    The other arguments are those of `attention`.

    >>> q = jnp.ones((2, 8, 1000, 64))
    >>> found = statistics(q, q, mask=jattn.masks.causal(), top=3, map_size=100)
    >>> found.entropy.shape, found.top_keys.shape, found.weight_map.shape
    ((2, 8, 1000), (2, 8, 1000, 3), (2, 8, 100, 100))
    """
    q, k = as_array("q", q), as_array("k", k)
    grid_of(q, k, None)  # its errors then speak of no v
    options = Options.of(
        queries_of(q),
        length_of(k),
        mask=mask,
        bias=bias,
        score_mod=score_mod,
        sinks=sinks,
        scale=scale,
        q_offset=q_offset,
        precision=precision,
        backend=backend,
    )
    return statistics_of(q, Keys(k, k), options, top, map_size)


def statistics_of(q: Array, keys: Keys, options: Options, top: int, map_size: int) -> Statistics:
    """`statistics`, with the options already checked. Dropout among them has no effect."""
    return _run(q, keys, options, *_checked_sizes(top, map_size), attends=False)[1]


def attend_with_statistics(
    q: Array, keys: Keys, options: Options, top: int, map_size: int
) -> tuple[Any, Statistics]:
    """What `attend` returns, and the statistics, which start from that call's forward pass.

    Here `backend` names what attends. If that has no pass for statistics, the loops do it.
    """
    return _run(q, keys, options, *_checked_sizes(top, map_size), attends=True)


def _checked_sizes(top: Any, map_size: Any) -> tuple[int, int]:
    check_count("top", top)
    check_count("map_size", map_size)
    return int(top), int(map_size)


@partial(jax.jit, static_argnames=("top", "map_size", "attends"))
def _run(
    q: Array, keys: Keys, options: Options, top: int, map_size: int, attends: bool
) -> tuple[Any, Statistics]:
    with shards.on_mesh_of((q, keys, options)):
        call = options.on_grid(q, keys)
        request = Request.of(call.shape, top, map_size)
        if 0 in call.shape:
            return attend(q, keys, options) if attends else None, _nothing(call, request)
        backend = choice.choose(options.backend, call, target(call), not attends).backend
        # A vendor's kernel hides its rows, so the loops compute them again.
        loops = backend if isinstance(backend, Tiled) else tiled.BACKEND

        def run(share: tuple[Call, Request]) -> tuple[Any, Statistics]:
            call, request = share
            if attends and backend is loops:
                rows = loops.rows(call.replace(sinks=None, with_lse=False))
                return finish(rows, call), from_rows(loops, call, rows, request)
            output, call = backend.run(call) if attends else None, lax.stop_gradient(call)
            if backend is reference:
                steps = reference.steps(call)
                return output, from_weights(steps.masked_scores, steps.weights, request)
            return output, from_rows(loops, call, loops.rows(weights_only(call)), request)

        output, found = shards.on_shards(run, (call, request), call.positions.rank)
        output = off_grid(output, call, q, options) if attends else None
        return output, _off_grid(found, call, request, options)


def _off_grid(found: Statistics, call: Call, request: Request, options: Options) -> Statistics:
    *batch, _, _, q_len, k_len = call.shape
    found = jax.tree.map(lambda x: lax.collapse(x, len(batch), len(batch) + 2), found)
    (rows, _), (height, _) = request.map_shape, request.block
    queries = jnp.minimum(height, q_len - height * jnp.arange(rows)).astype(call.dtype)
    sums = found.weight_map.sum((-4, -3))  # over the devices that split the queries, if any
    found = Statistics(
        entropy=found.entropy[..., 0],
        max_score=found.max_score[..., 0],
        key_mass=found.key_mass.sum(-2),
        top_keys=found.top_keys[..., 0, :],
        top_weights=found.top_weights[..., 0, :],
        weight_map=sums / lax.expand_dims(queries, (*range(len(batch) + 1), -1)),
    )
    for valid in options.in_range(q_len, k_len):
        found = jax.tree.map(partial(_invalid_unless, valid), found)
    return found


def _invalid_unless(valid: Array, x: Array) -> Array:
    valid = valid.reshape(valid.shape + (1,) * (x.ndim - valid.ndim))
    return jnp.where(valid, x, -1 if x.dtype == jnp.int32 else jnp.nan)


def _nothing(call: Call, request: Request) -> Statistics:
    """For a call with no scores."""
    *batch, kv_heads, group, q_len, k_len = call.shape

    def full(value: float, *shape: int, dtype: Any = call.dtype) -> Array:
        return jnp.full((*batch, kv_heads * group, *shape), value, dtype)

    return Statistics(
        entropy=full(0, q_len),
        max_score=full(-jnp.inf, q_len),
        key_mass=full(0, k_len),
        top_keys=full(-1, q_len, request.top, dtype=jnp.int32),
        top_weights=full(0, q_len, request.top),
        weight_map=full(0, *request.map_shape),
    )
