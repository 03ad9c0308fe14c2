"""The ways to stretch RoPE over contexts longer than those it was trained on."""

import dataclasses
import math
import numbers

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class LinearScaling:
    """Divides every frequency by `factor`, which is the same as dividing the positions by it."""

    factor: float

    def __post_init__(self) -> None:
        require_above(self, 0, "factor")

    def _share_kept(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        return np.zeros_like(frequencies)


@dataclasses.dataclass(frozen=True)
class Llama3Scaling:
    """Divides only the low frequencies by `factor`, as Llama 3.1 and later do.

    Count a pair's full rotations over `original_length` positions. With more than
    `high_freq_factor`, its frequency is kept. With fewer than `low_freq_factor`, it is divided.
    Those between are interpolated.
    """

    factor: float
    original_length: int
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    def __post_init__(self) -> None:
        require_above(self, 0, "factor", "original_length", "low_freq_factor")
        require_above(self, self.low_freq_factor, "high_freq_factor")

    def _share_kept(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        rotations = self.original_length * frequencies / math.tau
        return _ramp(rotations, self.low_freq_factor, self.high_freq_factor)


@dataclasses.dataclass(frozen=True)
class YarnScaling:
    """YaRN: divides the low frequencies by `factor`, and scales up the rotated features.

    Count a pair's full rotations over `original_length` positions. With more than `beta_fast`, its
    frequency is kept. With fewer than `beta_slow`, it is divided. Those between are interpolated,
    over a range that `truncate` widens to whole pairs. `attention_factor` multiplies the rotated
    features, and is 0.1 ln(factor) + 1 by default.
    """

    factor: float
    original_length: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    truncate: bool = True

    def __post_init__(self) -> None:
        require_above(self, 0, "factor", "original_length", "beta_slow")
        require_above(self, self.beta_slow, "beta_fast")
        if self.attention_factor is not None:
            require_above(self, 0, "attention_factor")

    def _share_kept(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(self.original_length / (math.tau * rotations), base)
            for rotations in (self.beta_fast, self.beta_slow)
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
    """LongRoPE (Phi-3): divides each frequency by its own factor, and scales up the features.

    A sequence with a position of `original_length` or more takes `long_factors` throughout, and
    any other `short_factors`. Keys in a cache cannot switch as the text grows, so for those choose
    in advance: `long=True` always takes the long factors, and `long=False` the short ones.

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
        freeze_numbers(self, "short_factors", "long_factors")
        require_above(self, 0, "factor")
        require_above(self, 1, "original_length")
        if self.attention_factor is not None:
            require_above(self, 0, "attention_factor")
        if not isinstance(self.long, bool | None):
            raise TypeError(f"LongRopeScaling long must be True, False or None, got {self.long!r}.")

    def _both(self, frequencies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The frequencies of a short sequence, and those of a long one."""
        sizes = len(self.short_factors), len(self.long_factors)
        if sizes != (len(frequencies),) * 2:
            raise ValueError(
                f"LongRopeScaling needs a short and a long factor for each of the "
                f"{len(frequencies)} pairs of rotated features, got {sizes[0]} and {sizes[1]}."
            )
        return frequencies / self.short_factors, frequencies / self.long_factors

    def _is_long(self, positions: jax.Array) -> jax.Array | bool:
        """For each example, from positions [..., seq, any]."""
        if self.long is not None:
            return self.long
        return (positions.astype(jnp.float32) >= self.original_length).any((-2, -1), keepdims=True)

    def _gain(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        return math.sqrt(1 + math.log(max(self.factor, 1), self.original_length))


Scaling = LinearScaling | Llama3Scaling | YarnScaling | LongRopeScaling


def _ramp(x: np.ndarray, start: float, end: float) -> np.ndarray:
    return np.clip((x - start) / (end - start), 0, 1)


def require_above(options: object, bound: float, *fields: str) -> None:
    for field in fields:
        value = getattr(options, field)
        problem = f"{type(options).__name__} {field} must be a number above {bound}, got {value!r}."
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{problem} Pass a Python int or float.")
        if not bound < float(value) < math.inf:
            raise ValueError(problem)


def freeze_numbers(
    options: object, *fields: str, kind: type = numbers.Real, with_zero: bool = False
) -> None:
    """Check that each field lists positive numbers, and make it a tuple so that it hashes."""
    for field in fields:
        given = getattr(options, field)
        values = np.asarray(given).tolist()
        what = "integers" if kind is numbers.Integral else "numbers"
        what += " or zeros" if with_zero else ""
        problem = f"{type(options).__name__} {field} must list positive {what}, got {given!r}."
        if not isinstance(values, list) or not all(isinstance(each, kind) for each in values):
            raise TypeError(problem)
        if not any(values) or not all(
            0 < each < math.inf or (with_zero and not each) for each in values
        ):
            raise ValueError(problem)
        object.__setattr__(options, field, tuple(values))
