"""Which backend takes a call. `auto` decides from shapes, types and the device alone."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from jattn._backends import cudnn, mosaic, native, reference, splash, tiled
from jattn._core.checks import Shape
from jattn._engine import sharding
from jattn._engine.call import Backend, Call, Output
from jattn._engine.device import Device, target
from jattn._engine.kernel import Kernel
from jattn._engine.online import Tiled
from jattn._engine.opaque import Opaque

BACKENDS: dict[str, Backend] = {"reference": reference, "tiled": tiled.BACKEND}
OPAQUE: dict[str, Callable[[], Opaque]] = {"cudnn": cudnn.record, "splash": splash.record}
KERNELS: dict[str, Callable[[], Kernel]] = {"native": native.record, "mosaic": mosaic.record}
# In order of preference. A kernel of our own joins once it has passed on real hardware, and won.
AUTO = ("cudnn", "splash", "native", "reference", "tiled")

# On a CPU, building all scores at once beats the loop over tiles only while they stay in the
# cache, and while there is too little to skip. On an accelerator it wins for as long as they fit.
CPU_SCORE_BYTES = 4 * 2**20
CPU_KEYS = 512
ACCELERATOR_SCORE_BYTES = 2**30


class Choice(NamedTuple):
    name: str
    backend: Backend
    reasons: dict[str, str]  # why each other backend does not run


def names() -> list[str]:
    return [*BACKENDS, *KERNELS, *OPAQUE]


def check_name(name: Any) -> None:
    known = ["auto", *names()]
    if name not in known:
        raise ValueError(f"backend must be one of {', '.join(map(repr, known))}, got {name!r}.")


def choose(name: str, call: Call, device: Device) -> Choice:
    if any(jax.export.is_symbolic_dim(n) for x in jax.tree.leaves(call) for n in x.shape):
        symbolic = "its tiles need sizes that are known, not symbolic"
        if name not in ("auto", "reference"):
            raise ValueError(_cannot(name, symbolic, "'auto' or 'reference'"))
        return Choice("reference", reference, {x: symbolic for x in names() if x != "reference"})
    if name == "auto":
        return _auto(call, device)
    if name in KERNELS:
        backend: Backend = Tiled(tiled.tile_for, (KERNELS[name](),), falls_back=False)
    else:
        backend = OPAQUE[name]() if name in OPAQUE else BACKENDS[name]
    if reason := backend.refusal(call, device):
        raise ValueError(_cannot(name, reason, "'auto' or 'tiled'"))
    return Choice(
        name, backend, {x: f"backend={name!r} was asked for" for x in names() if x != name}
    )


def run(name: str, call: Call) -> Output:
    backend = choose(name, call, target(call)).backend
    return sharding.on_shards(backend.run, call, call.cells.rank)


def _auto(call: Call, device: Device) -> Choice:
    refusals = {name: backend.refusal(call, device) for name, backend in BACKENDS.items()}
    refusals["reference"] = _too_large_at_once(call, device.platform)
    opaque = {name: record() for name, record in OPAQUE.items()}
    for name, each in opaque.items():
        refusals[name] = each.refusal(call, device) or each.drawback(call)
    if device.platform != "tpu":  # its interpreter is for tests, not for speed
        refusals["splash"] = refusals["splash"] or "auto takes it only on a TPU"
    kernels = []
    for name, record in KERNELS.items():
        kernel = record()
        refusals[name] = kernel.refusal(call, device)
        if refusals[name] is None and name not in AUTO:
            refusals[name] = "auto leaves it alone until it has passed on real hardware"
        elif refusals[name] is None:
            kernels.append(kernel)  # the program may yet be lowered for its platform
            if not kernel.runs_on(device.platform):
                refusals[name] = f"it is for {kernel.platform}, and the device is {device.platform}"
    name = next(each for each in AUTO if refusals[each] is None)
    reasons = {x: why or f"auto prefers {name}" for x, why in refusals.items()}
    del reasons[name]
    if name in opaque:
        return Choice(name, replace(opaque[name], loops=tiled.BACKEND), reasons)
    choose_tile = _one_tile_if_small if name == "reference" else tiled.tile_for
    return Choice(name, Tiled(choose_tile, tuple(kernels)), reasons)


def _one_tile_if_small(call: Call, platform: str) -> Shape:
    """How `auto` builds all scores at once. It is asked at lowering, when `vmap`'s axes show."""
    return tiled.tile_for(call, platform) if _too_large_at_once(call, platform) else call.shape


def _too_large_at_once(call: Call, platform: str) -> str | None:
    if call.k_scale is not None:
        return "it would turn a whole int8 cache into floats"
    size = math.prod(call.shape) * call.dtype.itemsize
    budget = CPU_SCORE_BYTES if platform == "cpu" else ACCELERATOR_SCORE_BYTES
    if size > budget:
        return f"its scores would take {size / 2**20:,.1f} MiB, and auto allows {budget >> 20}"
    if platform == "cpu" and call.shape[-1] > CPU_KEYS:
        return f"it skips nothing, and auto gives it at most {CPU_KEYS} keys"
    return None


def _cannot(name: str, reason: str, others: str) -> str:
    return f"backend={name!r} cannot take this call: {reason}. Use backend={others}, which take it."
