"""Reads one GGUF file: its metadata, and its tensors as mapped memory.

`gguf.GGUFReader` takes over ten seconds for Gemma's vocabulary, so the header is parsed here.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from ...errors import BadCheckpoint, UnsupportedModel
from ...files.reading import read_bytes
from ...kernels.memory import MappedFile
from ...kernels.unpack import block_size, can_unpack
from ..checkpoint import DENSE_TYPES, Stored
from ..diagnose import cut_short, diagnose
from ..fields import Fields
from ..output import aligned

_T = TypeVar("_T")
MAGIC = b"GGUF"
# GGUF's codes for the types of metadata. Each scalar's is mapped to its letter in the struct module.
STRING = 8
ARRAY = 9
SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_MAX_NESTING = 4
_MAX_ENTRIES = 1 << 24  # far beyond any vocabulary; a damaged count must not fill memory with Python objects


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]  # in torch's order
    type: str
    offset: int  # from the start of the data

    @property
    def size(self) -> int:
        values, size = block_size(self.type)
        return math.prod(self.shape) // values * size


def is_gguf(path: Path) -> bool:
    """By its first bytes, whatever its name."""
    return read_bytes(path, len(MAGIC)) == MAGIC


class GGUFFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not is_gguf(path):
            raise diagnose(path) or BadCheckpoint(f"{path} is not a GGUF file, nor part of a Hugging Face folder")
        self._file = MappedFile(path)
        self._map = self._file.memory
        self._at = len(MAGIC)
        version = self._scalar("I")
        if version not in (2, 3):
            found = "big-endian" if version in (2 << 24, 3 << 24) else f"version {version}"
            raise UnsupportedModel(f"{path} is a {found} GGUF; little-endian versions 2 and 3 are supported")
        tensor_count = self._count(least_bytes_each=24)
        key_count = self._count(least_bytes_each=13)
        self.encoded_values: dict[str, bytes] = {}  # raw, with their type codes, so that a conversion can copy them
        self.fields = Fields(self._entries(key_count, self._metadata_value), path)
        self.infos: dict[str, TensorInfo] = self._entries(tensor_count, self._tensor_info)
        alignment = self.fields.get("general.alignment", int, 32)
        if alignment < 1 or alignment & (alignment - 1):
            raise self._damaged(f"its alignment, {alignment}, is not a power of two")
        self.data_start = aligned(self._at, alignment)
        self._check_extents(alignment)

    def tensor(self, name: str) -> Stored:
        info = self.infos[name]
        dtype = DENSE_TYPES.get(info.type, torch.uint8)
        if info.type not in DENSE_TYPES and not can_unpack(info.type):
            raise UnsupportedModel(f"{self.path}: tensor {name} has type {info.type}, which cannot be dequantized")
        data = self._file.values(self.data_start + info.offset, info.size, dtype).view(*info.shape[:-1], -1)
        return Stored(data, None if info.type in DENSE_TYPES else info.type, self._file)

    def _damaged(self, problem: str) -> BadCheckpoint:
        return BadCheckpoint(f"{self.path} is damaged: {problem}")

    def _take(self, size: int) -> bytes:
        start = self._at
        self._at += size
        if self._at > len(self._map):
            raise cut_short(self.path, self._at, len(self._map))
        return self._map[start : self._at]

    def _scalar(self, code: str) -> Any:
        return struct.unpack("<" + code, self._take(struct.calcsize("<" + code)))[0]

    def _count(self, least_bytes_each: int) -> int:
        """Reads a count of entries, and checks that so many can fit in the rest of the file."""
        count = self._scalar("Q")
        needed = self._at + count * least_bytes_each
        if needed > len(self._map):
            raise cut_short(self.path, needed, len(self._map))
        if count > _MAX_ENTRIES:
            raise self._damaged(f"its header has a list of {count:,} entries; the limit is {_MAX_ENTRIES:,}")
        return count

    def _strings(self, count: int) -> list[str]:
        """The loop uses only local names, because a vocabulary has hundreds of thousands of strings."""
        data = self._map
        at = self._at
        length_at = struct.Struct("<Q").unpack_from
        strings = []
        size = len(data)
        for _ in range(count):
            start = at + 8
            if start > size:
                raise cut_short(self.path, start, size)
            at = start + length_at(data, at)[0]
            if at > size:
                raise cut_short(self.path, at, size)
            if at - start > _MAX_ENTRIES * 8:
                raise self._damaged(f"its header has a string of {at - start:,} bytes")
            strings.append(data[start:at].decode("utf-8", "replace"))
        self._at = at
        return strings

    def _entries(self, count: int, read: Callable[[str], _T]) -> dict[str, _T]:
        entries = {}
        for _ in range(count):
            (name,) = self._strings(1)
            if name in entries:
                raise self._damaged(f"{name!r:.80} occurs twice in its header")
            entries[name] = read(name)
        return entries

    def _metadata_value(self, key: str) -> Any:
        start = self._at
        value = self._value(self._scalar("I"))
        self.encoded_values[key] = self._map[start : self._at]
        return value

    def _value(self, kind: int, depth: int = 0) -> Any:
        if kind in SCALARS:
            return self._scalar(SCALARS[kind])
        if kind == STRING:
            return self._strings(1)[0]
        if kind != ARRAY or depth == _MAX_NESTING:
            raise self._damaged(f"its header has a value of unknown type {kind} at byte {self._at}")
        kind = self._scalar("I")
        if kind in SCALARS:
            dtype = np.dtype("<" + SCALARS[kind])
            count = self._count(dtype.itemsize)
            return np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()
        count = self._count(8)
        if kind == STRING:
            return self._strings(count)
        return [self._value(kind, depth + 1) for _ in range(count)]

    def _tensor_info(self, name: str) -> TensorInfo:
        from gguf import GGMLQuantizationType

        rank = self._scalar("I")
        if not 1 <= rank <= 4:
            raise self._damaged(f"tensor {name:.80} has {rank} dimensions")
        shape = tuple(self._scalar("Q") for _ in range(rank))[::-1]
        code = self._scalar("I")
        offset = self._scalar("Q")
        try:
            kind = GGMLQuantizationType(code).name
        except ValueError:
            raise UnsupportedModel(
                f"{self.path}: tensor {name:.80} has the unknown type {code}. A newer gguf package may know it"
            ) from None
        if not all(shape) or shape[-1] % block_size(kind)[0]:
            raise self._damaged(f"tensor {name:.80} has shape {list(shape)}, which type {kind} cannot have")
        return TensorInfo(shape, kind, offset)

    def _check_extents(self, alignment: int) -> None:
        end = 0
        for name, info in sorted(self.infos.items(), key=lambda item: item[1].offset):
            if info.offset % alignment or info.offset < end:
                raise self._damaged(f"tensor {name:.80} is misaligned or overlaps another")
            end = info.offset + info.size
        if self.infos and self.data_start + end > len(self._map):
            raise cut_short(self.path, self.data_start + end, len(self._map))
