"""The bytes of a GGUF file.

`gguf.GGUFWriter` yields a header only into a file, but a dry run and the shard limit need its size before there is one.
"""

import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...files.writing import check_replaceable
from ..output import OutputFile, OutputTensor, write_files
from .file import ARRAY, MAGIC, SCALARS, STRING

ALIGNMENT = 32
_VERSION = 3
_CODES = {np.dtype(letter): code for code, letter in SCALARS.items()}


def gguf_file(name: str, metadata: Mapping[str, Any], tensors: dict[str, OutputTensor]) -> OutputFile:
    """The plan of any GGUF: a model or one of its shards, an adapter, a control vector or an importance matrix."""
    return OutputFile(name, header(metadata, tensors), tensors, ALIGNMENT)


def write_gguf(path: Path, metadata: Mapping[str, Any], tensors: dict[str, OutputTensor]) -> None:
    """Writes a single file, in the place of any that is there."""
    check_replaceable([path], force=True)
    target = path.resolve()
    write_files(target, [gguf_file(target.name, metadata, tensors)], is_folder=False)


def header(metadata: Mapping[str, Any], tensors: Mapping[str, OutputTensor]) -> bytes:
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
