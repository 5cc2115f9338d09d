"""The library logs and warns. Only the command line prints, and what the user has asked to print."""

import ast
import logging

import pytest
import torch
from places import ROOT

import gemma3n
from gemma3n.api import device_choice
from gemma3n.api.cli import main
from gemma3n.kernels import devices
from gemma3n.kernels.metal import METAL

# `Printer` shows a reply for the command line and for `Session.send(echo=True)`.
MAY_PRINT = ("api/cli/", "lab/display.py")
CHECKING = "Checking the Metal kernels and timing them against the CPU's. This is done once."
CHOICE = "Using the CPU, which is faster than the Apple GPU for this model. To choose, name the device: mps or cpu."


def test_no_other_source_file_prints():
    folders = [file.parent for file in ROOT.glob("*/__init__.py")]
    assert ROOT / "lab" in folders
    printing = set()
    for file in (file for folder in folders for file in folder.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in (
                "print",
                "sys.stdout",
                "sys.stderr",
            ):
                printing.add(file.relative_to(ROOT).as_posix())
    assert "lab/display.py" in printing
    assert [name for name in printing if not name.startswith(MAY_PRINT)] == []


@pytest.fixture
def slow_apple_gpu(monkeypatch, tmp_path):
    """The CPU plays an Apple GPU that loses the comparison."""
    seconds = iter([2.0, 1.0])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("GEMMA3N_DEVICE", raising=False)
    monkeypatch.setattr(devices, "choose", lambda name: torch.device("cpu"))
    stand_in = type("Metal", (), {"device_type": "cpu", "serves": lambda _: True, "guard": METAL.guard})
    monkeypatch.setattr(METAL.guard, "verdicts", {})
    monkeypatch.setattr(device_choice, "METAL", stand_in)
    monkeypatch.setattr(device_choice, "_lacks_cpu_kernels", lambda: False)
    monkeypatch.setattr(device_choice, "_trial", lambda *_: (next(seconds), torch.arange(4.0)[None]))


def test_load_logs_its_choice_of_device(slow_apple_gpu, capsys, caplog):
    with caplog.at_level(logging.INFO, "gemma3n"):
        gemma3n.load("demo")
    assert caplog.messages == [CHECKING, CHOICE]
    assert capsys.readouterr() == ("", "")


def test_a_failing_gpu_is_logged_as_a_warning(slow_apple_gpu, monkeypatch, caplog):
    monkeypatch.setattr(device_choice, "_trial", lambda *_: torch.zeros(1).view(2))
    gemma3n.load("demo")
    (record,) = caplog.records
    assert record.levelno == logging.WARNING and "the Apple GPU failed (shape" in record.getMessage()


def test_the_command_shows_the_log_once_and_leaves_logging_as_it_was(slow_apple_gpu, capsys):
    for expected in ([CHECKING, CHOICE], [CHOICE]):
        assert main(["generate", "-m", "demo", "-n", "1", "Hi"]) == 0
        *log, speed_line = capsys.readouterr().err.splitlines()
        assert log == expected and speed_line.startswith("[prompt: ")
    assert logging.getLogger("gemma3n").level == logging.NOTSET
    assert not logging.getLogger("gemma3n").handlers
