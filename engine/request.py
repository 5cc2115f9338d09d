"""One generation in progress, and what it yields."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from torch import Tensor

from .. import kernels
from ..cache.state import State
from ..errors import NumericalError
from ..text import TextStream, Tokenizer
from .options import Options
from .sampling import Sampler, highest

FinishReason = Literal["stop", "length"]
_MAX_UNREAD_PIECES = 16


@dataclass(repr=False)
class Generation:
    text: str = ""
    tokens: list[int] = field(default_factory=list)  # the new ones, without a final stop token
    logprobs: list[float] = field(default_factory=list)  # of each token, under the model's own distribution
    top_logprobs: list[dict[int, float]] = field(default_factory=list)  # if asked for: the likeliest ids at each token
    finish_reason: FinishReason | None = None
    prompt_tokens: int = 0
    reused_tokens: int = 0  # of the prompt, found in the cache
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those drafted
    prompt_seconds: float = 0.0  # until the first token
    generation_seconds: float = 0.0  # from then on

    def __repr__(self) -> str:
        return f"Generation(text={self.text!r}, {len(self.tokens)} tokens, finish_reason={self.finish_reason!r})"


@dataclass(frozen=True)
class Piece:
    """A streamed token. `text` is empty while a character or a possible stop string is incomplete.

    The last piece has no token. It has any text that was held back, and the whole result.
    """

    text: str
    token: int | None = None
    logprob: float | None = None
    result: Generation | None = None

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.result.finish_reason if self.result else None


class Request:
    def __init__(
        self, seq: int, prompt: list[int], options: Options, tokenizer: Tokenizer, sample: int, streamed: bool
    ) -> None:
        self.seq, self.options, self.streamed = seq, options, streamed
        self.result = Generation(prompt_tokens=len(prompt))
        self.pieces: deque[Piece] = deque()
        self.error: Exception | None = None
        self.cancelled = False

        # The scheduler's state
        self.tokens = list(prompt)  # the prompt and the output, less what context shifts removed
        self.started = False
        self.shifted = False  # its keys and values then carry removed text, and cannot be recomputed
        self.shareable = True  # whether its keys and values are what the present model gives for `tokens`
        self.swapped: State | None = None
        self.checkpoints = {len(prompt)}  # the prefix lengths to index on passing them

        self._tokenizer = tokenizer
        self._stop_ids = frozenset() if options.ignore_eos else tokenizer.stop_ids
        self._sampler, self._text = Sampler(options, sample), TextStream(tokenizer, options.stop)
        self._submitted = time.perf_counter()

    @property
    def done(self) -> bool:
        return bool(self.result.finish_reason or self.error or self.cancelled)

    @property
    def paused(self) -> bool:
        """A stream that nobody reads is not advanced."""
        return len(self.pieces) >= _MAX_UNREAD_PIECES

    @property
    def tokens_left(self) -> float:
        return np.inf if self.options.max_tokens is None else self.options.max_tokens - len(self.result.tokens)

    def advance(self, logits: Tensor, vocabulary: int) -> int | None:
        """Samples among the first `vocabulary` of logits [vocab]. Returns the token, if one was added."""
        result = self.result
        result.prompt_seconds = result.prompt_seconds or time.perf_counter() - self._submitted
        if not self.tokens_left:
            self.finish("length")
            return None
        scores, normaliser = logits.numpy()[:vocabulary], float(kernels.log_sum_exp(logits))
        if not np.isfinite(normaliser):
            self.error = NumericalError(
                "the model produced NaN or infinite logits. Either its weights are damaged, or an activation "
                "overflowed float16; dtype=float32 rules out the second"
            )
            return None
        token = self._sampler.choose(scores, self.tokens, len(result.tokens))
        lengths = len(self.tokens), len(result.tokens), len(self.pieces)
        try:
            if token in self._stop_ids:
                self.finish("stop")
                return None
            self._add(token, scores, normaliser)
            return token
        except BaseException:  # Ctrl-C in another request's call: this one goes on, and samples the token again
            self._take_back(*lengths)
            raise

    def _add(self, token: int, scores: np.ndarray, normaliser: float) -> None:
        result = self.result
        self.tokens.append(token)
        result.tokens.append(token)
        result.logprobs.append(float(scores[token]) - normaliser)
        if count := self.options.top_logprobs:
            result.top_logprobs.append({int(t): float(scores[t]) - normaliser for t in highest(scores, count)})
        self._emit(Piece(self._text.push(token), token, result.logprobs[-1]))
        if self._text.stopped or not self.tokens_left:
            self.finish("length")

    def _take_back(self, held: int, new: int, pieces: int) -> None:
        result = self.result
        del self.tokens[held:], result.tokens[new:], result.logprobs[new:], result.top_logprobs[new:]
        while len(self.pieces) > pieces:
            self.pieces.pop()
        self._text = TextStream(self._tokenizer, self.options.stop)
        result.text, result.finish_reason = "".join(map(self._text.push, result.tokens)), None

    def finish(self, reason: FinishReason) -> None:
        self._emit(Piece(self._text.finish(), result=self.result))
        self.result.generation_seconds = time.perf_counter() - self._submitted - self.result.prompt_seconds
        self.result.finish_reason = "stop" if self._text.stopped else reason

    def _emit(self, piece: Piece) -> None:
        self.result.text += piece.text
        if self.streamed:
            self.pieces.append(piece)
