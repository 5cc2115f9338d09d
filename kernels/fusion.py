"""The table of fusion rules, under the name that version 0.1 documented. Rules belong in `jit/passes.py`."""

from .jit.passes import RULES as RULES
