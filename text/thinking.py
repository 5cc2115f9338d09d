"""A model's reasoning, which Gemma 4 writes in a channel of its own before its answer."""

from collections.abc import Sequence

from .stream import TextStream
from .tokenizer import Tokenizer

_MARKERS, _LABEL = ("<|channel>", "<channel|>", "<|tool_call>"), "thought\n"
OPEN_THOUGHT = _MARKERS[0] + _LABEL
_LONGEST_OPENING = 12  # tokens


class Thought:
    """Parts a reply's tokens, as they come, into its reasoning and its answer."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], is_chat: bool) -> None:
        self.opening, self._closing, self.call = (tokenizer.markers.ids.get(m) if is_chat else None for m in _MARKERS)
        markers = [token for token in prompt[-_LONGEST_OPENING:] if token in (self.opening, self._closing)]
        self.is_open = markers[-1:] == [self.opening]  # a template may have opened it
        self.answer: list[int] = []
        self._text, self._held, self._awaits_label = TextStream(tokenizer), "", False

    def push(self, token: int) -> str | None:
        """The reasoning that is now final, or None if the token belongs to the answer."""
        if token in (self.opening, self._closing):
            rest = self.finish()
            self.is_open = self._awaits_label = token == self.opening
            return rest
        self.is_open &= token != self.call  # a model may forget to close its thought
        if not self.is_open:
            self.answer.append(token)
            return None
        text = self._held + self._text.push(token)
        if self._awaits_label and _LABEL.startswith(text):
            self._held = text
            return ""
        text, self._awaits_label = text.removeprefix(_LABEL) if self._awaits_label else text, False
        self._held = text[len(text.rstrip("\n")) :]  # the template writes the last newline itself
        return text.rstrip("\n")

    def finish(self) -> str:
        rest, self._held = "" if self._awaits_label else self._held + self._text.finish(), ""
        return rest.rstrip("\n")


def knows_thoughts(tokenizer: Tokenizer) -> bool:
    return all(marker in tokenizer.markers.ids for marker in _MARKERS)


def as_written(asked: list[int], reply: list[int], reasoning: str, tokenizer: Tokenizer) -> list[int]:
    """For training: the reply after the very prompt that asks for it, with its reasoning, which templates leave out.

    reply: its ids as a template has them.
    """
    opening, closing, _ = (tokenizer.markers.ids[marker] for marker in _MARKERS)
    answer = reply[reply.index(closing) + 1 :] if closing in reply else reply
    is_open = Thought(tokenizer, asked, is_chat=True).is_open
    begun = [] if is_open else [opening, *tokenizer.encode_continuation(_LABEL)]
    thought = [*begun, *tokenizer.encode_continuation(f"{reasoning}\n" * bool(reasoning)), closing]
    return thought + answer if reasoning or is_open else answer
