"""Builds the optional C++ kernel. Everything else is in pyproject.toml."""

import hashlib
import importlib.metadata
import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("jattn/_backends/native/src")
# No -march: the instruction set is chosen at run time. No -ffast-math: masks rely on infinities.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden"]
EXTRA_FLAGS = os.environ.get("JATTN_CXXFLAGS", "").split()


class BuildLibrary(build_ext):
    """A plain shared library, which ctypes loads in any version of Python."""

    def get_ext_filename(self, fullname):
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext):
        if self.compiler.compiler_type != "unix":
            raise CompileError("jattn's C++ kernel needs GCC or Clang, on Linux or macOS")
        try:
            jaxlib = importlib.metadata.distribution("jaxlib")
        except importlib.metadata.PackageNotFoundError:
            raise CompileError("jaxlib's headers are not installed") from None
        ext.extra_compile_args += ["-isystem", str(jaxlib.locate_file("jaxlib/include"))]
        code = b"".join(Path(file).read_bytes() for file in sorted(ext.sources + ext.depends))
        stamp = f"jattn_sources_{hashlib.sha256(code).hexdigest()[:16]}"
        ext.define_macros += [("JATTN_STAMP", stamp)]
        # Python's own link flags may name its folder, which means nothing on another machine.
        for command in self.compiler.linker_so, self.compiler.linker_so_cxx:
            command[:] = [word for word in command if not re.match("-Wl,-rpath[,=]", word)]
        self.compiler.compile = in_parallel(self.compiler.compile)
        super().build_extension(ext)


def in_parallel(compile_files):
    def compile_each(sources, **options):
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(lambda source: compile_files([source], **options)[0], sources))

    return compile_each


class WheelForAnyPython(bdist_wheel):
    def get_tag(self):
        return "py3", "none", super().get_tag()[2]


kernel = Extension(
    "jattn._backends.native.libjattn",
    sources=sorted(path.as_posix() for path in SOURCES.glob("*.cc")),
    depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
    extra_compile_args=FLAGS + EXTRA_FLAGS,
    extra_link_args=EXTRA_FLAGS,
    language="c++",
    optional=not os.environ.get("JATTN_REQUIRE_NATIVE"),  # jattn also works without it
)
packages = find_namespace_packages(
    include=["jattn", "jattn.*", "train", "train.*"], exclude=["*.src"]
)

# A build folder that is kept would put files that were since deleted into the next install.
with tempfile.TemporaryDirectory() as folder:
    setup(
        packages=[*packages, "train.configs"],
        ext_modules=[kernel],
        cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython},
        options={"build": {"build_base": folder}},
    )
