"""A request for a text's final hidden states, pooled into one vector. No logits are computed."""

import torch
from torch import Tensor

from ..errors import NumericalError
from ..text import Tokenizer
from ..text.prompt import Prompt
from .options import Options
from .request import Lane, Request

_OPTIONS = Options(temperature=0, max_tokens=0)


class EmbeddingRequest(Request):
    def __init__(
        self, seq: int, prompt: Prompt, tokenizer: Tokenizer, pooling: str, lane: Lane, is_causal: bool
    ) -> None:
        super().__init__(seq, prompt, _OPTIONS, tokenizer)
        self.lane, self._pooling, self.checkpoints = lane, pooling, set()
        if pooling == "cls" and is_causal:
            del self.tokens[1:]
        self._pooled = range(len(prompt) - 1 if pooling == "last" else 0, 1 if pooling == "cls" else len(prompt))
        # In one attribute, so that an interrupt cannot part them: how many tokens are done with, and their states.
        self._read: tuple[int, list[Tensor]] = (self._pooled.start, [])

    @property
    def first_unread(self) -> int:
        return self._read[0]

    def outputs(self, start: int, count: int) -> range:
        """Which of so many tokens from `start` on are to be pooled."""
        return range(self.first_unread - start, min(count, self._pooled.stop - start))

    def pool(self, states: Tensor) -> None:
        """Takes the hidden states [tokens, size] from `first_unread` on."""
        if not states.isfinite().all():
            self.error = NumericalError("the model produced NaN or infinite hidden states")
            return
        done, parts = self._read
        self._read = done + len(states), [*parts, states.clone() if self._pooling == "none" else states.sum(0)[None]]
        if self.first_unread == self._pooled.stop:
            self.finish("stop")

    def vector(self, normalize: bool, dimensions: int | None = None) -> Tensor:
        """Once it is done: [dimensions], or [tokens, dimensions] without pooling."""
        vector = torch.cat(self._read[1])[:, :dimensions]
        if self._pooling != "none":
            vector = vector.sum(0) / len(self._pooled)
        return torch.nn.functional.normalize(vector, dim=-1) if normalize else vector
