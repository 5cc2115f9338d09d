"""Chooses and launches the kernel for a product."""

from collections.abc import Sequence
from functools import cache, partial

import torch
import triton.language as tl
from torch import Tensor

from .. import ops
from ..gpu.products import UNIT, Format, Job, Routes, aligned, codebook_of, format_of, job_for
from ..ops.fused import Weight
from ..ops.products import row_tiles
from . import TRITON, target, tiles
from .few_tokens import few_tokens_kernel
from .many_tokens import batch_kernel, unpack_kernel
from .routed import routed_kernel
from .target import ceil_div, power_of_two
from .tiles import Tile, Trial

_TOKENS_AT_ONCE = 4
_MAX_BATCH = 64  # tokens; beyond it, unpacking a matrix for cuBLAS costs little beside the product
_TRIAL_SHAPE, _TRIAL_BYTES = (8192, 2048), 1 << 27  # more bytes than any L2 cache holds


def few_tokens(dtype: torch.dtype | None, device: torch.device) -> int:
    return _TOKENS_AT_ONCE * (1 if target.has_tensor_cores(target.operand_type(dtype, device), device) else 4)


def unpack(out: Tensor, ids: Tensor | None, weight: Tensor, packing: str) -> None:
    count, units = len(out), out.shape[1] // UNIT
    arguments = (out, ids, weight, codebook_of(weight, packing), count, len(weight), units)
    target.launch(
        unpack_kernel, ceil_div(count * units, 128), *arguments, FORMAT=_constant(format_of(weight, packing)), UNITS=128
    )


def multiply_few(job: Job, tile: Tile | None = None) -> None:
    tokens, device = min(_TOKENS_AT_ONCE, power_of_two(job.tokens)), job.factors.device
    if tile is None:
        is_packed = any(each.block_values > 1 for each in job.formats)
        family = "one or two tokens" if tokens < _TOKENS_AT_ONCE else "four tokens"
        tile = tiles.tile(family, (tokens, is_packed), device, partial(_few_trials, tokens, is_packed, device))
    target.launch(
        few_tokens_kernel,
        job.programs(tile["ROWS"], tokens),
        *(job.outs, job.xs, job.weights, job.codebooks, job.factors, job.tokens, job.ending, job.choices),
        *job.rows,
        *job.units,
        branch=job.branch,
        FORMATS=tuple(map(_constant, job.formats)),
        TOKENS=tokens,
        **tile,
        num_warps=max(1, tile["LANES"] // 32),  # a thread for a lane, so that it reads an input once for all rows
    )


def multiply_routed(routes: Routes) -> None:
    (choices, rows), device, is_packed = routes.out.shape, routes.out.device, routes.format.block_values > 1
    tile = tiles.tile("one or two tokens", (1, is_packed), device, partial(_few_trials, 1, is_packed, device))
    target.launch(
        routed_kernel,
        choices * ceil_div(rows, tile["ROWS"]),
        *(*routes.tensors, rows, routes.x.shape[1] // UNIT, choices // len(routes.x)),
        FORMAT=_constant(routes.format),
        ROWS=tile["ROWS"],
        LANES=32,  # an expert's rows are short
        num_warps=1,
    )


def multiply_many(x: Tensor, weights: Sequence[Weight], dtype: torch.dtype | None) -> list[Tensor]:
    operand = target.operand_type(dtype, x.device)
    if len(x) <= _MAX_BATCH and x.shape[1] % UNIT == 0 and target.has_tensor_cores(operand, x.device):
        tile = tiles.tile("batch", operand, x.device, partial(_batch_trials, len(x), operand, x.device))
        return [_multiply_batch(x, aligned(weight.detach()), packing, operand, tile) for weight, packing in weights]
    if operand != torch.bfloat16:
        return [ops.linear.reference(x, *weight, operand) for weight in weights]
    rounded = x.bfloat16()  # it has float32's range, so it needs no scaling
    return [_multiply_in_cublas(rounded, weight.detach(), packing) for weight, packing in weights]


def _multiply_in_cublas(x: Tensor, weight: Tensor, packing: str | None) -> Tensor:
    slices = [slice(None)] if weight.dtype == x.dtype else row_tiles(weight, packing)
    dequantize = ops.dequantize.versions[TRITON.name]
    parts = [torch.mm(x, dequantize(weight[rows], packing, x.dtype).t(), out_dtype=torch.float32) for rows in slices]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _multiply_batch(x: Tensor, weight: Tensor, packing: str | None, operand: torch.dtype, tile: Tile) -> Tensor:
    """A matrix with few rows is also split along its width, so that every multiprocessor has work."""
    (tokens, width), rows = x.shape, len(weight)
    strips, steps = ceil_div(rows, tile["ROWS"]), ceil_div(width, UNIT * tile["UNITS"])
    share = max(2, ceil_div(steps, ceil_div(target.multiprocessors(x.device), strips))) * tile["UNITS"]
    parts = x.new_empty(ceil_div(width // UNIT, share), tokens, rows)
    target.launch(
        batch_kernel,
        strips * len(parts),
        *(parts, x, weight, codebook_of(weight, packing), tokens, rows, width // UNIT, share),
        FORMAT=_constant(format_of(weight, packing)),
        OPERAND=target.OPERANDS[operand],
        TOKENS=16 if tokens <= 16 else _MAX_BATCH,
        **tile,
        num_stages=2,
    )
    return parts[0] if len(parts) == 1 else parts.sum(0)


@cache
def _constant(form: Format) -> tuple:
    """Before 3.8, Triton cannot pass a bare string that it took from a tuple."""
    return tuple(map(tl.constexpr, form))


def _trial_weights(is_packed: bool, device: torch.device) -> list[tuple[Tensor, str | None]]:
    rows, width = _TRIAL_SHAPE
    shape, dtype = ((rows, width // 256 * 144), torch.uint8) if is_packed else (_TRIAL_SHAPE, torch.float16)
    copies = ceil_div(_TRIAL_BYTES, rows * shape[1] * dtype.itemsize)
    return [(torch.ones(shape, dtype=dtype, device=device), "Q4_K" if is_packed else None) for _ in range(copies)]


def _few_trials(tokens: int, is_packed: bool, device: torch.device) -> list[Trial]:
    x = torch.ones(tokens, _TRIAL_SHAPE[1], dtype=torch.float32, device=device)
    return [partial(multiply_few, job_for([x], [weight])) for weight in _trial_weights(is_packed, device)]


def _batch_trials(tokens: int, operand: torch.dtype, device: torch.device) -> list[Trial]:
    x = torch.ones(tokens, _TRIAL_SHAPE[1], dtype=torch.float32, device=device)
    return [partial(_multiply_batch, x, *weight, operand) for weight in _trial_weights(True, device)]
