"""Which backend takes a call. `auto` decides from shapes, types and the device alone."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from jattn._backends import reference, tiled
from jattn._backends.mosaic import backend as mosaic
from jattn._backends.native import backend as native
from jattn._backends.vendor import cudnn
from jattn._backends.vendor.kernel import VendorKernel
from jattn._backends.vendor.splash import backend as splash
from jattn._core.grid import Grid
from jattn._engine.call import Backend, Call, Output
from jattn._engine.device import Device, target
from jattn._engine.keys import Keys
from jattn._engine.loops.online import Tiled
from jattn._engine.sharding import shards

Backends = str | tuple[str, ...]
"""What `backend=` takes: one name, or several to try in turn."""

# `auto` takes the first that has neither a refusal nor a drawback.
BACKENDS: dict[str, Callable[[], Backend]] = {
    "cudnn": cudnn.make_kernel,
    "splash": splash.make_kernel,
    "mosaic": lambda: tiled.with_kernel(mosaic.make_kernel()),
    "native": lambda: tiled.with_kernel(native.make_kernel()),
    "reference": lambda: reference,
    "tiled": lambda: tiled.BACKEND,
}


class Choice(NamedTuple):
    name: str
    backend: Backend
    reasons: dict[str, str]  # why each other backend does not run


def check_name(backend: Any) -> Backends:
    """A name or a tuple of names, as a hashable value."""
    known = ["auto", *BACKENDS]
    given = tuple(backend) if isinstance(backend, tuple | list) else (backend,)
    if not given or not all(isinstance(name, str) and name in known for name in given):
        raise ValueError(
            f"backend must be one of {', '.join(map(repr, known))}, or a tuple of them, "
            f"got {backend!r}."
        )
    return given[0] if len(given) == 1 else given


def choose(backend: Backends, call: Call, device: Device, for_statistics: bool = False) -> Choice:
    """The first of the named backends that takes the call."""
    asked, refusals = backend if isinstance(backend, tuple) else (backend,), {}
    if call.has_symbolic_sizes:
        symbolic = "its tiles need sizes that are known, not symbolic"
        refusals = {x: symbolic for x in BACKENDS if x != "reference"}
        if {"auto", "reference"}.isdisjoint(asked):
            raise ValueError(_cannot(backend, refusals, "'auto' or 'reference'"))
        return Choice("reference", reference, refusals)
    for name in asked:
        if name == "auto":
            chosen = _auto(call, device)
            return chosen._replace(reasons=chosen.reasons | refusals)
        candidate = BACKENDS[name]()
        if for_statistics and not _has_statistics(candidate):
            refusals[name] = "it has no pass for statistics"
        elif reason := candidate.refusal(call, device):
            refusals[name] = reason
        else:
            others = {x: f"backend={backend!r} was asked for" for x in BACKENDS if x != name}
            if "auto" in asked or "tiled" in asked:
                candidate = _with_fallback(candidate)
            return Choice(name, candidate, others | refusals)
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


def _auto(call: Call, device: Device) -> Choice:
    backends, refusals = {name: make() for name, make in BACKENDS.items()}, {}
    kernels = []  # for other platforms, as the program may yet be lowered for one of them
    for name, each in backends.items():
        refusals[name] = each.refusal(call, device) or each.drawback(call, device)
        for kernel in each.kernels if isinstance(each, Tiled) and not refusals[name] else ():
            if not kernel.runs_on(device.platform):
                refusals[name] = f"it is for {kernel.platform}, and the device is {device.platform}"
                kernels.append(kernel)
    name = next(x for x, reason in refusals.items() if reason is None)
    reasons = {x: why or f"auto prefers {name}" for x, why in refusals.items() if x != name}
    chosen = tiled.ALL_AT_ONCE if name == "reference" else _with_fallback(backends[name])
    if isinstance(chosen, Tiled):
        chosen = replace(chosen, kernels=(*chosen.kernels, *kernels))
    return Choice(name, chosen, reasons)


def _with_fallback(backend: Backend) -> Backend:
    """The loops do what its kernel cannot: another platform, an export or a higher derivative."""
    if isinstance(backend, VendorKernel):
        return replace(backend, loops=tiled.BACKEND)
    return replace(backend, falls_back=True) if isinstance(backend, Tiled) else backend


def _has_statistics(backend: Backend) -> bool:
    if isinstance(backend, Tiled):
        return all(each.statistics for each in backend.kernels)
    return backend is reference


def _cannot(backend: Backends, refusals: dict[str, str], others: str) -> str:
    if isinstance(backend, tuple):
        reason = "; ".join(f"not {name}, as {refusals[name]}" for name in backend)
    else:
        reason = refusals[backend]
    return (
        f"backend={backend!r} cannot take this call: {reason}. Use backend={others}, which take it."
    )
