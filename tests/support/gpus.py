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

# Name, compute capability, multiprocessors, and a block's shared memory in KiB.
GPUS = {
    "A100": ("NVIDIA A100-SXM4-80GB", 8, 108, 163),
    "H100": ("NVIDIA H100 80GB HBM3", 9, 132, 227),
    "B200": ("NVIDIA B200", 10, 148, 227),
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
    name, major, cores, shared = GPUS[gpu]
    device = {
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": shared << 10,
        "shared_memory_per_core": (shared + 1) << 10,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "core_count": cores,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.98,
        "l2_cache_size": 50 << 20,
        "device_memory_size": 80 << 30,
        "memory_bandwidth": 3 * 10**12,
    }
    fields = " ".join(f"{key}: {value}" for key, value in device.items())
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    config = (
        f"gpu_device_info {{ {fields} cuda_compute_capability {{ major: {major} {features} }} }} "
        f'platform_name: "CUDA" device_description_str: "{name}" '
        "dnn_version_info { major: 9 minor: 12 } runtime_version { major: 13 }"
    )
    sizes = sizes or {"data": 1}
    shape, types = tuple(sizes.values()), (jax.sharding.AxisType[kind],) * len(sizes)
    found = topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{np.prod(shape)}"
    )
    return jax.sharding.Mesh(np.reshape(found.devices, shape), tuple(sizes), axis_types=types)


def placed(mesh, spec, arrays):
    sharding = jax.NamedSharding(mesh, spec)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arrays)


def compile_for(mesh, fn, *args):
    """For a process of its own: ptxas's report is read from the process's output."""
    os.environ["MOSAIC_GPU_DUMP_PTXAS"] = "1"
    with tempfile.TemporaryFile("w+") as output, jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
        lowered = jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",))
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
