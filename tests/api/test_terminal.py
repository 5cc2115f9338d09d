"""`chat` at a terminal, short names, `list` and `rm`."""

import io
import json
import os
import re
import select
import subprocess
import sys
from importlib.resources import files

import pytest
from hub_server import go_offline, serving

import gemma3n
from gemma3n.api.cli import main

GREEDY = ["-m", "demo", "--temperature", "0", "-n", "4"]
DEMO = (files("gemma3n") / "demo.gguf").read_bytes()


def saved(path):
    return [(message["role"], message["content"]) for message in gemma3n.load("demo").load_cache(path)["messages"]]


def test_commands_change_the_conversation_and_are_never_sent(tmp_path, monkeypatch, capsys):
    typed = "/undo\n/retry\none\n/system Be brief.\n/sytem x\n/set-temp 3\n"
    typed += "two\n/undo\n/usr/bin is what?\n//help\n/retry\n/system\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
    assert main(["chat", *GREEDY, "--session", str(tmp_path / "s")]) == 0
    asked = [content for role, content in saved(tmp_path / "s") if role != "assistant"]
    notes = capsys.readouterr().err
    assert asked == ["Be brief.", "one", "/usr/bin is what?", "/help"] and notes.count("[prompt: ") == 5
    assert "nothing to undo" in notes and "unknown command /sytem" in notes and notes.endswith("Be brief.\n")


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_paste_is_one_turn_and_lines_can_be_edited_and_recalled(tmp_path):
    def chat(*inputs):
        keyboard, terminal = os.openpty()
        command = [sys.executable, "-P", "-m", "gemma3n", "chat", *GREEDY, "--session", tmp_path / "s"]
        variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "TERM": "xterm", "INPUTRC": os.devnull}
        with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, env=variables) as process:
            try:
                for typed in (*inputs, b"\x04"):
                    shown = b""
                    while not re.search(rb"(message with a slash|\[prompt: ).*> $", shown, re.S):
                        assert select.select([keyboard], [], [], 60)[0], shown
                        shown += os.read(keyboard, 4096)
                    os.write(keyboard, typed)
                assert process.wait(60) == 0
            finally:
                process.kill()
                os.close(keyboard), os.close(terminal)

    chat(b"\x1b[200~def f():\r\r\treturn 1\x1b[201~\r", b"first\rsecond\rthird\r", b"ac\x1b[Db\r")
    chat(b"\x1b[A!\r", b"\x1b[200~  a\r  b\x1b[201~\r", b"\x1b[200~/tmp is full\rwhy?\x1b[201~\r", b"in\r/clear\r")
    asked = [content for role, content in saved(tmp_path / "s") if role == "user"]
    assert asked[:4] == ["def f():\n\n\treturn 1", "first\nsecond\nthird", "abc", "abc!"]
    assert asked[4:] == ["  a\n  b", "/tmp is full\nwhy?", "in\n/clear"]
    assert (tmp_path / "gemma3n/history").stat().st_mode & 0o077 == 0


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    with serving(tmp_path / "cache", monkeypatch) as hub:
        for size in ("E2B", "E4B"):
            models = {f"{size}-Q4_K_M.gguf": DEMO, f"{size}-Q8_0.gguf": DEMO + b"\0"}
            hub.other_commits[f"unsloth/gemma-3n-{size}-it-GGUF"] = hub.commit(models)
        yield hub


def add_to_ollama(store, tag):
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{kind}"}
        for kind in ("template", "model")
    ]
    for path, data in (
        (f"manifests/registry.ollama.ai/library/gemma3n/{tag}", json.dumps({"layers": layers}).encode()),
        ("blobs/sha256-model", DEMO),
    ):
        (store / path).parent.mkdir(parents=True, exist_ok=True)
        (store / path).write_bytes(data)


def test_short_names_come_from_ollama_if_it_has_them_and_else_from_the_hub(hub, tmp_path, monkeypatch):
    def source(name):
        return gemma3n.load(name).runtime.reader.model_name

    names = ["e2b", "E4B:q8_0", "gemma3n:e2b", "gemma3n:e2b-it-q8_0", "gemma3n"]
    assert list(map(source, names)) == [
        f"{each}.gguf" for each in ("E2B-Q4_K_M", "E4B-Q8_0", "E2B-Q4_K_M", "E2B-Q8_0", "E4B-Q4_K_M")
    ]
    add_to_ollama(tmp_path / "ollama", "e2b")
    before = hub.requests
    assert source("gemma3n:e2b") == "sha256-model" and hub.requests == before
    monkeypatch.chdir(tmp_path)
    (tmp_path / "e2b").write_bytes(DEMO)
    assert source("e2b") == "e2b"


def test_list_shows_names_that_load_and_rm_removes_only_that(hub, tmp_path, capsys):
    def listed():
        capsys.readouterr()
        assert main(["list"]) == 0
        return [line.split()[0] for line in capsys.readouterr().out.splitlines()]

    assert listed() == []
    add_to_ollama(tmp_path / "ollama", "e2b")
    for name in ("e2b", "e2b:Q8_0", "e4b"):
        gemma3n.load(name)
    go_offline()
    names = listed()
    assert names == [
        *(f"unsloth/gemma-3n-{each}" for each in ("E2B-it-GGUF:Q4_K_M", "E2B-it-GGUF:Q8_0", "E4B-it-GGUF:Q4_K_M")),
        "gemma3n:e2b",
    ]
    assert main(["rm", "e2b", "unsloth/gemma-3n-E4B-it-GGUF"]) == 0 and listed() == names[1::2]
    assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("blobs/*")) == len(DEMO) + 1
    assert all(map(gemma3n.load, listed()))
    (tmp_path / "mine.gguf").write_bytes(DEMO)
    for name, message in [
        ("e2b", "has not been downloaded"),
        ("gemma3n:e2b", "ollama rm"),
        (tmp_path / "mine.gguf", "not removed"),
    ]:
        assert main(["rm", str(name)]) == 1 and message in capsys.readouterr().err


@pytest.mark.parametrize(
    "words", [["model.gguf", "Hi"], ["model.gguf"], ["owner/repo", "Hi"], ["e2b", "Hi", "-n", "3"]]
)
def test_a_model_without_its_flag_is_refused_before_any_download(hub, capsys, words):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", *words])
    assert f"-m is missing before {words[0]}" in capsys.readouterr().err and not hub.requests


def test_the_flags_for_penalties_and_biases(demo, capsys):
    flags = (
        "--frequency-penalty 0.5 --presence-penalty 1 --repeat-penalty 1.2 --logit-bias 300=9 --logit-bias 17-inf -n 20"
    )
    command = ["generate", "Hi", "-m", "demo", "--temperature", "0"]
    assert main([*command, *flags.split(), "--chat-template-kwargs", '{"a": 1}', "--json"]) == 0
    options = {
        "frequency_penalty": 0.5,
        "presence_penalty": 1,
        "repetition_penalty": 1.2,
        "logit_bias": {300: 9, 17: False},
    }
    expected = demo.chat([{"role": "user", "content": "Hi"}], temperature=0, max_tokens=20, **options)
    assert json.loads(capsys.readouterr().out)["tokens"] == expected.tokens and 300 in expected.tokens
