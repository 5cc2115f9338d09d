"""What the kernels know about the GPU, and the one place that launches them."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

TILE_VALUES = 4096  # that one program of four warps keeps in its registers


@cache
def capability(device: torch.device) -> int:
    """Such as 75 for a T4 and 90 for an H100. Triton's interpreter gets 75, because its bfloat16 products are wrong."""
    if device.type != "cuda":
        return 75
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def operand_type(dtype: torch.dtype | None, device: torch.device) -> torch.dtype:
    """What goes into a tensor-core product that must have at least the precision and range of `dtype`."""
    if capability(device) >= 80:
        return dtype or torch.bfloat16
    return torch.float32 if dtype == torch.bfloat16 else dtype or torch.float16


def launch(kernel: Any, programs: int, out: Tensor, *args: Any, **options: Any) -> None:
    # One axis only: the other two end at 65,535.
    if programs:
        with torch.cuda.device_of(out):
            kernel[(programs,)](out, *args, **options, enable_fp_fusion=True)


# Triton has these two as well, but a call to one of them costs several microseconds.
def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
