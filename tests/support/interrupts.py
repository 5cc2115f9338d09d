"""Ctrl-C at any line of the cache."""

import sys
from contextlib import contextmanager
from pathlib import Path

from gemma3n.cache import pool

CACHE_SOURCE = str(Path(pool.__file__).parent)


@contextmanager
def interrupted_at(line):
    """Raises KeyboardInterrupt before the given line, counted over all that the cache executes."""
    left = [line]

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(CACHE_SOURCE):
            return None
        left[0] -= event == "line"
        if left[0] < 0:
            raise KeyboardInterrupt  # which also ends the tracing
        return trace

    previous = sys.gettrace()
    sys.settrace(previous if line is None else trace)
    try:
        yield
    finally:
        sys.settrace(previous)
