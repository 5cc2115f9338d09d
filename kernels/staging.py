"""Getting a step's many small tensors to a device in one copy, which the host does not wait for."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 16  # what the GPU kernels want


class Staging:
    """Tensors at fixed addresses on a device, shaped like the given ones but for their `lengths`."""

    def __init__(self, like: Sequence[Tensor], lengths: Sequence[int], device: torch.device) -> None:
        self._shapes = [torch.Size([length, *tensor.shape[1:]]) for tensor, length in zip(like, lengths, strict=True)]
        sizes = [shape.numel() * tensor.element_size() for shape, tensor in zip(self._shapes, like, strict=True)]
        starts = [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]
        self._spans = [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]
        self._block = torch.empty(starts[-1], dtype=torch.uint8, device=device)
        self.tensors = [
            self._block[span].view(tensor.dtype).view(shape)
            for span, tensor, shape in zip(self._spans, like, self._shapes, strict=True)
        ]

    def fill(self, tensors: Sequence[Tensor]) -> None:
        """Copies host tensors in. One that is too short is padded by repeating its last row."""
        # Fresh pinned memory each time: torch keeps it from reuse until the copy that reads it has run.
        is_pinned = self._block.is_cuda
        host = self._block if self._block.is_cpu else _host_bytes(len(self._block), is_pinned)
        memory = host.numpy()
        for span, tensor in zip(self._spans, tensors, strict=True):
            if len(values := _as_array(tensor)):
                rows = memory[span].view(values.dtype).reshape(-1, *values.shape[1:])
                rows[: len(values)], rows[len(values) :] = values, values[-1]
        if host is not self._block:
            self._block.copy_(host, non_blocking=is_pinned)


def _host_bytes(size: int, is_pinned: bool) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)


def _as_array(tensor: Tensor) -> np.ndarray:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def upload(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    if device.type != "cuda":
        return [tensor.to(device) for tensor in tensors]
    staging = Staging(tensors, [len(tensor) for tensor in tensors], device)
    staging.fill(tensors)
    return staging.tensors
