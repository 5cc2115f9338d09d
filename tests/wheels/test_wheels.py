"""The wheels: all four are built, and those for this Linux and for Windows are installed and used."""

import os
import struct
import subprocess
import sys
import zipfile

import pytest
from places import ROOT
from wine import Windows

import gemma3n

pytestmark = [pytest.mark.wheels, pytest.mark.skipif(sys.platform != "linux", reason="they are built on Linux")]
KERNELS = "from gemma3n.kernels.cpu import extension as e; print(e.active != 'reference', e.threaded, e.__file__)"
GENERATE = [
    "-m",
    "gemma3n",
    "generate",
    "-m",
    "demo",
    "What news?",
    "-n",
    "20",
    "--temperature",
    "0",
    "--dtype",
    "float32",
]


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    subprocess.run([sys.executable, ROOT / "scripts/build_wheels.py", folder], check=True)
    return {path.stem.split("-")[-1]: path for path in folder.iterdir()}


@pytest.fixture(scope="module")
def windows(wheels, tmp_path_factory):
    if not (python := os.environ.get("GEMMA3N_WINDOWS_PYTHON")):
        pytest.skip("GEMMA3N_WINDOWS_PYTHON must name the folder of a Python 3.11 for Windows")
    return Windows(python, wheels["win_amd64"], tmp_path_factory.mktemp("windows"))


@pytest.fixture(scope="module")
def answer():
    messages = [{"role": "user", "content": "What news?"}]
    return gemma3n.load("demo", dtype="float32").chat(messages, max_tokens=20, temperature=0).text.strip()


def test_each_wheel_holds_the_machine_code_of_its_platform(wheels):
    found = {}
    for platform, path in wheels.items():
        with zipfile.ZipFile(path) as wheel:
            (code,) = [wheel.read(name) for name in wheel.namelist() if name.endswith((".so", ".pyd"))]
            assert "gemma3n/kernels/metal/blocks.metal" in wheel.namelist() and "-cp311-abi3-" in path.name
        at = {b"\x7fE": 18, b"\xcf\xfa": 4, b"MZ": struct.unpack_from("<I", code, 60)[0] + 4}[code[:2]]
        found[platform] = code[:2], struct.unpack_from("<H", code, at)[0]
    assert found == {
        "manylinux_2_28_x86_64": (b"\x7fE", 62),
        "manylinux_2_28_aarch64": (b"\x7fE", 183),
        "macosx_11_0_arm64": (b"\xcf\xfa", 12),
        "win_amd64": (b"MZ", 0x8664),
    }


def test_the_linux_wheel_needs_no_compiler(wheels, answer, tmp_path):
    def python(*arguments):
        environment = {"PYTHONPATH": str(tmp_path), "PATH": ""}
        return subprocess.run([sys.executable, "-P", *arguments], env=environment, capture_output=True, text=True)

    python("-m", "pip", "install", "--no-deps", "--target", tmp_path, wheels[f"manylinux_2_28_{os.uname().machine}"])
    assert python("-c", KERNELS).stdout.startswith(f"True True {tmp_path}")
    assert python(*GENERATE).stdout.strip() == answer
    assert python("-m", "gemma3n", "doctor", "--quick").returncode == 0


def test_windows_generates_on_the_native_kernels_and_torchs_threads(windows, answer):
    assert windows.run("-c", KERNELS).stdout.startswith("True True Z:")
    assert windows.run(*GENERATE).stdout.strip() == answer


def test_windows_writes_utf_8_to_a_pipe(windows):
    assert '"日本 🦙"' in windows.run(*GENERATE, "--json-schema", '{"const": "\\u65e5\\u672c \\ud83e\\udd99"}').stdout


def test_windows_resumes_a_session_and_replaces_a_conversion(windows, tmp_path):
    chat = ["-m", "gemma3n", "chat", "-m", "demo", "--session", "talk", "-n", "5"]
    convert = ["-m", "gemma3n", "convert", "demo", "model.gguf", "--type", "q8_0", "--force"]
    for arguments, given in ((chat, "Grüße\n"), (chat, "Farewell\n"), (convert, ""), (convert, "")):
        run = windows.run(*arguments, given=given, cwd=tmp_path)
        assert run.returncode == 0, run.stderr
    messages = gemma3n.load("demo").load_cache(tmp_path / "talk")["messages"]
    assert [message["content"] for message in messages[::2]] == ["Grüße", "Farewell"]
    assert gemma3n.load(tmp_path / "model.gguf").generate("A", max_tokens=2, ignore_eos=True).tokens
    assert {path.name for path in tmp_path.iterdir()} == {"talk", "model.gguf"}


@pytest.mark.parametrize("name", ["SIGINT", "SIGBREAK"])
def test_a_signal_on_windows_leaves_no_unfinished_file(windows, tmp_path, name):
    program = (
        "import os, signal, sys\n"
        "from gemma3n.api.cli import main\n"
        f"os.fsync = lambda _: (print(len(os.listdir())), signal.raise_signal(signal.{name}))\n"
        "sys.exit(main(['convert', 'demo', 'model.gguf']))"
    )
    run = windows.run("-c", program, cwd=tmp_path)
    assert run.returncode in (130, 149) and int(run.stdout.split()[-1]) and not list(tmp_path.iterdir()), run.stderr


def test_windows_passes_the_tests_of_kernels_locks_and_renames(windows):
    files = [f"kernels/test_native_{part}.py" for part in ("calls", "operations", "products")]
    files += ["engine/test_saved.py", "convert/test_convert_safety.py"]
    run = windows.run(
        "-m", "pytest", "-q", "-n0", "-p", "no:cacheprovider", *(f"Z:{ROOT}/tests/{name}" for name in files)
    )
    assert run.returncode == 0, run.stdout[-3000:]
