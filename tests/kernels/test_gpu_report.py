"""The command for whoever has a GPU, tried on the CPU."""

import importlib
import re
import subprocess
import sys
import time

import pytest
from places import ROOT

pytestmark = pytest.mark.slow


def test_a_part_that_fails_does_not_stop_the_rest(tmp_path):
    (broken := tmp_path / "broken.gguf").write_text("no model")
    demo, output = ROOT / "api/top_level/demo.gguf", tmp_path / "report.md"
    command = [sys.executable, ROOT / "scripts/gpu_report.py", "--device", "cpu", "--output", output]
    assert subprocess.run([*command, "--models", broken, broken], capture_output=True).returncode == 1
    verdicts = re.findall(r"^\| .* \| (passed|failed).* \| \d+ \|$", report := output.read_text(), re.M)
    assert verdicts == ["passed", "passed", "failed", "failed", "failed"]
    assert "checks passed" in report and report.count("BadCheckpoint") >= 3

    profile = subprocess.run([sys.executable, ROOT / "scripts/profile_gpu.py", demo], capture_output=True, text=True)
    shares = [float(share) for share in re.findall(r"([\d.]+)%", profile.stdout)]
    assert "| gated_linear" in profile.stdout and sum(shares) == pytest.approx(100, abs=2)


def test_a_part_that_hangs_is_ended_with_its_workers(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    worker = f"import time; time.sleep(4); open({str(tmp_path / 'late')!r}, 'w')"
    code = f"import subprocess, sys; print('so far'); subprocess.run([sys.executable, '-c', {worker!r}])"
    outcome = importlib.import_module("gpu_report").run_part("A", ["-c", code], time.monotonic() + 2)
    time.sleep(4)
    assert (outcome.verdict, outcome.output) == ("ran out of time", "so far\n") and not (tmp_path / "late").exists()
