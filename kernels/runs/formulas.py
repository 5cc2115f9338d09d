"""Each row-wise operation for one row. Triton's and Metal's kernels are both made from these."""

import math
from collections.abc import Callable
from functools import reduce
from operator import add as plus

import torch

from .. import ops
from ..operation import Operation
from ..samples import DENSE
from .strand import Operand, Result, Strand, require, require_alike
from .terms import COLUMN, ROW, Term, where

FORMULAS: dict[Operation, Callable[..., Result | None]] = {}
ON_STREAMS = (ops.altup_predict, ops.altup_correct, ops.altup_inject)  # their first axis does not count rows
_SMALL_MATRIX_ROWS, _SMALL_MATRIX_VALUES = 16, 1 << 14  # every row of a run reads the whole of such a matrix


def formula(function: Callable[..., Result | None]) -> None:
    FORMULAS[getattr(ops, function.__name__)] = function


def _logistic(x: Term) -> Term:
    return Term("/", 1.0, Term("exp", x * -1.0) + 1.0)


def _gelu(x: Term) -> Term:
    return x * _logistic(x * (x * x * 0.044715 + 1.0) * math.sqrt(8 / math.pi))


def _beside(strand: Strand, x: Operand, other: Operand) -> Term:
    require_alike(x.shape, other.shape)
    return strand.row(other)


@formula
def add(strand: Strand, x: Operand, other: Operand) -> Term:
    return strand.row(x) + _beside(strand, x, other)


@formula
def multiply(strand: Strand, x: Operand, other: Operand | float) -> Term:
    if isinstance(other, int | float):
        require(abs(other) < 1e38)
        return strand.row(x) * float(other)
    if other.shape == (1,):
        return strand.row(x) * strand.load(other, 0)
    return strand.row(x) * (strand.shared_row(other) if len(other.shape) == 1 else _beside(strand, x, other))


@formula
def rms_norm(strand: Strand, x: Operand, weight: Operand | None, eps: float) -> Term:
    row = strand.row(x)
    normed = row * Term("/", 1.0, Term("sqrt", strand.mean(row * row) + float(eps)))
    require(weight is None or len(weight.shape) == 1)
    return normed if weight is None else normed * strand.shared_row(weight)


@formula
def match_magnitude(strand: Strand, x: Operand, target: Operand) -> Term:
    row, wanted = strand.row(x), _beside(strand, x, target)
    present = strand.mean(row * row)
    return row * Term("sqrt", strand.mean(wanted * wanted) / where(present < 1e-5, 1e-5, present))


@formula
def gelu(strand: Strand, x: Operand) -> Term:
    return _gelu(strand.row(x))


@formula
def silu(strand: Strand, x: Operand) -> Term:
    return strand.row(x) * _logistic(strand.row(x))


@formula
def gated(strand: Strand, x: Operand, other: Operand, is_silu: bool) -> Term:
    row = strand.row(x)
    return (row * _logistic(row) if is_silu else _gelu(row)) * _beside(strand, x, other)


@formula
def tanh(strand: Strand, x: Operand, limit: float) -> Result:
    def squashed(value: Term) -> Term:
        y = value * (1 / limit)
        # Near zero, the second form would lose its digits.
        return where(y * y < 1e-3, y - y * y * y * (1 / 3), _logistic(y * 2.0) * 2.0 - 1.0) * float(limit)

    return [squashed(each) for each in strand.numbers(x)] if strand.has_numbers(x) else squashed(strand.row(x))


@formula
def gaussian_top_k(strand: Strand, x: Operand, quantile: float) -> Term:
    centred = strand.row(x) - strand.mean(strand.row(x))
    excess = centred - Term("sqrt", strand.mean(centred * centred)) * float(quantile)
    return where(excess < 0.0, 0.0, excess)


@formula
def rotate(strand: Strand, x: Operand, cos: Operand, sin: Operand) -> Term:
    half = strand.width // 2
    require(len(x.shape) > 2 and 2 * half == strand.width)
    for angles in (cos, sin):
        require_alike((*x.shape[:-2], half), angles.shape)
    row, angle = strand.row(x), ROW // x.shape[-2] * half + COLUMN % half
    partner = row.at((COLUMN + half) % strand.width)
    return row * strand.load(cos, angle) + where(Term("<", COLUMN, half), partner * -1.0, partner) * strand.load(
        sin, angle
    )


@formula
def altup_predict(strand: Strand, streams: Operand, mixing: Operand) -> list[Term]:
    count = streams.shape[0]
    require_alike((*streams.shape[1:-1], count, count), mixing.shape)
    rows, shares = strand.streams(streams, count), strand.numbers(mixing)
    return [reduce(plus, (rows[j] * shares[i * count + j] for j in range(count)), rows[i]) for i in range(count)]


@formula
def altup_correct(strand: Strand, predictions: Operand, computed: Operand, gains: Operand, active: int) -> list[Term]:
    count = predictions.shape[0]
    require_alike(predictions.shape[1:], computed.shape)
    require(gains.shape == (*predictions.shape[1:-1], count))
    rows = strand.streams(predictions, count)
    innovation = strand.row(computed) - rows[active]
    return [row + innovation * (gain + 1.0) for row, gain in zip(rows, strand.numbers(gains), strict=True)]


@formula
def altup_inject(strand: Strand, streams: Operand, update: Operand) -> list[Term]:
    require_alike(streams.shape[1:], update.shape)
    first, *others = strand.streams(streams, streams.shape[0])
    return [first, *(row + strand.row(update) for row in others)]


@formula
def linear(
    strand: Strand, x: Operand, weight: Operand, packing: str | None, dtype: torch.dtype | None, gate: Operand | None
) -> list[Term]:
    """Only for a matrix as small as a router's."""
    require(packing is None and gate is None and len(weight.shape) == 2 and weight.shape[1] == x.shape[-1])
    rows, width = weight.shape
    require(rows <= _SMALL_MATRIX_ROWS and rows * width <= _SMALL_MATRIX_VALUES)
    if not strand.has_numbers(x):
        return [Term("sum", strand.row(x) * strand.shared_row(weight, i)) for i in range(rows)]
    given = strand.numbers(x)
    return [reduce(plus, (given[j] * strand.load(weight, i * width + j) for j in range(width))) for i in range(rows)]


@formula
def store(strand: Strand, x: Operand, pool: Operand, slots: Operand) -> None:
    require(len(x.shape) == 3 and pool.shape[1:] == x.shape[1:] and slots.shape == x.shape[:1] and pool.dtype in DENSE)
    heads, row = x.shape[1], strand.row(x)
    cell = strand.load(slots, ROW // heads, "index")
    strand.stores.append(Term("store", strand.pointer(pool), (cell * heads + ROW % heads) * strand.width + COLUMN, row))
