"""Rotary position embeddings (RoPE), and the scalings that stretch them over longer contexts."""

import dataclasses
import math
import numbers
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

__all__ = ["LinearScaling", "Llama3Scaling", "LongRopeScaling", "Rope", "YarnScaling"]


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


@dataclasses.dataclass(frozen=True)
class LongRopeScaling:
    """LongRoPE (Phi-3): slows each pair by a factor of its own, and lengthens the rotated vectors.

    A sequence with a position of `original_length` or more takes `long_factors` throughout, and
    any other `short_factors`. `long` fixes the choice, as keys that are kept for later need.
    `attention_factor` multiplies the rotated features. By default it is
    sqrt(1 + ln(factor) / ln(original_length)), where `factor` is how far the context was stretched.
    """

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    original_length: int
    factor: float = 1.0
    attention_factor: float | None = None
    long: bool | None = None

    def __post_init__(self) -> None:
        _freeze_numbers(self, "short_factors", "long_factors")
        _require_above(self, 0, "factor")
        _require_above(self, 1, "original_length")
        if self.attention_factor is not None:
            _require_above(self, 0, "attention_factor")
        if not isinstance(self.long, bool | None):
            raise TypeError(f"LongRopeScaling long must be True, False or None, got {self.long!r}.")

    def _speeds(self, frequencies: np.ndarray, positions: jax.Array) -> ArrayLike:
        """`positions` is [..., seq, any]; the result broadcasts to [..., seq, pairs]."""
        sizes = len(self.short_factors), len(self.long_factors)
        if sizes != (len(frequencies),) * 2:
            raise ValueError(
                f"LongRopeScaling needs a short and a long factor for each of the "
                f"{len(frequencies)} pairs of features that turn, got {sizes[0]} and {sizes[1]}."
            )
        short, long = (
            (frequencies / factors).astype(positions.dtype).reshape(*[1] * (positions.ndim - 1), -1)
            for factors in (self.short_factors, self.long_factors)
        )
        if self.long is not None:
            return long if self.long else short
        is_long = (positions >= self.original_length).any((-2, -1), keepdims=True)
        return jnp.where(is_long, long, short)

    def _gain(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        return math.sqrt(1 + math.log(max(self.factor, 1), self.original_length))


_Scaling = LinearScaling | Llama3Scaling | YarnScaling | LongRopeScaling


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
    scaling: _Scaling | None = None
    _: dataclasses.KW_ONLY
    sections: tuple[int, ...] | None = None
    axial: bool = False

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
                "Rope scaling must be None, or a LinearScaling, Llama3Scaling, YarnScaling or "
                f"LongRopeScaling from jattn.rope, got {self.scaling!r}."
            )
        if self.sections is not None:
            _freeze_numbers(self, "sections", kind=numbers.Integral)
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


def _freeze_numbers(options: object, *fields: str, kind: type = numbers.Real) -> None:
    """Check that each field lists positive numbers, and make it a tuple so that it hashes."""
    for field in fields:
        given = getattr(options, field)
        values = np.asarray(given).tolist()
        what = "integers" if kind is numbers.Integral else "numbers"
        problem = f"{type(options).__name__} {field} must list positive {what}, got {given!r}."
        if not isinstance(values, list) or not all(isinstance(each, kind) for each in values):
            raise TypeError(problem)
        if not values or not all(0 < each < math.inf for each in values):
            raise ValueError(problem)
        object.__setattr__(options, field, tuple(values))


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
