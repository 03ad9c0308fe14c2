"""Rotary position embeddings (RoPE), and the scalings that stretch them over longer contexts."""

import dataclasses
import math
import numbers
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

__all__ = ["LinearScaling", "Llama3Scaling", "Rope", "YarnScaling"]


@dataclasses.dataclass(frozen=True)
class LinearScaling:
    """Slows every rotation by `factor`, which is the same as dividing the positions by it."""

    factor: float

    def __post_init__(self) -> None:
        _require_above(self, 0, "factor")

    def _share_kept(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        return np.zeros_like(frequencies)


@dataclasses.dataclass(frozen=True)
class Llama3Scaling:
    """Slows only the slow rotations by `factor`, as Llama 3.1 and later do.

    Over `original_length` positions, a pair that turns more than `high_freq_factor` times keeps
    its speed, one that turns fewer than `low_freq_factor` times is slowed, and the rest blend.
    """

    factor: float
    original_length: int
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    def __post_init__(self) -> None:
        _require_above(self, 0, "factor", "original_length", "low_freq_factor")
        _require_above(self, self.low_freq_factor, "high_freq_factor")

    def _share_kept(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        turns = self.original_length * frequencies / math.tau
        return _ramp(turns, self.low_freq_factor, self.high_freq_factor)


@dataclasses.dataclass(frozen=True)
class YarnScaling:
    """YaRN: slows the slow rotations by `factor`, and lengthens the rotated vectors.

    Over `original_length` positions, a pair that turns more than `beta_fast` times keeps its
    speed, one that turns fewer than `beta_slow` times is slowed, and the rest blend. `truncate`
    widens the blend to whole pairs. `attention_factor` multiplies the rotated features, and is
    0.1 ln(factor) + 1 by default.
    """

    factor: float
    original_length: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    truncate: bool = True

    def __post_init__(self) -> None:
        _require_above(self, 0, "factor", "original_length", "beta_slow")
        _require_above(self, self.beta_slow, "beta_fast")
        if self.attention_factor is not None:
            _require_above(self, 0, "attention_factor")

    def _share_kept(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(self.original_length / (math.tau * turns), base)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        # The bound counts features, not pairs: that is what the published models trained with.
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return 1 - _ramp(np.arange(pairs), first, last if last != first else last + 0.001)

    def _gain(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        return 0.1 * math.log(max(self.factor, 1)) + 1


_Scaling = LinearScaling | Llama3Scaling | YarnScaling


@dataclasses.dataclass(frozen=True)
class Rope:
    """Turns pairs of features by angles proportional to position, so scores depend on distance.

    Args:
        pairing: "half" pairs feature i with i + dims/2 (Llama and most Hugging Face checkpoints);
            "interleaved" pairs 2i with 2i + 1 (GPT-J, RoFormer). The wrong one runs and gives
            wrong results, so there is no default.
        base: pair i turns by `base ** (-2i / dims)` radians a position.
        dims: how many leading features turn; all of them by default.
        scaling: a `LinearScaling`, `Llama3Scaling` or `YarnScaling`.

    >>> x = jnp.array([[[1.0, 0.0, 0.0, 0.0]]])  # one head, one token
    >>> [round(feature, 2) for feature in Rope("half")(x, jnp.array([1]))[0, 0].tolist()]
    [0.54, 0.0, 0.84, 0.0]
    """

    pairing: Literal["half", "interleaved"]
    base: float = 10_000
    dims: int | None = None
    scaling: _Scaling | None = None

    def __post_init__(self) -> None:
        if self.pairing not in ("half", "interleaved"):
            raise ValueError(
                f'Rope pairing must be "half" (Llama) or "interleaved" (GPT-J), got '
                f"{self.pairing!r}. Use the one that the weights were trained with."
            )
        _require_above(self, 1, "base")
        dims = self.dims
        if dims is not None and (not isinstance(dims, int | np.integer) or dims <= 0 or dims % 2):
            raise ValueError(
                f"Rope dims must be a positive even integer, got {dims!r}. "
                "Give the number of features to turn, or None for all."
            )
        if not isinstance(self.scaling, _Scaling | None):
            raise TypeError(
                "Rope scaling must be None, or a LinearScaling, Llama3Scaling or YarnScaling "
                f"from jattn.rope, got {self.scaling!r}."
            )

    def __call__(self, x: ArrayLike, positions: ArrayLike) -> jax.Array:
        """Rotates `x` [..., heads, seq, d] to its `positions` [..., seq], keeping x's dtype."""
        x, positions = jnp.asarray(x), jnp.asarray(positions)
        _check_arrays(x, positions)
        width = x.shape[-1]
        dims = self.dims or width
        if dims % 2 or dims > width:
            raise ValueError(
                f"Rope cannot turn {dims} features of heads of width {width}. "
                "Set dims to an even number, at most the width."
            )

        dtype = jnp.promote_types(x.dtype, jnp.float32)
        angles = positions[..., None, :, None].astype(dtype) * self._frequencies(dims).astype(dtype)
        gain = self.scaling._gain() if isinstance(self.scaling, YarnScaling) else 1.0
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

    def _frequencies(self, dims: int) -> np.ndarray:
        """Radians a position for each pair, in float64."""
        frequencies = float(self.base) ** (-np.arange(0, dims, 2) / dims)
        if self.scaling is None:
            return frequencies
        kept = self.scaling._share_kept(frequencies, self.base)
        return frequencies * (kept + (1 - kept) / self.scaling.factor)


def _ramp(x: np.ndarray, start: float, end: float) -> np.ndarray:
    return np.clip((x - start) / (end - start), 0, 1)


def _require_above(options: object, bound: float, *fields: str) -> None:
    for field in fields:
        value = getattr(options, field)
        problem = f"{type(options).__name__} {field} must be a number above {bound}, got {value!r}."
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{problem} Pass a Python int or float.")
        if not bound < float(value) < math.inf:
            raise ValueError(problem)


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
    batch, seq = x.shape[:-3], x.shape[-2]
    if (
        positions.shape[-1:] != (seq,)
        or positions.ndim - 1 > len(batch)
        or any(n not in (1, b) for n, b in zip(positions.shape[-2::-1], batch[::-1], strict=False))
    ):
        raise ValueError(
            f"Rope got positions of shape {positions.shape} for x of shape {x.shape}, read as "
            f"[..., heads, seq, d]. Give one position a token, of shape {(*batch, seq)}."
        )
