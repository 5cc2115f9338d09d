"""Each row-wise operation, for one row. Triton's and Metal's kernels are both generated from these.

A formula has its operation's name and arguments, after the row program. It calls `require` for what it cannot handle.
"""

import math
from collections.abc import Callable

import torch

from ... import ops
from ...operation import Operation
from ...samples import DENSE
from .expressions import COLUMN, ROW, Expression, exp, reciprocal, row_sum, sqrt, where
from .row_program import Operand, Result, RowProgram, require, require_no_broadcast

Formula = Callable[..., Result | None]
FORMULAS: dict[Operation, Formula] = {}
ON_STREAMS = (ops.altup_predict, ops.altup_correct, ops.altup_inject)  # their first axis counts streams, not rows

# The largest matrix that a fused kernel multiplies by. Every row reads the whole of it.
_MAX_MATRIX_ROWS = 16
_MAX_MATRIX_VALUES = 1 << 14


def formula(function: Formula) -> None:
    """Registers the function below for the operation of the same name."""
    FORMULAS[getattr(ops, function.__name__)] = function


def _sigmoid(x: Expression) -> Expression:
    return reciprocal(exp(x * -1.0) + 1.0)


def _gelu(x: Expression) -> Expression:
    """The tanh approximation, by way of (1 + tanh(y)) / 2 = sigmoid(2y)."""
    return x * _sigmoid(x * (x * x * 0.044715 + 1.0) * math.sqrt(8 / math.pi))


def _silu(x: Expression) -> Expression:
    return x * _sigmoid(x)


def _soft_cap(x: Expression, limit: float) -> Expression:
    y = x * (1 / limit)
    series = y - y * y * y * (1 / 3)
    closed_form = _sigmoid(y * 2.0) * 2.0 - 1.0  # which loses its digits near zero
    return where(y * y < 1e-3, series, closed_form) * float(limit)


def _sum(terms: list[Expression]) -> Expression:
    return sum(terms[1:], start=terms[0])


def _matching_row(program: RowProgram, x: Operand, other: Operand) -> Expression:
    """The row of `other`, which must have the shape of x."""
    require_no_broadcast(x.shape, other.shape)
    return program.row(other)


@formula
def add(program: RowProgram, x: Operand, other: Operand) -> Expression:
    return program.row(x) + _matching_row(program, x, other)


@formula
def multiply(program: RowProgram, x: Operand, other: Operand | float) -> Expression:
    row = program.row(x)
    if isinstance(other, int | float):
        require(abs(other) < 1e38)  # it is printed as a float32 literal
        return row * float(other)
    if other.shape == (1,):
        return row * program.load(other, 0)
    if len(other.shape) == 1:
        return row * program.shared_row(other)
    return row * _matching_row(program, x, other)


@formula
def rms_norm(program: RowProgram, x: Operand, weight: Operand | None, eps: float) -> Expression:
    row = program.row(x)
    normed = row * reciprocal(sqrt(program.mean(row * row) + float(eps)))
    if weight is None:
        return normed
    require(len(weight.shape) == 1)
    return normed * program.shared_row(weight)


@formula
def match_magnitude(program: RowProgram, x: Operand, target: Operand) -> Expression:
    row = program.row(x)
    target_row = _matching_row(program, x, target)
    mean_square = program.mean(row * row)
    clamped = where(mean_square < 1e-5, 1e-5, mean_square)
    return row * sqrt(program.mean(target_row * target_row) / clamped)


@formula
def gelu(program: RowProgram, x: Operand) -> Expression:
    return _gelu(program.row(x))


@formula
def silu(program: RowProgram, x: Operand) -> Expression:
    return _silu(program.row(x))


@formula
def gated(program: RowProgram, x: Operand, other: Operand, is_silu: bool) -> Expression:
    activation = _silu if is_silu else _gelu
    return activation(program.row(x)) * _matching_row(program, x, other)


@formula
def tanh(program: RowProgram, x: Operand, limit: float) -> Result:
    if program.has_scalars(x):
        return [_soft_cap(scalar, limit) for scalar in program.scalars(x)]
    return _soft_cap(program.row(x), limit)


@formula
def gaussian_top_k(program: RowProgram, x: Operand, quantile: float) -> Expression:
    row = program.row(x)
    centred = row - program.mean(row)
    deviation = sqrt(program.mean(centred * centred))
    excess = centred - deviation * float(quantile)
    return where(excess < 0.0, 0.0, excess)


@formula
def rotate(program: RowProgram, x: Operand, cos: Operand, sin: Operand) -> Expression:
    """A row is one head of one token."""
    half = program.width // 2
    require(len(x.shape) > 2 and program.width % 2 == 0)
    for angles in (cos, sin):
        require_no_broadcast((*x.shape[:-2], half), angles.shape)
    row = program.row(x)
    token = ROW // x.shape[-2]
    angle = token * half + COLUMN % half
    partner = row.at_column((COLUMN + half) % program.width)
    rotated = where(Expression("<", COLUMN, half), partner * -1.0, partner)
    return row * program.load(cos, angle) + rotated * program.load(sin, angle)


@formula
def altup_predict(program: RowProgram, streams: Operand, mixing: Operand) -> list[Expression]:
    count = streams.shape[0]
    require_no_broadcast((*streams.shape[1:-1], count, count), mixing.shape)
    rows = program.streams(streams, count)
    coefficients = program.scalars(mixing)
    predictions = []
    for i in range(count):
        mixed = [rows[j] * coefficients[i * count + j] for j in range(count)]
        predictions.append(_sum([rows[i], *mixed]))
    return predictions


@formula
def altup_correct(
    program: RowProgram, predictions: Operand, computed: Operand, gains: Operand, active: int
) -> list[Expression]:
    count = predictions.shape[0]
    require_no_broadcast(predictions.shape[1:], computed.shape)
    require(gains.shape == (*predictions.shape[1:-1], count))
    rows = program.streams(predictions, count)
    innovation = program.row(computed) - rows[active]
    return [row + innovation * (gain + 1.0) for row, gain in zip(rows, program.scalars(gains), strict=True)]


@formula
def altup_inject(program: RowProgram, streams: Operand, update: Operand) -> list[Expression]:
    require_no_broadcast(streams.shape[1:], update.shape)
    first, *others = program.streams(streams, streams.shape[0])
    return [first, *(row + program.row(update) for row in others)]


@formula
def linear(
    program: RowProgram,
    x: Operand,
    weight: Operand,
    packing: str | None,
    dtype: torch.dtype | None,
    gate: Operand | None,
) -> list[Expression]:
    """Only for a dense matrix as small as that of AltUp's router."""
    require(packing is None and gate is None)
    require(len(weight.shape) == 2 and weight.shape[1] == x.shape[-1])
    rows, width = weight.shape
    require(rows <= _MAX_MATRIX_ROWS and rows * width <= _MAX_MATRIX_VALUES)
    if not program.has_scalars(x):
        return [row_sum(program.row(x) * program.shared_row(weight, i)) for i in range(rows)]
    inputs = program.scalars(x)
    return [_sum([inputs[j] * program.load(weight, i * width + j) for j in range(width)]) for i in range(rows)]


@formula
def store(program: RowProgram, x: Operand, pool: Operand, slots: Operand) -> None:
    """A row is one head of one token."""
    require(len(x.shape) == 3 and pool.shape[1:] == x.shape[1:] and slots.shape == x.shape[:1])
    require(pool.dtype in DENSE)
    heads = x.shape[1]
    row = program.row(x)
    cell = program.load_integer(slots, ROW // heads)
    index = (cell * heads + ROW % heads) * program.width + COLUMN
    program.store(program.pointer(pool), index, row)
