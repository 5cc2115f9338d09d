"""The copy of a packed matrix that a product with sparse input reads. csrc/linear_sparse.h fills and uses it."""

import numpy as np
import torch
from torch import Tensor

from ..unpack import row_width
from .buffers import aligned_bytes

_STRIP_ROWS, _CHUNK = 64, 256


class ColumnCopy:
    """Empty until its first use, and again once the matrix changes."""

    def __init__(self) -> None:
        self._held: tuple[tuple, Tensor, Tensor] | None = None

    def __reduce__(self) -> tuple:
        return ColumnCopy, ()

    def of(self, weight: Tensor, packing: str) -> tuple[Tensor, Tensor]:
        """For weight [rows, bytes]: the tiles [strips, chunks, bytes], and the stamps [strips] of the filled ones."""
        key = (weight.data_ptr(), weight.shape, packing, weight.is_inference() or weight._version)
        held = self._held
        if held is None or held[0] != key:
            strips, chunks = -(-len(weight) // _STRIP_ROWS), -(-row_width(weight, packing) // _CHUNK)
            factors = 32 if packing == "Q2_K" else 16  # its sixteen groups also have minimums
            tiles = aligned_bytes(strips * chunks * _STRIP_ROWS * (_CHUNK + 4 * factors)).reshape(strips, chunks, -1)
            held = self._held = key, torch.from_numpy(tiles), torch.from_numpy(np.zeros(strips, np.int64))
            self._source = weight.detach()  # so that no other matrix can take its address
        return held[1:]
