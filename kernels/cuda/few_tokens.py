"""Products for one to four tokens, in float32. They take as long as reading the weights does."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..gpu.arguments import Epilogue
from .blocks import first_column, read_unit
from .loads import aligned_start, four, sixteen_bytes, two_halves
from .target import kernel

_SCALED, _GELU, _SILU, _GATED = (tl.constexpr(flag.value) for flag in Epilogue)
# A code that is masked out of its word is already a float: the denormal code * 2^-149, times 256 for each byte below
# it. So a weight costs a mask and a multiply-add, if the inputs make up for that. They may reach 2^43.
_LIFTS, _REST = tl.constexpr((2.0**85, 2.0**77, 2.0**69, 2.0**85)), tl.constexpr(2.0**64)


@triton.jit
def _add_packed(
    sums: tl.tuple, inputs: tl.tuple, start: tensor, row: tensor, first: tensor, units: tensor, codebook: tensor,
    FORMAT: constexpr, ROWS: constexpr, LANES: constexpr,
) -> tl.tuple:  # fmt: skip
    """Each lane adds one unit of every row to sums, which has [ROWS, LANES] for each token."""
    unit = first + tl.arange(0, LANES)
    spans = read_unit(start, row, tl.minimum(first + tl.arange(0, ROWS * LANES) % LANES, units - 1), codebook, FORMAT)
    for span in tl.static_range(2):
        words = [tl.reshape(each, [ROWS, LANES]) for each in spans[span][0]]
        codes = [(each & 0xFF, each & 0xFF00, each & 0xFF0000, each >> 24 & 0xFF) for each in words]
        scale, offset = [tl.reshape(spans[span][i], [ROWS, LANES]) for i in (1, 2)]
        vector, added = first_column(tl.minimum(unit, units - 1), span, FORMAT[0]) // 4, ()
        for token in tl.static_range(len(sums)):
            dot, total = tl.full([ROWS, LANES], 0.0, tl.float32), tl.full([LANES], 0.0, tl.float32)
            for i in tl.static_range(4):
                x = four(inputs[token], vector + i)
                for j in tl.static_range(4):
                    dot += codes[i][j].to(tl.float32, bitcast=True) * (x[j] * _LIFTS[j])[None, :]
                    total += x[j]
            more = sums[token] + dot * _REST * scale - total[None, :] * offset
            added += (tl.where((unit < units)[None, :], more, sums[token]),)
        sums = added
    return sums


@triton.jit
def _add_dense(
    sums: tl.tuple, inputs: tl.tuple, start: tensor, row: tensor, first: tensor, units: tensor,
    FORMAT: constexpr, ROWS: constexpr, LANES: constexpr,
) -> tl.tuple:  # fmt: skip
    """The same amount of work. Here neighbouring lanes take neighbouring vectors, of 8 values each."""
    for turn in tl.static_range(4):
        eight = 4 * first + turn * LANES + tl.arange(0, LANES)
        at = (
            row
            + tl.minimum(4 * first + turn * LANES + tl.arange(0, ROWS * LANES) % LANES, 4 * units - 1) * 8 * FORMAT[2]
        )
        words, values = sixteen_bytes(start, at, True), ()
        if FORMAT[0] == "F32":
            values = [each.to(tl.float32, bitcast=True) for each in words + sixteen_bytes(start, at + 16, True)]
        else:
            for i in tl.static_range(4):
                if FORMAT[0] == "F16":
                    values += two_halves(words[i])
                else:
                    values += ((words[i] << 16).to(tl.float32, bitcast=True),)
                    values += ((words[i] & -65536).to(tl.float32, bitcast=True),)
        vector, added = 2 * tl.minimum(eight, 4 * units - 1), ()
        for token in tl.static_range(len(sums)):
            x, more = four(inputs[token], vector) + four(inputs[token], vector + 1), sums[token]
            for i in tl.static_range(8):
                more += tl.reshape(values[i], [ROWS, LANES]) * x[i][None, :]
            added += (tl.where((eight < 4 * units)[None, :], more, sums[token]),)
        sums = added
    return sums


@triton.jit
def dots_of_rows(
    inputs: tl.tuple, weight: tensor, codebook: tensor, first_row: tensor, row: tensor, units: tensor,
    FORMAT: constexpr, TOKENS: constexpr, ROWS: constexpr, LANES: constexpr,
) -> tensor:  # fmt: skip
    """[TOKENS, ROWS]. `row` [ROWS * LANES] counts from `first_row`."""
    stride = units * 32 // FORMAT[1] * FORMAT[2]
    start, skew = aligned_start(weight, first_row.to(tl.int64) * stride)
    row, sums, first = skew + row * stride, [tl.full([ROWS, LANES], 0.0, tl.float32) for _ in inputs], 0
    while first < units:
        if FORMAT[1] == 1:
            sums = _add_dense(sums, inputs, start, row, first, units, FORMAT, ROWS, LANES)
        else:
            sums = _add_packed(sums, inputs, start, row, first, units, codebook, FORMAT, ROWS, LANES)
        first += LANES
    dots = tl.full([TOKENS, ROWS], 0.0, tl.float32)
    for token in tl.static_range(TOKENS):
        dots = tl.where(tl.arange(0, TOKENS)[:, None] == token, tl.sum(sums[token], 1)[None, :], dots)
    return dots


@triton.jit
def _activated(x: tensor, epilogue: tensor) -> tensor:
    return x / (1 + tl.exp(tl.where(epilogue & _SILU != 0, -x, x * (-1.5957691216057308 - 0.07135481627 * x * x))))


@kernel
def few_tokens_kernel(
    outs: tl.tuple, xs: tl.tuple, weights: tl.tuple, codebooks: tl.tuple, factors: tensor,
    tokens: int, epilogue: int, formats: int,
    rows_0: int, rows_1: int, rows_2: int, rows_3: int, units_0: int, units_1: int, units_2: int, units_3: int,
    FORMATS: constexpr, TOKENS: constexpr, ROWS: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Up to four products, whose sizes are not compiled in. A program takes ROWS rows of one of them.

    `formats` has two bits for each product, which pick one of FORMATS.
    """
    groups = (tokens + TOKENS - 1) // TOKENS  # neighbours, so that they share their weights in the L2 cache
    first_token, first_row = tl.program_id(0) % groups * TOKENS, tl.program_id(0) // groups * ROWS
    out, x, weight, codebook, rows, units = outs[0], xs[0], weights[0], codebooks[0], rows_0, units_0
    for i in tl.static_range(1, 4):
        if first_row >= rows:
            first_row, formats = first_row - (rows + ROWS - 1) // ROWS * ROWS, formats >> 2
            out, x, weight, codebook = outs[i], xs[i], weights[i], codebooks[i]
            rows, units = (rows_0, rows_1, rows_2, rows_3)[i], (units_0, units_1, units_2, units_3)[i]
    row, inputs = tl.minimum(tl.arange(0, ROWS * LANES) // LANES, rows - 1 - first_row), ()
    for i in tl.static_range(TOKENS):
        inputs += (x + tl.minimum(first_token + i, tokens - 1) * units * 32,)
    token, column = first_token + tl.arange(0, TOKENS)[:, None], first_row + tl.arange(0, ROWS)[None, :]
    result = tl.load(factors + token * rows + column, (token < tokens * (epilogue & _SCALED)) & (column < rows), 1.0)
    passes = 1 + (epilogue & _GATED != 0).to(tl.int32)
    if epilogue == _SCALED:  # a sparse gate: a row whose factors are all zero is not read
        is_live = row < 0
        for i in tl.static_range(TOKENS):
            is_live |= tl.load(factors + tl.minimum(first_token + i, tokens - 1) * rows + first_row + row) != 0
        live = tl.max(tl.where(is_live, row, -1))
        row, passes = tl.where(is_live, row, live), (live >= 0).to(tl.int32)
    while passes > 0:
        dots = tl.full([TOKENS, ROWS], 0.0, tl.float32)
        for i in tl.static_range(len(FORMATS)):
            if formats & 3 == i:
                dots = dots_of_rows(inputs, weight, codebook, first_row, row, units, FORMATS[i], TOKENS, ROWS, LANES)
        result *= tl.where(epilogue & (_GELU | _SILU) != 0, _activated(dots, epilogue), dots)
        weight, codebook, formats, epilogue, passes = weights[1], codebooks[1], formats >> 2, epilogue * 0, passes - 1
    tl.store(out + token * rows + column, result, (token < tokens) & (column < rows))
