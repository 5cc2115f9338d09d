"""One generation in progress, and what it yields."""

import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from itertools import chain
from typing import Any, Literal

import numpy as np
from torch import Tensor

from ..cache import State
from ..errors import Error, NumericalError
from ..text import TextStream, Tokenizer
from ..text.prompt import Prompt
from ..text.thinking import Thought
from ..text.tools.reply import CallingStream
from .assisted import Prediction
from .options import Options
from .processors import processed
from .sampling import Choice, Draws, TokenRule, token_biases
from .schema import Constraint

FinishReason = Literal["stop", "length", "tool_calls"]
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
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's shape
    reasoning: str = ""  # what the model thought before its answer

    @property
    def message(self) -> dict[str, Any]:
        """To append to the conversation."""
        more = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in more.items() if value}

    def __repr__(self) -> str:
        calls = "".join("{name}({arguments}), ".format(**call["function"]) for call in self.tool_calls)
        return f"Generation(text={self.text!r}, {calls}{len(self.tokens)} tokens, finish_reason={self.finish_reason!r})"


@dataclass(frozen=True)
class Piece:
    """A streamed token. `text` is empty while a character or a possible stop string is incomplete.

    The last piece has no token. It has any text that was held back, and the whole result.
    """

    text: str
    token: int | None = None
    logprob: float | None = None
    result: Generation | None = None
    tool_calls: Sequence[dict[str, Any]] = ()  # those that this token completes
    reasoning: str = ""

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.result.finish_reason if self.result else None


class Lane(Enum):
    """Requests wait only for those in their own lane, and each lane has a batch of its own in a step."""

    TEXT = auto()
    BRIEF_EMBEDDING = auto()
    LONG_EMBEDDING = auto()


class Request:
    lane = Lane.TEXT

    def __init__(
        self,
        seq: int,
        prompt: Prompt,
        options: Options,
        tokenizer: Tokenizer,
        sample: int = 0,
        streamed: bool = False,
        constraint: Constraint | None = None,
        scored_from: int | None = None,
        source: int = 0,
    ) -> None:
        """scored_from: the first of the prompt's tokens, from 1 on, whose log-probability is wanted.

        source: how many of the prompt's tokens an encoder reads. The reply is then a text of its own.
        """
        self.seq, self.options, self.streamed = seq, options, streamed
        self.result = Generation(prompt_tokens=len(prompt))
        self.pieces: deque[Piece] = deque()
        self.error: Exception | None = None
        self.cancelled = False
        self.prompt_scores: list[Choice] = []
        self.stop_choice: Choice | None = None  # the stop token that ended it

        # The scheduler's state
        self.tokens = prompt.identities()  # of the prompt and the output, less what context shifts removed
        self._embedded = {self.tokens[place]: (prompt.ids[place], row) for place, row in prompt.embedded().items()}
        self.started = False
        self.shifted = False  # its keys and values then carry removed text, and cannot be recomputed
        self.shareable = True  # whether its keys and values are what the present model gives for `tokens`
        self.swapped: State | None = None
        self.prediction: Prediction | None = None
        self.checkpoints = {len(prompt)}  # the prefix lengths to index on passing them

        self._tokenizer, self._source, self._is_new_text = tokenizer, source, 0 < source == len(prompt) - 1
        self._stop_ids = frozenset() if options.ignore_eos else tokenizer.stop_ids
        self._draws, self._text = Draws(options.seed, sample), self._new_stream()
        self._new_thought = partial(Thought, tokenizer, prompt.ids, options.thinks is not None)
        self._thought = self._new_thought()
        self._constraint = constraint
        self.continuation_start = len(prompt) if scored_from is None else scored_from  # scored or generated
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
        return math.inf if self.options.max_tokens is None else self.options.max_tokens - len(self.result.tokens)

    @property
    def reasoning_tokens(self) -> int:
        return len(self.result.tokens) - len(self._thought.answer)

    @property
    def unscored(self) -> range:
        """The places in the prompt whose tokens still await their score."""
        return range(self.continuation_start + len(self.prompt_scores), self.result.prompt_tokens)

    @property
    def first_unread(self) -> int | None:
        """The first token whose output is still awaited, if that is not just the last one's."""
        return self.unscored.start - 1 if self.unscored else None

    def ids(self, tokens: list[int]) -> list[int]:
        """For some of `tokens`, which in a span are not ids."""
        return [self._embedded[token][0] if token < 0 else token for token in tokens] if self._embedded else tokens

    def embedding(self, token: int) -> Tensor:
        """[hidden], for one of `tokens` that lies in a span."""
        return self._embedded[token][1]

    def rules(self, end: int, drafts: list[int]) -> list[TokenRule]:
        """For the last rows of a step that decodes its tokens up to `end`, and then the drafts."""
        options, unscored = self.options, self.unscored
        scored = self.ids(self.tokens[unscored.start : min(end + 1, unscored.stop)])
        asked = [TokenRule(options, token=token) for token in scored]
        if end < len(self.tokens):
            return asked
        try:
            allowed = self._allowed()
        except Error as error:
            self.error = error
            return []
        needs_history = options.repetition_penalty != 1 or options.logits_processor
        for guessed in range(len(drafts) + 1):
            history = self.ids(self.tokens[self._source :]) + drafts[:guessed] if needs_history else []
            draw = self._draws[len(self.result.tokens) + guessed]
            biases = token_biases(options, chain(self.result.tokens, drafts[:guessed]))
            asked.append(TokenRule(options, history, draw, allowed, biases=biases))
        return asked

    def _allowed(self) -> np.ndarray | None:
        """A schema or a grammar of calls governs only the answer."""
        if (constraint := self._constraint) is None:
            return None
        thought, options = self._thought, self.options
        allowed = constraint.allowed(thought.answer)
        if thought.is_open:  # in which anything goes, but for what would end it and begin the answer
            ends = [token for token in (*self._stop_ids, thought.call) if token is not None and token < len(allowed)]
            allowed, at_ends = np.ones_like(allowed), allowed[ends]
            allowed[ends] = at_ends
        elif thought.opening is not None and not thought.answer:
            is_free = options.schema is None and options.toolbox is not None and options.toolbox.choice == "auto"
            allowed[thought.opening] = is_free or options.thinks
        return allowed

    def processed(self, rule: TokenRule, logits: Tensor, vocabulary: int) -> TokenRule:
        """The rule with the scores that its logits processors make of the logits [vocab]."""
        if rule.token is not None or not self.options.logits_processor or not self.tokens_left:
            return rule
        drawable = slice(vocabulary) if rule.allowed is None else np.flatnonzero(rule.allowed)
        try:
            return rule._replace(scores=processed(logits, rule.history, self.options.logits_processor, drawable))
        except Exception as error:  # it ends this request alone
            self.error = error
            return rule

    def advance(self, choices: list[Choice], drafts: list[int]) -> None:
        """Takes the tokens that `rules` chose."""
        guesses = iter(drafts)
        self.result.drafted_tokens += len(drafts)
        for choice in choices:
            if self.done:
                return
            if math.isnan(choice.logprob):
                self.error = NumericalError(
                    "the model produced NaN or infinite logits. Either its weights are damaged, or an activation "
                    "overflowed float16; dtype=float32 rules out the second"
                )
            elif self.unscored:
                self.prompt_scores.append(choice)
            # A draft stands only where it is the very token that was sampled, so drafts cannot change the output.
            elif self._take(choice) and choice.token == next(guesses, None):
                self.result.accepted_tokens += 1
            else:
                return

    def _take(self, choice: Choice) -> bool:
        """Returns whether a token was added."""
        result = self.result
        result.prompt_seconds = result.prompt_seconds or time.perf_counter() - self._submitted
        lengths = len(self.tokens), len(result.tokens), len(self.pieces), len(result.tool_calls)
        try:
            if not self.tokens_left or choice.token in self._stop_ids:
                self.stop_choice = choice if self.tokens_left else None
                self.finish("stop" if self.tokens_left else "length")
                return False
            self._add(choice)
            return True
        except BaseException:  # Ctrl-C in another request's call: this one goes on, and samples the token again
            self._take_back(*lengths)
            raise

    def _add(self, choice: Choice) -> None:
        result = self.result
        self.tokens.append(choice.token)
        result.tokens.append(choice.token)
        result.logprobs.append(choice.logprob)
        if self.options.top_logprobs:
            result.top_logprobs.append(choice.top_logprobs)
        text, reasoning = self._spell(choice.token)
        calls = self._text.calls[len(result.tool_calls) :]
        result.tool_calls += calls
        self._emit(Piece(text, choice.token, choice.logprob, tool_calls=calls or (), reasoning=reasoning))
        if self._constraint and self._constraint.is_complete(self._thought.answer):
            self.finish("stop")
        elif self._text.stopped or not self.tokens_left:
            self.finish("length")

    def _spell(self, token: int) -> tuple[str, str]:
        """The text and the reasoning that it makes final."""
        reasoning = self._thought.push(token)
        return (self._text.push(token), "") if reasoning is None else ("", reasoning)

    def _take_back(self, held: int, new: int, pieces: int, calls: int) -> None:
        result = self.result
        del self.tokens[held:], result.tokens[new:], result.logprobs[new:], result.top_logprobs[new:]
        while len(self.pieces) > pieces:
            self.pieces.pop()
        del result.tool_calls[calls:]
        self._text, self._thought, result.finish_reason = self._new_stream(), self._new_thought(), None
        result.text, result.reasoning = map("".join, zip(("", ""), *map(self._spell, result.tokens), strict=True))

    def finish(self, reason: FinishReason) -> None:
        self._emit(Piece(self._text.finish(), result=self.result, reasoning=self._thought.finish()))
        self.result.generation_seconds = time.perf_counter() - self._submitted - self.result.prompt_seconds
        reason = "stop" if self._text.stopped else reason
        self.result.finish_reason = "tool_calls" if reason == "stop" and self.result.tool_calls else reason

    def _new_stream(self) -> TextStream:
        options = self.options
        if options.toolbox is None:
            return TextStream(self._tokenizer, options.stop, is_new=self._is_new_text)
        return CallingStream(self._tokenizer, options.stop, options.toolbox, is_json=options.schema is not None)

    def _emit(self, piece: Piece) -> None:
        self.result.text += piece.text
        self.result.reasoning += piece.reasoning
        if self.streamed:
            self.pieces.append(piece)
