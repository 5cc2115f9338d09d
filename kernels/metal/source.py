"""Puts a kernel's source together: from this folder's files and some constants, or from a run."""

from functools import cache
from importlib.resources import files

import torch

from ..runs.run import Run
from ..runs.strand import Strand
from ..runs.terms import ARITHMETIC, COLUMN, ROW, ROWS, Term, in_order, spelled

LANES = 32
TYPES = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "bf16", torch.int32: "int", torch.int64: "long"}
_MAX_WORKERS = 256  # a pipeline that needs many registers may not have more threads in a group
_SPELLINGS = ARITHMETIC | {"//": "{} / {}", "exp": "exp({})", "sqrt": "sqrt({})", "where": "{} ? {} : {}"}
_SPELLINGS |= {"load": "as_float({}[{}])", "index": "long({}[{}])", "store": "put({} + {}, {})"}


@cache
def from_files(*names: str, **constants: object) -> str:
    texts = [(files(__package__) / f"{name}.metal").read_text() for name in ("common", *names)]
    return "\n".join([texts[0], *(f"#define {name} {value}" for name, value in constants.items()), *texts[1:]])


def from_run(run: Run) -> tuple[str, int]:
    """The kernel `run`, in which a threadgroup takes one row of one strand, and the threads of such a group."""
    workers = min(_MAX_WORKERS, -(-max(strand.width for strand in run.strands) // LANES) * LANES)
    types = [f"{'' if i in run.pools else 'const '}{TYPES[x.dtype]}" for i, x in enumerate(run.inputs)]
    lines = ["kernel void run("]
    lines += [f"    device {name}* p{i}," for i, name in enumerate(types + ["float"] * len(run.outputs))]
    lines.append("    constant long* sizes,")
    lines.append("    uint group [[threadgroup_position_in_grid]], uint worker [[thread_index_in_threadgroup]]) {")
    lines += [f"threadgroup float scratch[{_MAX_WORKERS // LANES}];", "long row = group;"]
    for number, strand in enumerate(run.strands):
        lines += [f"if (row < sizes[{number}]) {{", f"long rows = sizes[{number}];", *_statements(strand, workers)]
        lines += ["return;", "}", f"row -= sizes[{number}];"]
    return "\n".join([from_files(), *lines, "}", ""]), workers


def _statements(strand: Strand, workers: int) -> list[str]:
    """Each sum is a loop over the columns, which computes again what it needs of them. So is the storing."""
    terms = in_order(strand.stores)
    names = {term: f"t{number}" for number, term in enumerate(terms)} | {ROW: "row", ROWS: "rows", COLUMN: "column"}

    def statement(term: Term) -> str:
        text = spelled(term, names, _SPELLINGS, float_suffix="f")
        return f"{text};" if term.kind == "store" else f"auto {names[term]} = {text};"

    def loop(results: list[Term], *more: str) -> list[str]:
        body = [statement(term) for term in in_order(results, only_varying=True) if term.args]
        return [f"for (int column = int(worker); column < {strand.width}; column += {workers}) {{", *body, *more, "}"]

    lines = []
    for term in terms:
        if term.kind == "sum":
            name, (summand,) = names[term], term.args
            lines += [f"float {name} = 0.0f;", *loop([summand], f"{name} += {names[summand]};")]
            lines.append(f"{name} = group_sum({name}, scratch, worker, {workers // LANES});")
        elif term.args and not term.varies:
            lines.append(f"if (worker == 0) {statement(term)}" if term.kind == "store" else statement(term))
    return lines + loop([store for store in strand.stores if store.varies])
