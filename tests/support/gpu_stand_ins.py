"""Has the CPU play a GPU: Triton's kernels run in its interpreter, and Metal's under the shim."""

import math

import metal_shim
import torch

from gemma3n.kernels.cpu import extension
from gemma3n.kernels.cuda import TRITON
from gemma3n.kernels.gpu import guard


def play(backend, monkeypatch):
    monkeypatch.setattr(backend, "device_type", "cpu")
    monkeypatch.setattr(extension, "active", "reference")
    monkeypatch.setattr(guard, "_COMPILING_SECONDS", math.inf)
    if backend is not TRITON:
        monkeypatch.setattr(torch.mps, "compile_shader", metal_shim.compile_shader)
        return
    from gemma3n.kernels.cuda import paged, target, tiles

    _mend_old_interpreter(monkeypatch)
    # An H100, but the interpreter's bfloat16 products are wrong. It is also faster with fewer, larger programs.
    operands = {None: torch.float16, torch.bfloat16: torch.float32}
    monkeypatch.setattr(target, "capability", lambda device: 90)
    monkeypatch.setattr(target, "multiprocessors", lambda device: 4)
    monkeypatch.setattr(target, "operand_type", lambda dtype, device: operands.get(dtype, dtype))
    large = [{"ROWS": 128, "LANES": 32}]
    candidates = {family: each[:1] for family, each in tiles.CANDIDATES.items()}
    monkeypatch.setattr(tiles, "CANDIDATES", candidates | {"one or two tokens": large, "four tokens": large})
    monkeypatch.setattr(paged, "_ENOUGH_PROGRAMS", 32)
    monkeypatch.setattr(tiles, "identity", lambda device: ("the interpreter",))
    monkeypatch.setattr(tiles, "_chosen", {})


def _mend_old_interpreter(monkeypatch):
    """That of Triton 3.6 turns a loop's bounds into ints in a way that numpy 2.4 refuses."""
    from triton.runtime import interpreter

    def mended(tensor, *rest):
        patch(tensor, *rest)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    patch = interpreter._patch_lang_tensor
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", mended)
