"""The device that a call is being compiled for."""

import re
from typing import Any, NamedTuple

import jax

from jattn._engine.sharding import mesh_of

# For a GPU that is only compiled for, and so cannot be asked.
_CAPABILITIES = {
    r"V100": 7.0,
    r"T4": 7.5,
    r"A100|A800|A30": 8.0,
    r"A10G?|A40": 8.6,
    r"L4|L40S?": 8.9,
    r"H100|H200|H800|H20|GH200": 9.0,
    r"G?B[123]00": 10.0,
}


class Device(NamedTuple):
    platform: str  # as JAX lowers for it: "cpu", "cuda", "rocm" or "tpu"
    kind: str
    capability: float | None = None  # an NVIDIA GPU's compute capability, if it is known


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
            return Device("cuda", kind, float(each.compute_capability))
    if "AMD" in kind:
        return Device("rocm", kind)
    known = (n for names, n in _CAPABILITIES.items() if re.search(rf"\b({names})\b", kind))
    return Device("cuda", kind, next(known, None))


def _default() -> Any:
    chosen = jax.default_device.value  # a device, a platform's name or None
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen
