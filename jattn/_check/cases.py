"""The calls on which a machine's backends are checked and timed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jattn
from jattn import masks, scores

Arrays = dict[str, Any]


@dataclass(frozen=True)
class Case:
    options: Callable[["Case", Arrays], dict[str, Any]]
    batch: int = 2
    heads: int = 4
    kv_heads: int = 2
    q_len: int = 600  # no kernel's block divides it, and each needs several
    k_len: int = 600
    width: int = 64
    padded: bool = False  # with NaN in the keys from `lengths` on
    learned: tuple[str, ...] = ()  # the arrays that get gradients beside q, k and v

    @property
    def lengths(self) -> np.ndarray:
        """The first example is whole, and the last has less than half of its keys."""
        return np.linspace(self.k_len, self.k_len * 3 // 7, self.batch).astype(np.int32)

    def smaller(self) -> "Case":
        """For an interpreter, which is far slower than a device."""
        q_len, k_len = max(self.q_len // 4, 1), self.k_len // 4
        return replace(self, heads=2, kv_heads=1, q_len=q_len, k_len=k_len)

    def documents(self) -> np.ndarray:
        """About seven to an example, ending at different places in each."""
        shifted = np.arange(self.k_len) + 37 * np.arange(self.batch)[:, None]
        return (shifted * 7 // self.k_len).astype(np.int32)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        q = (self.batch, self.heads, self.q_len, self.width)
        k = (self.batch, self.kv_heads, self.k_len, self.width)
        own = {"sinks": (self.heads,), "bias": (1, self.heads, self.q_len, self.k_len)}
        return {"q": q, "k": k, "v": k, **{name: own[name] for name in self.learned}}

    def draw(self, dtype: Any) -> tuple[Arrays, np.ndarray]:
        """The arrays, and a cotangent for the output."""
        rng = np.random.default_rng(0)
        arrays = {
            name: rng.standard_normal(shape, np.float32).astype(dtype)
            for name, shape in self.shapes().items()
        }
        for example, n in enumerate(self.lengths if self.padded else ()):
            arrays["k"][example, :, n:] = arrays["v"][example, :, n:] = np.nan
        return arrays, rng.standard_normal(arrays["q"].shape, np.float32).astype(dtype)

    def call(self, arrays: Arrays, function: Any = None, **options: Any) -> Any:
        q, k, v = (arrays[name] for name in "qkv")
        return (function or jattn.attention)(q, k, v, **self.options(self, arrays), **options)

    def with_gradients(self, arrays: Arrays, cotangent: Any, **options: Any) -> Arrays:
        output, pullback = jax.vjp(lambda arrays: self.call(arrays, **options), arrays)
        return {"output": output, **{f"d{name}": x for name, x in pullback(cotangent)[0].items()}}


def _plain(case: Case, arrays: Arrays) -> dict[str, Any]:
    return {}


def _causal(case: Case, arrays: Arrays) -> dict[str, Any]:
    return {"mask": masks.causal() & masks.lengths(case.lengths) if case.padded else masks.causal()}


def _window(case: Case, arrays: Arrays) -> dict[str, Any]:
    return {"mask": masks.window(case.k_len // 4)}


def _packed(case: Case, arrays: Arrays) -> dict[str, Any]:
    return {"mask": _causal(case, arrays)["mask"] & masks.segments(case.documents())}


def _capped(case: Case, arrays: Arrays) -> dict[str, Any]:
    return {"mask": masks.causal(), "score_mod": scores.soft_cap(2.0), "sinks": arrays.get("sinks")}


def _alibi(case: Case, arrays: Arrays) -> dict[str, Any]:
    return {"mask": masks.causal(), "score_mod": scores.alibi(case.heads)}


def _arrays(case: Case, arrays: Arrays) -> dict[str, Any]:
    mask = jnp.asarray(np.random.default_rng(1).random((case.q_len, case.k_len)) < 0.6)
    return {"mask": mask, "bias": arrays["bias"], "dropout_rate": 0.25, "rng": jax.random.key(0)}


def _decoding(case: Case, arrays: Arrays) -> dict[str, Any]:
    return {"mask": masks.causal(), "q_offset": case.lengths - case.q_len}


CHECKS = {
    "plain": Case(_plain, q_len=330, k_len=576, width=128),
    "causal, padded": Case(_causal, padded=True),
    "window": Case(_window, kv_heads=4),
    "packed, padded": Case(_packed, padded=True),
    "capped, sinks": Case(_capped, learned=("sinks",)),
    "alibi": Case(_alibi),
    "array, bias, dropout": Case(_arrays, q_len=330, learned=("bias",)),
    "decoding": Case(_decoding, q_len=1, k_len=3000, padded=True),
}


def timed(on_cpu: bool) -> dict[str, Case]:
    batch, heads, length, width = (1, 4, 2048, 64) if on_cpu else (4, 16, 4096, 128)
    options = {"causal": _causal, "packed": _packed, "capped": _capped}
    return {
        name: Case(each, batch, heads, heads, length, length, width)
        for name, each in options.items()
    }
