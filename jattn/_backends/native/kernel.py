"""The C++ kernel as plain functions on arrays, with no rules for derivatives or `vmap`.

Every array starts with the axes L = (*batch, kv_heads, group), any of which may have size 1 and
is then broadcast without a copy. Results are float32.
"""

import ctypes
import functools
import itertools
import os
import re
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np

TILE = (64, 64)
"""How many queries and keys are skipped together."""

_LIBRARY = Path(__file__).with_name("libjattn.so")
_TARGET = "jattn_attend"
_REINSTALL = (
    "reinstall jattn (pip install --force-reinstall --no-deps --no-cache-dir, with -v to see why "
    "a build fails) where g++ or clang++ is installed"
)


class Inputs(NamedTuple):
    """Query i reads key j if every condition that is given holds.

    The score is `scale * q.k`, then `cap * tanh(score / cap)`, then `+ bias`.
    """

    q: jax.Array  # [L, T, d]; q, k and v are each float32, bfloat16 or float16
    k: jax.Array  # [L, S, d], with a group of 1
    v: jax.Array  # [L, S, dv], with a group of 1
    first: jax.Array | None = None  # [L, T]: first[i] <= key_position[j] <= last[i]
    last: jax.Array | None = None
    key_position: jax.Array | None = None  # [L, S], in any order
    q_segment: jax.Array | None = None  # [L, T]: q_segment[i] == k_segment[j]
    k_segment: jax.Array | None = None  # [L, S]
    allowed: jax.Array | None = None  # [L, T or 1, S or 1]
    bias: jax.Array | None = None  # [L, T or 1, S or 1]: bias[i, j] != -inf
    cap: jax.Array | None = None  # [L]


_FLOATS = ("float32", "bfloat16", "float16")
# Each operand's axes after L ("?": or 1) and its types, in the order of `Name` in src/call.h.
_OPERANDS = {
    "q": ("T d", _FLOATS),
    "k": ("S d", _FLOATS),
    "v": ("S dv", _FLOATS),
    "first": ("T", ("int32",)),
    "last": ("T", ("int32",)),
    "key_position": ("S", ("int32",)),
    "q_segment": ("T", ("int32",)),
    "k_segment": ("S", ("int32",)),
    "allowed": ("T? S?", ("bool",)),
    "bias": ("T? S?", ("float32",)),
    "cap": ("", ("float32",)),
    "peak": ("T", ("float32",)),
    "total": ("T", ("float32",)),
    "out": ("T dv", _FLOATS),
    "d_total": ("T", ("float32",)),
    "dq": ("T d", ("float32",)),
    "dk": ("S d", ("float32",)),
    "dv": ("S dv", ("float32",)),
}


def missing() -> str | None:
    """Why the kernel is unavailable and how to get it, or None if it is there."""
    library = _load()
    return library if isinstance(library, str) else None


def instruction_sets() -> list[str]:
    """The builds that this processor can run, best first. JATTN_ISA chooses another."""
    library = _load()
    if isinstance(library, str):
        return []
    names = map(library.jattn_instruction_set, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def forward(inputs: Inputs, scale: float) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The output, each row's largest score `peak`, and `total = sum(exp(score - peak))`.

    All three are 0 for a row that reads no key.
    """
    peak, total, out = _call(inputs._asdict(), ("peak", "total", "out"), scale)
    return out, peak, total


def backward(
    inputs: Inputs,
    peak: jax.Array,
    total: jax.Array,
    d_out: jax.Array,
    d_total: jax.Array,
    scale: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The gradients of q, k and v, the last two summed over the group.

    A score's gradient is `weight * (d_out.v + d_total)`, so `d_total` is `-sum(d_out * out)` for
    plain attention. `peak` and `total` may stem from more keys than these.
    """
    rows = {"peak": peak, "total": total, "out": d_out, "d_total": d_total}
    dq, dk, dv = _call(inputs._asdict() | rows, ("dq", "dk", "dv"), scale)
    return dq, dk, dv


def _call(given: dict[str, jax.Array], results: tuple[str, ...], scale: float) -> list[jax.Array]:
    if reason := missing():
        raise RuntimeError(reason)
    given = {name: x for name, x in given.items() if x is not None}
    leading, sizes = _check(given)

    def result(name: str) -> jax.ShapeDtypeStruct:
        heads = (*leading[:-1], 1) if name in ("dk", "dv") else leading
        return jax.ShapeDtypeStruct(
            (*heads, *(sizes[axis] for axis in _OPERANDS[name][0].split())), jnp.float32
        )

    present = sum(1 << n for n, name in enumerate(_OPERANDS) if name in given or name in results)
    return list(
        jax.ffi.ffi_call(_TARGET, [result(name) for name in results])(
            *given.values(),
            present=np.int64(present),
            scale=np.float32(scale),
            instruction_set=_forced_instruction_set(),
        )
    )


def _check(given: dict[str, jax.Array]) -> tuple[tuple[int, ...], dict[str, int]]:
    """L and the other sizes. The kernel trusts them, so a mistake here would read stray memory."""
    q, k, v = given["q"], given["k"], given["v"]
    rank = q.ndim - 2
    if rank < 2 or k.shape[rank - 1 : -2] != (1,) or v.shape[rank - 1 : -2] != (1,):
        raise ValueError(
            "expected q [..., kv_heads, group, T, d], and k and v with a group of 1, "
            f"got {q.shape}, {k.shape} and {v.shape}"
        )
    sizes = {"T": q.shape[-2], "S": k.shape[-2], "d": q.shape[-1], "dv": v.shape[-1]}
    for together in ({"first", "last", "key_position"}, {"q_segment", "k_segment"}):
        if together & given.keys() and together - given.keys():
            raise ValueError(f"expected all of {sorted(together)} or none, got {list(given)}")
    for name, x in given.items():
        axes, dtypes = _OPERANDS[name]
        choices = [(sizes[a[:-1]], 1) if "?" in a else (sizes[a],) for a in axes.split()]
        if x.ndim != rank + len(choices) or x.shape[rank:] not in itertools.product(*choices):
            raise ValueError(f"expected {name} [{rank} axes, {axes}] with {sizes}, got {x.shape}")
        if x.dtype.name not in dtypes:
            raise TypeError(f"expected {name} in {' or '.join(dtypes)}, got {x.dtype}")
    leading = jnp.broadcast_shapes(*(x.shape[:rank] for x in given.values()))
    if 0 in (leading[-1], *sizes.values()):
        raise ValueError(f"expected sizes of 1 or more, got a group of {leading[-1]} and {sizes}")
    return leading, sizes


def _forced_instruction_set() -> str:
    """Empty unless forced, so that a cached or exported program suits any processor."""
    name = os.environ.get("JATTN_ISA", "")
    if name and name not in instruction_sets():
        raise ValueError(
            f"JATTN_ISA is {name!r}, but this processor runs {', '.join(instruction_sets())}: "
            "name one of them, or unset it"
        )
    return name


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The library, registered with XLA, or why there is none."""
    if not _LIBRARY.exists():
        return f"the C++ kernel was not built when jattn was installed: {_REINSTALL}"
    try:
        library = ctypes.CDLL(str(_LIBRARY))
    except OSError as error:
        return f"the C++ kernel does not load ({error}): {_REINSTALL}"
    library.jattn_instruction_set.restype = library.jattn_jaxlib_version.restype = ctypes.c_char_p
    built_for = library.jattn_jaxlib_version().decode()
    if _release(built_for) > _release(jaxlib.__version__):
        # Registering it would stop JAX's CPU backend from starting.
        return f"the C++ kernel was built for jaxlib {built_for} or newer: {_REINSTALL}"
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(library.jattn_attend), platform="cpu")
    return library


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
