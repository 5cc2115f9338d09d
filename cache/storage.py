"""How the cells of one layer are stored. The rest of the cache only moves the rows of `tensors`."""

import torch
from torch import Tensor

from .. import kernels
from .layout import PoolSpec


class FloatStorage:
    """Keys and values as they are, in one floating-point type."""

    def __init__(self, spec: PoolSpec, dtype: torch.dtype, device: torch.device) -> None:
        sizes = {"keys": spec.key_size, "values": spec.value_size}
        # Each has a row for each cell.
        self.tensors = {name: torch.empty(0, spec.kv_heads, n, dtype=dtype, device=device) for name, n in sizes.items()}

    def write(self, k: Tensor, v: Tensor, cells: Tensor) -> None:
        """k and v: [tokens, kv heads, size]. cells: [tokens]."""
        kernels.store(k, self.tensors["keys"], cells)
        kernels.store(v, self.tensors["values"], cells)

    def attend(self, q: Tensor, slots: Tensor, lo: Tensor, hi: Tensor) -> Tensor:
        """Query t of q [queries, heads, key size] sees the cells slots[lo[t]:hi[t]]. -> [queries, heads, value size]"""
        return kernels.attention(q, self.tensors["keys"], self.tensors["values"], slots, lo, hi)

    def turned(self, cells: Tensor, cos: Tensor, sin: Tensor) -> dict[str, Tensor]:
        """The rows of `tensors` that change if the keys of these cells turn by the angles [cells, key size / 2]."""
        keys = self.tensors["keys"]
        return {"keys": kernels.rotate(keys[cells].float(), cos, sin).to(keys.dtype)}
