"""Memory for the native kernels' results. Reusing it avoids page faults, and keeps it in the CPU's caches."""

import math
import weakref
from contextlib import suppress
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ..arithmetic import next_power_of_two

_T = TypeVar("_T")
_ALIGNMENT = 64
_FLOAT_BYTES = 4
_LEAST_POOLED_BYTES = 1 << 16  # below this, malloc does well
_MAX_POOLED_BYTES = 1 << 25
_MAX_IDLE_BYTES = 1 << 27


def aligned_bytes(size: int) -> np.ndarray:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size]


class BufferPool:
    """Hands out float32 tensors, and takes each one's memory back when its last view is gone."""

    def __init__(self) -> None:
        self._idle: dict[int, list[np.ndarray]] = {}  # by size
        self._lent: dict[int, np.ndarray] = {}  # by address

    def empty(self, *shape: int) -> Tensor:
        capacity = max(_ALIGNMENT, next_power_of_two(_FLOAT_BYTES * math.prod(shape)))
        memory = self._take(capacity)
        array = np.ndarray(shape, np.float32, memory)
        tensor = torch.from_numpy(array)
        address = memory.ctypes.data
        self._lent[address] = memory
        weakref.finalize(array, self._take_back, address)
        return tensor

    def alias(self, tensor: _T) -> _T | Tensor:
        """For one of its tensors, a view that does not keep the memory in use. Anything else stays as it is."""
        if not isinstance(tensor, Tensor):
            return tensor
        memory = self._lent.get(tensor.untyped_storage().data_ptr())
        if memory is None:
            return tensor
        whole = torch.from_numpy(memory).view(tensor.dtype)
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _take(self, capacity: int) -> np.ndarray:
        with suppress(KeyError, IndexError):  # checking first would race with other threads
            return self._idle[capacity].pop()
        idle_bytes = sum(size * len(buffers) for size, buffers in list(self._idle.items()))
        if idle_bytes > _MAX_IDLE_BYTES:
            self._idle = {}
        return aligned_bytes(capacity)

    def _take_back(self, address: int) -> None:
        memory = self._lent.pop(address)
        idle = self._idle.setdefault(len(memory), [])
        if len(idle) * len(memory) < _MAX_IDLE_BYTES:
            idle.append(memory)


_shared = BufferPool()
_ANY_TENSOR = (torch.empty(0, device="cpu"),)  # the override protocol looks for an active mode only if given one


def allocate(*shape: int) -> Tensor:
    """An uninitialised float32 tensor. It follows torch's override protocol, so that a `CallList` can supply it."""
    if has_torch_function(_ANY_TENSOR):
        return handle_torch_function(allocate, _ANY_TENSOR, *shape)
    size = _FLOAT_BYTES * math.prod(shape)
    if size < _LEAST_POOLED_BYTES:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    if size < _MAX_POOLED_BYTES:
        return _shared.empty(*shape)
    # numpy asks Linux for huge pages, which fault far less often.
    return torch.from_numpy(aligned_bytes(size).view(np.float32).reshape(shape))
