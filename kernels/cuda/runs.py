"""Writes the Triton kernel of a run. A program takes one row of one strand, or a piece of a long one."""

import hashlib
import linecache
from collections.abc import Sequence
from functools import cache
from typing import Any

import triton.language as tl
from torch import Tensor

from ..runs.run import Run
from ..runs.strand import Strand
from ..runs.terms import ARITHMETIC, COLUMN, ROW, ROWS, in_order, spelled
from . import target
from .target import ceil_div, power_of_two

_PIECE = 1024  # columns
_SPELLINGS = ARITHMETIC | {
    "//": "{} // {}",
    "exp": "tl.exp({})",
    "sqrt": "tl.sqrt({})",
    "where": "tl.where({}, {}, {})",
}
_SPELLINGS |= {"load": "tl.load({} + {}).to(tl.float32)", "index": "tl.load({} + {}).to(tl.int64)"}
_SPELLINGS |= {"store": "tl.store({} + {}, {})", "sum": "tl.sum({}, 0)"}
_MASKED = {"load": "tl.load({} + {}, inside, 0.0).to(tl.float32)", "store": "tl.store({} + {}, {}, inside)"}
_MASKED |= {"sum": "tl.sum(tl.where(inside, {}, 0.0), 0)"}


def launch_run(run: Run, tensors: Sequence[Tensor]) -> None:
    if "triton" not in run.kernels:
        columns = [_columns(strand) for strand in run.strands]
        programs = sum(each.rows * ceil_div(each.width, n) for each, n in zip(run.strands, columns, strict=True))
        warps = min(16, max(1, max(columns) // 256))
        run.kernels["triton"] = _compiled(run.name, _source(run, columns)), programs, warps
    kernel, programs, warps = run.kernels["triton"]
    target.launch(kernel, programs, *tensors, *(strand.rows for strand in run.strands), num_warps=warps)


def _columns(strand: Strand) -> int:
    is_whole = any(term.kind == "sum" for term in in_order(strand.stores))
    return power_of_two(strand.width if is_whole else min(strand.width, _PIECE))


def _source(run: Run, columns: list[int]) -> str:
    parameters = [f"p{i}" for i in range(len(run.inputs) + len(run.outputs))]
    parameters += [f"rows{i}: int" for i in range(len(run.strands))]
    lines = [f"def {run.name}({', '.join(parameters)}):", "    program = tl.program_id(0)"]
    for number, (strand, count) in enumerate(zip(run.strands, columns, strict=True)):
        programs = f"rows{number} * {ceil_div(strand.width, count)}"
        lines.append(f"    if (program >= 0) & (program < {programs}):")
        lines += [f"        {line}" for line in _statements(strand, count, f"rows{number}")]
        lines.append(f"    program -= {programs}")
    return "\n".join(lines) + "\n"


def _statements(strand: Strand, columns: int, rows: str) -> list[str]:
    pieces, terms = ceil_div(strand.width, columns), in_order(strand.stores)
    # All loads go first, so that the kernel waits for memory once and not after each sum.
    terms = in_order([*(term for term in terms if term.kind == "load"), *terms])
    names = {term: f"t{number}" for number, term in enumerate(terms)} | {ROW: "row", ROWS: "rows", COLUMN: "column"}
    lines = [
        f"row, rows = (program // {pieces}).to(tl.int64), {rows}.to(tl.int64)",
        f"column = program % {pieces} * {columns} + tl.arange(0, {columns})",
        f"inside = column < {strand.width}",
    ]
    for term in terms:
        if term.args:
            is_masked = strand.width % columns and (term.varies or term.kind == "sum")
            text = spelled(term, names, _SPELLINGS | _MASKED if is_masked else _SPELLINGS)
            lines.append(text if term.kind == "store" else f"{names[term]} = {text}")
    return lines


@cache
def _compiled(name: str, source: str) -> Any:
    """Triton reads a function's source with `inspect`, which finds it in the line cache."""
    file = f"<gemma3n run {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope = {"tl": tl, "__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    return target.kernel(scope[name])
