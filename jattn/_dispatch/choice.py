"""Which backend takes a call. `auto` decides from shapes, types and the platform alone."""

import math
from typing import Any

import jax
from jax import Array, lax

from jattn._backends import cudnn, native, reference
from jattn._backends.tiled import Tiled
from jattn._engine import sharding
from jattn._engine.call import Backend, Call

BACKENDS: dict[str, Backend] = {
    "reference": reference,
    "tiled": Tiled(),
    "native": native.BACKEND,
    "cudnn": cudnn,
}

# On a CPU, plain XLA beats the loop over tiles only while the scores stay in the cache, and
# while there is too little to skip. On an accelerator it wins for as long as they fit.
CPU_SCORE_BYTES = 4 * 2**20
CPU_KEYS = 512
ACCELERATOR_SCORE_BYTES = 2**30


def check_name(name: Any) -> None:
    known = ["auto", *BACKENDS]
    if name not in known:
        raise ValueError(f"backend must be one of {', '.join(map(repr, known))}, got {name!r}.")


def choose(name: str, call: Call) -> tuple[str, dict[str, str]]:
    """The backend that runs, and why each other one does not."""
    refusals = {each: backend.refusal(call) for each, backend in BACKENDS.items()}
    if name == "auto":
        refusals["reference"] = _too_large_for_reference(call)
        if jax.default_backend() != "cpu":
            refusals["native"] = "it runs on a CPU, and the default device is not one"
        order = ("cudnn", "native", "reference", "tiled")
        name = next(each for each in order if refusals[each] is None)
        otherwise = f"{name} is faster for this call"
    elif refusals[name] is None:
        otherwise = f"backend={name!r} was asked for"
    else:
        raise ValueError(
            f"backend={name!r} cannot take this call: {refusals[name]}. "
            "Use backend='auto' or 'tiled', which take every call."
        )
    return name, {each: why or otherwise for each, why in refusals.items() if each != name}


def resolve(name: str, call: Call) -> Any:
    """The backend object for a name or for `auto`."""
    chosen, _ = choose(name, call)
    if name == "auto" and chosen == "native":
        return native.PORTABLE
    return BACKENDS[chosen]


def run(name: str, call: Call) -> Array:
    backend = resolve(name, call)

    def on_shards(backend: Backend) -> Any:
        return lambda call: sharding.on_shards(backend.run, call, call.cells.rank)

    if name == "auto" and backend is cudnn:  # the arrays may yet turn out to be on the CPU
        tiled = BACKENDS["tiled"]
        return lax.platform_dependent(
            call,
            cuda=on_shards(backend),
            default=lambda call: on_shards(tiled)(call).astype(call.q.dtype),
        )
    return on_shards(backend)(call)


def _too_large_for_reference(call: Call) -> str | None:
    on_cpu = jax.default_backend() == "cpu"
    size = math.prod(call.shape) * call.dtype.itemsize
    budget = CPU_SCORE_BYTES if on_cpu else ACCELERATOR_SCORE_BYTES
    if size > budget:
        return f"its scores would take {size / 2**20:,.1f} MiB, and auto allows {budget >> 20}"
    if on_cpu and call.shape[-1] > CPU_KEYS:
        return f"it skips nothing, and auto gives it at most {CPU_KEYS} keys"
    return None
