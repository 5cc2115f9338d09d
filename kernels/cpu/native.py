"""The C kernels, as versions of the operations. These wrappers only allocate and flatten."""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..operation import Operation, as_rows
from ..ops.attention import BLOCKS
from ..ops.fused import MAX_LINEARS, Weight
from ..unpack import codebook, row_width
from . import extension
from .buffers import allocate
from .columns import ColumnCopy
from .extension import launch

NAME = "native"
# GGML's type numbers, which csrc/formats.h uses too.
PACKINGS = {
    "Q4_0": 2, "Q4_1": 3, "Q5_0": 6, "Q5_1": 7, "Q8_0": 8, "Q2_K": 10, "Q3_K": 11, "Q4_K": 12, "Q5_K": 13, "Q6_K": 14,
    "IQ2_XXS": 16, "IQ2_XS": 17, "IQ3_XXS": 18, "IQ4_NL": 20, "IQ3_S": 21, "IQ2_S": 22, "IQ4_XS": 23,
}  # fmt: skip
_DENSE = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}
_CELLS = _DENSE | {BLOCKS: PACKINGS["Q8_0"]}
_EXACT, _TO_INT8, _TO_BF16 = range(3)  # what csrc/linear.h may round a product's input to
_NO_WEIGHT: Weight = (torch.empty(0, 0, dtype=torch.uint8, device="cpu"), "Q8_0")
_CPU = torch.device("cpu")


class Native:
    name, packings = NAME, PACKINGS

    def serves(self, device: torch.device) -> bool:
        return device == _CPU and extension.active != extension.REFERENCE

    def run(self, operation: Operation, args: tuple) -> Any:
        return operation.versions[NAME](*args)


def _rounding(dtype: torch.dtype | None) -> int:
    if dtype is None:
        return _TO_INT8
    return _TO_BF16 if dtype == torch.bfloat16 else _EXACT


def _stored(weight: Tensor, packing: str | None) -> tuple[Tensor, int, Tensor]:
    """The bytes, the type number and the codebook of a dense or packed tensor."""
    is_leading_columns = weight.ndim == 2 and weight.stride(1) == 1 and weight.stride(0) > weight.shape[1]
    if not is_leading_columns:  # which the kernels read in place, as a live slice needs
        weight = weight.contiguous()
    if packing is None:
        return weight.detach().view(torch.uint8), _DENSE[weight.dtype], codebook(None)
    return weight, PACKINGS[packing], codebook(packing)


def _as_floats(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.float().contiguous()


def _as_choices(chosen: Tensor) -> Tensor:
    return chosen.int().contiguous().view(-1, chosen.shape[-1])


def _map_rows(kernel: str, x: Tensor, *args: Tensor | float | None) -> Tensor:
    rows = as_rows(x)
    out = allocate(*rows.shape)
    launch(kernel, out, rows, *args)
    return out.view(x.shape)


def _map_streams(kernel: str, streams: Tensor, *args: Tensor | float) -> Tensor:
    flat = streams.float().contiguous().view(len(streams), -1, streams.shape[-1])
    out = allocate(*flat.shape)
    launch(kernel, out, flat, *args)
    return out.view(streams.shape)


@ops.dequantize.register(NAME)
def dequantize(weight: Tensor, packing: str | None, into: torch.dtype | None = None) -> Tensor:
    if weight.dtype == torch.float32:
        return weight.to(into or torch.float32)
    rows = weight.reshape(-1, weight.shape[-1])
    every_row = torch.arange(len(rows), device="cpu").view(weight.shape[:-1])
    return embedding(every_row, rows, packing).to(into or torch.float32)


@ops.embedding.register(NAME)
def embedding(ids: Tensor, weight: Tensor, packing: str | None) -> Tensor:
    out = allocate(ids.numel(), row_width(weight, packing))
    launch("embedding", out, ids.long().contiguous().view(-1), *_stored(weight, packing))
    return out.view(*ids.shape, out.shape[1])


@ops.linear.register(NAME)
def linear(
    x: Tensor, weight: Tensor, packing: str | None, dtype: torch.dtype | None, gate: Tensor | None = None
) -> Tensor:
    rows = as_rows(x)
    out = allocate(len(rows), len(weight))
    gates = None if gate is None else as_rows(gate)
    launch("linear", out, rows, _rounding(dtype), *_stored(weight, packing), gates)
    return out.view(*x.shape[:-1], len(weight))


@ops.bulk_linear.register(NAME)
def bulk_linear(x: Tensor, weight: Tensor, packing: str | None, dtype: torch.dtype | None) -> Tensor:
    if dtype is not None or not extension.active.startswith("avx"):  # elsewhere, int16 is no faster than torch's floats
        return ops.bulk_linear.reference(x, weight, packing, torch.float32)
    rows = as_rows(x)
    out = allocate(len(rows), len(weight))
    launch("bulk_linear", out, rows, *_stored(weight, packing))
    return out.view(*x.shape[:-1], len(weight))


@ops.linear_backward.register(NAME)
def linear_backward(gradient: Tensor, weight: Tensor, packing: str | None, dtype: torch.dtype | None) -> Tensor:
    rows = as_rows(gradient)
    out = allocate(len(rows), row_width(weight, packing))
    launch("linear_backward", out, rows, *_stored(weight, packing))
    return out.view(*gradient.shape[:-1], out.shape[1])


@ops.linears.register(NAME)
def linears(x: Tensor, weights: tuple[Weight, ...], dtype: torch.dtype | None) -> tuple[Tensor, ...]:
    rows = as_rows(x)
    padded = weights + (_NO_WEIGHT,) * (MAX_LINEARS - len(weights))
    sizes = [len(rows) * len(weight) for weight, _ in weights]
    out = allocate(sum(sizes))
    matrices = [part for weight in padded for part in _stored(*weight)]
    launch("linears", out, rows, _rounding(dtype), *matrices)
    return tuple(y.view(*x.shape[:-1], len(weight)) for y, (weight, _) in zip(out.split(sizes), weights, strict=True))


@ops.gated_linear.register(NAME)
def gated_linear(x: Tensor, weights: tuple[Weight, Weight], dtype: torch.dtype | None, is_silu: bool) -> Tensor:
    rows = as_rows(x)
    gate, up = weights
    width = len(up[0])
    out = allocate(len(rows), width)
    gates = allocate(len(rows), width)
    launch("gated_linear", out, gates, rows, _rounding(dtype), *_stored(*gate), *_stored(*up), is_silu)
    return out.view(*x.shape[:-1], width)


@ops.sparse_linear.register(NAME)
def sparse_linear(
    x: Tensor, weight: Tensor, packing: str | None, dtype: torch.dtype | None, copy: ColumnCopy
) -> Tensor:
    if packing is None:
        return linear(x, weight, packing, dtype)
    rows = as_rows(x)
    out = allocate(len(rows), len(weight))
    source, tiles, is_filled = copy.of(weight, packing)
    launch("sparse_linear", out, rows, *_stored(source, packing), tiles, is_filled)
    return out.view(*x.shape[:-1], len(weight))


@ops.routed_linear.register(NAME)
def routed_linear(
    x: Tensor,
    weight: Tensor,
    packing: str | None,
    dtype: torch.dtype | None,
    chosen: Tensor,
    experts: int,
    part: int,
    parts: int,
) -> Tensor:
    picks = _as_choices(chosen)
    out = allocate(*picks.shape, len(weight) // (experts * parts))
    inputs = as_rows(x, *x.shape[-2:])
    launch("routed_linear", out, inputs, _rounding(dtype), *_stored(weight, packing), picks, part, parts)
    return out.view(*chosen.shape, out.shape[2])


@ops.top_k.register(NAME)
def top_k(scores: Tensor, count: int) -> Tensor:
    rows = as_rows(scores)
    out = allocate(len(rows), count).view(torch.int32)
    launch("top_k", out, rows)
    return out.view(*scores.shape[:-1], count)


@ops.chosen_softmax.register(NAME)
def chosen_softmax(scores: Tensor, chosen: Tensor, scales: Tensor | None, among_all: bool) -> Tensor:
    picks = _as_choices(chosen)
    out = allocate(*picks.shape)
    launch("chosen_softmax", out, as_rows(scores), picks, _as_floats(scales), among_all)
    return out.view(chosen.shape)


@ops.weighted_sum.register(NAME)
def weighted_sum(x: Tensor, shares: Tensor) -> Tensor:
    rows = as_rows(x, *x.shape[-2:])
    out = allocate(len(rows), x.shape[-1])
    launch("weighted_sum", out, rows, as_rows(shares))
    return out.view(*x.shape[:-2], x.shape[-1])


@ops.log_sum_exp.register(NAME)
def log_sum_exp(x: Tensor) -> Tensor:
    rows = as_rows(x)
    out = allocate(len(rows))
    launch("log_sum_exp", out, rows)
    return out.view(x.shape[:-1])


@ops.rms_norm.register(NAME)
def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return _map_rows("rms_norm", x, _as_floats(weight), eps)


@ops.rms_norm_then_add.register(NAME)
def rms_norm_then_add(x: Tensor, weight: Tensor | None, eps: float, residual: Tensor) -> Tensor:
    return _map_rows("rms_norm_then_add", x, _as_floats(weight), eps, as_rows(residual))


@ops.add_then_rms_norm.register(NAME)
def add_then_rms_norm(x: Tensor, other: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    rows = as_rows(other)
    normed = allocate(*rows.shape)
    total = _map_rows("add_then_rms_norm", x, rows, _as_floats(weight), eps, normed)
    return total, normed.view(x.shape)


@ops.match_magnitude.register(NAME)
def match_magnitude(x: Tensor, target: Tensor) -> Tensor:
    return _map_rows("match_magnitude", x, as_rows(target))


@ops.gelu.register(NAME)
def gelu(x: Tensor) -> Tensor:
    return _map_rows("gelu", x)


@ops.silu.register(NAME)
def silu(x: Tensor) -> Tensor:
    return _map_rows("silu", x)


@ops.tanh.register(NAME)
def tanh(x: Tensor, limit: float = 1.0) -> Tensor:
    return _map_rows("squash", x, limit)


@ops.gaussian_top_k.register(NAME)
def gaussian_top_k(x: Tensor, quantile: float) -> Tensor:
    return _map_rows("gaussian_top_k", x, quantile)


@ops.add.register(NAME)
def add(x: Tensor, other: Tensor) -> Tensor:
    return _map_rows("add", x, as_rows(other))


@ops.multiply.register(NAME)
def multiply(x: Tensor, other: Tensor | float) -> Tensor:
    if not isinstance(other, Tensor):
        return _map_rows("scale", x, other)
    if other.ndim == 1:
        return _map_rows("multiply_by_one" if len(other) == 1 else "multiply_by_row", x, other.contiguous())
    return _map_rows("multiply", x, as_rows(other))


@ops.rotate.register(NAME)
def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    heads, half = x.shape[-2], cos.shape[-1]
    halves = as_rows(x, heads, 2, half)
    out = allocate(*halves.shape)
    per_token = (*x.shape[:-2], half)
    launch("rotate", out, halves, as_rows(cos.expand(per_token)), as_rows(sin.expand(per_token)))
    return out.view(x.shape)


@ops.altup_predict.register(NAME)
def altup_predict(streams: Tensor, mixing: Tensor) -> Tensor:
    return _map_streams("altup_predict", streams, as_rows(mixing, *mixing.shape[-2:]))


@ops.altup_correct.register(NAME)
def altup_correct(predictions: Tensor, computed: Tensor, gains: Tensor, active: int) -> Tensor:
    return _map_streams("altup_correct", predictions, as_rows(computed), as_rows(gains), active)


@ops.altup_inject.register(NAME)
def altup_inject(streams: Tensor, update: Tensor) -> Tensor:
    return _map_streams("altup_inject", streams, as_rows(update))


@ops.store.register(NAME)
def store(x: Tensor, pool: Tensor, slots: Tensor) -> None:
    launch("store", pool.view(torch.uint8), _CELLS[pool.dtype], as_rows(x, *x.shape[1:]), slots)


@ops.attention.register(NAME)
def attention(q: Tensor, k_pool: Tensor, v_pool: Tensor, slots: Tensor, lo: Tensor, hi: Tensor) -> Tensor:
    if q.shape[-1] % 8 or k_pool.dtype != v_pool.dtype or k_pool.shape[1:] != v_pool.shape[1:]:
        return ops.attention.reference(q, k_pool, v_pool, slots, lo, hi)
    out = allocate(*q.shape)
    pools = k_pool.view(torch.uint8), v_pool.view(torch.uint8), _CELLS[k_pool.dtype]
    launch("attention", out, as_rows(q, *q.shape[1:]), *pools, slots, lo, hi)
    return out


@ops.fit_scales.register(NAME)
def fit_scales(x: Tensor, trials: Tensor, lowest: int, highest: int) -> Tensor:
    out = allocate(len(x), 2)
    launch("fit_scales", out, as_rows(x), as_rows(trials), lowest, highest)
    return out
