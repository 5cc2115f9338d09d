"""Parts a reply, as it is written, into its text and its calls. The grammar has made sure that they are well formed."""

import json
import uuid
from collections.abc import Sequence
from typing import Any

from ..stream import TextStream
from ..tokenizer import Tokenizer
from .bare import as_json
from .syntax import CallSyntax
from .toolbox import MAX_CALLS, Toolbox

_MOST_SPACE = 16  # characters between two calls


def shown_markers(tokenizer: Tokenizer, syntax: CallSyntax) -> frozenset[int]:
    """The control tokens that are part of a call, and so must count as text."""
    parts = tokenizer.markers.split(
        " ".join(filter(None, (syntax.opening, syntax.middle, syntax.closing, syntax.between, syntax.quote)))
    )
    return frozenset(part for part in parts if isinstance(part, int)) - tokenizer.stop_ids


class CallingStream(TextStream):
    """Releases only the text before the first call. A call appears in `calls` once it is whole."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str], toolbox: Toolbox, is_json: bool) -> None:
        """is_json: whether a reply without calls is JSON, whose strings may hold anything."""
        super().__init__(tokenizer, stop, shown_markers(tokenizer, toolbox.syntax))
        self._syntax, self._names = toolbox.syntax, toolbox.allowed
        self._only_at_start = is_json or not toolbox.syntax.may_follow_text
        self._unread, self._has_text, self._is_calling = "", False, False

    def _release(self, new: str, final: bool) -> str:
        if self._is_calling:  # a stop string must not cut a call short
            self._unread += new
            self._read_calls()
            return ""
        if self._only_at_start and self._has_text:
            return super()._release(new, final)
        trigger, unread = self._syntax.trigger, self._unread + new
        start = unread.find(trigger, 0, len(trigger) if self._only_at_start else None)
        if start >= 0:
            self._unread, self._is_calling = unread[start:], True
            text = super()._release(unread[:start].rstrip(), final=True)
            self._read_calls()
            return text
        places = [0] if self._only_at_start else range(max(0, len(unread) - len(trigger)), len(unread))
        safe = len(unread) if final else next((i for i in places if trigger.startswith(unread[i:])), len(unread))
        if not (final or self._only_at_start):
            safe = len(unread[:safe].rstrip())  # it may be only the space before a call
        self._unread, self._has_text = unread[safe:], self._has_text or safe > 0
        return super()._release(unread[:safe], final)

    def _read_calls(self) -> None:
        syntax = self._syntax
        while not self.stopped:
            lead = syntax.between if self.calls and syntax.between else syntax.closing if self.calls else ""
            if self.calls and not syntax.between and self._unread.startswith(lead):
                after = self._unread.removeprefix(lead)
                lead += after[: len(after) - len(after.lstrip())]
                is_another = after.lstrip().startswith(syntax.trigger) or syntax.trigger.startswith(after.lstrip())
                self.stopped = not is_another or len(lead) > len(syntax.closing) + _MOST_SPACE
            if not self._read_call(lead if self.calls and syntax.between else lead + syntax.opening):
                return
            self.stopped = len(self.calls) == MAX_CALLS

    def _read_call(self, lead: str) -> bool:
        for name in self._names if self._unread.startswith(lead) else ():
            if self._unread.startswith(head := lead + name + self._syntax.middle):
                if (found := _arguments(self._unread, len(head), self._syntax.quote)) is None:
                    return False
                self.calls.append(_call(name, found[0]))
                self._unread = self._unread[found[1] :]
                return True
        return False


_JSON = json.JSONDecoder(parse_int=str, strict=False)


def _arguments(text: str, start: int, quote: str | None) -> tuple[str, int] | None:
    """As JSON, and where they end; None until they are whole."""
    if quote:
        return as_json(text, start, quote) if "}" in text[start:] else None
    try:
        end = _JSON.raw_decode(text, start)[1]
    except (ValueError, RecursionError):
        return None
    return text[start:end], end


def _call(name: str, arguments: str) -> dict[str, Any]:
    """Mistral's templates insist on an id of nine letters and digits."""
    return {"id": uuid.uuid4().hex[:9], "type": "function", "function": {"name": name, "arguments": arguments}}
