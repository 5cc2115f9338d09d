"""Finding control markers, such as <end_of_turn>, in text."""

import re
from collections.abc import Iterator


class Markers:
    def __init__(self, ids: dict[str, int]) -> None:
        # Gemma has over 6,000 markers: one regular expression for them all would be slow to compile.
        self.ids = {marker: token for marker, token in ids.items() if marker}
        self._lengths = sorted({len(marker) for marker in self.ids}, reverse=True)
        self._initials = re.compile("|".join({re.escape(marker[0]) for marker in self.ids}) or "(?!)")

    def _at(self, text: str, start: int) -> str | None:
        return next((found for n in self._lengths if (found := text[start : start + n]) in self.ids), None)

    def first_in(self, text: str) -> str | None:
        return next(filter(None, (self._at(text, initial.start()) for initial in self._initials.finditer(text))), None)

    def split(self, text: str) -> Iterator[str | int]:
        """The markers of `text` as ids, and the text between them."""
        done = 0
        for initial in self._initials.finditer(text):
            start = initial.start()
            if start >= done and (marker := self._at(text, start)):
                yield text[done:start]
                yield self.ids[marker]
                done = start + len(marker)
        yield text[done:]

    def defuse(self, text: str, guard: str) -> str:
        """Puts `guard` inside each marker, and inside a final fragment that later text could complete."""
        end = len(text.rstrip())

        def guarded(initial: re.Match[str]) -> str:
            start = initial.start()
            unfinished = 0 < end - start < self._lengths[0] and any(m.startswith(text[start:end]) for m in self.ids)
            return initial[0] + guard if unfinished or self._at(text, start) else initial[0]

        return self._initials.sub(guarded, text)
