"""What the kernels know about the GPU, and the one place that launches them."""

import inspect
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gpu.guard import Binary
from . import TRITON

_REGISTERS = 1 << 16  # of one program's threads together
OPERANDS = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@cache
def capability(device: torch.device) -> int:
    """Such as 75 for a T4 and 90 for an H100."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def operand_type(dtype: torch.dtype | None, device: torch.device) -> torch.dtype:
    """What goes into a tensor-core product that must have at least the precision and range of `dtype`."""
    if capability(device) >= 80:
        return dtype or torch.bfloat16
    return torch.float32 if dtype == torch.bfloat16 else dtype or torch.float16


def has_tensor_cores(operand: torch.dtype, device: torch.device) -> bool:
    """For Triton, which does not use those of a T4."""
    return operand != torch.float32 and capability(device) >= 80


def kernel(function: Any) -> Any:
    """`triton.jit`, but the value of an `int` never selects another binary."""
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(function, do_not_specialize=[each.name for each in parameters if each.annotation is int])


def launch(kernel: Any, programs: int, *args: Any, branch: Hashable = None, **settings: Any) -> None:
    """args: aligned tensors, tuples of them, None and 32-bit ints. settings: the constexprs, and Triton's options."""
    first = args[0][0] if isinstance(args[0], tuple) else args[0]
    types = [arg.dtype if isinstance(arg, Tensor) else arg is None for arg in args]
    binary = Binary(title(kernel.fn, settings), kernel.fn, (*types, *settings.items()), first.device, branch)
    with nullcontext() if TRITON.guard.admits(binary) else TRITON.guard.first_launch(binary):
        # Left to choose a number of registers, the assembler spills a few to reach a round one.
        registers = min(255, _REGISTERS // (32 * settings.get("num_warps", 4)))
        start(kernel, programs, first, args, settings | {"maxnreg": registers, "enable_fp_fusion": True})


def start(kernel: Any, programs: int, on: Tensor, args: tuple, settings: dict[str, Any]) -> None:
    with torch.cuda.device_of(on):
        kernel[(programs,)](*args, **settings)  # one axis only: the other two end at 65,535


def title(function: Callable[..., None], settings: dict[str, Any]) -> str:
    formats = [settings["FORMAT"]] if "FORMAT" in settings else settings.get("FORMATS", ())
    return " ".join([function.__name__.removesuffix("_kernel"), *(each[0].value for each in formats)])


# Triton has these two as well, but a call to one of them costs several microseconds.
def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
