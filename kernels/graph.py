"""A CUDA graph, with the interface of the CPU's `Recording`."""

import gc
import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor


class Graph:
    """Calls `function` once. `replay` then computes its result again, from the new contents of the same tensors."""

    def __init__(self, function: Callable[[], Tensor], device: torch.device) -> None:
        self._device, self._graph, self.replayable = device, torch.cuda.CUDAGraph(), False
        with torch.cuda.device(device):
            usual, side = torch.cuda.current_stream(), _side_stream(device)
            # Compiling, the kernels' checks and cuBLAS's set-up for this stream cannot happen inside a capture.
            side.wait_stream(usual)
            try:
                with torch.cuda.stream(side):
                    self.result = function()
            finally:
                usual.wait_stream(side)
            self.result.record_stream(usual)
            collecting = gc.isenabled()
            gc.disable()  # destroying an older graph would spoil the capture
            try:
                with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
                    self._output = function()
                self.replayable = True
            except RuntimeError as error:
                reason = str(error).partition("\n")[0]
                warnings.warn(f"a CUDA graph could not be made, so steps are slower: {reason}", RuntimeWarning, 2)
            finally:
                torch.cuda.set_stream(usual)  # a failed capture leaves its own stream current
                if collecting:
                    gc.enable()

    def replay(self) -> Tensor:
        """The next replay overwrites what it returns."""
        with torch.cuda.device(self._device):
            self._graph.replay()
        return self._output


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
