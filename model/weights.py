"""The modules that hold matrices. A matrix is a dense parameter, or a frozen `uint8` buffer with a `packing`."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import kernels
from .base import Block, is_observed


class LowRank(Block):
    """LoRA (Hu et al., 2021): a matrix W acts as W + scale B A, with A [rank, columns] and B [rows, rank]."""

    scale: Tensor  # [rank]; a tensor, so that whatever identifies a model by its tensors sees it

    def __init__(self, a: nn.Parameter, b: nn.Parameter, scale: float) -> None:
        super().__init__()
        self.a, self.b = a, b
        self.register_buffer("scale", torch.full([len(a)], scale, dtype=torch.float32, device=a.device))

    def forward(self, x: Tensor) -> Tensor:
        """scale B A x: [..., columns] -> [..., rows]"""
        return kernels.linear(kernels.linear(x, self.a, None, None) * self.scale, self.b, None, None)

    def rows(self, ids: Tensor) -> Tensor:
        """Rows of scale B A: [...] -> [..., columns]"""
        return kernels.linear(kernels.embedding(ids, self.b, None) * self.scale, self.a.t(), None, None)

    def extra_repr(self) -> str:
        return f"rank={len(self.a)}"


class Matrix(Block):
    weight: Tensor  # [rows, columns], or [rows, bytes] when packed

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.packing: str | None = None
        self.adapters: Iterable[Any] = ()  # of LowRank
        self.weight = nn.Parameter(torch.empty(rows, columns))
        if not self.weight.is_meta:
            nn.init.normal_(self.weight, std=columns**-0.5)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.weight), kernels.row_width(self.weight, self.packing)

    def set_weight(self, weight: Tensor, packing: str | None = None) -> None:
        """Replaces the matrix without copying it. Two modules that are given one parameter are tied."""
        del self.weight
        self.packing = packing
        if packing is None:
            self.weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight)
        else:
            self.register_buffer("weight", weight)

    def set_adapters(self, adapters: Sequence[LowRank]) -> None:
        del self.adapters
        self.adapters = nn.ModuleList(adapters) if adapters else ()

    def dequantize(self) -> Tensor:
        """The matrix, without its adapters, as float32 [rows, columns]."""
        return kernels.dequantize(self.weight, self.packing)

    def extra_repr(self) -> str:
        return f"{list(self.shape)}, {self.packing or self.weight.dtype}"


class Linear(Matrix):
    compute_dtype: torch.dtype | None = None  # None is the fastest; see kernels.linear
    by_columns: kernels.ColumnCopy | None = None

    def __init__(self, in_features: int, out_features: int, sparse_input: bool = False) -> None:
        super().__init__(out_features, in_features)
        if sparse_input:
            self.by_columns = kernels.ColumnCopy()

    def set_weight(self, weight: Tensor, packing: str | None = None) -> None:
        super().set_weight(weight, packing)
        if self.by_columns is not None:
            self.by_columns = kernels.ColumnCopy()

    @property
    def in_features(self) -> int:
        return self.shape[1]

    @property
    def out_features(self) -> int:
        return self.shape[0]

    def forward(self, x: Tensor) -> Tensor:
        """[..., in] -> [..., out]"""
        if self.by_columns is not None:
            y = kernels.sparse_linear(x, self.weight, self.packing, self.compute_dtype, self.by_columns)
        else:
            y = kernels.linear(x, self.weight, self.packing, self.compute_dtype)
        for adapter in self.adapters:
            y = y + adapter(x)
        return y


class Embedding(Matrix):
    def __init__(self, rows: int, columns: int, scale: float = 1.0) -> None:
        super().__init__(rows, columns)
        self.scale = scale

    def forward(self, ids: Tensor) -> Tensor:
        """[...] -> [..., columns]"""
        rows = kernels.embedding(ids, self.weight, self.packing)
        for adapter in self.adapters:
            rows = rows + adapter.rows(ids)
        return rows * self.scale

    def unpack(self, rows: Tensor) -> Tensor:
        """`forward`, for rows of the weight [..., stored width] that the caller has looked up."""
        return kernels.dequantize(rows, self.packing) * self.scale


def gated(linear: nn.Module, x: Tensor, gate: Tensor) -> Tensor:
    """gate * linear(x). Unless someone is watching `linear`, units whose gate is zero are not computed."""
    if type(linear) is not Linear or is_observed(linear):
        return gate * linear(x)
    y = kernels.linear(x, linear.weight, linear.packing, linear.compute_dtype, gate)
    for adapter in linear.adapters:
        y = y + gate * adapter(x)
    return y
