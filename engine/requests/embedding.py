"""A request for a text's final hidden states, pooled into one vector. No logits are computed."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...cache import EngineCache
from ...errors import NumericalError
from ...model.segments import Segments
from ...scheduling import Lane, Sequence, Work
from ...text.prompt import Prompt
from .base import EngineRequest, Needs, StepOutput


class _Progress(NamedTuple):
    """One value, so that an interrupt cannot update half of it."""

    next_token: int
    parts: list[Tensor]  # [rows, size] for each step: the states, or their sum


class EmbeddingRequest(EngineRequest):
    def __init__(self, seq: int, prompt: Prompt, segments: Segments, pooling: str, lane: Lane) -> None:
        length = len(prompt)
        super().__init__(Sequence(seq, prompt.identities(), length, continuation_start=length), prompt, segments)
        self.lane = lane
        self._pooling = pooling
        self._pooled = {"cls": range(1), "last": range(length - 1, length)}.get(pooling, range(length))
        self._progress = _Progress(self._pooled.start, [])
        if pooling == "cls" and not self.segment_around(1):  # the first token sees no other
            del self.sequence.tokens[1:]

    @property
    def finished(self) -> bool:
        return self._progress.next_token == self._pooled.stop

    @property
    def first_awaited(self) -> int:
        return self._progress.next_token

    def needs(self, work: Work, cache: EngineCache) -> Needs:
        stop = min(work.stop, self._pooled.stop)
        return Needs(range(self.first_awaited - work.start, stop - work.start), hidden_states=True)

    def take(self, output: StepOutput) -> None:
        assert output.hidden_states is not None
        states = output.hidden_states.cpu()
        if not states.isfinite().all():
            self.error = NumericalError("the model produced NaN or infinite hidden states")
            return
        part = states.clone() if self._pooling == "none" else states.sum(0, keepdim=True)
        self._progress = _Progress(self.first_awaited + len(states), [*self._progress.parts, part])

    def vector(self, normalize: bool, dimensions: int | None = None) -> Tensor:
        """Once it has finished: [dimensions], or [tokens, dimensions] without pooling."""
        vector = torch.cat(self._progress.parts)[:, :dimensions]
        if self._pooling != "none":
            vector = vector.sum(0) / len(self._pooled)
        return torch.nn.functional.normalize(vector, dim=-1) if normalize else vector
