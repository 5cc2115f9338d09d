"""Builds the optional C kernels. Everything else is in pyproject.toml."""

import os
import runpy
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

cross_compile = runpy.run_path("scripts/cross_compile.py")


def compile_in_parallel(compile_files, sources, **options):
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 3)) as pool:  # each compiler takes half a gigabyte
        return list(pool.map(lambda source: compile_files([source], **options)[0], sources))


class BuildKernels(build_ext):
    def build_extension(self, extension):
        """Microsoft's compiler lacks GCC's vector notation, so Windows builds with zig."""
        if sysconfig.get_platform() != "win-amd64":
            self.compiler.compile = partial(compile_in_parallel, self.compiler.compile)
            return super().build_extension(extension)
        try:
            return cross_compile["compile_extension"]("win_amd64", Path(self.get_ext_fullpath(extension.name)))
        except subprocess.CalledProcessError as error:
            raise CompileError(str(error)) from None


native = Extension(
    "gemma3n.kernels.cpu._native",
    sources=sorted(glob("kernels/cpu/csrc/*.c")),
    depends=sorted(glob("kernels/cpu/csrc/*.h")),
    extra_compile_args=cross_compile["FLAGS"],
    py_limited_api=True,
    optional=True,
)

setup(ext_modules=[native], cmdclass={"build_ext": BuildKernels}, options={"bdist_wheel": {"py_limited_api": "cp311"}})
