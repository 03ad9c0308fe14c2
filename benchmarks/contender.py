"""The process in which one contender of an accelerator's suite is checked and timed."""

import functools
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

import jattn
from benchmarks import peers
from benchmarks.suites import MODES
from benchmarks.timing import Contender, compiled, result_of
from jattn._check import measure, worker
from jattn._check.cases import decoding_step
from jattn._check.supervisor import Row
from jattn._engine.device import target

TOLERANCE = 5e-2
CAP = 30.0


@dataclass(frozen=True)
class Variant(peers.Case):
    dtype: str = "bfloat16"
    modifier: str = ""
    filled: float = 1  # the share of a cache's slots that the keys take up

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        """From JSON, in which tuples have become lists."""
        sizes = {name: tuple(x) for name, x in fields.items() if isinstance(x, list)}
        fields = {**fields, **sizes}
        return cls(**fields)

    @property
    def decodes(self) -> bool:
        return self.shape[2] == 1

    def __str__(self) -> str:
        filled = f"{self.filled:.0%} full" if self.filled < 1 else ""
        return f"{self.modifier} {super().__str__()} {filled}".strip()


def race(entry: dict[str, Any], backend: str, folder: str, turns: int) -> Row:
    """`backend` names a peer or a backend of jattn. Block sizes may follow "mosaic"."""
    case, mode = _same_arrays(Variant.of(entry["case"])), entry["mode"]
    name, *blocks = backend.split()
    if blocks:
        os.environ["JATTN_MOSAIC_BLOCKS"] = blocks[0]
    peer = {**peers.PEERS, "flex": _flex, "reading": _reading}.get(name)
    try:
        contender = (peer or functools.partial(_ours, name))(case, MODES[mode])
        results = contender.run()
        contender.wait(results)
    except Exception as error:
        # A peer may be absent or out of memory. Ours may only refuse, and mosaic not on a Hopper.
        must_run = name == "mosaic" and target().capability == 9
        reason = f"{type(error).__name__}: {error}" if peer else worker.refusal_in(error)
        if reason is None or must_run:
            raise
        return {"result": "refused", "reason": reason}

    if contender.arrays is not None:
        path = Path(folder, f"{case} {mode}.npz")
        expected = measure.computed_once(path, lambda: _expected(case, MODES[mode]))
        for got, (array, wanted) in zip(contender.arrays(results), expected.items(), strict=True):
            if (off := measure.relative_error(got[-1], wanted)) > TOLERANCE:
                return {"result": "wrong", "log": f"error {off:.1e} in {array}"}
        contender = replace(contender, flops=case.flops(MODES[mode]))
    if case.decodes:
        stored = sum(x.size for x in case.arrays[1:3]) * jnp.dtype(case.dtype).itemsize
        contender = replace(contender, bytes_read=stored)
    seconds = measure.median_time(contender.run, turns, contender.wait)
    contender = replace(contender, name=" ".join([contender.name, *blocks]))
    return {"result": "ok", "measured": asdict(result_of(str(case), mode, contender, seconds))}


@functools.lru_cache(maxsize=1)
def _same_arrays(case: Variant) -> Variant:
    """A case draws its large arrays once, and is needed for one mode after the other."""
    return case


def _expected(case: Variant, backward: bool) -> dict[str, np.ndarray]:
    """The last example's results, from the pure JAX loops in float32."""
    options = {"score_mod": _modifier(case), "precision": "highest"}
    exact = peers.ours("tiled", replace(case, dtype="float32"), backward, **options)
    names = ("the output", "dq", "dk", "dv")
    return {name: np.asarray(x[-1]) for name, x in zip(names, exact.run(), strict=False)}


def _modifier(case: Variant) -> Any:
    modifiers = {"capped": jattn.scores.soft_cap(CAP), "alibi": jattn.scores.alibi(case.shape[1])}
    return modifiers.get(case.modifier)


def _ours(backend: str, case: Variant, backward: bool) -> Contender:
    if not case.decodes:
        return peers.ours(backend, case, backward, score_mod=_modifier(case))
    q, k, v = (jnp.array(x, case.dtype) for x in case.arrays[:3])
    lengths, capacity = np.full(len(k), k.shape[2], np.int32), round(k.shape[2] / case.filled)
    return Contender(f"jattn {backend}", decoding_step(q, k, v, lengths, capacity, backend=backend))


def _flex(case: Variant, backward: bool) -> Contender:
    import torch

    heads = case.shape[1]  # a power of two, for which ALiBi's slopes are one geometric series
    modifiers = {
        "capped": lambda score, *_: CAP * torch.tanh(score / CAP),
        "alibi": lambda score, _, head, query, key: (
            score + (key - query) * torch.exp2(-8 * (head + 1) / heads)
        ),
    }
    return peers.flex(case, backward, score_mod=modifiers.get(case.modifier))


def _reading(case: Variant, backward: bool) -> Contender:
    """No decoding kernel can be faster than this."""

    def read(k: jax.Array, v: jax.Array) -> jax.Array:
        return k.sum(dtype=np.float32) + v.sum(dtype=np.float32)

    arrays = (jnp.array(x, case.dtype) for x in case.arrays[1:3])
    return compiled("read K and V", read, *arrays, arrays=None)


if __name__ == "__main__":
    worker.serve({"race": race})
