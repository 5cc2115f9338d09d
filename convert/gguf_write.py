"""Writes a GGUF file tensor by tensor. The file gets its name only when it is complete."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..kernels.unpack import block_size
from ..text.files import replacing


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
    with replacing(path) as partial:
        alignment = _write_header(partial, metadata, tensors)
        with partial.open("ab") as file:
            for name, tensor in tensors.items():
                file.write(bytes(-file.tell() % alignment))
                written = sum(file.write(np.ascontiguousarray(chunk).data) for chunk in tensor.chunks())
                if written != tensor.size:
                    raise ValueError(f"{name} came to {written} bytes, not {tensor.size}")
            file.write(bytes(-file.tell() % alignment))


def _write_header(path: Path, metadata: dict[str, Any], tensors: dict[str, PlannedTensor]) -> int:
    """Returns the alignment."""
    import gguf

    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        writer.add_tensor_info(
            name, tensor.shape, np.dtype("float32"), tensor.size, gguf.GGMLQuantizationType[tensor.type]
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    return writer.data_alignment
