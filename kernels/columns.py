"""The copy of a packed matrix that a product with sparse input reads. csrc/linear_sparse.h fills and uses it."""

import numpy as np
import torch
from torch import Tensor

from .buffers import aligned_bytes
from .unpack import row_width

_STRIP_ROWS, _CHUNK, _TILE_BYTES = 64, 256, 20_480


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
            tiles = aligned_bytes(strips * chunks * _TILE_BYTES).reshape(strips, chunks, _TILE_BYTES)
            held = self._held = key, torch.from_numpy(tiles), torch.from_numpy(np.zeros(strips, np.int64))
            self._source = weight.detach()  # so that no other matrix can take its address
        return held[1:]
