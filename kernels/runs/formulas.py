"""The names for writing a formula that version 0.1 documented. Formulas belong in `jit/rowwise/formulas.py`."""

from ..jit.rowwise.expressions import Expression as Term
from ..jit.rowwise.expressions import where
from ..jit.rowwise.formulas import formula
from ..jit.rowwise.row_program import Operand
from ..jit.rowwise.row_program import RowProgram as Strand

__all__ = ["Operand", "Strand", "Term", "formula", "where"]
