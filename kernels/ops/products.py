"""Matrix products and table lookups, on dense or packed weights."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..checkpointed import current_pass
from ..cpu.columns import ColumnCopy
from ..operation import is_transformed, operation
from ..samples import WEIGHT_TYPES, Sample
from ..unpack import row_width, unpack

TILE_VALUES = 1 << 21  # how much of a weight matrix is unpacked at a time


def row_tiles(weight: Tensor, packing: str | None) -> Iterator[slice]:
    values = TILE_VALUES if weight.is_cpu else 8 * TILE_VALUES  # a GPU pays for each launch, and not for each byte
    rows = max(1, values // row_width(weight, packing))
    return (slice(start, start + rows) for start in range(0, len(weight), rows))


@operation(lambda s: (s.weight()[: s.tokens], s.packing), ["Q4_K"])
def dequantize(weight: Tensor, packing: str | None, into: torch.dtype | None = None) -> Tensor:
    """Dense or packed [..., stored width] -> [..., width], of the type `into`, or else at least float32"""
    values = weight if packing is None else unpack(weight, packing)
    return values.to(into or torch.promote_types(values.dtype, torch.float32))


@operation(lambda s: (s.shuffled(s.rows)[: s.tokens].long(), s.weight(), s.packing), WEIGHT_TYPES)
def embedding(ids: Tensor, weight: Tensor, packing: str | None) -> Tensor:
    """Rows `ids` [...] of a table -> [..., width]. The table may stay on another device."""
    return dequantize.reference(F.embedding(ids.to(weight.device), weight).to(ids.device), packing)


def row_peaks(x: Tensor) -> Tensor:
    """[..., width] -> [..., 1]. Dividing by them keeps outliers inside float16's range."""
    return x.detach().abs().amax(-1, keepdim=True).clamp_min(1e-30)


def _product(x: Tensor, weight: Tensor, dtype: torch.dtype | None) -> Tensor:
    if x.is_mps and x.ndim > 2:  # MPS has had wrong results for 16-bit input with more axes
        return _product(x.flatten(0, -2), weight, dtype).unflatten(0, x.shape[:-1])
    if dtype == torch.float16:
        peak = row_peaks(x)
        return F.linear((x / peak).half(), weight.half()) * peak
    dtype = dtype or x.dtype
    return F.linear(x.to(dtype), weight.to(dtype)).to(x.dtype)


@operation(lambda s: (s.normal(s.tokens, s.rows), s.weight(), s.packing, torch.float32), ["Q4_K"])
def linear_backward(gradient: Tensor, weight: Tensor, packing: str | None, dtype: torch.dtype | None) -> Tensor:
    """gradient [..., out] times weight [out, in]: the gradient of `linear`'s input."""
    tiles = row_tiles(weight, packing)
    parts = (_product(gradient[..., rows], dequantize(weight[rows], packing, dtype).T, dtype) for rows in tiles)
    return reduce(torch.add, parts)


class _TiledProduct(torch.autograd.Function):
    """x @ weight.T for a frozen weight that never exists unpacked as a whole, not even for the backward pass."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, packing: str | None, dtype: torch.dtype | None) -> Tensor:
        parts = [_product(x, dequantize(weight[rows], packing, dtype), dtype) for rows in row_tiles(weight, packing)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        _, ctx.weight, ctx.packing, ctx.dtype = inputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        return linear_backward(grad, ctx.weight.detach(), ctx.packing, ctx.dtype), None, None, None


class _FastestProduct(_TiledProduct):
    """The same backward pass, after a forward pass on the kernels."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, packing: str | None, dtype: torch.dtype | None) -> Tensor:
        compute = partial(linear, x, weight, packing, None)  # gradients are off in here, so a kernel takes it
        checkpoint_pass = current_pass.get()
        result = compute() if checkpoint_pass is None else checkpoint_pass.product(compute)
        return result.detach()


def training_linear(x: Tensor, weight: Tensor, packing: str) -> Tensor:
    """`linear` as fast as it is without gradients. The gradient passes straight through the rounding of x."""
    return _FastestProduct.apply(x, weight, packing, None if x.is_cpu else torch.float16)


def _linear_example(sample: Sample) -> tuple:
    gate = None if sample.full_size else sample.normal(sample.tokens, sample.rows).relu()
    return sample.x(), sample.weight(), sample.packing, sample.dtype, gate


def _product_shape(x: Tensor, weight: Tensor, *_: object) -> tuple[int, ...]:
    return *x.shape[:-1], len(weight)


@operation(_linear_example, WEIGHT_TYPES, _product_shape)
def linear(
    x: Tensor, weight: Tensor, packing: str | None, dtype: torch.dtype | None, gate: Tensor | None = None
) -> Tensor:
    """x [..., in] times weight [out, in] transposed, times `gate` [..., out] if given.

    `dtype` is the least precision of the operands. None also lets `x` be rounded to int8 or to 16 bits.
    """
    is_trained = weight.requires_grad and torch.is_grad_enabled()
    if dtype is None and not x.is_cpu and not is_trained and weight.element_size() < 4:  # for a GPU's tensor cores
        dtype = torch.bfloat16 if weight.dtype == torch.bfloat16 else torch.float16
    needs_conversion = weight.dtype != (dtype or x.dtype)
    # In float16, the gradient has to be scaled as x is. `_TiledProduct` does that, and autograd would not.
    needs_scaled_gradient = dtype == torch.float16 and x.requires_grad
    if is_trained or not (needs_conversion or needs_scaled_gradient):
        y = _product(x, weight, dtype)
    elif is_transformed():  # torch's transforms differentiate the plain operations themselves
        y = _TiledProduct.forward(x, weight, packing, dtype)
    else:
        y = _TiledProduct.apply(x, weight, packing, dtype)
    return y if gate is None else y * gate


@operation(lambda s: (s.x(), s.weight(), s.packing, s.dtype), [torch.bfloat16, "Q8_0"], _product_shape)
def bulk_linear(x: Tensor, weight: Tensor, packing: str | None, dtype: torch.dtype | None) -> Tensor:
    """`linear`, for hundreds of tokens. With a dtype of None, both operands may be rounded to 16-bit integers."""
    if x.is_cpu:  # where `linear` would round x to int8
        return linear.reference(x, weight, packing, dtype)
    return linear(x, weight, packing, dtype)


def _sparse_example(sample: Sample) -> tuple:
    x = (sample.x() - 1.645).relu()  # 95% zeros, as in Gemma 3n
    return x, sample.weight(), sample.packing, sample.dtype, ColumnCopy()


@operation(_sparse_example, ["Q4_K"], _product_shape)
def sparse_linear(
    x: Tensor, weight: Tensor, packing: str | None, dtype: torch.dtype | None, copy: ColumnCopy
) -> Tensor:
    """`linear`, for an x that is mostly zero. A native kernel keeps the weight by columns in `copy`."""
    return linear.reference(x, weight, packing, dtype)
