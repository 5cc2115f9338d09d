"""Random tensors on the CPU, from which each operation's declaration builds its example."""

import torch
from torch import Tensor

from .unpack import TORCH_UNPACKERS, block_size

Stored = str | torch.dtype  # a packing, or the type of dense weights or of the cache
DENSE = (torch.float32, torch.float16, torch.bfloat16)
WEIGHT_TYPES: tuple[Stored, ...] = (*DENSE, *TORCH_UNPACKERS)

# Where a block's float16 scales start and stop, unless they are its first two bytes.
_SCALE_BYTES = {
    "Q4_1": (0, 4),
    "Q5_1": (0, 4),
    "Q2_K": (80, 84),
    "Q3_K": (108, 110),
    "Q4_K": (0, 4),
    "Q5_K": (0, 4),
    "Q6_K": (208, 210),
}


class Sample:
    """Makes an example's tensors. Their sizes are Gemma 3n's, or else small and no multiples of a kernel's tile."""

    def __init__(self, tokens: int, stored: Stored | None, dtype: torch.dtype | None, full_size: bool) -> None:
        self.tokens = tokens
        self.dtype = dtype
        self.full_size = full_size
        self.width = 2048 if full_size else 256
        self.rows = 8192 if full_size else 75
        self.cells = tokens + (512 if full_size else 40)
        self.packing = stored if isinstance(stored, str) else None
        self._dense_type = stored if isinstance(stored, torch.dtype) else torch.float32
        self._generator = torch.Generator().manual_seed(tokens)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def x(self) -> Tensor:
        """[tokens, width]"""
        return self.normal(self.tokens, self.width)

    def streams(self) -> Tensor:
        """[4, tokens, width]"""
        return self.normal(4, self.tokens, self.width)

    def shuffled(self, count: int) -> Tensor:
        """int32 [count]: the numbers below `count`."""
        return torch.randperm(count, generator=self._generator, dtype=torch.int32, device="cpu")

    def pool(self) -> Tensor:
        """[cells, 2, 256], in the stored type."""
        if self.packing:
            return random_blocks(self.packing, 2 * self.cells, 256, self._generator).view(self.cells, 2, -1)
        return self.normal(self.cells, 2, 256).to(self._dense_type)

    def weight(self) -> Tensor:
        """[rows, width], as it is stored."""
        if self.packing is None:
            return self.normal(self.rows, self.width).to(self._dense_type)
        return random_blocks(self.packing, self.rows, self.width, self._generator)


def random_blocks(packing: str, rows: int, width: int, generator: torch.Generator) -> Tensor:
    values, size = block_size(packing)
    blocks = torch.randint(256, [rows * width // values, size], generator=generator, dtype=torch.uint8, device="cpu")
    start, stop = _SCALE_BYTES.get(packing, (0, 2))
    # Any codes will do, but the scales must be moderate. This sets the high byte of each, which holds its exponent.
    blocks[:, start + 1 : stop : 2] = 0x10
    return blocks.view(rows, -1)
