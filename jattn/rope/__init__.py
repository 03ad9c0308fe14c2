"""Rotary position embeddings (RoPE), and the scalings that stretch them over longer contexts."""

import dataclasses
import itertools
import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jattn._core.checks import as_array
from jattn.rope._angles import angles
from jattn.rope._scalings import (
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    Scaling,
    YarnScaling,
    freeze_numbers,
    require_above,
)

__all__ = ["LinearScaling", "Llama3Scaling", "LongRopeScaling", "Rope", "YarnScaling"]


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotates pairs of features by angles proportional to position, so scores depend on distance.

    Args:
        pairing: "half" pairs feature i with i + dims/2 (Llama and most Hugging Face checkpoints);
            "interleaved" pairs 2i with 2i + 1 (GPT-J, RoFormer). The wrong one runs and gives
            wrong results, so there is no default.
        base: pair i has the frequency `base ** (-2i / dims)`, in radians per position.
        dims: how many leading features are rotated; all of them by default.
        scaling: a `LinearScaling`, `Llama3Scaling`, `YarnScaling` or `LongRopeScaling`.
        sections: for positions with several axes, such as (time, row, column), how many pairs
            each axis rotates, in order. Positions are then [..., seq, axes].
        axial: each section gets the whole range of frequencies, as in vision encoders. Otherwise a
            pair keeps the frequency that it has without sections, as in Qwen2-VL's M-RoPE.
        interleave_sections: the axes take turns along the pairs, as in Qwen3-VL. The first axis
            gets the turns of any that has had all its pairs.
        share: only this share of the pairs turn, those of the highest frequencies. Unlike `dims`,
            it leaves the pairing and the frequencies as they are: Gemma 4's proportional RoPE.
        frequencies: each pair's own, in radians per position, in place of those from `base`.

    >>> x = jnp.array([[[1.0, 0.0, 0.0, 0.0]]])  # one head, one token
    >>> [round(feature, 2) for feature in Rope("half")(x, jnp.array([1]))[0, 0].tolist()]
    [0.54, 0.0, 0.84, 0.0]
    """

    pairing: Literal["half", "interleaved"]
    base: float = 10_000
    dims: int | None = None
    scaling: Scaling | None = None
    _: dataclasses.KW_ONLY
    sections: tuple[int, ...] | None = None
    axial: bool = False
    interleave_sections: bool = False
    share: float = 1.0
    frequencies: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if self.pairing not in ("half", "interleaved"):
            raise ValueError(
                f'Rope pairing must be "half" (Llama) or "interleaved" (GPT-J), got '
                f"{self.pairing!r}. Use the one that the weights were trained with."
            )
        require_above(self, 1, "base")
        dims = self.dims
        if dims is not None and (not isinstance(dims, int | np.integer) or dims <= 0 or dims % 2):
            raise ValueError(
                f"Rope dims must be a positive even integer, got {dims!r}. "
                "Give the number of features to rotate, or None for all."
            )
        if not isinstance(self.scaling, Scaling | None):
            raise TypeError(
                "Rope scaling must be None, or a LinearScaling, Llama3Scaling, YarnScaling or "
                f"LongRopeScaling from jattn.rope, got {self.scaling!r}."
            )
        if self.sections is not None:
            freeze_numbers(self, "sections", kind=numbers.Integral, with_zero=True)
        if self.axial and (self.sections is None or self.scaling is not None):
            raise ValueError("Rope axial=True needs sections, and takes no scaling.")
        if self.interleave_sections:
            self._check_interleaving()
        require_above(self, 0, "share")
        if self.share > 1 or (self.share < 1 and self.axial):
            raise ValueError(
                f"Rope share must be at most 1, and 1 with axial=True, got {self.share}. "
                "To rotate a number of features, give dims."
            )
        if self.frequencies is not None:
            self._check_frequencies()

    def _check_interleaving(self) -> None:
        if self.sections is None or self.axial:
            raise ValueError("Rope interleave_sections=True needs sections, and axial=False.")
        if tuple(np.bincount(self._axis_of_pairs(), minlength=len(self.sections))) != self.sections:
            raise ValueError(
                f"Rope sections {self.sections} cannot take turns: the pairs end before a later "
                "axis has had its own. Give the first axis at least as many as any other."
            )

    def _check_frequencies(self) -> None:
        freeze_numbers(self, "frequencies", with_zero=True)
        assert self.frequencies is not None
        if self.base != Rope.base or self.axial or isinstance(self.scaling, YarnScaling):
            raise ValueError(
                "Rope frequencies take the place of base, and so go with neither that nor axial "
                "nor YarnScaling, which work from it. Leave those out."
            )
        if self.dims not in (None, 2 * len(self.frequencies)):
            raise ValueError(
                f"Rope got {len(self.frequencies)} frequencies for dims={self.dims}. "
                "Give one for each pair of features, and leave dims out."
            )

    def __call__(self, x: ArrayLike, positions: ArrayLike) -> jax.Array:
        """Rotates `x` [..., heads, seq, d] to its `positions` [..., seq], keeping x's dtype.

        With `sections`, positions are [..., seq, axes]. Text may have one position per token,
        [..., seq] or [..., seq, 1], which then serves every axis.
        """
        x, positions = jnp.asarray(x), as_array("positions", positions)
        _check_arrays(x, positions)
        positions = _with_axes(positions, x.shape, self.sections)
        width = x.shape[-1]
        dims = 2 * len(self.frequencies) if self.frequencies else self.dims or width
        if dims % 2 or dims > width:
            raise ValueError(
                f"Rope cannot rotate {dims} features of heads of width {width}. "
                "Set dims to an even number, at most the width."
            )

        dtype = jnp.float64 if x.dtype == jnp.float64 else jnp.float32
        angle = self._angles(positions, dims, dtype)[..., None, :, :]
        angle = jnp.expand_dims(angle, range(x.ndim - angle.ndim))
        has_gain = isinstance(self.scaling, YarnScaling | LongRopeScaling)
        gain = self.scaling._gain() if has_gain else 1.0  # type: ignore[union-attr]
        cos, sin = float(gain) * jnp.cos(angle), float(gain) * jnp.sin(angle)

        rotary = x[..., :dims].astype(dtype)
        if self.pairing == "half":
            a, b = jnp.split(rotary, 2, axis=-1)
            rotated = jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)
        else:
            pairs = rotary.reshape(*x.shape[:-1], dims // 2, 2)
            a, b = pairs[..., 0], pairs[..., 1]
            rotated = jnp.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(rotary.shape)
        rotated = rotated.astype(x.dtype)
        return rotated if dims == width else jnp.concatenate([rotated, x[..., dims:]], axis=-1)

    def _angles(self, positions: jax.Array, dims: int, dtype: Any) -> jax.Array:
        """From positions [..., seq, axes or 1] to angles [..., seq, pairs]."""
        if self.sections is not None and 2 * sum(self.sections) != dims:
            raise ValueError(
                f"Rope sections {self.sections} add up to {sum(self.sections)}, but {dims // 2} "
                "pairs of features rotate. Change them, or set dims to twice their sum."
            )
        if self.sections is not None and positions.shape[-1] != 1:
            runs = itertools.groupby(self._axis_of_pairs())
            positions = jnp.concatenate(
                [positions[..., axis, None].repeat(len(list(run)), -1) for axis, run in runs], -1
            )
        frequencies = self._frequencies(dims)
        if not isinstance(self.scaling, LongRopeScaling):
            return angles(positions, frequencies, dtype)
        short, long = (angles(positions, each, dtype) for each in self.scaling._both(frequencies))
        return jnp.where(self.scaling._is_long(positions), long, short)

    def _axis_of_pairs(self) -> list[int]:
        sections = self.sections or ()
        if not self.interleave_sections:
            return [axis for axis, pairs in enumerate(sections) for _ in range(pairs)]
        turns = (divmod(pair, len(sections)) for pair in range(sum(sections)))
        return [axis if turn < sections[axis] else 0 for turn, axis in turns]

    def _frequencies(self, dims: int) -> np.ndarray:
        """Radians per position for each pair, in float64."""
        runs = self.sections if self.axial and self.sections else (dims // 2,)
        frequencies = float(self.base) ** -np.concatenate([np.arange(n) / n for n in runs if n])
        frequencies = np.array(self.frequencies, float) if self.frequencies else frequencies
        frequencies[int(self.share * dims // 2) :] = 0
        if self.scaling is None or isinstance(self.scaling, LongRopeScaling):
            return frequencies
        kept = self.scaling._share_kept(frequencies, self.base)
        return frequencies * (kept + (1 - kept) / self.scaling.factor)


def _check_arrays(x: jax.Array, positions: jax.Array) -> None:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"Rope needs a floating x, got {x.dtype}. Use x.astype(float).")
    if x.ndim < 3:
        raise ValueError(
            f"Rope needs x of shape [..., heads, seq, d], got {x.shape}. "
            "For a single head, add its axis with x[None]."
        )
    if positions.dtype == bool:
        raise TypeError(
            "Rope needs numbers as positions, got booleans. "
            "For a padding mask, use jattn.positions.from_padding(valid)."
        )


def _with_axes(
    positions: jax.Array, shape: tuple[int, ...], sections: tuple[int, ...] | None
) -> jax.Array:
    """The positions as [..., seq, axes or 1], for an x of this shape."""
    batch, seq = shape[:-3], shape[-2]
    axes = () if sections is None else (len(sections),)

    def fits(tokens: tuple[int, ...]) -> bool:
        """Is this [..., seq], with leading axes that broadcast to the batch?"""
        pairs = zip(tokens[-2::-1], batch[::-1], strict=False)
        broadcasts = len(tokens) <= len(batch) + 1 and all(n in (1, full) for n, full in pairs)
        return tokens[-1:] == (seq,) and broadcasts

    per_token = fits(positions.shape)
    per_axis = bool(axes) and positions.shape[-1:] in (axes, (1,)) and fits(positions.shape[:-1])
    if not (per_token or per_axis):
        by_axis = f", or one per token and axis: {(*batch, seq, *axes)}" if axes else ""
        raise ValueError(
            f"Rope got positions of shape {positions.shape} for x of shape {shape}, read as "
            f"[..., heads, seq, d]. Give one position per token, of shape {(*batch, seq)}{by_axis}."
        )
    if per_token and per_axis and positions.size != 1:
        raise ValueError(
            f"Rope's positions of shape {positions.shape} could mean [..., seq] or "
            f"[..., seq, axes] for x of shape {shape}. Write positions[..., None] for one per "
            f"token, or add batch axes with positions[None] until their rank is {len(batch) + 2}."
        )
    return positions if per_axis else positions[..., None]
