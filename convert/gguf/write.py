"""Encodes a GGUF file's header, and plans or writes the file.

`gguf.GGUFWriter` yields a header only into a file, but a dry run and the shard limit need its size before there is one.
"""

import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...files.writing import check_replaceable
from ..output import OutputFile, OutputTensor, aligned, write_files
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
        rank = len(tensor.shape)
        code = GGMLQuantizationType[tensor.type]
        parts += [_string(name), struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), code, offset)]
        offset += aligned(tensor.size, ALIGNMENT)
    data = b"".join(parts)
    return data.ljust(aligned(len(data), ALIGNMENT), b"\0")


def encoded(value: Any) -> bytes:
    """A metadata value, preceded by its type code. `bytes` are taken to be encoded already.

    NumPy's types are kept. Python's become what llama.cpp expects: uint32, int32 in a list, and float32.
    """
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _string(value)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_string, value))
    numbers = _as_numpy(value)
    code = _CODES[numbers.dtype]
    if numbers.ndim == 0:
        return struct.pack("<I", code) + numbers.tobytes()
    return struct.pack("<IIQ", ARRAY, code, len(numbers)) + numbers.tobytes()


def _as_numpy(value: Any) -> np.ndarray:
    numbers = np.asarray(value)
    if isinstance(value, np.ndarray | np.generic) or numbers.dtype.kind == "b":
        return numbers
    if numbers.dtype.kind == "f":
        return np.array(value, np.float32)
    is_signed = numbers.ndim > 0 or value < 0
    return np.array(value, np.int32 if is_signed else np.uint32)


def _string(text: str) -> bytes:
    data = text.encode(errors="replace")
    return struct.pack("<Q", len(data)) + data
