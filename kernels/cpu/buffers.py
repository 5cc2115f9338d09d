"""Memory for the native kernels' results. Reusing it avoids page faults, and keeps it in the CPU's caches."""

import math
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

_ALIGNMENT = 64
_WORTH_RECYCLING = range(1 << 16, 1 << 25)  # bytes; malloc does well below this
_MAX_IDLE_BYTES = 1 << 27


def aligned_bytes(size: int) -> np.ndarray:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


class BufferPool:
    """Hands out float32 tensors, and takes each one's memory back when its last view is gone."""

    def __init__(self) -> None:
        self._idle: dict[int, list[np.ndarray]] = {}  # by size
        self._lent: dict[int, np.ndarray] = {}  # by address

    def empty(self, *shape: int) -> Tensor:
        size = 4 * math.prod(shape)
        room = max(_ALIGNMENT, 1 << (size - 1).bit_length())
        try:
            memory = self._idle[room].pop()
        except (KeyError, IndexError):
            if sum(size * len(idle) for size, idle in list(self._idle.items())) > _MAX_IDLE_BYTES:
                self._idle = {}
            memory = aligned_bytes(room)
        array = np.ndarray(shape, np.float32, memory)
        tensor = torch.from_numpy(array)
        self._lent[address := memory.ctypes.data] = memory
        weakref.finalize(array, self._take_back, address)
        return tensor

    def alias(self, tensor: Any) -> Any:
        """For one of its tensors, the same memory without a claim on it. Anything else is returned as it is."""
        memory = self._lent.get(tensor.untyped_storage().data_ptr()) if isinstance(tensor, Tensor) else None
        if memory is None:
            return tensor
        whole = torch.from_numpy(memory).view(tensor.dtype)
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _take_back(self, address: int) -> None:
        memory = self._lent.pop(address)
        if len(idle := self._idle.setdefault(len(memory), [])) * len(memory) < _MAX_IDLE_BYTES:
            idle.append(memory)


_shared = BufferPool()
_ANY_TENSOR = (torch.empty(0, device="cpu"),)


def allocate(*shape: int) -> Tensor:
    """An uninitialised float32 tensor. It follows torch's override protocol, so that a `CallList` can supply it."""
    if has_torch_function(_ANY_TENSOR):
        return handle_torch_function(allocate, _ANY_TENSOR, *shape)
    if 4 * math.prod(shape) in _WORTH_RECYCLING:
        return _shared.empty(*shape)
    if 4 * math.prod(shape) >= _WORTH_RECYCLING.stop:  # numpy asks Linux for huge pages, which fault far less often
        return torch.from_numpy(aligned_bytes(4 * math.prod(shape)).view(np.float32).reshape(shape))
    return torch.empty(shape, dtype=torch.float32, device="cpu")
