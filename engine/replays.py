"""Steps that are repeated from a fused recording: as native calls, as a CUDA graph, or from a short list."""

import math
from collections.abc import Callable
from functools import partial
from itertools import count
from weakref import WeakSet

import torch
from torch import Tensor

from ..kernels.call_list import CallList
from ..kernels.cpu.buffers import allocate
from ..kernels.cuda.graph import Graph
from ..kernels.devices import has_gpu_kernels
from ..kernels.metal import FEW_TOKENS, METAL, Launches
from ..kernels.recording import Recording
from ..kernels.staging import Staging, upload
from .step_inputs import StepInputs

Forward = Callable[[StepInputs], Tensor]
_FEW_ROWS = 64  # of logits; a graph keeps its own, at a megabyte each
_PREFILL_TILE = 128


class Replays:
    """On the CPU, where a recording has the step's own number of tokens."""

    max_tokens: float = 32  # larger steps hide their Python
    _max_recordings = 6
    _records_at_once = False  # a shape that comes only once is not worth recording

    def __init__(self, forward: Forward, device: torch.device) -> None:
        self._forward, self._device = forward, device
        self._recorded: dict[tuple, tuple[Staging, Recording] | None] = {}  # least recently used first
        self._conditions: tuple = ()

    def run(self, step: StepInputs, conditions: tuple) -> Tensor | None:
        """The logits, or None if the step must run eagerly. Recordings last as long as `conditions` stay the same."""
        if conditions != self._conditions:
            self._recorded, self._conditions = {}, conditions
        tokens, kept = self._sizes(step)
        rooms = [self._room(len(pool.slots)) for pool in step.plan]
        key = (tokens, kept, *rooms)
        seen = self._records_at_once or key in self._recorded
        recorded = self._recorded[key] = self._recorded.pop(key, None)
        if len(self._recorded) > self._max_recordings:
            del self._recorded[next(iter(self._recorded))]
        if not seen or (recorded and not recorded[1].replayable):
            return None
        # Padding repeats the last token, which writes the same cell again, and the last slot, which no query reaches.
        if recorded:
            recorded[0].fill(step.tensors())
            return self._own(recorded[1].replay(), step)
        plan = [length for room in rooms for length in (tokens, room, tokens, tokens, kept, kept)]
        lengths = [tokens, tokens, kept, *plan, tokens]
        staging = Staging(step.tensors(), lengths[: len(step.tensors())], self._device)
        staging.fill(step.tensors())
        static = step.holding(staging.tensors)
        recording = self._record(lambda: self._forward(static), static)
        self._recorded[key] = staging, recording
        if recording.result is None:
            return self._own(recording.replay(), step) if recording.replayable else None
        return self._own(recording.result, step)

    def _sizes(self, step: StepInputs) -> tuple[int, int]:
        """How many tokens the recording takes, and for how many it computes logits."""
        return len(step.tokens), len(step.keep)

    def _room(self, slots: int) -> int:
        return max(1024, 1 << slots.bit_length())

    def _record(self, function: Callable[[], Tensor], step: StepInputs) -> Recording:
        return Recording(function, CallList)

    def _own(self, logits: Tensor, step: StepInputs) -> Tensor:
        """The step's rows, safe from the next replay. Recycled memory saves the page faults of a plain clone."""
        return allocate(*logits.shape).copy_(logits)


class EncoderReplays(Replays):
    _max_recordings = 64  # they hold no logits, and a query may have any length


class GpuReplays(Replays):
    """On a GPU, where a launch costs more than a few rows do: every step is fused, and padded to one of few sizes."""

    _max_recordings = 32
    _records_at_once = True  # or the unfused kernels would have to be compiled too

    def __init__(self, forward: Forward, device: torch.device) -> None:
        super().__init__(forward, device)
        self._is_metal, self._has_kernels = METAL.serves(device), has_gpu_kernels(device)
        self._small_graphs, self._large_graphs, self._largest = WeakSet[Graph](), WeakSet[Graph](), 0
        self.max_tokens = math.inf if self._has_kernels else _FEW_ROWS

    def _sizes(self, step: StepInputs) -> tuple[int, int]:
        tokens = _bucket(len(step.tokens))
        return tokens, tokens if tokens <= _FEW_ROWS and not self._is_metal else _bucket(len(step.keep))

    def _room(self, slots: int) -> int:
        if not self._has_kernels:  # the reference reads the padding too
            return super()._room(slots)
        return next(room for room in (4096 * 8**step for step in count()) if room > slots)

    def _record(self, function: Callable[[], Tensor], step: StepInputs) -> Recording:
        tokens = len(step.tokens)
        if self._device.type == "cuda" and len(step.keep) <= _FEW_ROWS:
            return Recording(function, partial(Graph, device=self._device, family=self._family(tokens)), step.tensors())
        return Recording(function, Launches if self._is_metal and tokens <= FEW_TOKENS else None, step.tensors())

    def _family(self, tokens: int) -> WeakSet[Graph]:
        """Smaller graphs fit into a larger one's memory, but not the reverse. So the largest prefill starts afresh."""
        if tokens <= _FEW_ROWS:
            return self._small_graphs
        if tokens > self._largest or not self._large_graphs:
            self._recorded = {key: each for key, each in self._recorded.items() if key[0] <= _FEW_ROWS}
            self._largest, self._large_graphs = tokens, WeakSet()
        return self._large_graphs

    def _own(self, logits: Tensor, step: StepInputs) -> Tensor:
        if len(logits) == _bucket(len(step.tokens)) and len(step.keep) < len(step.tokens):  # every token got logits
            return logits.index_select(0, *upload([step.keep], self._device))
        own = logits[: len(step.keep)]
        return own.clone() if len(logits) <= _FEW_ROWS else own


def _bucket(tokens: int) -> int:
    if tokens > _PREFILL_TILE:
        return -(-tokens // _PREFILL_TILE) * _PREFILL_TILE
    return tokens and 1 << (tokens - 1).bit_length()
