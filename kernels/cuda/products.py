"""Matrix products and table lookups, on dense or packed weights."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .. import ops
from ..cpu.columns import ColumnCopy
from ..operation import as_rows
from ..ops.products import row_peaks
from ..unpack import row_width
from . import NAME, target
from .blocks import read_groups
from .target import TILE_VALUES, ceil_div, power_of_two

MAX_GEMV_TOKENS = 4
_MAX_SMALL_BATCH = 64  # tokens; up to here, a product is bound by reading the weights


@triton.jit(do_not_specialize=["count", "rows"])
def lookup_kernel(
    out: tensor, ids: tensor, weight: tensor, count: int, rows: int,
    WIDTH: constexpr, STRIDE: constexpr, PACKING: constexpr, ROWS: constexpr, GROUPS: constexpr,
) -> None:  # fmt: skip
    chunks: constexpr = (WIDTH + GROUPS * 32 - 1) // (GROUPS * 32)
    index = tl.program_id(0) // chunks * ROWS + tl.arange(0, ROWS)
    group = tl.program_id(0) % chunks * GROUPS + tl.arange(0, GROUPS)
    row = index if ids is None else tl.load(ids + index, index < count, 0)
    values = read_groups(weight, tl.minimum(tl.maximum(row, 0), rows - 1), group, WIDTH, STRIDE, PACKING)
    index, column = index.to(tl.int64)[:, None, None], group[None, :, None] * 32 + tl.arange(0, 32)[None, None, :]
    tl.store(out + index * WIDTH + column, values, (index < count) & (column < WIDTH))


@triton.jit(do_not_specialize=["tokens", "rows"])
def gemv_kernel(
    out: tensor, x: tensor, weight: tensor, gate: tensor, tokens: int, rows: int,
    WIDTH: constexpr, STRIDE: constexpr, PACKING: constexpr, ROWS: constexpr, GROUPS: constexpr,
) -> None:  # fmt: skip
    """One token and a few rows, in float32. Programs that share rows are neighbours, so the L2 cache serves them."""
    token = tl.program_id(0) % tokens
    row = tl.program_id(0) // tokens * ROWS + tl.arange(0, ROWS)
    factor = tl.full([ROWS], 1.0, tl.float32)
    if gate is not None:
        factor = tl.load(gate + token * rows + row, row < rows, 0.0)
    sums = tl.zeros([ROWS, GROUPS, 32], tl.float32)
    if gate is None or tl.sum((factor != 0).to(tl.int32)) > 0:
        for first in range(0, (WIDTH + 31) // 32, GROUPS):
            group = first + tl.arange(0, GROUPS)
            column = group[None, :, None] * 32 + tl.arange(0, 32)[None, None, :]
            values = read_groups(weight, tl.minimum(row, rows - 1), group, WIDTH, STRIDE, PACKING)
            sums += values * tl.load(x + token * WIDTH + column, column < WIDTH, 0.0)
    tl.store(out + token * rows + row, tl.sum(tl.sum(sums, 2), 1) * factor, row < rows)


@triton.jit(do_not_specialize=["tokens"])
def gemm_kernel(
    out: tensor, x: tensor, weight: tensor, gate: tensor, peaks: tensor, tokens: int, rows: int,
    WIDTH: constexpr, STRIDE: constexpr, PACKING: constexpr, ROWS: constexpr, GROUPS: constexpr, TOKENS: constexpr,
) -> None:  # fmt: skip
    """A tile [ROWS, TOKENS] in x's type. The weights are the left operand, which tensor cores take from registers."""
    token_tiles = (tokens + TOKENS - 1) // TOKENS
    token = (tl.program_id(0) % token_tiles * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[None, :]
    row = tl.program_id(0) // token_tiles * ROWS + tl.arange(0, ROWS)
    sums = tl.zeros([ROWS, TOKENS], tl.float32)
    for first in range(0, (WIDTH + 31) // 32, GROUPS):
        column = first * 32 + tl.arange(0, GROUPS * 32)[:, None]
        inputs = tl.load(x + token * WIDTH + column, (token < tokens) & (column < WIDTH), 0.0)
        values = read_groups(weight, tl.minimum(row, rows - 1), first + tl.arange(0, GROUPS), WIDTH, STRIDE, PACKING)
        sums = tl.dot(tl.reshape(values.to(inputs.dtype), [ROWS, GROUPS * 32]), inputs, sums, input_precision="ieee")
    at, inside = token * rows + row[:, None], (token < tokens) & (row[:, None] < rows)
    if peaks is not None:
        sums *= tl.load(peaks + token, token < tokens, 0.0)
    if gate is not None:
        sums *= tl.load(gate + at, inside, 0.0)
    tl.store(out + at, sums, inside)


def _layout(weight: Tensor, packing: str | None) -> dict[str, Any]:
    return {"WIDTH": row_width(weight, packing), "STRIDE": weight.shape[-1], "PACKING": packing or "dense"}


def _strip(width: int) -> dict[str, int]:
    groups = min(32, power_of_two(ceil_div(width, 32)))
    return {"ROWS": TILE_VALUES // 32 // groups, "GROUPS": groups}


def _tile(tokens: int, operand: torch.dtype, device: torch.device) -> dict[str, int]:
    if operand == torch.float32 or target.capability(device) < 80:  # without tensor cores
        return {"ROWS": 32, "GROUPS": 1, "TOKENS": 32, "num_stages": 2}
    if tokens <= _MAX_SMALL_BATCH:  # narrow, to give every multiprocessor some
        return {"ROWS": 32, "GROUPS": 4, "TOKENS": max(16, power_of_two(tokens)), "num_stages": 2}
    return {"ROWS": 128, "GROUPS": 2, "TOKENS": 128, "num_stages": 2, "num_warps": 8}


def _look_up(ids: Tensor | None, count: int, weight: Tensor, packing: str | None) -> Tensor:
    width = row_width(weight, packing)
    out, strip = weight.new_empty(count, width, dtype=torch.float32), _strip(width)
    programs = ceil_div(count, strip["ROWS"]) * ceil_div(width, 32 * strip["GROUPS"])
    layout = _layout(weight, packing)
    target.launch(lookup_kernel, programs, out, ids, weight.contiguous(), count, len(weight), **layout, **strip)
    return out


@ops.dequantize.register(NAME)
def dequantize(weight: Tensor, packing: str | None) -> Tensor:
    if packing is None:
        return weight.float()
    rows = weight.reshape(-1, weight.shape[-1])
    return _look_up(None, len(rows), rows, packing).view(*weight.shape[:-1], row_width(weight, packing))


@ops.embedding.register(NAME)
def embedding(ids: Tensor, weight: Tensor, packing: str | None) -> Tensor:
    return _look_up(ids.long().contiguous(), ids.numel(), weight, packing).view(*ids.shape, row_width(weight, packing))


@ops.linear.register(NAME)
def linear(
    x: Tensor, weight: Tensor, packing: str | None, dtype: torch.dtype | None, gate: Tensor | None = None
) -> Tensor:
    inputs, operand, layout = as_rows(x), target.operand_type(dtype, x.device), _layout(weight, packing)
    tokens, rows = len(inputs), len(weight)
    if inputs.shape[1] != layout["WIDTH"]:
        raise ValueError(f"the input has {inputs.shape[1]} values a row, but the matrix has {layout['WIDTH']}")
    # cuBLAS is best at a large dense product, and only it can use the tensor cores of a GPU before Ampere.
    if tokens > _MAX_SMALL_BATCH and (weight.dtype == operand or target.capability(x.device) < 80):
        return ops.linear.reference(x.float(), weight, packing, operand, gate)
    out, weight = inputs.new_empty(*x.shape[:-1], rows), weight.contiguous()
    gate = None if gate is None else as_rows(gate.expand_as(out))
    if tokens <= MAX_GEMV_TOKENS:
        strip = _strip(layout["WIDTH"])
        programs = tokens * ceil_div(rows, strip["ROWS"])
        target.launch(gemv_kernel, programs, out, inputs, weight, gate, tokens, rows, **layout, **strip)
        return out
    peaks = row_peaks(inputs) if operand == torch.float16 else None
    inputs, tile = (inputs if peaks is None else inputs / peaks).to(operand), _tile(tokens, operand, x.device)
    programs = ceil_div(tokens, tile["TOKENS"]) * ceil_div(rows, tile["ROWS"])
    target.launch(gemm_kernel, programs, out, inputs, weight, gate, peaks, tokens, rows, **layout, **tile)
    return out


@ops.sparse_linear.register(NAME)
def sparse_linear(
    x: Tensor, weight: Tensor, packing: str | None, dtype: torch.dtype | None, copy: ColumnCopy
) -> Tensor:
    """A GPU has bandwidth to spare, so it keeps no copy by columns."""
    return linear(x, weight, packing, dtype)
