"""Digests of weights that are still exactly what their file holds, remembered between runs.

Such weights are read from the file, which keeps them out of the process's memory.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from ...files.writing import replacing
from ...kernels.gpu.tuning_cache import cache_folder
from ...kernels.memory import Mapping, mapping_of

PIECE = 1 << 20  # values that are hashed at a time
_LEAST_FILE_SIZE = 1 << 26  # a smaller file is hashed in a few milliseconds
_SETTLING_SECONDS = 2  # a file's times may not show a second change this soon after a first
Digest = Callable[[Iterable[Tensor]], str]


@dataclass
class MappedRegion:
    """A mapped file that is still under its name."""

    mapping: Mapping
    status: os.stat_result
    has_new_digests: bool = False

    def holds_unedited(self, tensor: Tensor) -> bool:
        if mapping_of(tensor) is not self.mapping or not tensor.is_contiguous() or not tensor.numel():
            return False
        edited = self.mapping.written_pages(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
        return edited is not None and not len(edited)

    def digest(self, tensor: Tensor, digest: Digest) -> str:
        """Of a tensor that it holds unedited."""
        offset = tensor.data_ptr() - self.mapping.start
        key = f"{offset} {tensor.numel()} {tensor.dtype}"
        if key not in self._known:
            self._known[key] = digest(self._pieces(offset, tensor))
            self.has_new_digests = True
        return self._known[key]

    def remember(self) -> None:
        if self.has_new_digests and time.time() - self.status.st_ctime > _SETTLING_SECONDS:
            with suppress(OSError):  # a read-only home only costs the next run some time
                self._record.parent.mkdir(parents=True, exist_ok=True)
                with replacing(self._record) as partial:
                    partial.write_text(json.dumps({_stamp(self.status): self._known}))

    @cached_property
    def _known(self) -> dict[str, str]:
        try:
            return dict(json.loads(self._record.read_bytes())[_stamp(self.status)])
        except (OSError, ValueError, TypeError, KeyError):
            return {}

    @property
    def _record(self) -> Path:
        name = xxhash.xxh3_64_hexdigest(os.fsencode(self.mapping.path.resolve()))
        return cache_folder() / "digests-v2" / f"{name}.json"

    def _pieces(self, offset: int, like: Tensor) -> Iterator[Tensor]:
        buffer = torch.empty(PIECE, dtype=like.dtype, device="cpu")
        with self.mapping.path.open("rb") as file:
            file.seek(offset)
            for done in range(0, like.numel(), PIECE):
                piece = buffer[: like.numel() - done]
                file.readinto(piece.view(torch.uint8).numpy().data)
                yield piece
            if _stamp(os.fstat(file.fileno())) != _stamp(self.status):
                raise OSError(f"{self.mapping.path} changed while it was read")


def mapped_regions(tensors: Iterable[Tensor]) -> list[MappedRegion]:
    """The large files that these tensors lie in."""
    if sys.platform == "win32":  # where a file's ctime does not show a write
        return []
    regions = []
    for mapping in set(filter(None, map(mapping_of, tensors))):
        with suppress(OSError):
            status = mapping.path.stat()
            if os.path.samestat(status, mapping.status) and status.st_size >= _LEAST_FILE_SIZE:
                regions.append(MappedRegion(mapping, status))
    return regions


def _stamp(status: os.stat_result) -> str:
    """Changes with every write to the file. No program can set ctime back."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
