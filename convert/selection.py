"""`Selection`: some rows and columns of a stored tensor, read lazily in blocks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..kernels.unpack import block_size
from .checkpoint import Factors, Stored

BLOCK_VALUES = 1 << 20


@dataclass(frozen=True, eq=False)
class Selection:
    """Slices and merged adapters are selections, so a conversion never holds a whole matrix. A vector is one row."""

    name: str  # in the source model
    stored: Stored
    rows: Tensor | None = None  # indices; None is all
    columns: tuple[range, ...] | None = None
    update: Factors | None = None  # added to the stored matrix

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, width = self.stored.shape
        if self.rows is not None:
            rows = [len(self.rows)]
        if self.columns is not None:
            width = sum(len(span) for span in self.columns)
        return (*rows, width)

    @property
    def splits_blocks(self) -> bool:
        """Whether the columns end inside a quantized block, so that its bytes cannot be copied."""
        values = block_size(self.stored.type)[0]
        return any(span.start % values or span.stop % values for span in self.columns or ())

    def with_rows(self, rows: Tensor) -> "Selection":
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def blocks(self) -> Iterator[slice]:
        rows = math.prod(self.shape[:-1])
        step = max(1, BLOCK_VALUES // self.stored.shape[-1])
        return (slice(start, start + step) for start in range(0, rows, step))

    def read(self, block: slice) -> Stored:
        """[rows, columns] on the CPU: as stored, or float32 if it `splits_blocks` or has an `update`."""
        rows = block if self.rows is None else self.rows[block]
        part = Stored(torch.atleast_2d(self.stored.data)[rows].cpu(), self.stored.packing)
        if self.update:
            part = Stored(part.dequantize().addmm(self.update.b[rows], self.update.a))
        if self.columns is None:
            return part
        if self.splits_blocks:
            part = Stored(part.dequantize())
        # A quantized block holds `values` columns in `size` bytes.
        values, size = block_size(part.packing) if part.packing else (1, 1)
        spans = [part.data[:, span.start // values * size : span.stop // values * size] for span in self.columns]
        return Stored(torch.cat(spans, 1), part.packing)

    def whole(self) -> Stored:
        """Reads all of it. A selection of the leading rows stays mapped, and any other is copied."""
        if self.rows is None and self.columns is None:
            return self.stored
        if self.columns is None and self.rows is not None and torch.equal(self.rows, torch.arange(len(self.rows))):
            return self.stored[: len(self.rows)]
        first = self.read(slice(1))
        data = first.data.new_empty(self.shape[0], first.data.shape[1])
        for block in self.blocks():
            data[block] = self.read(block).data
            self.stored.release()
        return Stored(data, first.packing)


def select_all(tensors: dict[str, Stored], updates: dict[str, Factors]) -> dict[str, Selection]:
    return {name: Selection(name, stored, update=updates.get(name)) for name, stored in tensors.items()}
