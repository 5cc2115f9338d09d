"""The copy of a packed matrix that a product with sparse input reads. csrc/linear_sparse.h fills and uses it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..arithmetic import ceil_div
from ..memory import for_one_read, values_digest
from ..unpack import row_width
from .buffers import aligned_bytes

_STRIP_ROWS = 64
_CHUNK = 256


@dataclass
class _Copy:
    source: Tensor  # held, so that no other matrix can take its address
    layout: tuple
    tiles: np.ndarray  # uint8 [strips, chunks, bytes]
    is_filled: np.ndarray  # int64 [strips]
    digest: bytes = b""  # of the source, when the tiles were filled


class ColumnCopy:
    """Empty until its first use, and again once the matrix changes."""

    def __init__(self) -> None:
        self._copy: _Copy | None = None

    def __reduce__(self) -> tuple:
        """A pickled or deep-copied one is empty."""
        return ColumnCopy, ()

    def of(self, weight: Tensor, packing: str) -> tuple[Tensor, Tensor, Tensor]:
        """For weight [rows, bytes]: the source to fill from, the tiles [strips, chunks, bytes], and `is_filled`."""
        layout = (weight.data_ptr(), weight.shape, weight.stride(), packing)
        copy = self._copy
        if copy is None or copy.layout != layout:
            copy = self._copy = _Copy(weight.detach(), layout, *_empty_tiles(weight, packing))
            weight = for_one_read(weight)  # later products read only the tiles
        self.refresh()
        return weight, torch.from_numpy(copy.tiles), torch.from_numpy(copy.is_filled)

    def refresh(self) -> None:
        """Empties the copy if the matrix has been edited in place."""
        copy = self._copy
        if copy is None:
            return
        digest = values_digest([copy.source])
        if digest != copy.digest:
            copy.is_filled[:] = 0
            copy.digest = digest


def _empty_tiles(weight: Tensor, packing: str) -> tuple[np.ndarray, np.ndarray]:
    strips = ceil_div(len(weight), _STRIP_ROWS)
    chunks = ceil_div(row_width(weight, packing), _CHUNK)
    factors = 32 if packing == "Q2_K" else 16  # float32 scales and minimums for each row; Q2_K has 16 of each
    tile_bytes = _STRIP_ROWS * (_CHUNK + 4 * factors)
    tiles = aligned_bytes(strips * chunks * tile_bytes).reshape(strips, chunks, -1)
    return tiles, np.zeros(strips, np.int64)
