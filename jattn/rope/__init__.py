"""Rotary position embeddings (RoPE), and the scalings that stretch them over longer contexts."""

import dataclasses
import numbers
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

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
    """Turns pairs of features by angles proportional to position, so scores depend on distance.

    Args:
        pairing: "half" pairs feature i with i + dims/2 (Llama and most Hugging Face checkpoints);
            "interleaved" pairs 2i with 2i + 1 (GPT-J, RoFormer). The wrong one runs and gives
            wrong results, so there is no default.
        base: pair i turns by `base ** (-2i / dims)` radians a position.
        dims: how many leading features turn; all of them by default.
        scaling: a `LinearScaling`, `Llama3Scaling`, `YarnScaling` or `LongRopeScaling`.
        sections: for positions with several axes, such as (time, row, column), how many pairs
            each axis turns, in order. Positions are then [..., seq, axes].
        axial: each section runs through all the speeds, as in vision encoders. Otherwise a pair
            keeps the speed that it has without sections, as in Qwen2-VL's M-RoPE.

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
                "Give the number of features to turn, or None for all."
            )
        if not isinstance(self.scaling, Scaling | None):
            raise TypeError(
                "Rope scaling must be None, or a LinearScaling, Llama3Scaling, YarnScaling or "
                f"LongRopeScaling from jattn.rope, got {self.scaling!r}."
            )
        if self.sections is not None:
            freeze_numbers(self, "sections", kind=numbers.Integral)
        if self.axial and (self.sections is None or self.scaling is not None):
            raise ValueError("Rope axial=True needs sections, and takes no scaling.")

    def __call__(self, x: ArrayLike, positions: ArrayLike) -> jax.Array:
        """Rotates `x` [..., heads, seq, d] to its `positions` [..., seq], keeping x's dtype.

        With `sections`, positions are [..., seq, axes], or [..., seq, 1] if all axes agree.
        """
        x, positions = jnp.asarray(x), jnp.asarray(positions)
        _check_arrays(x, positions, self.sections)
        width = x.shape[-1]
        dims = self.dims or width
        if dims % 2 or dims > width:
            raise ValueError(
                f"Rope cannot turn {dims} features of heads of width {width}. "
                "Set dims to an even number, at most the width."
            )

        dtype = jnp.float64 if x.dtype == jnp.float64 else jnp.float32
        angles = self._angles(positions.astype(dtype), dims)[..., None, :, :]
        angles = jnp.expand_dims(angles, range(x.ndim - angles.ndim))
        lengthens = isinstance(self.scaling, YarnScaling | LongRopeScaling)
        gain = self.scaling._gain() if lengthens else 1.0  # type: ignore[union-attr]
        cos, sin = float(gain) * jnp.cos(angles), float(gain) * jnp.sin(angles)

        turning = x[..., :dims].astype(dtype)
        if self.pairing == "half":
            a, b = jnp.split(turning, 2, axis=-1)
            turned = jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)
        else:
            pairs = turning.reshape(*x.shape[:-1], dims // 2, 2)
            a, b = pairs[..., 0], pairs[..., 1]
            turned = jnp.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(turning.shape)
        turned = turned.astype(x.dtype)
        return turned if dims == width else jnp.concatenate([turned, x[..., dims:]], axis=-1)

    def _angles(self, positions: jax.Array, dims: int) -> jax.Array:
        """[..., seq, pairs]"""
        if self.sections is None:
            positions = positions[..., None]
        elif 2 * sum(self.sections) != dims:
            raise ValueError(
                f"Rope sections {self.sections} add up to {sum(self.sections)}, but {dims // 2} "
                "pairs of features turn. Change them, or set dims to twice their sum."
            )
        elif positions.shape[-1] != 1:
            runs = enumerate(self.sections)
            positions = jnp.concatenate(
                [positions[..., i, None].repeat(n, -1) for i, n in runs], -1
            )
        frequencies = self._frequencies(dims)
        if isinstance(self.scaling, LongRopeScaling):
            return positions * self.scaling._speeds(frequencies, positions)
        return positions * frequencies.astype(positions.dtype)[(None,) * (positions.ndim - 1)]

    def _frequencies(self, dims: int) -> np.ndarray:
        """Radians a position for each pair, in float64."""
        runs = self.sections if self.axial and self.sections else (dims // 2,)
        frequencies = float(self.base) ** -np.concatenate([np.arange(n) / n for n in runs])
        if self.scaling is None or isinstance(self.scaling, LongRopeScaling):
            return frequencies
        kept = self.scaling._share_kept(frequencies, self.base)
        return frequencies * (kept + (1 - kept) / self.scaling.factor)


def _check_arrays(x: jax.Array, positions: jax.Array, sections: tuple[int, ...] | None) -> None:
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
    batch, seq = x.shape[:-3], x.shape[-2]
    axes = () if sections is None else (len(sections),)
    tokens = positions.shape[:-1] if axes else positions.shape
    if (
        tokens[-1:] != (seq,)
        or positions.shape[len(tokens) :] not in (axes, (1,))
        or len(tokens) - 1 > len(batch)
        or any(n not in (1, b) for n, b in zip(tokens[-2::-1], batch[::-1], strict=False))
    ):
        raise ValueError(
            f"Rope got positions of shape {positions.shape} for x of shape {x.shape}, read as "
            f"[..., heads, seq, d]. Give one position a token, of shape {(*batch, seq, *axes)}."
        )
