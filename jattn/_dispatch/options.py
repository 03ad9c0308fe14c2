"""A caller's options as one value, and the checks that turn them into a call for a backend."""

import inspect
import numbers
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.export import is_symbolic_dim
from jax.lax import PrecisionLike

from jattn._core.checks import (
    INT32_MAX,
    Shape,
    as_array,
    as_integers,
    check_floating,
    concrete,
    saturated,
)
from jattn._core.dropout import Dropout
from jattn._core.grid import Grid
from jattn._dispatch import choice
from jattn._engine.call import Call
from jattn._engine.device import target
from jattn._engine.keys import Keys
from jattn._engine.static_values import StaticValues
from jattn.functional import widen
from jattn.masks._kinds import And, Lengths, Mask, Padding, as_mask, depends_on_position, intersect
from jattn.masks._normal_form import is_window, normalize, operands
from jattn.scores._kinds import ScoreMod, as_score_mod

_EARLIEST = -(2**30)  # so that a key's position less a query's fits in int32


class Options(struct.PyTreeNode):
    """`attention`'s keywords as a pytree, so that they pass through `jax.jit`."""

    mask: Mask | None
    bias: Array | None
    score_mod: ScoreMod | None
    sinks: Array | None
    array_scale: Array | None
    q_offset: Array | None
    rng: Array | None
    scale: float | None = struct.field(pytree_node=False)
    q_offset_is_zero: bool = struct.field(pytree_node=False)
    dropout_rate: float = struct.field(pytree_node=False)
    precision: PrecisionLike = struct.field(pytree_node=False)
    backend: choice.Backends = struct.field(pytree_node=False)
    return_lse: bool = struct.field(pytree_node=False, default=False)
    # Not keywords of `attention`:
    constants: StaticValues = struct.field(pytree_node=False, default=StaticValues())
    seq_major: bool = struct.field(pytree_node=False, default=False)  # see Call
    one_dropout_pattern: bool = struct.field(pytree_node=False, default=False)  # as in Flax

    @classmethod
    def of(
        cls,
        queries: Shape,
        k_len: int | None = None,
        /,
        *,
        mask: Any = None,
        bias: Any = None,
        score_mod: Any = None,
        sinks: Any = None,
        scale: Any = None,
        q_offset: Any = None,
        dropout_rate: Any = 0.0,
        rng: Any = None,
        precision: Any = None,
        backend: Any = "auto",
        return_lse: Any = False,
    ) -> "Options":
        """Check all that needs only the queries' `(*batch, q_len)`, and trace users' functions.

        This must run at the user's call, outside any `jax.jit` of ours.
        """
        check_dropout_rate(dropout_rate)
        if dropout_rate and rng is None:
            raise ValueError(
                f"dropout_rate={dropout_rate} needs a random key: pass rng=jax.random.key(seed)."
            )
        backend = choice.check_name(backend)
        mask = None if mask is None else normalize(as_mask(mask))
        if mask is not None and k_len is not None and not is_symbolic_dim(k_len):
            for part in mask.parts():
                part.check_known(k_len)
        is_number = isinstance(scale, numbers.Real)
        if is_number and not np.isfinite(float(scale)):
            raise ValueError(f"scale must be finite, got {scale}.")
        return cls(
            mask=None if mask is None else mask.traced(queries[:-1]),
            bias=None if bias is None else _as_bias(bias),
            score_mod=None if score_mod is None else as_score_mod(score_mod).traced(),
            sinks=None if sinks is None else as_array("sinks", sinks),
            array_scale=None if scale is None or is_number else as_array("scale", scale),
            q_offset=None if q_offset is None else _as_offset(q_offset, queries[-1]),
            rng=_as_key(rng) if dropout_rate else None,
            scale=float(scale) if is_number else None,
            q_offset_is_zero=isinstance(q_offset, int) and q_offset == 0,
            dropout_rate=float(dropout_rate),
            precision=as_precision(precision),
            backend=backend,
            return_lse=bool(return_lse),
            constants=StaticValues.of(backend, queries[-1], q_offset, score_mod),
        )

    def on_grid(self, q: Array, keys: Keys, copies: int = 1) -> Call:
        """Check everything against q and the keys, and lay it on their grid.

        The keys may hold several `copies` of each of the caller's heads.
        """
        k, v = keys.shapes()
        grid = grid_of(q, k, v, quantized=keys.is_quantized)
        if self.scale is None and self.array_scale is None and is_symbolic_dim(q.shape[-1]):
            return self.replace(array_scale=jnp.float32(q.shape[-1]) ** -0.5).on_grid(q, keys)
        in_order, placed = keys.positions is None, keys.on_grid(q, grid)
        if keys.entry is not None and choice.copies_entry(self.backend, keys, grid, target(q)):
            placed = placed.gathered()
        kv_heads = placed.k.shape[len(grid.batch)]
        copies *= kv_heads // grid.kv_heads
        grid = replace(grid, kv_heads=kv_heads, group=grid.heads // kv_heads, copies=copies)
        unplaced = self.q_offset is None and grid.q_len != grid.k_len
        if unplaced and depends_on_position(self.mask, self.score_mod):
            raise ValueError(
                f"There are {grid.q_len} queries and {grid.k_len} keys, and the mask or modifier "
                "depends on position, so say where the queries stand: "
                f"q_offset={grid.k_len - grid.q_len} if they are the last ones, as in decoding, "
                "or q_offset=0 if they are the first."
            )
        scale = self.scale
        if self.array_scale is not None:
            if self.array_scale.shape:
                raise ValueError(
                    f"scale must be one number, got shape {self.array_scale.shape}. "
                    "For a scale per head, multiply q by it and pass scale=1."
                )
            q, scale = widen(q) * self.array_scale.astype(widen(q).dtype), 1.0
        if self.sinks is not None:
            check_floating(sinks=self.sinks)
            if self.sinks.ndim != 1:
                raise ValueError(
                    f"sinks must have shape ({grid.heads},), one per head, got {self.sinks.shape}."
                )
        from_zero = self.q_offset is None or self.q_offset_is_zero
        reads_itself = from_zero and grid.q_len == grid.k_len and in_order
        draws = Grid((1,) * len(grid.batch), 1, 1, grid.q_len, grid.k_len)
        draws = draws if self.one_dropout_pattern else grid
        positions = grid.positions(self.q_offset, keys.positions)
        mask = None if self.mask is None else self.mask.on_grid(grid)
        if not in_order and not any(type(x) is Lengths for x in operands(mask, And)):
            mask = intersect(mask, Padding(positions.key >= 0))  # which a length implies
        return Call(
            q=grid.group_heads(q, q.ndim - 3)[..., None, :],
            keys=placed,
            positions=positions,
            mask=mask,
            bias=None if self.bias is None else grid.per_score("bias", self.bias),
            score_mod=None if self.score_mod is None else self.score_mod.on_grid(grid),
            sinks=None
            if self.sinks is None
            else grid.per_head("sinks", _below_infinity(self.sinks)),
            dropout=None if self.rng is None else Dropout.draw(self.rng, self.dropout_rate, draws),
            scale=q.shape[-1] ** -0.5 if scale is None else scale,
            precision=self.precision,
            in_order_at=(grid.q_len, grid.k_len) if in_order else None,
            all_read=reads_itself and self.bias is None and is_window(self.mask),
            capability=target(q).capability,
            with_lse=self.return_lse,
            seq_major=self.seq_major,
            constants=self.constants._replace(offset=0) if from_zero else self.constants,
        )

    def in_range(self, q_len: int, k_len: int) -> Iterator[Array]:
        """For each example: are these values valid? Traced ones could not be checked earlier."""
        if self.q_offset is not None and not self.q_offset_is_zero:
            offset = saturated(self.q_offset)
            yield (offset >= _EARLIEST) & (offset <= INT32_MAX - q_len)
        for part in () if self.mask is None else self.mask.parts():
            yield from part.in_range(k_len)


KEYWORDS = tuple(inspect.signature(Options.of).parameters)[2:]


def queries_of(q: Any) -> Shape:
    """`(*batch, q_len)`. A q of too low a rank is refused later, together with k and v."""
    return (*q.shape[:-3], q.shape[-2] if q.ndim > 1 else 0)


def length_of(k: Any) -> int:
    return queries_of(k)[-1]


def as_qkv(q: Any, k: Any, v: Any) -> tuple[Array, Array, Array]:
    return as_array("q", q), as_array("k", k), as_array("v", v)


def grid_of(q: Any, k: Any, v: Any, *, quantized: bool = False) -> Grid:
    """v is None for a call that takes no values."""
    names, keys = ("q and k", "k") if v is None else ("q, k and v", "k and v")
    rest = f" and k {k.shape}" if v is None else f", k {k.shape} and v {v.shape}"
    got, v = f"Got q {q.shape}{rest}, read as [..., heads, seq, d].", k if v is None else v
    check_floating(**({"q": q} if quantized else {"q": q, "k": k, "v": v}))
    if q.ndim < 3 or not q.ndim == k.ndim == v.ndim:
        raise ValueError(
            f"{names} need the same rank, 3 or more. {got} Add a missing axis with x[None]."
        )
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"k and v must agree on every axis but the last. {got}")
    if q.shape[-1] != k.shape[-1] or q.shape[-1] == 0:
        raise ValueError(f"q and k need the same width d_k, 1 or more. {got}")
    if any(size not in (1, full) for size, full in zip(k.shape[:-3], q.shape, strict=False)):
        raise ValueError(f"Each batch axis of {keys} must have q's size, or size 1. {got}")
    heads, kv_heads = q.shape[-3], k.shape[-3]
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(
            f"The {heads} query heads must be a multiple of the {kv_heads} key/value heads. {got} "
            "For [..., seq, heads, d], swap the axes or use jattn.compat.dot_product_attention."
        )
    if any(not is_symbolic_dim(x.shape[-2]) and x.shape[-2] > INT32_MAX for x in (q, k)):
        raise ValueError(
            f"Positions are 32-bit integers, so a length may be at most {INT32_MAX:,}. {got}"
        )
    return Grid(q.shape[:-3], kv_heads, heads // kv_heads, q.shape[-2], k.shape[-2])


def check_dropout_rate(rate: Any) -> None:
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real):
        raise TypeError(
            f"dropout_rate must be a Python number, got {type(rate).__name__}. "
            "Under jax.jit, make it a static argument."
        )
    if not 0 <= float(rate) < 1:
        raise ValueError(f"dropout_rate must be at least 0 and below 1, got {rate}.")


def _below_infinity(sinks: Array) -> Array:
    """An infinite sink takes all the weight, as the largest float does, but gives inf - inf."""
    sinks = widen(sinks)
    return jnp.where(sinks == jnp.inf, float(jnp.finfo(jnp.float32).max), sinks)


def _as_offset(q_offset: Any, q_len: int) -> Array:
    offset, known = as_integers("q_offset", q_offset), concrete(q_offset)
    latest = INT32_MAX - (0 if is_symbolic_dim(q_len) else q_len)
    if (
        known is not None
        and known.size
        and not _EARLIEST <= int(known.min()) <= int(known.max()) <= latest
    ):
        raise ValueError(
            f"Positions are 32-bit integers, so q_offset must lie between {_EARLIEST} and "
            f"{latest} here, got {known.tolist()}."
        )
    return offset


def _as_bias(bias: Any) -> Array:
    if isinstance(bias, Mask | ScoreMod):
        raise TypeError("bias must be an array. Pass a mask as mask=, a modifier as score_mod=.")
    bias = as_array("bias", bias)
    if bias.dtype == jnp.bool_:
        raise TypeError("bias must be floating, got bool. Pass a boolean array as mask=.")
    check_floating(bias=bias)
    return bias


def _as_key(rng: Any) -> Array:
    key = as_array("rng", rng)
    if key.dtype == jnp.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    if not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) or key.shape:
        raise TypeError(
            f"rng must be one key, such as jax.random.key(seed), got {key.dtype}{list(key.shape)}."
        )
    return key


def as_precision(precision: Any) -> PrecisionLike:
    # The default is read now, as the loops over tiles are traced only when they are compiled.
    precision = jax.default_matmul_precision.value if precision is None else precision
    if precision is None or isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return precision
    try:
        if isinstance(precision, tuple | list):
            first, second = precision
            return lax.Precision(first), lax.Precision(second)
        return lax.DotAlgorithmPreset.__members__.get(precision) or lax.Precision(precision)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "precision must be None, 'default', 'high', 'highest' or another value that "
            f"jax.lax.dot_general takes, got {precision!r}."
        ) from error
