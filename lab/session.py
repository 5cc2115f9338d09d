"""A conversation. It holds only messages: their keys and values are in the engine's prefix cache, shared by forks."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any, Protocol

from ..engine import Engine, Generation, Piece
from ..engine.saved import FilePath
from ..errors import BadSavedState, InvalidArgument
from ..text import Messages
from .checks import whole
from .display import labelled_rows

Message = dict[str, str]


class Speaker(Protocol):
    """What a session needs from an `LM`."""

    def stream(self, prompt: Messages, **options: Any) -> Iterator[Piece]: ...
    def generate(self, prompt: list[int], **options: Any) -> Any: ...
    def encode_chat(self, messages: Messages) -> list[int]: ...
    def save_cache(self, path: FilePath, notes: Mapping[str, Any] | None = None) -> None: ...
    def load_cache(self, path: FilePath) -> dict[str, Any]: ...
    def _engine(self, role: str = "main") -> Engine: ...


class PrintedGeneration(Generation):
    def __repr__(self) -> str:
        """Without the text, which stands just above it in the cell."""
        return f"Generation({len(self.tokens)} tokens, finish_reason={self.finish_reason!r})"


class Session:
    def __init__(self, lm: Speaker, messages: Messages, options: Mapping[str, Any], dropped: int = 0) -> None:
        self.messages: list[Message] = [dict(message) for message in messages]
        self._lm, self._options = lm, dict(options)
        self._dropped = dropped  # leading turns that `gemma3n chat --context-shift` left out of the prompt
        # A missing template or a mistyped option fails now, and not at the first message. No stream starts unread.
        lm.stream([_user("")], **options)

    @classmethod
    def load(cls, lm: Speaker, path: FilePath, options: Mapping[str, Any]) -> "Session":
        notes = lm.load_cache(path)
        messages, dropped = notes.get("messages"), notes.get("dropped_turns", 0)
        is_chat = isinstance(messages, list) and all(
            isinstance(m, dict) and m.keys() >= _user("").keys() for m in messages
        )
        if not is_chat or not isinstance(dropped, int):
            raise BadSavedState(f"{path} is a prompt cache, not a chat session")
        return cls(lm, notes["messages"], options, dropped)

    def __repr__(self) -> str:
        return f"Session({len(self._questions())} turns)"

    def _repr_html_(self) -> str:
        return labelled_rows(repr(self), ((str(m["role"]), str(m["content"])) for m in self.messages))

    def send(self, text: str, *, echo: bool = True, **options: Any) -> Generation:
        """Adds a message and the model's reply, which with `echo` is printed as it comes.

        After an interrupt, the part of the reply that was written stands. If there is none, neither does the message.
        """
        if not isinstance(text, str):
            raise InvalidArgument(f"a message is text, not {text!r:.80}")
        written, result = "", Generation()
        stream: Any = self._lm.stream(self._prompt(text), **self._options | options)
        try:
            with closing(stream):  # a notebook keeps the traceback, and with it the stream's place in the engine
                for piece in stream:
                    written, result = written + piece.text, piece.result or result
                    if echo:
                        print(piece.text, end="\n" if piece.result else "", flush=True)
        except KeyboardInterrupt:
            if written:
                self._add_turn(text, written)
            raise
        self._add_turn(text, written)
        return PrintedGeneration(**vars(result)) if echo else result

    def fork(self) -> "Session":
        """A conversation that goes its own way from here. No key or value is copied."""
        return Session(self._lm, self.messages, self._options, self._dropped)

    def rewind(self, turns: int = 1) -> None:
        """Takes back the last messages of the user, with their replies."""
        questions = self._questions()
        if whole("turns", turns, 0, len(questions)):
            del self.messages[questions[-turns] :]
            self._dropped = min(self._dropped, len(questions) - turns)

    def save(self, path: FilePath) -> None:
        """Writes the messages with their keys and values, in the form of `gemma3n chat --session`."""
        # The engine saves its latest prefix, which may be another conversation's.
        ids = self._lm.encode_chat(self._prompt(""))[: self._lm._engine().scheduler.limit]
        self._lm.generate(ids, max_tokens=0)
        self._lm.save_cache(
            path, {"messages": self.messages} | ({"dropped_turns": self._dropped} if self._dropped else {})
        )

    def _add_turn(self, text: str, reply: str) -> None:
        self.messages += [_user(text), {"role": "assistant", "content": reply}]

    def _questions(self) -> list[int]:
        return [index for index, message in enumerate(self.messages) if message["role"] == "user"]

    def _prompt(self, text: str) -> list[Message]:
        return without_turns([*self.messages, _user(text)], self._dropped)


def without_turns(messages: list[Message], count: int) -> list[Message]:
    """Leaves out the first `count` questions and their replies, but never the last question."""
    questions = [i for i, message in enumerate(messages) if message["role"] == "user"]
    return messages[: questions[0]] + messages[questions[min(count, len(questions) - 1)] :]


def _user(text: str) -> Message:
    return {"role": "user", "content": text}
