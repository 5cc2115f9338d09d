"""The arithmetic of one row, as expressions that a back end can print in its own language."""

from collections.abc import Iterable, Mapping


class Expression:
    """One number for the whole row or, if `is_per_column`, one for each column.

    kind: an operator such as "+", or "exp", "sqrt", "where", "sum" (over the columns), "load", "index" or "store".
    args: expressions, numbers, and the names of the kernel's pointers.
    """

    __slots__ = ("args", "is_per_column", "kind")

    def __init__(self, kind: str, *args: "Expression | float | str") -> None:
        self.kind = kind
        self.args = args
        has_columns = any(isinstance(arg, Expression) and arg.is_per_column for arg in args)
        self.is_per_column: bool = kind == "column" or (has_columns and kind != "sum")

    def __add__(self, other: "Expression | float") -> "Expression":
        return Expression("+", self, other)

    def __sub__(self, other: "Expression | float") -> "Expression":
        return Expression("-", self, other)

    def __mul__(self, other: "Expression | float") -> "Expression":
        return Expression("*", self, other)

    def __truediv__(self, other: "Expression | float") -> "Expression":
        return Expression("/", self, other)

    def __floordiv__(self, other: int) -> "Expression":
        return Expression("//", self, other)

    def __mod__(self, other: int) -> "Expression":
        return Expression("%", self, other)

    def __lt__(self, other: float) -> "Expression":
        return Expression("<", self, other)

    def at_column(self, column: "Expression") -> "Expression":
        """Its value in another column. That is computed again from the loads, so that threads exchange nothing."""
        moved = {COLUMN: column}
        for each in topological_order([self], only_per_column=True):
            if each is not COLUMN:
                args = (moved.get(arg, arg) if isinstance(arg, Expression) else arg for arg in each.args)
                moved[each] = Expression(each.kind, *args)
        return moved[self]


ROW = Expression("row")  # the index of this row
ROWS = Expression("rows")  # how many rows there are
COLUMN = Expression("column")

# How to print the kinds that are alike in every language. A back end adds its templates for the others.
COMMON_TEMPLATES = {"+": "{} + {}", "-": "{} - {}", "*": "{} * {}", "/": "{} / {}", "%": "{} % {}", "<": "{} < {}"}


def where(condition: Expression, if_true: Expression | float, if_false: Expression | float) -> Expression:
    return Expression("where", condition, if_true, if_false)


def sqrt(x: Expression) -> Expression:
    return Expression("sqrt", x)


def exp(x: Expression) -> Expression:
    return Expression("exp", x)


def reciprocal(x: Expression) -> Expression:
    return Expression("/", 1.0, x)


def row_sum(x: Expression) -> Expression:
    return Expression("sum", x)


def topological_order(results: Iterable[Expression], only_per_column: bool = False) -> list[Expression]:
    """The results and all that they are computed from, each after its arguments."""
    ordered: dict[Expression, None] = {}

    def visit(expression: Expression) -> None:
        for arg in expression.args:
            if isinstance(arg, Expression) and arg not in ordered and (arg.is_per_column or not only_per_column):
                visit(arg)
        ordered[expression] = None

    for result in results:
        visit(result)
    return list(ordered)


def variable_names(expressions: Iterable[Expression]) -> dict[Expression, str]:
    """A variable for each. The kernel itself must define `row`, `rows` and `column`."""
    names = {expression: f"t{number}" for number, expression in enumerate(expressions)}
    return names | {ROW: "row", ROWS: "rows", COLUMN: "column"}


def render(
    expression: Expression, names: Mapping[Expression, str], templates: Mapping[str, str], float_suffix: str = ""
) -> str:
    """The source text of one expression, whose arguments are already in the variables `names`."""
    args = []
    for arg in expression.args:
        if isinstance(arg, Expression):
            args.append(names[arg])
        elif isinstance(arg, float):
            args.append(f"{arg}{float_suffix}")
        else:
            args.append(str(arg))
    return templates[expression.kind].format(*args)
