"""Returning the memory that gradient checkpointing frees to the system, with glibc's `malloc_trim`."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from .backbone import Backbone

_WORTH_TRIMMING = 1 << 17  # the fewest values in one hidden state
_TRIMMED_AT_ONCE = 1 << 21  # values in the hidden states of all the layers between two trims


@contextmanager
def trimming_heap(model: Backbone, tokens: int) -> Iterator[None]:
    """Hands free pages back to the system before some layers run, or run again for the backward pass.

    Autograd's small nodes stay between a layer's freed activations, and glibc then does not reuse those holes for
    aligned blocks of the same size. Without this, each layer of E2B keeps about 130 MB of them for 256 tokens.
    Pages that were handed back cost a fault each, so it waits until a few layers' worth have gathered.
    """
    hidden_values = tokens * model.config.hidden_size
    with ExitStack() as hooks:
        if _malloc_trim() and model.device.type == "cpu" and hidden_values >= _WORTH_TRIMMING:
            stride = max(1, _TRIMMED_AT_ONCE // hidden_values)
            for layer in model.layers[::stride]:
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_: trim_heap()))
        yield


def trim_heap() -> None:
    trim = _malloc_trim()
    if trim:
        trim(ctypes.c_size_t(0))


@cache
def _malloc_trim() -> Callable[[ctypes.c_size_t], None] | None:
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    if trim:
        trim.restype = None
    return trim
