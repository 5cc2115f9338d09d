"""The cache of compiled steps: a recording for each shape of step, with the tensors that it reads its inputs from."""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from ..staging import Staging
from .lowering import Lowering, StepShape
from .recording import Recording


class Step(Protocol):
    """The inputs of one step of a model, on the host.

    It must give the same outputs when its tensors are padded by repeating their last rows.
    """

    @property
    def shape(self) -> StepShape: ...

    @property
    def keep(self) -> Tensor:
        """[outputs]: the indices of the tokens that need logits."""

    def tensors(self) -> list[Tensor]: ...

    def lengths(self, shape: StepShape) -> list[int]:
        """How many rows each of `tensors()` has in a step of that shape."""

    def holding(self, tensors: Iterable[Tensor]) -> Self:
        """The same structure around other tensors, in the order of `tensors()`."""


_StepT = TypeVar("_StepT", bound=Step)


class _CompiledStep(NamedTuple):
    inputs: Staging
    recording: Recording


class StepCache(Generic[_StepT]):
    """Runs `forward` by replaying a recording of it, for the steps where the back end's rules say that this pays."""

    def __init__(self, forward: Callable[[_StepT], Tensor], lowering: Lowering, device: torch.device) -> None:
        self.lowering = lowering
        self._forward = forward
        self._device = device
        self._steps: OrderedDict[StepShape, _CompiledStep] = OrderedDict()  # the least recently used comes first
        self._seen: deque[StepShape] = deque(maxlen=lowering.max_recordings)  # those that lately ran eagerly
        self._conditions: Hashable = None
        # Counts the steps that needed no more compiling, and whose tokens' results do not depend on their batch.
        self.invariant_replays = 0

    def run(self, step: _StepT, conditions: Hashable) -> Tensor | None:
        """The result of `forward`, or None if the step must run eagerly.

        conditions: all else that a recording depends on. When they change, every recording is dropped.
        """
        if conditions != self._conditions:
            self._steps.clear()
            self._seen.clear()
            self._conditions = conditions
        shape = step.shape
        padded = self.lowering.padded_shape(shape)
        if padded in self._steps:
            self._steps.move_to_end(padded)
            result = self._replay(self._steps[padded], step)
        elif padded in self._seen or self.lowering.traces_dry:
            result = self._record(padded, step)
        else:
            self._seen.append(padded)
            result = None
        if result is None:
            return None
        return self.lowering.take_outputs(result, shape, step.keep)

    def _replay(self, compiled: _CompiledStep, step: _StepT) -> Tensor | None:
        if not compiled.recording.replayable:
            return None
        if compiled.recording.is_batch_invariant:
            self.invariant_replays += 1
        compiled.inputs.fill(step.tensors())
        return compiled.recording.replay()

    def _record(self, shape: StepShape, step: _StepT) -> Tensor | None:
        if len(self._steps) >= self.lowering.max_recordings:
            self._steps.popitem(last=False)
        inputs = Staging(step.tensors(), step.lengths(shape), self._device)
        inputs.fill(step.tensors())
        for dropped in self.lowering.make_room(shape, set(self._steps)):
            del self._steps[dropped]

        static_step = step.holding(inputs.tensors)
        dry_run_inputs = inputs.tensors if self.lowering.traces_dry else []
        recording = Recording(lambda: self._forward(static_step), self.lowering.lower_for(shape), dry_run_inputs)
        self._steps[shape] = _CompiledStep(inputs, recording)
        if recording.result is not None:
            return recording.result
        return recording.replay() if recording.replayable else None
