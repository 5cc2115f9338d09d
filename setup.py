"""Builds the optional C kernels. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

native = Extension(
    "gemma3n.kernels.cpu._native",
    sources=sorted(glob("kernels/cpu/csrc/*.c")),
    depends=sorted(glob("kernels/cpu/csrc/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["-O3", "-g0", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi"],
    py_limited_api=True,
    optional=True,
)

setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}})
