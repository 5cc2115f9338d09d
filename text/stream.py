"""Turns tokens into text as they arrive."""

import codecs
from collections.abc import Container, Sequence
from typing import Any

from .tokenizer import Tokenizer


class TextStream:
    """Releases only text that is final: whole characters that cannot be the start of a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str] = (), shown: Container[int] = (), is_new: bool = False
    ) -> None:
        """shown: the control tokens that count as their text. is_new: whether it continues no other text."""
        self._added_space = b" " * (is_new and tokenizer.backend.adds_space)
        self._tokenizer, self._stop, self._shown = tokenizer, stop, shown
        self.calls: list[dict[str, Any]] = []  # which only a `CallingStream` finds
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        if data := self._tokenizer.token_bytes(token, token in self._shown):
            data, self._added_space = data.removeprefix(self._added_space), b""
        return self._release(self._utf8.decode(data), final=False)

    def finish(self) -> str:
        return self._release(self._utf8.decode(b"", final=True), final=True)

    def _release(self, new: str, final: bool) -> str:
        if self.stopped:
            return ""
        if not self._stop:
            return new
        text = self._held + new
        if found := [(start + len(stop), start) for stop in self._stop if (start := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)[1]]  # the first to end, so that token boundaries make no difference
        undecided = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stop))
        safe = len(text) if final else next(undecided, len(text))
        self._held = text[safe:]
        return text[:safe]
