"""A file as private mapped memory: its weights can be edited, and the file never changes."""

import mmap
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import FileAccessError

_PRIVATE: dict[str, Any] = {"access": mmap.ACCESS_COPY}
if sys.platform == "linux":  # without MAP_NORESERVE, it refuses a file that is larger than memory and swap together
    _PRIVATE = {"flags": mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)}


class MappedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                self.memory = mmap.mmap(file.fileno(), 0, **_PRIVATE)
        except OSError as error:
            raise FileAccessError(f"cannot map {path}: {error.strerror}") from None

    def values(self, start: int, size: int, dtype: torch.dtype) -> Tensor:
        """`size` bytes as a flat tensor. They are copied only if they are misaligned."""
        if not size:
            return torch.empty(0, dtype=dtype)
        data = torch.frombuffer(self.memory, dtype=torch.uint8, count=size, offset=start)
        return (data.clone() if start % max(dtype.itemsize, 2) else data).view(dtype)

    def release(self) -> None:
        """Gives back the pages read so far. Edits would go with them, so no model may hold this file's tensors yet."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self.memory.madvise(mmap.MADV_DONTNEED)
