"""A stand-in for `torch.mps.compile_shader`. It compiles Metal source as C++, and runs it on tensors of the CPU."""

import ctypes
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch

_FOLDER = Path(__file__).parent
_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-O1", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-Wno-attributes"]
_CHECKS = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error", "-Werror=double-promotion"]


def _built(source, *flags):
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", *_FLAGS, *flags, f"-I{_FOLDER}", "-xc++", "-", "-o", f"{folder}/shader.so"]
        compiler = subprocess.run(command, input=source, capture_output=True, text=True)
        if compiler.returncode:
            raise SyntaxError("\n".join(re.findall(r".*error.*", compiler.stderr)))
        return ctypes.CDLL(f"{folder}/shader.so", ctypes.RTLD_LOCAL if flags else ctypes.RTLD_GLOBAL)


@cache
def _threads():
    library = _built((_FOLDER / "threads.cpp").read_text())
    library.dispatch.restype = ctypes.c_bool
    return library


@cache
def compile_shader(source):
    (name,), dispatch = re.findall(r"kernel void (\w+)", source), _threads().dispatch
    entry = f'extern "C" void entry(void** b, uint group, uint worker) {{ call({name}, b, group, worker); }}'
    library = _built(f"{source}\n{entry}\n", *_CHECKS)

    def launch(*args, threads, group_size):
        assert len(args) <= 31 and threads > 0 and threads % group_size == group_size % 32 == 0 and group_size <= 1024
        buffers = [arg if isinstance(arg, torch.Tensor) else torch.tensor(arg, dtype=torch.int64) for arg in args]
        assert all(buffer.numel() and buffer.is_contiguous() for buffer in buffers)
        addresses = (ctypes.c_void_p * len(buffers))(*(buffer.data_ptr() for buffer in buffers))
        assert dispatch(library.entry, addresses, threads // group_size, group_size), "the threads are deadlocked"

    return SimpleNamespace(**{name: launch})
