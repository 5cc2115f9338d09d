"""Digests of weights that are still exactly what their file holds, remembered between runs.

Weights are mapped privately, so the first write to a page, by whatever means, turns it into the process's own copy.
Linux tells which pages those are. The others are read from the file, which keeps them out of the process's memory.
"""

import json
import mmap
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from ...kernels.gpu.remembered import cache_folder
from ...text.files import replacing

PIECE = 1 << 20  # values that are hashed at a time
_LEAST_FILE_SIZE = 1 << 26  # a smaller file is hashed in a few milliseconds
_SETTLING_SECONDS = 2  # a file's times may not show a second change this soon after a first
_PRESENT, _SWAPPED, _FROM_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))  # in /proc/self/pagemap
Digest = Callable[[Iterable[Tensor]], str]


@dataclass
class MappedRegion:
    """A range of addresses that shows a file from `offset` on."""

    addresses: range
    offset: int
    path: Path
    status: os.stat_result
    has_news: bool = False

    def holds_unedited(self, tensor: Tensor) -> bool:
        start, last = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes - 1
        if not (tensor.is_cpu and tensor.is_contiguous() and start in self.addresses and last in self.addresses):
            return False
        first_page, pages = start // mmap.PAGESIZE, last // mmap.PAGESIZE - start // mmap.PAGESIZE + 1
        with open("/proc/self/pagemap", "rb") as file:
            flags = np.frombuffer(os.pread(file.fileno(), 8 * pages, 8 * first_page), np.uint64)
        copied = ((flags & (_PRESENT | _FROM_FILE)) == _PRESENT) | ((flags & _SWAPPED) != 0)
        return len(flags) == pages and not copied.any()

    def digest(self, tensor: Tensor, digest: Digest) -> str:
        """Of a tensor that it holds unedited."""
        offset = self.offset + tensor.data_ptr() - self.addresses.start
        key = f"{offset} {tensor.numel()} {tensor.dtype}"
        if key not in self._known:
            self._known[key], self.has_news = digest(self._pieces(offset, tensor)), True
        return self._known[key]

    def remember(self) -> None:
        if self.has_news and time.time() - self.status.st_ctime > _SETTLING_SECONDS:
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
        return cache_folder() / "digests-v2" / f"{xxhash.xxh3_64_hexdigest(os.fsencode(self.path))}.json"

    def _pieces(self, offset: int, like: Tensor) -> Iterator[Tensor]:
        buffer = torch.empty(PIECE, dtype=like.dtype, device="cpu")
        with self.path.open("rb") as file:
            file.seek(offset)
            for done in range(0, like.numel(), PIECE):
                piece = buffer[: like.numel() - done]
                file.readinto(piece.view(torch.uint8).numpy().data)
                yield piece
            if _stamp(os.fstat(file.fileno())) != _stamp(self.status):
                raise OSError(f"{self.path} changed while it was read")


def mapped_regions(tensors: Iterable[Tensor]) -> list[MappedRegion]:
    """The large files that these tensors lie in, where the system tells and the file is still under its name."""
    starts, regions = sorted(tensor.data_ptr() for tensor in tensors if tensor.is_cpu), []
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, permissions, offset, _, inode, *name = line.split(maxsplit=5)
            addresses = range(*(int(bound, 16) for bound in span.split(b"-")))
            is_private_file = int(inode) and permissions.endswith(b"p")
            if is_private_file and len(addresses) >= _LEAST_FILE_SIZE and any(start in addresses for start in starts):
                path = Path(os.fsdecode(name[0]))
                if path.is_file() and (status := path.stat()).st_ino == int(inode):
                    regions.append(MappedRegion(addresses, int(offset, 16), path, status))
    return regions


def _stamp(status: os.stat_result) -> str:
    """Changes with every write to the file. No program can set ctime back."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
