"""Compile for NVIDIA GPUs, down to machine code, on a machine that has none.

It takes JAX's CUDA plugin and ptxas, but no driver.
"""

import os
import re
import tempfile
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import topologies


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_kib: int  # for one thread block
    threads: int  # for one multiprocessor
    gigabytes_per_second: int
    memory_gib: int


GPUS = {
    "T4": Card("Tesla T4", (7, 5), 40, 64, 1024, 320, 15),
    "A100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 163, 2048, 2039, 80),
    "L4": Card("NVIDIA L4", (8, 9), 58, 99, 1536, 300, 22),
    "H100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 227, 2048, 3352, 80),
    "B200": Card("NVIDIA B200", (10, 0), 148, 227, 2048, 8000, 180),
    "5090": Card("NVIDIA GeForce RTX 5090", (12, 0), 170, 99, 1536, 1792, 32),
}


class Kernel(NamedTuple):
    name: str
    registers: int  # per thread, at launch
    spilled_bytes: int


class Report(NamedTuple):
    hlo: str
    temporary_bytes: int
    kernels: list[Kernel]  # of Mosaic GPU
    log: str


def mesh(gpu="H100", kind="Auto", **sizes):
    card = GPUS[gpu]
    major, minor = card.capability
    device = {
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": card.threads,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": card.shared_kib << 10,
        "shared_memory_per_core": (card.shared_kib + 1) << 10,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "core_count": card.multiprocessors,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.7,
        "l2_cache_size": 40 << 20,
        "device_memory_size": card.memory_gib << 30,
        "memory_bandwidth": card.gigabytes_per_second * 10**9,
    }
    fields = " ".join(f"{key}: {value}" for key, value in device.items())
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    config = (
        f"gpu_device_info {{ {fields} "
        f"cuda_compute_capability {{ major: {major} minor: {minor} {features} }} }} "
        f'platform_name: "CUDA" device_description_str: "{card.name}" '
        "dnn_version_info { major: 9 minor: 12 } runtime_version { major: 13 }"
    )
    sizes = sizes or {"data": 1}
    shape, types = tuple(sizes.values()), (jax.sharding.AxisType[kind],) * len(sizes)
    found = topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{np.prod(shape)}"
    )
    return jax.sharding.Mesh(np.reshape(found.devices, shape), tuple(sizes), axis_types=types)


def pretend(gpu):
    """Within it, calls are traced for that card. This needs no CUDA plugin."""
    device = jax.sharding.AbstractDevice(GPUS[gpu].name, GPUS[gpu].multiprocessors, "gpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def placed(mesh, spec, arrays):
    sharding = jax.NamedSharding(mesh, spec)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arrays)


def compile_for(mesh, fn, *args, donate=()):
    """For a process of its own: ptxas's report is read from the process's output."""
    os.environ["MOSAIC_GPU_DUMP_PTXAS"] = "1"
    with tempfile.TemporaryFile("w+") as output, jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
        lowered = (
            jax.jit(fn, donate_argnums=donate).trace(*args).lower(lowering_platforms=("cuda",))
        )
        try:
            for descriptor in saved:
                os.dup2(output.fileno(), descriptor)
            compiled = lowered.compile()
        finally:
            for descriptor, original in saved.items():
                os.dup2(original, descriptor)
                os.close(original)
        output.seek(0)
        log = output.read()
    pattern = r"properties for jattn_([a-z]+).*?(\d+) bytes spill stores.*?Used (\d+) registers"
    kernels = [
        Kernel(name, int(registers), int(spilled))
        for name, spilled, registers in re.findall(pattern, log, re.DOTALL)
    ]
    return Report(compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes, kernels, log)
