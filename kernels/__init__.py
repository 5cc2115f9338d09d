"""Tensor functions. `ops` declares each one, and `cpu` and `cuda` register faster versions."""

from . import cuda
from .cpu import native
from .cpu.columns import ColumnCopy as ColumnCopy
from .operation import BACKENDS
from .ops import *  # noqa: F403
from .unpack import row_width as row_width

BACKENDS += [native.Native(), cuda.Triton()]
