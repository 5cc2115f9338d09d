"""Finding control markers, such as <end_of_turn>, in text."""

import re
from collections.abc import Iterator


class Markers:
    def __init__(self, ids: dict[str, int]) -> None:
        # Gemma has over 6,000 markers: one regular expression for them all would be slow to compile.
        self.ids = {marker: token for marker, token in ids.items() if marker}
        self._lengths = sorted({len(marker) for marker in self.ids}, reverse=True)
        initials = {re.escape(marker[0]) for marker in self.ids}
        self._initials = re.compile("|".join(initials) or "(?!)")  # (?!) matches nothing

    def _at(self, text: str, start: int) -> str | None:
        """The longest marker that begins at `start`."""
        for length in self._lengths:
            candidate = text[start : start + length]
            if candidate in self.ids:
                return candidate
        return None

    def first_in(self, text: str) -> str | None:
        for initial in self._initials.finditer(text):
            if marker := self._at(text, initial.start()):
                return marker
        return None

    def split(self, text: str) -> Iterator[str | int]:
        """The markers of `text` as ids, and the text between them."""
        done = 0
        for initial in self._initials.finditer(text):
            start = initial.start()
            if start < done:  # inside the previous marker
                continue
            if marker := self._at(text, start):
                yield text[done:start]
                yield self.ids[marker]
                done = start + len(marker)
        yield text[done:]

    def defuse(self, text: str, guard: str) -> str:
        """Escapes the markers in `text`, by putting `guard` after the first character of each.

        It also escapes the start of a marker at the end of the text, which later text could complete.
        """
        end = len(text.rstrip())

        def guarded(initial: re.Match[str]) -> str:
            start = initial.start()
            is_near_end = 0 < end - start < self._lengths[0]
            is_partial = is_near_end and any(marker.startswith(text[start:end]) for marker in self.ids)
            if is_partial or self._at(text, start):
                return initial[0] + guard
            return initial[0]

        return self._initials.sub(guarded, text)
