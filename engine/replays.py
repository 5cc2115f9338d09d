"""Small steps, repeated from a recording of an earlier one of the same shape: native calls, or a CUDA graph."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..kernels.cpu.buffers import allocate
from ..kernels.cpu.call_list import CallList
from ..kernels.cuda.graph import Graph
from ..kernels.recording import Recording
from ..kernels.staging import Staging, upload
from .step_inputs import StepInputs

Forward = Callable[[StepInputs], Tensor]
_LEAST_SLOTS = 1024


class Replays:
    """On the CPU, where a recording has the step's own number of tokens."""

    max_tokens = 32  # larger steps hide their Python
    _max_recordings = 6

    def __init__(self, forward: Forward, device: torch.device) -> None:
        self._forward, self._device = forward, device
        self._recorded: dict[tuple, tuple[Staging, Recording] | None] = {}  # least recently used first
        self._conditions: tuple = ()

    def run(self, step: StepInputs, conditions: tuple) -> Tensor | None:
        """The logits, or None if the step must run eagerly. Recordings last as long as `conditions` stay the same."""
        if conditions != self._conditions:
            self._recorded, self._conditions = {}, conditions
        tokens, kept = self._sizes(step)
        rooms = [max(_LEAST_SLOTS, 1 << len(pool.slots).bit_length()) for pool in step.plan]
        key = (tokens, kept, *rooms)
        seen = key in self._recorded  # a shape that comes only once is not worth recording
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
        recording = self._record(lambda: self._forward(static))
        self._recorded[key] = staging, recording
        return self._own(recording.result, step)

    def _sizes(self, step: StepInputs) -> tuple[int, int]:
        """How many tokens the recording takes, and for how many it computes logits."""
        return len(step.tokens), len(step.keep)

    def _record(self, function: Callable[[], Tensor]) -> Recording:
        return Recording(function, CallList)

    def _own(self, logits: Tensor, step: StepInputs) -> Tensor:
        """The step's rows, safe from the next replay. Recycled memory saves the page faults of a plain clone."""
        return allocate(*logits.shape).copy_(logits)


class Graphs(Replays):
    """On CUDA, where a few more rows cost little: tokens are padded to a power of two, and all get logits."""

    max_tokens = 64
    _max_recordings = 16

    def _sizes(self, step: StepInputs) -> tuple[int, int]:
        bucket = 1 << (len(step.tokens) - 1).bit_length()
        return bucket, bucket

    def _record(self, function: Callable[[], Tensor]) -> Recording:
        return Recording(function, partial(Graph, device=self._device))

    def _own(self, logits: Tensor, step: StepInputs) -> Tensor:
        if len(step.keep) == len(step.tokens):
            return logits[: len(step.keep)].clone()
        return logits.index_select(0, *upload([step.keep], self._device))
