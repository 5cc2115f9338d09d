"""A model's reasoning, which Gemma 4 writes in a channel of its own before its answer."""

from collections.abc import Sequence

from .stream import TextStream
from .tokenizer import Tokenizer

_OPENING = "<|channel>"
_CLOSING = "<channel|>"
_TOOL_CALL = "<|tool_call>"
_LABEL = "thought\n"  # the channel's name, which follows its opening marker
OPEN_THOUGHT = _OPENING + _LABEL
_PROMPT_TAIL = 12  # a template that opens the channel does so within this many tokens of the prompt's end


class Thought:
    """Splits a reply's tokens, as they come, into its reasoning and its answer."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], is_chat: bool) -> None:
        marker_ids = tokenizer.markers.ids if is_chat else {}
        self.opening = marker_ids.get(_OPENING)
        self._closing = marker_ids.get(_CLOSING)
        self.call = marker_ids.get(_TOOL_CALL)
        markers = [token for token in prompt[-_PROMPT_TAIL:] if token in (self.opening, self._closing)]
        self.is_open = markers[-1:] == [self.opening]  # a template may have opened it
        self.answer: list[int] = []
        self._text = TextStream(tokenizer)
        self._held = ""  # the start of the label, or newlines that may be the last of the reasoning
        self._awaits_label = False

    def push(self, token: int) -> str | None:
        """The reasoning that is now final, or None if the token belongs to the answer."""
        if token in (self.opening, self._closing):
            rest = self.finish()
            self.is_open = token == self.opening
            self._awaits_label = self.is_open
            return rest
        if token == self.call:  # a model may forget to close its thought
            self.is_open = False
        if not self.is_open:
            self.answer.append(token)
            return None
        text = self._held + self._text.push(token)
        if self._awaits_label:
            if _LABEL.startswith(text):
                self._held = text
                return ""
            text = text.removeprefix(_LABEL)
            self._awaits_label = False
        final = text.rstrip("\n")  # the template writes the last newline itself
        self._held = text[len(final) :]
        return final

    def finish(self) -> str:
        """The reasoning that was held back."""
        rest = "" if self._awaits_label else self._held + self._text.finish()
        self._held = ""
        return rest.rstrip("\n")


def knows_thoughts(tokenizer: Tokenizer) -> bool:
    return all(marker in tokenizer.markers.ids for marker in (_OPENING, _CLOSING, _TOOL_CALL))


def as_written(asked: list[int], reply: list[int], reasoning: str, tokenizer: Tokenizer) -> list[int]:
    """For training: a reply's ids as the model would generate them, with the reasoning that templates leave out.

    asked: the ids of the prompt. reply: the reply's ids as the template renders them.
    """
    opening = tokenizer.markers.ids[_OPENING]
    closing = tokenizer.markers.ids[_CLOSING]
    answer = reply[reply.index(closing) + 1 :] if closing in reply else reply
    is_open = Thought(tokenizer, asked, is_chat=True).is_open
    if not reasoning and not is_open:
        return answer
    thought = [] if is_open else [opening, *tokenizer.encode_continuation(_LABEL)]
    if reasoning:
        thought += tokenizer.encode_continuation(f"{reasoning}\n")
    return [*thought, closing, *answer]
