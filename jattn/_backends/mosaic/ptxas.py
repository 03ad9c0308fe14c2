"""The version of NVIDIA's assembler, some releases of which miscompile attention kernels."""

import functools
import os
import re
import shutil
import subprocess
import sys

# CUDA 12.8.0 up to 12.9.1, on which JAX's own attention kernel refuses causal masks too.
FIRST_FAULTY, FIRST_FIXED = (12, 8, 0), (12, 9, 86)


def refusal() -> str | None:
    found = version()
    if found is None or not FIRST_FAULTY <= found < FIRST_FIXED:
        return None
    return (
        f"ptxas {'.'.join(map(str, found))} miscompiles masked attention kernels: "
        "install CUDA 12.9.1 or newer"
    )


@functools.cache
def version() -> tuple[int, ...] | None:
    """Looks where JAX does: in CUDA_ROOT, NVIDIA's Python packages and the system's toolkit."""
    packages = [f"{folder}/nvidia/{name}" for name in ("cu13", "cuda_nvcc") for folder in sys.path]
    roots = filter(None, [os.environ.get("CUDA_ROOT"), *packages, "/usr/local/cuda"])
    path = os.pathsep.join([*(f"{root}/bin" for root in roots), *os.get_exec_path()])
    if (program := shutil.which("ptxas", path=path)) is None:
        return None
    printed = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    found = re.search(r"V(\d+)\.(\d+)\.(\d+)", printed)
    return tuple(map(int, found.groups())) if found else None
