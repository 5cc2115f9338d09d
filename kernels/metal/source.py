"""Puts a Metal kernel's source together: from this folder's files and some macros, or from a fused row-wise kernel."""

from functools import cache
from importlib.resources import files

import torch

from ..arithmetic import round_up
from ..jit.rowwise.expressions import COMMON_TEMPLATES, Expression, render, topological_order, variable_names
from ..jit.rowwise.fused_kernel import FusedKernel
from ..jit.rowwise.row_program import RowProgram

LANES = 32  # the threads of a SIMD group
TYPES = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "bf16", torch.int32: "int", torch.int64: "long"}
_MAX_GROUP_SIZE = 256  # a pipeline that needs many registers may not have more threads in a threadgroup
_TEMPLATES = COMMON_TEMPLATES | {
    "//": "{} / {}",
    "exp": "exp({})",
    "sqrt": "sqrt({})",
    "where": "{} ? {} : {}",
    "load": "as_float({}[{}])",
    "index": "long({}[{}])",
    "store": "put({} + {}, {})",
}


@cache
def from_files(*names: str, **macros: object) -> str:
    """common.metal, the definitions of the macros, and then the named files."""
    definitions = [f"#define {name} {value}" for name, value in macros.items()]
    return "\n".join([_read("common"), *definitions, *map(_read, names)])


def _read(name: str) -> str:
    return (files(__package__) / f"{name}.metal").read_text()


def from_fused_kernel(kernel: FusedKernel) -> tuple[str, int]:
    """The source of a kernel called `fused`, and the threads in each of its threadgroups.

    A threadgroup takes one row. The grid has the rows of the first row program, then those of the second, and so on.
    """
    widest = max(program.width for program in kernel.programs)
    group_size = min(_MAX_GROUP_SIZE, round_up(widest, LANES))
    lines = [from_files(), "kernel void fused("]
    lines += [f"    device {pointee}* p{position}," for position, pointee in enumerate(_pointee_types(kernel))]
    lines += [
        "    constant long* sizes,",
        "    uint group [[threadgroup_position_in_grid]], uint worker [[thread_index_in_threadgroup]]) {",
        f"threadgroup float scratch[{_MAX_GROUP_SIZE // LANES}];",
        "long row = group;",
    ]
    for number, program in enumerate(kernel.programs):
        lines += [
            f"if (row < sizes[{number}]) {{",
            f"long rows = sizes[{number}];",
            *_statements(program, group_size),
            "return;",
            "}",
            f"row -= sizes[{number}];",
        ]
    lines.append("}\n")
    return "\n".join(lines), group_size


def _pointee_types(kernel: FusedKernel) -> list[str]:
    types = []
    for position, operand in enumerate(kernel.inputs):
        qualifier = "" if position in kernel.written_inputs else "const "
        types.append(qualifier + TYPES[operand.dtype])
    return types + ["float"] * len(kernel.outputs)


def _statements(program: RowProgram, group_size: int) -> list[str]:
    """Each sum is a loop over the columns, and so are the final stores. Every loop computes anew what it needs."""
    expressions = topological_order(program.stores)
    names = variable_names(expressions)

    def statement(expression: Expression) -> str:
        text = render(expression, names, _TEMPLATES, float_suffix="f")
        return f"{text};" if expression.kind == "store" else f"auto {names[expression]} = {text};"

    def column_loop(results: list[Expression], *last_lines: str) -> list[str]:
        head = f"for (int column = int(worker); column < {program.width}; column += {group_size}) {{"
        body = [statement(each) for each in topological_order(results, only_per_column=True) if each.args]
        return [head, *body, *last_lines, "}"]

    lines = []
    for expression in expressions:
        if expression.is_per_column or not expression.args:  # it belongs in a loop, or is `row` or `rows`
            continue
        if expression.kind == "sum":
            total = names[expression]
            (summand,) = expression.args
            assert isinstance(summand, Expression)
            lines.append(f"float {total} = 0.0f;")
            lines += column_loop([summand], f"{total} += {names[summand]};")
            lines.append(f"{total} = group_sum({total}, scratch, worker, {group_size // LANES});")
        elif expression.kind == "store":
            lines.append(f"if (worker == 0) {statement(expression)}")
        else:
            lines.append(statement(expression))
    return lines + column_loop([store for store in program.stores if store.is_per_column])
