"""The bytes of a GGUF file.

`gguf.GGUFWriter` yields a header only into a file, but a dry run and the shard limit need its size before there is one.
"""

import math
import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ...kernels.unpack import block_size
from ...text.files import replacing
from .file import ARRAY, MAGIC, SCALARS, STRING

ALIGNMENT = 32
_VERSION = 3
_CODES = {np.dtype(letter): code for code, letter in SCALARS.items()}


class Described(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def type(self) -> str: ...
    @property
    def size(self) -> int: ...


@dataclass(frozen=True)
class PlannedTensor:
    shape: tuple[int, ...]
    type: str
    chunks: Callable[[], Iterable[np.ndarray]]  # the stored bytes, in order, in pieces of any size

    @property
    def size(self) -> int:
        values, size = block_size(self.type)
        return math.prod(self.shape) // values * size


def write_gguf(path: Path, metadata: dict[str, Any], tensors: dict[str, PlannedTensor]) -> None:
    """The file gets its name only when it is complete."""
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(header(metadata, tensors))
        for name, tensor in tensors.items():
            written = sum(file.write(np.ascontiguousarray(chunk).data) for chunk in tensor.chunks())
            if written != tensor.size:
                raise ValueError(f"{name} came to {written} bytes, not {tensor.size}")
            file.write(bytes(-written % ALIGNMENT))


def header(metadata: Mapping[str, Any], tensors: Mapping[str, Described]) -> bytes:
    """Everything before the first tensor's data."""
    from gguf import GGMLQuantizationType

    parts = [MAGIC, struct.pack("<IQQ", _VERSION, len(tensors), len(metadata))]
    parts += [_string(key) + encoded(value) for key, value in metadata.items()]
    offset = 0
    for name, tensor in tensors.items():
        rank, code = len(tensor.shape), GGMLQuantizationType[tensor.type]
        parts += [_string(name), struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), code, offset)]
        offset += tensor.size + -tensor.size % ALIGNMENT
    return b"".join(parts) + bytes(-sum(map(len, parts)) % ALIGNMENT)


def encoded(value: Any) -> bytes:
    """A value behind its type code. Bytes are such a value already.

    NumPy's types are kept. Python's become what llama.cpp expects: uint32, int32 in a list, and float32.
    """
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _string(value)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_string, value))
    numbers = np.asarray(value)
    if not isinstance(value, np.ndarray | np.generic):
        whole = "i" if numbers.ndim or value < 0 else "I"
        numbers = np.array(value, {"b": "?", "f": "f"}.get(numbers.dtype.kind, whole))
    code = _CODES[numbers.dtype]
    return (
        struct.pack("<IIQ", ARRAY, code, len(numbers)) if numbers.ndim else struct.pack("<I", code)
    ) + numbers.tobytes()


def _string(text: str) -> bytes:
    data = text.encode(errors="replace")
    return struct.pack("<Q", len(data)) + data
