"""A function as a CUDA graph."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from weakref import WeakSet

import torch
from torch import Tensor

from ..torch_internals import clear_cublas_workspaces

_side_streams_lock = threading.RLock()  # or one thread's warm-up could land in another's capture


class Graph:
    """Calls `function` once. `replay` then computes its result again, from the new contents of the same tensors."""

    def __init__(self, function: Callable[[], Tensor], device: torch.device, family: "WeakSet[Graph] | None" = None):
        """family: graphs that never run at the same time, and so share their memory. This one joins them."""
        relative = next(iter(family or ()), None)  # torch's pool lasts only as long as one of its graphs does
        pool = None if relative is None else relative._graph.pool()
        self._graph: torch.cuda.CUDAGraph = torch.cuda.CUDAGraph()
        self._device, self._function, self.replayable = device, function, False
        with _side_streams_lock, torch.cuda.device(device):
            usual, side = torch.cuda.current_stream(), _side_stream(device)
            # Compiling and the kernels' checks cannot happen inside a capture.
            side.wait_stream(usual)
            try:
                with torch.cuda.stream(side):
                    self.result = function()
            finally:
                usual.wait_stream(side)
            self.result.record_stream(usual)
            try:
                with _isolated(), torch.cuda.graph(self._graph, pool, stream=side, capture_error_mode="thread_local"):
                    self._output = function()
                self.replayable = True
                if family is not None:
                    family.add(self)
            except RuntimeError as error:
                reason = str(error).partition("\n")[0]
                warnings.warn(f"a CUDA graph could not be made, so steps are slower: {reason}", RuntimeWarning, 2)
            finally:
                torch.cuda.set_stream(usual)  # a failed capture leaves its own stream current

    def replay(self) -> Tensor:
        """The next replay, of any of its family, overwrites what it returns."""
        if not self.replayable:
            return self._function()
        with torch.cuda.device(self._device):
            self._graph.replay()
        self.result = self._output  # which lets go of the first
        return self.result


@contextmanager
def _isolated() -> Iterator[None]:
    """Keeps older graphs out of a capture. Destroying one would spoil it, or free a cuBLAS workspace that both use."""
    collecting = gc.isenabled()
    gc.disable()
    clear_cublas_workspaces()  # so that the next one comes from the new graph's own memory
    try:
        yield
    finally:
        clear_cublas_workspaces()
        if collecting:
            gc.enable()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
