"""Generations in OpenAI's shapes: whole, and as the chunks of a stream."""

import codecs
import time
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ...engine.requests import GenerationRequest
from ...engine.results import Piece
from ...engine.sampling.rules import Choice
from ...text import Tokenizer
from ..problems import Problem

JSON = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class _Part(NamedTuple):
    """What a chunk says of one choice, or all of it."""

    text: str
    tokens: list[Choice]
    is_first: bool = True
    is_last: bool = True
    streamed: bool = False
    calls: Sequence[JSON] = ()
    reasoning: str = ""


class Events(Protocol):
    """What a stream sends."""

    def opening(self) -> list[JSON]: ...
    def chunks(self, index: int, piece: Piece) -> list[JSON]: ...
    def closing(self) -> list[JSON | str]: ...
    def failure(self, problem: Problem) -> JSON: ...


class Reply:
    """The choices of one HTTP request: `samples` for each of its prompts."""

    _id_prefix: str
    _kinds: tuple[str, str]  # of the whole, and of a chunk
    ends_with_usage = False

    def __init__(
        self, model: str, tokenizer: Tokenizer, requests: list[GenerationRequest], samples: int, logprobs: bool
    ) -> None:
        self.requests, self._tokenizer, self._samples, self._logprobs = requests, tokenizer, samples, logprobs
        self._head = {"id": f"{self._id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._told = [0] * len(requests)  # tokens of each

    def whole(self) -> JSON:
        choices = []
        for index, request in enumerate(self.requests):
            choice = self._choice(index, _Part(request.result.text, self._untold(index, len(request.result.tokens))))
            choices.append({"index": index, "finish_reason": request.result.finish_reason} | choice)
        return self._head | {"object": self._kinds[0], "choices": choices, "usage": self._usage()}

    def opening(self) -> list[JSON]:
        """The chunks that a stream starts with."""
        return []

    def chunks(self, index: int, piece: Piece) -> list[JSON]:
        first = not self._told[index]
        tokens = self._untold(index, piece.token is not None)
        if not (first or piece.text or piece.result or piece.tool_calls or piece.reasoning or self._logprobs):
            return []
        part = _Part(piece.text, tokens, first, piece.result is not None, True, piece.tool_calls, piece.reasoning)
        return [self._chunk(index, piece.finish_reason, self._choice(index, part))]

    def closing(self) -> list[JSON | str]:
        usage = self._head | {"object": self._kinds[1], "choices": [], "usage": self._usage()}
        return [usage, "[DONE]"] if self.ends_with_usage else ["[DONE]"]

    def failure(self, problem: Problem) -> JSON:
        return problem.body

    def _chunk(self, index: int, finish_reason: str | None, choice: JSON) -> JSON:
        choices = [{"index": index, "finish_reason": finish_reason} | choice]
        return self._head | {"object": self._kinds[1], "choices": choices}

    def _choice(self, index: int, part: _Part) -> JSON:
        raise NotImplementedError

    def _untold(self, index: int, count: int) -> list[Choice]:
        result, start = self.requests[index].result, self._told[index]
        self._told[index] += count
        tops = result.top_logprobs
        return [
            Choice(result.tokens[i], result.logprobs[i], tops[i] if tops else {}) for i in range(start, start + count)
        ]

    def _usage(self) -> JSON:
        results = [request.result for request in self.requests]
        prompt = sum(result.prompt_tokens for result in results[:: self._samples])
        completion = sum(len(result.tokens) for result in results)
        cached = sum(result.reused_tokens for result in results[:: self._samples])
        counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token, special=True)

    def _spelling(self, token: int) -> str:
        try:
            return self._bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes(token))


class ChatReply(Reply):
    _id_prefix, _kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def opening(self) -> list[JSON]:
        start = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        return [self._chunk(index, None, start) for index in range(len(self.requests))]

    def _choice(self, index: int, part: _Part) -> JSON:
        logprobs = {"content": list(map(self._entries, part.tokens))} if self._logprobs else None
        result = self.requests[index].result
        if not part.streamed:
            content = None if result.tool_calls and not result.text else result.text
            return {"message": result.message | {"content": content}, "logprobs": logprobs}
        calls = [call | {"index": result.tool_calls.index(call)} for call in part.calls]
        more = {key: value for key, value in (("tool_calls", calls), ("reasoning_content", part.reasoning)) if value}
        return {"delta": {"content": part.text} | more, "logprobs": logprobs}

    def _entries(self, choice: Choice) -> JSON:
        likeliest = [self._entry(*item) for item in choice.top_logprobs.items()]
        return self._entry(choice.token, choice.logprob) | {"top_logprobs": likeliest}

    def _entry(self, token: int, logprob: float) -> JSON:
        return {
            "token": self._spelling(token),
            "logprob": max(logprob, _LEAST_LOGPROB),
            "bytes": list(self._bytes(token)),
        }


class _Cursor:
    """Where each token starts in the text, in characters."""

    def __init__(self, tokenizer: Tokenizer, start: int) -> None:
        self._tokenizer, self._at = tokenizer, start
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def passing(self, token: int) -> int:
        start = self._at
        self._at += len(self._utf8.decode(self._tokenizer.token_bytes(token)))
        return max(start, 0)


class CompletionReply(Reply):
    _id_prefix, _kinds = "cmpl", ("text_completion", "text_completion")

    def __init__(self, *args: Any, echoed: list[str] | None) -> None:
        """echoed: each prompt's text, if the choices are to start with it."""
        super().__init__(*args)
        self._echoed = echoed
        # Decoding a prompt drops the space that such a tokenizer puts before it.
        start = -1 if echoed and self._tokenizer.backend.adds_space else 0
        self._cursors = [_Cursor(self._tokenizer, start) for _ in self.requests]

    def _choice(self, index: int, part: _Part) -> JSON:
        text, tokens, unscored, request = part.text, part.tokens, [], self.requests[index]
        if self._echoed and part.is_first:
            text = self._echoed[index // self._samples] + text
            unscored, tokens = request.sequence.tokens[:1], request.prompt_scores + tokens
        # Harnesses ask for one new token and drop the last entry. Without this, they would drop one of the prompt's.
        if self._echoed and request.stop_choice and part.is_last:
            tokens = [*tokens, request.stop_choice]
        if not self._logprobs:
            return {"text": text, "logprobs": None}
        ids, nothing = unscored + [choice.token for choice in tokens], [None] * len(unscored)
        logprobs = {
            "tokens": list(map(self._spelling, ids)),
            "token_logprobs": nothing + [max(choice.logprob, _LEAST_LOGPROB) for choice in tokens],
            "top_logprobs": nothing + list(map(self._likeliest, tokens)),
            "text_offset": list(map(self._cursors[index].passing, ids)),
        }
        return {"text": text, "logprobs": logprobs}

    def _likeliest(self, choice: Choice) -> dict[str, float]:
        """With the chosen token, as OpenAI has it. Of two tokens that are spelled alike, the likelier counts."""
        likeliest: dict[str, float] = {}
        for token, logprob in (choice.top_logprobs | {choice.token: choice.logprob}).items():
            likeliest.setdefault(self._spelling(token), max(logprob, _LEAST_LOGPROB))
        return likeliest
