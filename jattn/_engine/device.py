"""The device that a call is being compiled for."""

import re
from typing import Any, NamedTuple

import jax

from jattn._engine.sharding.shards import mesh_of

# A GPU that is only compiled for cannot be asked, so it is known by its name.
_CAPABILITIES = {
    r"P100": 6.0,
    r"V100": 7.0,
    r"T4|RTX 20[6-8]0": 7.5,
    r"A100|A800|A30": 8.0,
    r"A10G?|A40|RTX A\d{4}|RTX 30[5-9]0": 8.6,
    r"L4|L40S?|Ada|RTX 40[5-9]0": 8.9,
    r"H100|H200|H800|H20|GH200": 9.0,
    r"G?B[123]00": 10.0,
    r"RTX 50[5-9]0|RTX PRO \d{4}": 12.0,
}


class Device(NamedTuple):
    platform: str  # as JAX lowers for it: "cpu", "cuda", "rocm" or "tpu"
    kind: str
    # Of an NVIDIA GPU, if they are known:
    capability: float | None = None
    multiprocessors: int | None = None


def target(arrays: Any = ()) -> Device:
    """The abstract mesh's device when there is one, and else the default device."""
    meshes = jax.sharding.get_abstract_mesh(), mesh_of(map(jax.typeof, jax.tree.leaves(arrays)))
    device = meshes[0].abstract_device or meshes[1].abstract_device or _default()
    kind = device.device_kind
    if device.platform not in ("gpu", "cuda"):
        return Device(device.platform, kind)
    for each in (device, *jax.local_devices()):
        if each.device_kind == kind and hasattr(each, "client"):
            if "cuda" not in each.client.platform_version.lower():
                return Device("rocm", kind)
            cores = getattr(each, "core_count", None)
            return Device("cuda", kind, float(each.compute_capability), cores)
    if "AMD" in kind:
        return Device("rocm", kind)
    known = (n for names, n in _CAPABILITIES.items() if re.search(rf"\b({names})\b", kind))
    return Device("cuda", kind, next(known, None), device.num_cores)


def _default() -> Any:
    chosen = jax.default_device.value  # a device, a platform's name or None
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen
