"""Builds wheels with the native kernels for Linux on x86-64 and Arm, macOS on Arm, and Windows. Run it on Linux.

pip install ziglang wheel
python scripts/build_wheels.py dist
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from cross_compile import TARGETS, compile_extension, file_name

ROOT = Path(__file__).resolve().parent.parent


def run(*arguments: object, **variables: str) -> str:
    command = [sys.executable, "-P", "-m", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=os.environ | variables).stdout


def unpacked_without_kernels(folder: Path) -> Path:
    # From a copy, since setuptools would pack whatever an earlier build has left in the checkout.
    ignored = shutil.ignore_patterns(".*", "build", "dist", "tests", "*.egg-info", "*.so", "*.pyd")
    source = shutil.copytree(ROOT, folder / "source", ignore=ignored)
    run("pip", "wheel", "--no-deps", "-w", folder, source, CC="false")  # the extension is optional
    run("wheel", "unpack", "-d", folder / "unpacked", *folder.glob("*.whl"))
    return next((folder / "unpacked").iterdir())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, metavar="OUTDIR")
    parser.add_argument("--platform", action="append", choices=TARGETS, help="only this one; may be repeated")
    args = parser.parse_args()
    missing = [name for name in ("ziglang", "wheel") if importlib.util.find_spec(name) is None]
    if missing:
        parser.error(f"this needs more packages: pip install {' '.join(missing)}")
    args.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tree = unpacked_without_kernels(folder)
        for platform in args.platform or TARGETS:
            print(f"Compiling for {platform}", file=sys.stderr, flush=True)
            extension = tree / "gemma3n/kernels/cpu" / file_name(platform)
            compile_extension(platform, extension)
            packed = folder / platform
            packed.mkdir(exist_ok=True)
            run("wheel", "pack", "-d", packed, tree)
            wheel = packed / run("wheel", "tags", "--remove", "--platform-tag", platform, *packed.iterdir()).strip()
            print(shutil.copy(wheel, args.output))
            extension.unlink()


if __name__ == "__main__":
    main()
