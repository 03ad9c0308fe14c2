"""Finds and loads the shared library that holds the C++ kernel."""

import ctypes
import functools
import hashlib
import itertools
import os
import re
import sys
from pathlib import Path

import jax
import jaxlib

_SOURCES = Path(__file__).with_name("src")
_FILE = "jattn/_backends/native/libjattn.so"
_HANDLERS = ("jattn_attend", "jattn_store")
_REBUILD = (
    "with g++ or clang++ installed, reinstall jattn (pip install --force-reinstall --no-deps "
    "--no-cache-dir, with -v to see why a build fails)"
)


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
    """The library, registered with XLA, or why there is none.

    In a clone, Python imports the clone's jattn and not the installed one, which has the library.
    So every jattn on the path is tried, and any library built from the same sources will do.
    """
    paths = [Path(root, _FILE).absolute() for root in (Path(__file__).parents[3], *sys.path)]
    reasons = []
    for path in filter(os.path.exists, dict.fromkeys(paths)):
        library = _open(path)
        if not isinstance(library, str):
            return library
        reasons.append(library)
    reason = reasons[0] if reasons else "was not built when jattn was installed"
    return f"the C++ kernel {reason}: {_REBUILD}"


def _open(path: Path) -> ctypes.CDLL | str:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        return f"does not load ({error})"
    # The C++ trusts its arguments, so a library from other sources could read stray memory.
    if not hasattr(library, f"jattn_sources_{_digest_of_sources()}"):
        return f"at {path} was built from other sources than those in {_SOURCES}"
    for name in ("instruction_set", "operations", "jaxlib_version"):
        getattr(library, f"jattn_{name}").restype = ctypes.c_char_p
    built_for = library.jattn_jaxlib_version().decode()
    if _release(built_for) > _release(jaxlib.__version__):
        # Registering it would stop JAX's CPU backend from starting.
        return f"was built for jaxlib {built_for} or newer"
    for name in _HANDLERS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    return library


def _digest_of_sources() -> str:
    """As setup.py computes it."""
    files = sorted([*_SOURCES.glob("*.cc"), *_SOURCES.glob("*.h")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
