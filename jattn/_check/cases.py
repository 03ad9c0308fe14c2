"""The calls on which a machine's backends are checked and timed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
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
    cached: bool = False  # run as a step of `decode`, through a KVCache

    @property
    def lengths(self) -> np.ndarray:
        """The first example is whole, and the last has less than half of its keys."""
        return np.linspace(self.k_len, self.k_len * 3 // 7, self.batch).astype(np.int32)

    @property
    def has_gradients(self) -> bool:
        return self.q_len > 1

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

    def draw(self, dtype: Any) -> tuple[Arrays, np.ndarray | None]:
        """The arrays, and a cotangent for the output if the case has gradients."""
        rng = np.random.default_rng(0)
        arrays = {
            name: rng.standard_normal(shape, np.float32).astype(dtype)
            for name, shape in self.shapes().items()
        }
        for example, n in enumerate(self.lengths if self.padded else ()):
            arrays["k"][example, :, n:] = arrays["v"][example, :, n:] = np.nan
        cotangent = rng.standard_normal(arrays["q"].shape, np.float32).astype(dtype)
        return arrays, cotangent if self.has_gradients else None

    def call(self, arrays: Arrays, function: Any = None, **options: Any) -> Any:
        q, k, v = (arrays[name] for name in "qkv")
        return (function or jattn.attention)(q, k, v, **self.options(self, arrays), **options)

    def results(self, arrays: Arrays, cotangent: Any, **options: Any) -> Arrays:
        """The output, and the gradients too if there is a cotangent."""
        if cotangent is None:
            return {"output": self.call(arrays, **options)}
        output, pullback = jax.vjp(lambda arrays: self.call(arrays, **options), arrays)
        return {"output": output, **{f"d{name}": x for name, x in pullback(cotangent)[0].items()}}

    def runner(self, arrays: Arrays, cotangent: Any, backend: str) -> Callable[[], Arrays]:
        """Gives the same as `results`, each time that it is called."""
        arrays, cotangent = jax.device_put((arrays, cotangent))
        if self.cached:
            q, k, v = (arrays[name] for name in "qkv")
            step = decoding_step(q, k, v, self.lengths, backend=backend)
            return lambda: {"output": step()}
        return partial(jax.jit(partial(self.results, backend=backend)), arrays, cotangent)


@dataclass(frozen=True)
class LinearCase(Case):
    """A call of `linear_attention`, with gates and a first state. `heads` are the values'."""

    by_feature: bool = False

    def smaller(self) -> "Case":
        return self  # no interpreter runs it

    def shapes(self) -> dict[str, tuple[int, ...]]:
        k, v = ((self.batch, n, self.q_len, self.width) for n in (self.kv_heads, self.heads))
        gates = {"log_decay": v if self.by_feature else v[:-1], "beta": v[:-1]}
        return {"q": k, "k": k, "v": v, **gates, "state": (*v[:2], self.width, self.width)}

    def draw(self, dtype: Any) -> tuple[Arrays, np.ndarray | None]:
        arrays, _ = super().draw(np.float32)
        arrays["k"] /= np.linalg.norm(arrays["k"], axis=-1, keepdims=True)
        arrays["log_decay"] = -np.exp(2 * arrays["log_decay"] - 4)
        arrays["beta"] = 1 / (1 + np.exp(arrays["beta"]))
        cotangent = np.random.default_rng(1).standard_normal(arrays["v"].shape).astype(dtype)
        typed = {name: x.astype(dtype) for name, x in arrays.items()}
        return typed, cotangent if self.has_gradients else None

    def call(self, arrays: Arrays, function: Any = None, **options: Any) -> Any:
        return jattn.linear_attention(**arrays, **self.options(self, arrays), **options)


def decoding_step(
    q: Any, k: Any, v: Any, lengths: Any, capacity: int | None = None, *, backend: str
) -> Callable[[], Any]:
    """A step that can be repeated: store the last of `lengths` keys, and attend to them all."""
    batch, kv_heads, k_len, d_k = k.shape

    @jax.jit
    def start(k: Any, v: Any, last: Any) -> Any:
        sizes = {"batch": batch, "num_kv_heads": kv_heads, "d_k": d_k}
        cache = jattn.KVCache.create(**sizes, capacity=capacity or k_len, dtype=k.dtype)
        _, cache = jattn.decode(k, k, v, cache, last, backend="tiled")
        return cache, [jnp.take_along_axis(x, last.reshape(-1, 1, 1, 1), 2) for x in (k, v)]

    @partial(jax.jit, donate_argnums=0)
    def step(cache: jattn.KVCache, q: Any, k: Any, v: Any) -> Any:
        output, cache = jattn.decode(q, k, v, cache, backend=backend)
        return output, cache.replace(lengths=cache.lengths - 1)

    cache, token = start(k, v, lengths - 1)

    def run() -> Any:
        nonlocal cache
        output, cache = step(cache, q, *token)
        return output

    return run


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


def _biased(case: Case, arrays: Arrays) -> dict[str, Any]:
    bias = np.random.default_rng(1).standard_normal((1, case.heads, case.q_len, case.k_len))
    bias[:, :, 3] = bias[..., ::5] = -np.inf  # an empty row, and keys that none reads
    return {"mask": masks.causal(), "bias": bias.astype(jnp.bfloat16)}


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
    "fixed bias": Case(_biased),
    "width 256": Case(_causal, width=256),
    "array, bias, dropout": Case(_arrays, q_len=330, learned=("bias",)),
    "one query, padded": Case(_decoding, q_len=1, k_len=3000, padded=True),
    "decoding": Case(_decoding, q_len=1, k_len=3000, cached=True),
    "linear, packed": LinearCase(_packed, q_len=330, k_len=330, padded=True),
    "linear, by feature": LinearCase(_plain, q_len=330, by_feature=True),
    "linear, one token": LinearCase(_plain, q_len=1),
}


def timed(on_cpu: bool) -> dict[str, Case]:
    batch, heads, length, width = (1, 4, 2048, 64) if on_cpu else (4, 16, 4096, 128)
    options = {"causal": _causal, "packed": _packed, "capped": _capped}
    step = Case(_decoding, 2 * batch, 2 * heads, heads // 2, 1, 2 * length, width, cached=True)
    return {
        name: Case(each, batch, heads, heads, length, length, width)
        for name, each in options.items()
    } | {"decoding": step}
