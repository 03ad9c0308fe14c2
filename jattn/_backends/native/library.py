"""Finds and loads the shared library that holds the C++ kernel."""

import ctypes
import functools
import hashlib
import itertools
import os
import sys
from pathlib import Path

import jax

_SOURCES = Path(__file__).with_name("src")
_FILE = "jattn/_backends/native/libjattn.so"
_HANDLERS = ("jattn_attend", "jattn_linear", "jattn_store")
_REINSTALL = "reinstall jattn with `pip install --force-reinstall --no-deps --no-cache-dir"
_REBUILD = f"where g++ or clang++ is installed, {_REINSTALL} -v`, which shows why a build fails"


def missing() -> str | None:
    """Why the kernel is unavailable and how to get it, or None if it is there."""
    library = _load()
    return library if isinstance(library, str) else None


def instruction_sets() -> list[str]:
    """The builds that this processor can run, best first. JATTN_ISA chooses another."""
    library = _load()
    if isinstance(library, str):
        return []
    names = map(library.jattn_instruction_set, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def forced_instruction_set() -> str:
    """Empty unless forced, so that a cached or exported program suits any processor."""
    name = os.environ.get("JATTN_ISA", "")
    if name and name not in instruction_sets():
        raise ValueError(
            f"JATTN_ISA is {name!r}, but this processor runs {', '.join(instruction_sets())}: "
            "name one of them, or unset it"
        )
    return name


def operations() -> list[str]:
    """The operations that the kernel's interpreter knows, in the order of their numbers."""
    library = _load()
    if isinstance(library, str):
        raise RuntimeError(library)
    return list(library.jattn_operations().decode().split())


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The library, registered with XLA, or why there is none."""
    if sys.platform == "win32":
        return "the C++ kernel does not build on Windows: use WSL to get it"
    try:
        # Until this backend starts, XLA puts off checking a handler, and then fails to start.
        jax.local_devices(backend="cpu")
    except RuntimeError as error:
        return f"JAX has no CPU backend ({error})"
    reasons = []
    for path in _candidates():
        library = _open(path)
        if not isinstance(library, str):
            return library
        reasons.append(f"the C++ kernel at {path} {library}")
    return reasons[0] if reasons else f"the C++ kernel was not built: {_REBUILD}"


def _candidates() -> list[Path]:
    """This package's library, then that of every other jattn on the path.

    In a clone, Python imports the clone's jattn, and only the installed one has a library.
    """
    if forced := os.environ.get("JATTN_LIBRARY"):
        return [Path(forced).absolute()]
    roots = [str(Path(__file__).parents[3]), *sys.path]
    paths = (Path(root, _FILE).absolute() for root in roots)
    return [path for path in dict.fromkeys(paths) if os.path.exists(path)]


def _open(path: Path) -> ctypes.CDLL | str:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        return f"does not load ({error}): {_REBUILD}"
    # The C++ trusts its arguments, so a library from other sources could read stray memory.
    if not hasattr(library, _stamp()):
        return f"was built from other sources than those in {_SOURCES}: {_REBUILD}"
    try:
        for name in _HANDLERS:
            handler = jax.ffi.pycapsule(getattr(library, name))
            jax.ffi.register_ffi_target(name, handler, platform="cpu")
    except jax.errors.JaxRuntimeError as error:
        return (
            f"is refused by this jaxlib ({error}): to rebuild it for this jaxlib, upgrade "
            f"setuptools and {_REINSTALL} --no-build-isolation`"
        )
    library.jattn_instruction_set.restype = library.jattn_operations.restype = ctypes.c_char_p
    return library


def _stamp() -> str:
    """The symbol that setup.py puts into a library built from these sources."""
    files = sorted([*_SOURCES.glob("*.cc"), *_SOURCES.glob("*.h")])
    code = b"".join(file.read_bytes() for file in files)
    return f"jattn_sources_{hashlib.sha256(code).hexdigest()[:16]}"
