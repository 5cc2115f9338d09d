"""Reads an importance matrix in llama.cpp's older .dat form.

Every number is a little-endian int32, but for the sums, which are float32. The file holds a count of entries; for each,
a name, a count of calls and the sums; and then, optionally, a count of chunks and the name of the text.
"""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...errors import BadCheckpoint
from ...files.reading import read_bytes
from ..diagnose import cut_short

_MAX_NAME_BYTES = 256


class Measurements(NamedTuple):
    """What an importance matrix holds, in either form. The matrices go by their GGUF names."""

    sums: dict[str, Tensor]  # [columns]
    counts: dict[str, Tensor]  # [1]
    dataset: str | None
    chunks: int | None


def is_dat(path: Path) -> bool:
    """The form has no signature, but begins with a tensor's name."""
    start = read_bytes(path, 8 + _MAX_NAME_BYTES)
    length = int.from_bytes(start[4:8], "little")
    return length <= _MAX_NAME_BYTES and start[8 : 8 + length].endswith(b".weight")


def read_dat(path: Path) -> Measurements:
    data = read_bytes(path)
    stream = io.BytesIO(data)

    def take(size: int) -> bytes:
        if stream.tell() + size > len(data):
            raise cut_short(path, stream.tell() + size, len(data))
        return stream.read(size)

    def number() -> int:
        value = int.from_bytes(take(4), "little", signed=True)
        if value < 0:
            raise BadCheckpoint(f"{path} is damaged: it has the count {value} at byte {stream.tell() - 4}")
        return value

    def text() -> str:
        return take(number()).decode(errors="replace")

    sums = {}
    counts = {}
    for _ in range(number()):
        name = text()
        calls = number()
        sums[name] = torch.tensor(np.frombuffer(take(4 * number()), "<f4"))
        counts[name] = torch.tensor([float(calls or 1)])  # without calls, the sums are means already
    if stream.tell() == len(data):
        return Measurements(sums, counts, dataset=None, chunks=None)
    chunks = number()
    return Measurements(sums, counts, dataset=text(), chunks=chunks)
