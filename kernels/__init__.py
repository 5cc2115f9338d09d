"""Tensor functions. `ops` declares each one, and `cpu`, `cuda` and `metal` register faster versions.

`jit` compiles a whole step of them.
"""

from .cpu import native
from .cpu.columns import ColumnCopy as ColumnCopy
from .cuda import TRITON
from .metal import METAL
from .operation import BACKENDS
from .ops import *  # noqa: F403
from .unpack import row_width as row_width

BACKENDS += [native.Native(), TRITON, METAL]
