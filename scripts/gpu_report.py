"""Tests and measures the GPU at hand, and writes one report. It needs no network, and ends within 8 minutes.

    python scripts/gpu_report.py

It needs the `test` extra, and 12 GB in the temporary folder for random weights of the E2B shape. A part that fails or
runs out of time is reported with what it printed, and the others still run.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

SCRIPTS = Path(__file__).resolve().parent
_KEPT_LINES = 150  # of a part's output
# The second by which each stage must have ended. What one does not use is left for the next.
_CHECKS_END = 190
_QUANTIZED_END = 280
_PROFILE_END = 320
_DENSE_END = 465


class Outcome(NamedTuple):
    title: str
    verdict: str
    seconds: float
    output: str


def run_part(title: str, arguments: list[object], deadline: float, **variables: str) -> Outcome:
    started = time.monotonic()
    command = [sys.executable, "-u", *map(str, arguments)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONIOENCODING": "utf-8"} | variables
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
        try:
            status = process.wait(max(0, deadline - started))
            verdict = f"failed with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            verdict = "ran out of time"
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()  # with its workers
            process.wait()
        log.seek(0)
        output = "".join(log.readlines()[-_KEPT_LINES:])
    print(f"{title}: {verdict}", flush=True)
    return Outcome(title, verdict, time.monotonic() - started, output)


def as_report(outcomes: list[Outcome]) -> str:
    lines = ["# GPU report", "", "| Part | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {each.title} | {each.verdict} | {each.seconds:.0f} |" for each in outcomes]
    for each in outcomes:
        lines += ["", f"## {each.title}", "", *(f"    {line}" for line in each.output.splitlines())]
    return "\n".join(lines) + "\n"


def run_all(device: str, folder: Path, output: Path, models: list[Path]) -> list[Outcome]:
    started = time.monotonic()
    outcomes = list[Outcome]()
    quantized, dense = models or (folder / "e2b-q4_k_m.gguf", folder / "e2b-bf16.gguf")
    on_device = ["--device", device]
    workers = max(1, min(8, (os.cpu_count() or 1) // 2))
    checks: dict[str, list[object]] = {
        "doctor": ["-P", "-m", "gemma3n", "doctor", "--quick", *on_device],
        "Tests": [
            "-P",
            "-m",
            "pytest",
            SCRIPTS.parent / "tests/kernels",
            "-q",
            "--tb=short",
            "-m",
            "gpu",
            "-n",
            workers,
        ],
    }
    if not models:
        for mix, path in (("q4_k_m", quantized), ("bf16", dense)):
            checks[f"Writing {path.name}"] = [SCRIPTS / "make_random_gguf.py", path, "--type", mix]
    # These run side by side, so the tiles that they time must not be remembered.
    with ThreadPoolExecutor(len(checks)) as pool:
        check = partial(run_part, deadline=started + _CHECKS_END, XDG_CACHE_HOME=str(folder))
        outcomes += pool.map(check, checks, checks.values())
    benchmark = [SCRIPTS / "benchmark_gpu.py", *on_device, "--rounds", 2]
    for title, arguments, end in (
        ("Benchmark, quantized", [*benchmark, quantized, "--no-peer"], _QUANTIZED_END),
        ("Profile, quantized", [SCRIPTS / "profile_gpu.py", quantized, *on_device], _PROFILE_END),
        ("Benchmark, dense, beside transformers", [*benchmark, dense], _DENSE_END),
    ):
        output.write_text(as_report(outcomes), encoding="utf-8")  # so that a crash of the machine loses little
        outcomes.append(run_part(title, arguments, started + end))
    output.write_text(as_report(outcomes), encoding="utf-8")
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--device", help="default: cuda or mps, whichever there is")
    parser.add_argument("--models", nargs=2, type=Path, default=[], metavar=("QUANTIZED", "DENSE"), help="your own")
    args = parser.parse_args()
    available = [name for name in ("cuda", "mps") if getattr(torch, name).is_available()]
    device = args.device or next(iter(available), None)
    if not device:
        parser.error("torch finds no CUDA or Apple GPU. To try the report without one, pass --device cpu")
    try:
        args.output.touch()
    except OSError as error:
        parser.error(f"the report cannot be written: {error}")
    with tempfile.TemporaryDirectory() as folder:
        outcomes = run_all(device, Path(folder), args.output, args.models)
    print(f"Wrote {args.output}")
    sys.exit(any(each.verdict != "passed" for each in outcomes))


if __name__ == "__main__":
    main()
