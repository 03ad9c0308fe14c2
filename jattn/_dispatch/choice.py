"""Which backend takes a call. `auto` decides from shapes, types and the device alone."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from jattn._backends import reference, tiled
from jattn._backends.mosaic import backend as mosaic
from jattn._backends.native import backend as native
from jattn._backends.vendor import cudnn
from jattn._backends.vendor.kernel import VendorKernel
from jattn._backends.vendor.splash import backend as splash
from jattn._core.checks import Shape
from jattn._core.grid import Grid
from jattn._engine.call import FEW_QUERIES, Backend, Call, Output
from jattn._engine.device import Device, target
from jattn._engine.keys import Keys
from jattn._engine.loops.online import Tiled
from jattn._engine.loops.visit import ACCELERATOR_SCORES
from jattn._engine.plan.key_list import has_selected
from jattn._engine.primitive.kernel import Kernel
from jattn._engine.sharding import shards
from jattn.masks._kinds import depends_on_position

Backends = str | tuple[str, ...]
"""What `backend=` takes: one name, or several to try in turn."""

BACKENDS: dict[str, Backend] = {"reference": reference, "tiled": tiled.BACKEND}
OPAQUE: dict[str, Callable[[], VendorKernel]] = {
    "cudnn": cudnn.make_kernel,
    "splash": splash.make_kernel,
}
KERNELS: dict[str, Callable[[], Kernel]] = {
    "native": native.make_kernel,
    "mosaic": mosaic.make_kernel,
}
# In order of preference. A kernel of our own joins once it has passed on real hardware, and won.
AUTO = ("cudnn", "splash", "native", "reference", "tiled")

# On a CPU, building all scores at once beats the loop over tiles only while they stay in the
# cache, and while there is too little to skip. On an accelerator it wins for as long as they fit,
# unless there is much to skip.
CPU_SCORE_BYTES = 4 * 2**20
MOST_KEYS = 512
ACCELERATOR_SCORE_BYTES = 4 * ACCELERATOR_SCORES
ACCELERATOR_SKIPPING_BYTES = 32 * 2**20


class Choice(NamedTuple):
    name: str
    backend: Backend
    reasons: dict[str, str]  # why each other backend does not run


def names() -> list[str]:
    return [*BACKENDS, *KERNELS, *OPAQUE]


def check_name(backend: Any) -> Backends:
    """A name or a tuple of names, as a hashable value."""
    known = ["auto", *names()]
    given = tuple(backend) if isinstance(backend, tuple | list) else (backend,)
    if not given or not all(isinstance(name, str) and name in known for name in given):
        raise ValueError(
            f"backend must be one of {', '.join(map(repr, known))}, or a tuple of them, "
            f"got {backend!r}."
        )
    return given[0] if len(given) == 1 else given


def choose(
    backend: Backends, call: Call, device: Device, unable: dict[str, str] | None = None
) -> Choice:
    """The first of the named backends that takes the call. `unable` refuses names, with reasons."""
    asked, refusals = backend if isinstance(backend, tuple) else (backend,), {}
    if any(jax.export.is_symbolic_dim(n) for x in jax.tree.leaves(call) for n in x.shape):
        symbolic = "its tiles need sizes that are known, not symbolic"
        refusals = {x: symbolic for x in names() if x != "reference"}
        if {"auto", "reference"}.isdisjoint(asked):
            raise ValueError(_cannot(backend, refusals, "'auto' or 'reference'"))
        return Choice("reference", reference, refusals)
    for name in asked:
        if name == "auto":
            chosen = _auto(call, device)
            return chosen._replace(reasons=chosen.reasons | refusals)
        candidate = _named(name)
        if (reason := (unable or {}).get(name) or candidate.refusal(call, device)) is None:
            others = {x: f"backend={backend!r} was asked for" for x in names() if x != name}
            if "auto" in asked or "tiled" in asked:
                candidate = _with_fallback(candidate)
            return Choice(name, candidate, others | refusals)
        refusals[name] = reason
    raise ValueError(_cannot(backend, refusals, "'auto' or 'tiled'"))


def run(backend: Backends, call: Call) -> Output:
    chosen = choose(backend, call, target(call)).backend
    return shards.on_shards(chosen.run, call, call.positions.rank)


def copies_entry(backend: Backends, keys: Keys, grid: Grid, device: Device) -> bool:
    """Is a layer taken out of its stack of caches, for a kernel that cannot read it in place?"""
    if keys.is_paged or keys.entries_differ:
        return False
    if backend == "auto":  # beside a long prompt, the copy is cheap
        return device.platform != "cpu" and 16 * grid.q_len >= grid.k_len
    return any(name in backend for name in ("cudnn", "splash", "mosaic"))


def _named(name: str) -> Backend:
    if name in KERNELS:
        return Tiled(tiled.tile_for, (KERNELS[name](),), falls_back=False)
    return OPAQUE[name]() if name in OPAQUE else BACKENDS[name]


def _with_fallback(backend: Backend) -> Backend:
    """The loops do what its kernel cannot: another platform, an export or a higher derivative."""
    if isinstance(backend, VendorKernel):
        return replace(backend, loops=tiled.BACKEND)
    return replace(backend, falls_back=True) if isinstance(backend, Tiled) else backend


def _auto(call: Call, device: Device) -> Choice:
    refusals = {name: backend.refusal(call, device) for name, backend in BACKENDS.items()}
    refusals["reference"] = _too_large_at_once(call, device.platform)
    opaque = {name: make_kernel() for name, make_kernel in OPAQUE.items()}
    for name, each in opaque.items():
        refusals[name] = each.refusal(call, device) or each.drawback(call)
    if device.platform != "tpu":  # its interpreter is for tests, not for speed
        refusals["splash"] = refusals["splash"] or "auto takes it only on a TPU"
    kernels = []
    for name, make_kernel in KERNELS.items():
        kernel = make_kernel()
        refusals[name] = kernel.auto_refusal(call, device)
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
        return Choice(name, _with_fallback(opaque[name]), reasons)
    choose_tile = _one_tile_if_small if name == "reference" else tiled.tile_for
    return Choice(name, Tiled(choose_tile, tuple(kernels)), reasons)


def _one_tile_if_small(call: Call, platform: str) -> Shape:
    """How `auto` builds all scores at once. It is asked at lowering, when `vmap`'s axes show."""
    return tiled.tile_for(call, platform) if _too_large_at_once(call, platform) else call.shape


def _too_large_at_once(call: Call, platform: str) -> str | None:
    if call.keys.is_quantized:
        return "it would turn a whole int8 cache into floats"
    if call.keys.is_indirect or call.key_list is not None or has_selected(call):
        return "it would gather whole sequences, or read keys that are not selected"
    size = math.prod(call.shape) * call.dtype.itemsize
    if platform != "cpu" and call.mask is not None:
        if call.shape[-2] <= FEW_QUERIES and call.shape[-1] > MOST_KEYS:
            return "it would read the empty part of a cache too"
        if size > ACCELERATOR_SKIPPING_BYTES and depends_on_position(call.mask):
            return f"it skips nothing, and its scores would take {size / 2**20:,.1f} MiB"
    budget = CPU_SCORE_BYTES if platform == "cpu" else ACCELERATOR_SCORE_BYTES
    if size > budget:
        return f"its scores would take {size / 2**20:,.1f} MiB, and auto allows {budget >> 20}"
    if platform == "cpu" and call.shape[-1] > MOST_KEYS:
        return f"it skips nothing, and auto gives it at most {MOST_KEYS} keys"
    return None


def _cannot(backend: Backends, refusals: dict[str, str], others: str) -> str:
    if isinstance(backend, tuple):
        reason = "; ".join(f"not {name}, as {refusals[name]}" for name in backend)
    else:
        reason = refusals[backend]
    return (
        f"backend={backend!r} cannot take this call: {reason}. Use backend={others}, which take it."
    )
