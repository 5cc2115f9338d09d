"""Installs a wheel into a copy of a Windows Python, and runs that under Wine."""

import os
import shutil
import subprocess
import sys
import tomllib

from places import ROOT

# Rust's libraries need this function, which Wine lacks before version 8.14.
_PROCESS_PRNG = """
int SystemFunction036(void *, unsigned long);
__declspec(dllexport) int ProcessPrng(void *bytes, unsigned long long count) { return SystemFunction036(bytes, count); }
"""


class Windows:
    def __init__(self, python_folder, wheel, folder):
        self.home = shutil.copytree(python_folder, folder / "python", dirs_exist_ok=True)
        platform = ["--platform", "win_amd64", "--python-version", "3.11", "--only-binary", ":all:", "--no-compile"]
        # pip would judge the requirements' markers by this system, so Windows' own are named, and torch's are left out.
        install = [sys.executable, "-m", "pip", "install", "-q", *platform, "--target", self.home / "Lib/site-packages"]
        subprocess.run([*install, "--no-deps", "-c", ROOT / ".ci/constraints.txt", "torch", wheel], check=True)
        subprocess.run([*install, *requirements()], check=True)
        zig = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu", "-shared", "-xc", "-"]
        subprocess.run(
            [*zig, "-ladvapi32", "-o", self.home / "bcryptprimitives.dll"], input=_PROCESS_PRNG, text=True, check=True
        )
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "WINEPREFIX": str(folder / "prefix")}
        self.environment |= {
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "ucrtbase,bcryptprimitives=n,b",
            "LANG": "C.UTF-8",
        }
        self.environment |= {"WINEPATH": f"Z:{self.home / 'Library/bin'}", "KMP_AFFINITY": "disabled"}

    def run(self, *arguments, given="", cwd=None):
        command = ["wine", self.home / "python.exe", "-P", *map(str, arguments)]
        return subprocess.run(
            command, input=given, capture_output=True, encoding="utf-8", env=self.environment, cwd=cwd
        )


def requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ours = " ".join(each for each in project["dependencies"] if not each.startswith(("torch", "libgguf")))
    torchs = "fsspec networkx setuptools sympy typing-extensions"
    return f"{ours} {torchs} colorama hypothesis pytest pytest-xdist transformers".split()
