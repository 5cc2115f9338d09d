"""Compiles the C kernels for any of four platforms, on any of them, with the `ziglang` package.

The extension uses only Python's stable ABI. So this Python's headers serve, with a few facts about the platform.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

SOURCES = Path(__file__).resolve().parent.parent / "kernels/cpu/csrc"
FLAGS = [
    "-O3",
    "-g0",
    "-std=gnu11",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-Wno-psabi",
    "-DPy_LIMITED_API=0x030B0000",
]
TARGETS = {  # zig's name for each wheel's platform
    "manylinux_2_28_x86_64": "x86_64-linux-gnu.2.28",
    "manylinux_2_28_aarch64": "aarch64-linux-gnu.2.28",
    "macosx_11_0_arm64": "aarch64-macos.11.0",
    "win_amd64": "x86_64-windows-gnu",
}
_FACTS = {"SIZEOF_VOID_P": 8, "SIZEOF_SIZE_T": 8, "SIZEOF_INT": 4, "SIZEOF_LONG_LONG": 8, "HAVE_WCHAR_H": 1}
_POSIX_FACTS = {"SIZEOF_LONG": 8, "SIZEOF_WCHAR_T": 4, "HAVE_SSIZE_T": 1, "HAVE_UNISTD_H": 1, "HAVE_PTHREAD_H": 1}
_WINDOWS_FACTS = {"SIZEOF_LONG": 4, "SIZEOF_WCHAR_T": 2, "MS_WINDOWS": 1, "NT_THREADS": 1}
_WINDOWS_FACTS |= {"Py_ENABLE_SHARED": 1, "HAVE_DECLSPEC_DLL": 1}


def file_name(platform: str) -> str:
    return "_native.pyd" if platform.startswith("win") else "_native.abi3.so"


def compile_extension(platform: str, output: Path) -> None:
    is_windows = platform.startswith("win")
    with tempfile.TemporaryDirectory() as folder:
        headers = shutil.copytree(sysconfig.get_path("include"), Path(folder, "include"))
        facts = _FACTS | (_WINDOWS_FACTS if is_windows else _POSIX_FACTS)
        (headers / "pyconfig.h").write_text("".join(f"#define {name} {value}\n" for name, value in facts.items()))
        linking: list[object] = [_import_library(headers)] if is_windows else []
        linking += ["-undefined", "dynamic_lookup"] * platform.startswith("macosx")
        built = Path(folder, output.name)
        sources = sorted(SOURCES.glob("*.c"))
        _zig(
            "cc", "-target", TARGETS[platform], "-shared", "-s", *FLAGS, "-I", headers, *sources, *linking, "-o", built
        )
        output.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(built, output)


def _import_library(headers: Path) -> Path:
    """For python3.dll. It lists all that the headers declare, and the linker takes what is used."""
    text = "".join(header.read_text(encoding="utf-8") for header in headers.glob("*.h"))
    names = sorted(set(re.findall(r"PyAPI_(?:FUNC|DATA)\([^)]*\)\s*(?:_Py_NO_RETURN\s+)?(\w+)", text)))
    definition = headers / "python3.def"
    library = headers / "python3.lib"
    definition.write_text("\n".join(["LIBRARY python3.dll", "EXPORTS", *names, ""]))
    _zig("dlltool", "-m", "i386:x86-64", "-d", definition, "-l", library)
    return library


def _zig(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "ziglang", *map(str, arguments)], check=True)
