"""Kills, forks, closed streams, and two writers of one file."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from places import ROOT

import gemma3n
from gemma3n.api.cli import main
from gemma3n.files.writing import replacing, sole_writer

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@forks
def test_the_next_write_clears_a_dead_writers_leftovers_and_not_a_live_ones(tmp_path):
    target = tmp_path / "a[1].bin"
    program = (
        "import sys; from gemma3n.files.writing import replacing\n"
        "with replacing(sys.argv[1]) as partial:\n"
        "    partial.write_text('slow'); partial.with_name('.tmp1').touch(); print(flush=True); input()"
    )

    def start_writer():
        command = [sys.executable, "-P", "-c", program, target]
        writer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        writer.stdout.readline()
        return writer

    with start_writer() as live:
        of_the_live = set(tmp_path.iterdir())
        with start_writer() as doomed:
            doomed.send_signal(signal.SIGKILL)
        (tmp_path / ".a[1].bin.0123abcd.partial").write_text("as the first release left it")
        assert len(set(tmp_path.iterdir())) == 2 * len(of_the_live) + 1
        with replacing(target) as partial:
            partial.write_text("quick")
        assert set(tmp_path.iterdir()) == of_the_live | {target} and target.read_text() == "quick"
        live.communicate(b"\n")
    assert list(tmp_path.iterdir()) == [target] and target.read_text() == "slow"


def test_two_never_hold_one_file_though_its_lock_comes_and_goes(tmp_path):
    inside, counts = [], []

    def contend(_):
        for _ in range(60):
            with suppress(gemma3n.FileAccessError), sole_writer(tmp_path / "out", "job"):
                inside.append(1)
                time.sleep(0.0005)
                counts.append(len(inside))
                inside.pop()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(contend, range(4)))
    assert set(counts) == {1}
    contend(0)
    assert not list(tmp_path.iterdir())


def test_writers_of_one_file_all_finish(tmp_path):
    def write(number):
        with replacing(tmp_path / "out") as partial:
            partial.write_text(str(number) * 100)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, [*range(10)] * 4))
    assert [len(set(path.read_text())) for path in tmp_path.iterdir()] == [1]


@forks
def test_a_forked_worker_answers_even_if_a_thread_was_in_the_engine(demo):
    def work():
        return demo.generate("ROMEO:", max_tokens=3, temperature=0).tokens

    def stall(*_):
        if os.getpid() == parent:
            entered.set()
            forked.wait()

    context, threads, parent = multiprocessing.get_context("fork"), torch.get_num_threads(), os.getpid()
    (ours, theirs), entered, forked = context.Pipe(), threading.Event(), threading.Event()
    worker = context.Process(target=lambda: theirs.send(work()))
    torch.set_num_threads(2)
    try:
        expected = work()
        with demo.model.layers[1].register_forward_hook(stall), ThreadPoolExecutor(1) as pool:
            pool.submit(work)
            entered.wait()
            worker.start()
            forked.set()
        assert ours.poll(60) and ours.recv() == expected and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
        worker.kill()


@pytest.mark.parametrize("closed", ["stdout", "stderr"])
def test_a_closed_stream_spoils_no_work(tmp_path, capsys, monkeypatch, closed):
    monkeypatch.setattr(sys, closed, None)
    assert main(["generate", "Hi", "-m", "demo", "-n", "2", "--prompt-cache", str(tmp_path / "cache")]) == 0
    getattr(sys, closed).close()
    out, err = capsys.readouterr()
    assert (
        (tmp_path / "cache").exists() and "prompt:" not in out and ("stdout is closed" in err) == (closed == "stdout")
    )


def test_a_chat_with_a_closed_stdin_says_so(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert main(["chat", "-m", "demo"]) == 1 and "stdin is closed" in capsys.readouterr().err


def test_the_version_is_the_projects():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert gemma3n.__version__ == project["version"]
