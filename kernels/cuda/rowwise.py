"""Norms, RoPE, AltUp and the sparse gate. Each is one kernel in place of five or more of torch's, in float32."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .. import ops
from . import NAME, target
from .target import ceil_div, power_of_two

_LEAST_TILE = 1024  # values; narrow rows share a program
_any_row_count = triton.jit(do_not_specialize=["rows"])


@triton.jit
def _tile(rows: int, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr) -> tuple:
    """This program's rows [ROWS, 1] and columns [1, COLUMNS], their offsets, and which of those exist."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    return row, column, row * WIDTH + column, (row < rows) & (column < WIDTH)


@triton.jit
def _mean(x: tensor, WIDTH: constexpr) -> tensor:
    return tl.sum(x, 1, keep_dims=True) / WIDTH


@_any_row_count
def rms_norm_kernel(
    out: tensor, x: tensor, weight: tensor, eps: float, rows: int, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr
) -> None:
    _, column, at, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    values = tl.load(x + at, inside, 0.0)
    values *= tl.rsqrt(_mean(values * values, WIDTH) + eps)
    if weight is not None:
        values *= tl.load(weight + column, column < WIDTH, 0.0)
    tl.store(out + at, values, inside)


@_any_row_count
def match_magnitude_kernel(
    out: tensor, x: tensor, other: tensor, rows: int, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr
) -> None:
    _, _, at, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    values, wanted = tl.load(x + at, inside, 0.0), tl.load(other + at, inside, 0.0)
    present = tl.maximum(_mean(values * values, WIDTH), 1e-5, propagate_nan=tl.PropagateNan.ALL)
    tl.store(out + at, values * tl.sqrt(_mean(wanted * wanted, WIDTH) / present), inside)


@_any_row_count
def gaussian_top_k_kernel(
    out: tensor, x: tensor, quantile: float, rows: int, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr
) -> None:
    _, _, at, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    values = tl.load(x + at, inside, 0.0)
    centred = tl.where(inside, values - _mean(values, WIDTH), 0.0)
    excess = centred - tl.sqrt(_mean(centred * centred, WIDTH)) * quantile
    tl.store(out + at, tl.where(excess < 0, 0.0, excess), inside)


@_any_row_count
def rotate_kernel(
    out: tensor, x: tensor, cos: tensor, sin: tensor, HEADS: constexpr,
    rows: int, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    row, column, at, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    half: constexpr = WIDTH // 2
    angle = row // HEADS * half + column % half
    partner = tl.load(x + at + tl.where(column < half, half, -half), inside, 0.0)
    turned = tl.where(column < half, -partner, partner) * tl.load(sin + angle, inside, 0.0)
    tl.store(out + at, tl.load(x + at, inside, 0.0) * tl.load(cos + angle, inside, 0.0) + turned, inside)


@_any_row_count
def altup_predict_kernel(
    out: tensor, x: tensor, mixing: tensor, STREAMS: constexpr,
    rows: int, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    row, column, at, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    tokens = rows // STREAMS
    stream, token = row // tokens, row % tokens
    total = tl.load(x + at, inside, 0.0)
    for other in tl.static_range(STREAMS):
        share = tl.load(mixing + (token * STREAMS + stream) * STREAMS + other, row < rows, 0.0)
        total += share * tl.load(x + (other * tokens + token) * WIDTH + column, inside, 0.0)
    tl.store(out + at, total, inside)


@_any_row_count
def altup_correct_kernel(
    out: tensor, x: tensor, computed: tensor, gains: tensor, ACTIVE: constexpr, STREAMS: constexpr,
    rows: int, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    row, column, at, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    tokens = rows // STREAMS
    stream, token = row // tokens, row % tokens
    predicted = tl.load(x + (ACTIVE * tokens + token) * WIDTH + column, inside, 0.0)
    innovation = tl.load(computed + token * WIDTH + column, inside, 0.0) - predicted
    gain = 1 + tl.load(gains + token * STREAMS + stream, row < rows, 0.0)
    tl.store(out + at, tl.load(x + at, inside, 0.0) + gain * innovation, inside)


@_any_row_count
def altup_inject_kernel(
    out: tensor, x: tensor, update: tensor, STREAMS: constexpr,
    rows: int, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    row, column, at, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    tokens = rows // STREAMS
    added = tl.load(update + row % tokens * WIDTH + column, inside & (row >= tokens), 0.0)
    tl.store(out + at, tl.load(x + at, inside, 0.0) + added, inside)


def _map_rows(kernel: Any, x: Tensor, *args: Tensor | float | None) -> Tensor:
    x = x.float().contiguous()
    out, width = x.new_empty(x.shape), x.shape[-1]
    rows, columns = x.numel() // width, power_of_two(width)
    tile_rows = max(1, _LEAST_TILE // columns)
    warps = min(16, max(4, columns // 512))
    target.launch(kernel, ceil_div(rows, tile_rows), out, x, *args, rows, width, tile_rows, columns, num_warps=warps)
    return out


def _sized(x: Tensor, *shape: int) -> Tensor:
    """Contiguous float32 of this shape. It raises where a kernel would read out of bounds."""
    return (x if x.shape == shape else x.expand(shape)).float().contiguous()


@ops.rms_norm.register(NAME)
def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return _map_rows(rms_norm_kernel, x, None if weight is None else _sized(weight, x.shape[-1]), float(eps))


@ops.match_magnitude.register(NAME)
def match_magnitude(x: Tensor, target: Tensor) -> Tensor:
    return _map_rows(match_magnitude_kernel, x, _sized(target, *x.shape))


@ops.gaussian_top_k.register(NAME)
def gaussian_top_k(x: Tensor, quantile: float) -> Tensor:
    return _map_rows(gaussian_top_k_kernel, x, float(quantile))


@ops.rotate.register(NAME)
def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    *tokens, heads, dim = x.shape
    return _map_rows(rotate_kernel, x, _sized(cos, *tokens, dim // 2), _sized(sin, *tokens, dim // 2), heads)


@ops.altup_predict.register(NAME)
def altup_predict(streams: Tensor, mixing: Tensor) -> Tensor:
    count, *tokens, _ = streams.shape
    return _map_rows(altup_predict_kernel, streams, _sized(mixing, *tokens, count, count), count)


@ops.altup_correct.register(NAME)
def altup_correct(predictions: Tensor, computed: Tensor, gains: Tensor, active: int) -> Tensor:
    count, *tokens, width = predictions.shape
    computed, gains = _sized(computed, *tokens, width), _sized(gains, *tokens, count)
    return _map_rows(altup_correct_kernel, predictions, computed, gains, range(count)[active], count)


@ops.altup_inject.register(NAME)
def altup_inject(streams: Tensor, update: Tensor) -> Tensor:
    return _map_rows(altup_inject_kernel, streams, _sized(update, *streams.shape[1:]), len(streams))
