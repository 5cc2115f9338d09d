"""Turns tokens into text as they arrive."""

import codecs
from collections.abc import Sequence
from typing import Any

from .tokenizer import Tokenizer


class TextStream:
    """Releases only text that is final: whole characters that cannot be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = (), is_new: bool = False) -> None:
        """is_new: whether it continues no other text."""
        self._added_space = b" " if is_new and tokenizer.backend.adds_space else b""
        self._tokenizer, self._stop = tokenizer, stop
        self.calls: list[dict[str, Any]] = []  # which only a `CallingStream` finds
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token, False)
        if data:
            data = data.removeprefix(self._added_space)
            self._added_space = b""
        return self._decode(data, final=False)

    def finish(self) -> str:
        return self._decode(b"", final=True)

    def _decode(self, data: bytes, final: bool) -> str:
        return self._release(self._utf8.decode(data, final), final)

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
