"""The arithmetic of one row, as expressions that a back end can spell in its own language."""

from collections.abc import Iterable, Mapping
from typing import Any


class Term:
    """One number for the row or, if it `varies`, one for each column. Its arguments are terms or Python's numbers."""

    __slots__ = ("args", "kind", "varies")

    def __init__(self, kind: str, *args: Any) -> None:
        self.kind, self.args = kind, args
        self.varies: bool = kind == "column" or (kind != "sum" and any(getattr(arg, "varies", False) for arg in args))

    def __add__(self, other: "Term | float") -> "Term":
        return Term("+", self, other)

    def __sub__(self, other: "Term | float") -> "Term":
        return Term("-", self, other)

    def __mul__(self, other: "Term | float") -> "Term":
        return Term("*", self, other)

    def __truediv__(self, other: "Term | float") -> "Term":
        return Term("/", self, other)

    def __floordiv__(self, other: int) -> "Term":
        return Term("//", self, other)

    def __mod__(self, other: int) -> "Term":
        return Term("%", self, other)

    def __lt__(self, other: float) -> "Term":
        return Term("<", self, other)

    def at(self, column: "Term") -> "Term":
        """Its value in another column. That is computed again from what is loaded, so threads exchange nothing."""
        moved = {COLUMN: column}
        for term in in_order([self], only_varying=True):
            if term is not COLUMN:
                moved[term] = Term(term.kind, *(moved.get(arg, arg) for arg in term.args))
        return moved[self]


ROW, ROWS, COLUMN = Term("row"), Term("rows"), Term("column")
ARITHMETIC = {sign: f"{{}} {sign} {{}}" for sign in ("+", "-", "*", "/", "%", "<")}  # alike in every language


def where(condition: Term, yes: Term | float, no: Term | float) -> Term:
    return Term("where", condition, yes, no)


def in_order(results: Iterable[Term], only_varying: bool = False) -> list[Term]:
    """All the terms that these need, each after its arguments."""
    found: dict[Term, None] = {}

    def visit(term: Term) -> None:
        for arg in term.args:
            if isinstance(arg, Term) and arg not in found and (arg.varies or not only_varying):
                visit(arg)
        found[term] = None

    for result in results:
        visit(result)
    return list(found)


def spelled(term: Term, names: Mapping[Term, str], spellings: Mapping[str, str], float_suffix: str = "") -> str:
    args = (f"{arg}{float_suffix}" if isinstance(arg, float) else names.get(arg, arg) for arg in term.args)
    return spellings[term.kind].format(*args)
