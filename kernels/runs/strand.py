"""How a formula reaches its operands: in registers if the run has made them, and otherwise in memory."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..program import Value
from ..samples import DENSE
from .terms import COLUMN, ROW, ROWS, Term

Operand = Value | Tensor
Result = Term | list[Term]  # a row; or a row of each stream, or a few numbers


class Unfit(Exception):
    """The call cannot be part of this run."""


def require(condition: object) -> None:
    if not condition:
        raise Unfit


@dataclass(eq=False)
class Strand:
    """The calls of a run that work on rows of one shape. A group of threads takes one row through all of them."""

    rows: int
    width: int
    pointer: Callable[[Operand], str]  # names a tensor that the kernel is given
    computed: Container[Value]  # by any strand of the run
    results: dict[Value, Result] = field(default_factory=dict)
    stores: list[Term] = field(default_factory=list)
    _loads: dict[tuple, Term] = field(default_factory=dict)

    def row(self, x: Operand) -> Term:
        """Of x [..., width]."""
        require(x.shape[-1:] == (self.width,))
        return self.streams(x, 1)[0]

    def streams(self, x: Operand, count: int) -> list[Term]:
        """A row of each of x [count, ..., width]."""
        size = self.rows * self.width
        require(x.shape.numel() == count * size)
        if (made := self._made(x)) is None:
            return [self._load(x, (ROWS * i + ROW) * self.width + COLUMN, "row", i) for i in range(count)]
        terms, offset = made
        require(terms[0].varies and offset % size == 0)
        return terms[offset // size :][:count]

    def numbers(self, x: Operand) -> list[Term]:
        """The few values that x [..., n] has for a row."""
        count = x.shape.numel() // self.rows
        if (made := self._made(x)) is None:
            return [self.load(x, ROW * count + i) for i in range(count)]
        require(not made[0][0].varies and count == len(made[0]))
        return made[0]

    def has_numbers(self, x: Operand) -> bool:
        result = self.results.get(x.base) if isinstance(x, Value) else None
        return isinstance(result, list) and not result[0].varies and x.shape[-1:] == (len(result),)

    def shared_row(self, weight: Operand, index: int = 0) -> Term:
        """One that all rows use, of weight [width] or [n, width]."""
        require(weight.shape[-1:] == (self.width,) and self._made(weight) is None)
        return self._load(weight, COLUMN + index * self.width, "shared", index)

    def load(self, x: Operand, index: Term | int, kind: str = "load") -> Term:
        """x.flatten()[index], as float32, or for the kind "index" as int64."""
        require(self._made(x) is None and x.dtype in (DENSE if kind == "load" else (torch.int32, torch.int64)))
        return Term(kind, self.pointer(x), index)

    def mean(self, x: Term) -> Term:
        return Term("sum", x) * (1 / self.width)

    def save(self, pointer: str, result: Result) -> None:
        terms = result if isinstance(result, list) else [result]
        for i, term in enumerate(terms):
            index = (ROWS * i + ROW) * self.width + COLUMN if term.varies else ROW * len(terms) + i
            self.stores.append(Term("store", pointer, index, term))

    def _load(self, x: Operand, index: Term, *key: object) -> Term:
        load = self.load(x, index)
        return self._loads.setdefault((load.args[0], *key), load)  # by pointer, which outlives a call that did not fit

    def _made(self, x: Operand) -> tuple[list[Term], int] | None:
        """The terms of the result that x is a view of, and the offset of x in it."""
        if not isinstance(x, Value) or x.base not in self.computed:
            return None
        if x.base not in self.results or x.offset is None or x.dtype != torch.float32:
            raise Unfit
        result = self.results[x.base]
        return result if isinstance(result, list) else [result], x.offset


def require_alike(shape: Sequence[int], other: Sequence[int]) -> None:
    """That broadcasting `other` to `shape` repeats nothing."""
    require(math.prod(shape) == math.prod(other) and tuple(shape[len(shape) - len(other) :]) == tuple(other))
