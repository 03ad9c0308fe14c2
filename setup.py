"""Builds the optional C++ kernel. Everything else is in pyproject.toml."""

import hashlib
import importlib.metadata
import os
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("jattn/_backends/native/src")
# No -march: the instruction set is chosen at run time. No -ffast-math: masks rely on infinities.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden"]


class BuildLibrary(build_ext):
    """A plain shared library, which ctypes loads in any version of Python."""

    def get_ext_filename(self, fullname):
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext):
        try:
            jaxlib = importlib.metadata.distribution("jaxlib")
        except importlib.metadata.PackageNotFoundError:
            raise CompileError("jaxlib's headers are not installed") from None
        ext.extra_compile_args += ["-isystem", str(jaxlib.locate_file("jaxlib/include"))]
        ext.define_macros += [("JATTN_JAXLIB_VERSION", f'"{jaxlib.version}"')]
        code = b"".join(Path(file).read_bytes() for file in sorted(ext.sources + ext.depends))
        stamp = f"jattn_sources_{hashlib.sha256(code).hexdigest()[:16]}"
        ext.define_macros += [("JATTN_STAMP", stamp)]
        super().build_extension(ext)


class WheelForAnyPython(bdist_wheel):
    def get_tag(self):
        return "py3", "none", super().get_tag()[2]


setup(
    packages=[*find_packages(include=["jattn", "jattn.*", "train", "train.*"]), "train.configs"],
    ext_modules=[
        Extension(
            "jattn._backends.native.libjattn",
            sources=sorted(path.as_posix() for path in SOURCES.glob("*.cc")),
            depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
            extra_compile_args=FLAGS,
            language="c++",
            optional=True,  # without a compiler, jattn installs all the same
        )
    ],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython},
)
