"""Streaming detokenization: turns tokens into text as they arrive, and finds stop strings."""

import codecs
from collections.abc import Sequence
from typing import Any

from .tokenizer import Tokenizer


class TextStream:
    """Releases only text that is final: whole characters that cannot be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = (), is_new: bool = False) -> None:
        """is_new: whether the text starts here, in which case the space that the tokenizer puts first is dropped."""
        self._added_space = b" " if is_new and tokenizer.backend.adds_space else b""
        self._tokenizer = tokenizer
        self._stop = stop
        self.calls: list[dict[str, Any]] = []  # tool calls; only a `CallingStream` fills this
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token, special=False)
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
        matches = [(text.index(stop) + len(stop), text.index(stop)) for stop in self._stop if stop in text]
        if matches:
            self.stopped = True
            _, start = min(matches)  # the match that ends first, so that token boundaries make no difference
            return text[:start]
        safe = len(text) if final else self._partial_stop_start(text)
        self._held = text[safe:]
        return text[:safe]

    def _partial_stop_start(self, text: str) -> int:
        """Where the text's ending could begin a stop string. Its length, if nowhere."""
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop):
                return start
        return len(text)
