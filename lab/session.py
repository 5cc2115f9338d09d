"""A chat session. It holds only messages: their keys and values are in the engine's prefix cache, shared by forks."""

from bisect import bisect_left
from collections.abc import Mapping
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Any

from ..engine.results import Generation
from ..engine.saving.saved import FilePath, holds_weights, peek_notes
from ..errors import BadSavedState, FileAccessError, InvalidArgument
from ..errors.checks import check_int
from ..files.reading import user_path
from ..files.writing import sole_writer
from ..runtime import Runtime
from ..text import Messages
from ..text.messages import Content, Message
from ..text.parts import is_medium, medium_of
from ..text.plural import counted
from .display import Printer, labelled_rows

# For `context_shift`. Both are shares of the room, which is what the system message and the new message leave free.
_LEFT_FOR_REPLY = 0.25  # turns are dropped when less than this is free
_KEPT_AFTER_DROP = 0.5  # dropping many turns at once lets the next few replies find their prefix in the cache


class PrintedGeneration(Generation):
    def __repr__(self) -> str:
        """Without the text, which stands just above it in the cell."""
        return f"Generation({len(self.tokens)} tokens, finish_reason={self.finish_reason!r})"


class Session:
    def __init__(self, runtime: Runtime, messages: Messages, options: Mapping[str, Any], dropped: int = 0) -> None:
        self.messages: list[Message] = [dict(message) for message in messages]
        self._runtime = runtime
        self._options = dict(options)
        self.dropped_turns = dropped  # leading turns that `context_shift` has left out of the prompt
        self._seen_in: dict[Path, object] = {}  # each file's messages, when this session last loaded or saved it
        _refuse_unfit(options)
        # A missing template or a mistyped option fails now, and not at the first message. An unread stream never runs.
        runtime.stream([_user("")], options)

    @classmethod
    def start(cls, runtime: Runtime, system: str | None, options: Mapping[str, Any]) -> "Session":
        if system is not None and not isinstance(system, str):
            raise InvalidArgument(f"the system message must be text, not {system!r:.80}")
        return cls(runtime, [] if system is None else [{"role": "system", "content": system}], options)

    @classmethod
    def load(cls, runtime: Runtime, path: FilePath, options: Mapping[str, Any]) -> "Session":
        messages, dropped = _checked_notes(runtime.engine().load(path), path)
        session = cls(runtime, messages, options, dropped)
        session._seen_in[user_path(path).resolve()] = messages
        return session

    def __repr__(self) -> str:
        return f"Session({counted(len(self._turn_starts()), 'turn')})"

    def _repr_html_(self) -> str:
        rows = [(str(message["role"]), _shown(message["content"])) for message in self.messages]
        return labelled_rows(repr(self), rows)

    def send(self, text: Content, *, echo: bool = True, **options: Any) -> Generation:
        """Adds a message and the model's reply, which with `echo` is printed as it comes.

        text: or a list of parts, as in `chat`. The session keeps its own copy of each image and sound.

        After an interrupt, the message is kept with the partial reply. If the reply had not begun, neither is kept.
        """
        is_parts = isinstance(text, list) and all(isinstance(part, Mapping) for part in text)
        if not isinstance(text, str) and not is_parts:
            raise InvalidArgument(f"a message is text or a list of parts, not {text!r:.80}")
        options = self._options | options
        _refuse_unfit(options)
        checked = self._runtime.options(options, self._runtime.reader.chat_settings(options))
        room = None if checked.passes_context_length else self._runtime.engine().limit
        text = _inline_media(self._runtime, text, room)
        if options.get("tools"):
            raise InvalidArgument("a session holds only the user's turns and the replies. For tools, use chat")
        dropped = self.dropped_turns
        if options.get("context_shift"):
            dropped = self._turns_to_drop(text, options.get("max_tokens"))
        written = ""
        result = Generation()
        printer = Printer()
        if options.get("draft") is None:  # no code of the user's runs between the pieces of this stream
            options["draft"] = "auto"
        stream: Any = self._runtime.stream(self._prompt(text, dropped), options)
        try:
            # A notebook keeps a traceback, which would keep an unclosed stream's place in the engine.
            with closing(stream):
                for piece in stream:
                    written += piece.text
                    if piece.result:
                        result = piece.result
                    if echo:
                        printer.show(piece)
        except KeyboardInterrupt:
            if written:
                self._add_turn(text, written, dropped)
            raise
        self._add_turn(text, written, dropped)
        return PrintedGeneration(**vars(result)) if echo else result

    def fork(self) -> "Session":
        """An independent copy of the conversation. No key or value is copied."""
        fork = Session(self._runtime, self.messages, self._options, self.dropped_turns)
        fork._seen_in = dict(self._seen_in)
        return fork

    def rewind(self, turns: int = 1) -> None:
        """Takes back the last messages of the user, with their replies."""
        starts = self._turn_starts()
        turns = check_int("turns", turns, 0, len(starts))
        if turns:
            del self.messages[starts[-turns] :]
            self.dropped_turns = min(self.dropped_turns, len(starts) - turns)

    def clear(self) -> None:
        """Starts over, with only the system message."""
        self.messages = [message for message in self.messages if message["role"] == "system"]
        self.dropped_turns = 0

    def save(self, path: FilePath, *, force: bool = False) -> None:
        """Writes the messages with their keys and values, in the form of `gemma3n chat --session`.

        force: replaces the file even if it holds another conversation, or is no session at all.
        """
        file = user_path(path).resolve()
        runtime = self._runtime
        engine = runtime.engine()
        with reserved(path):
            if not force:
                self._check_replaceable(file)
            self.messages[:] = [each | {"content": _inline_media(runtime, each["content"])} for each in self.messages]
            chat_settings = runtime.reader.chat_settings(self._options)
            prompt = runtime.reader.chat(self._prompt("", self.dropped_turns), chat_settings).cut(engine.limit)
            if self.messages:  # computes their keys and values again, in case those were evicted
                engine.generate([prompt], runtime.options({"max_tokens": 0}))
            notes: dict[str, Any] = {"messages": self.messages}
            if self.dropped_turns:
                notes["dropped_turns"] = self.dropped_turns
            engine.save(path, notes, prompt.identities() if self.messages else [])
            self._seen_in[file] = peek_notes(file).get("messages")

    def _check_replaceable(self, file: Path) -> None:
        """Nothing that this session has never seen may be erased."""
        if not file.is_file() or not file.stat().st_size:  # `mktemp` makes an empty one
            return
        if refusal := holds_weights(file):  # which not even `force` replaces
            raise refusal
        stored = peek_notes(file).get("messages")
        if not isinstance(stored, list):
            cause = f"{file} exists and is not a session that can be read here, and saving would erase it"
        elif stored in (self._seen_in.get(file), self.messages[: len(stored)]):
            return
        else:
            cause = f"another conversation has saved turns in {file}, and this one would erase them"
        raise FileAccessError(f"{cause}. Save it under another name, or pass force=True")

    def _add_turn(self, text: Content, reply: str, dropped: int) -> None:
        self.messages += [_user(text), {"role": "assistant", "content": reply}]
        self.dropped_turns = dropped

    def _turn_starts(self) -> list[int]:
        """The index of each of the user's messages."""
        return [index for index, message in enumerate(self.messages) if message["role"] == "user"]

    def _prompt(self, text: Content, dropped: int) -> list[Message]:
        """The messages and a new one, without the first `dropped` turns."""
        messages = [*self.messages, _user(text)]
        starts = [*self._turn_starts(), len(self.messages)]
        first_kept = starts[min(dropped, len(starts) - 1)]
        return messages[: starts[0]] + messages[first_kept:]

    def _turns_to_drop(self, text: Content, max_tokens: int | None) -> int:
        """How many leading turns to leave out, so that the new message and its reply fit."""
        reader = self._runtime.reader

        def length(dropped: int) -> int:
            return len(reader.layout(self._prompt(text, dropped), reader.chat_settings(self._options)).ids)

        limit = self._runtime.engine().limit
        turns = len(self._turn_starts())
        shortest = length(turns)
        room = limit - shortest
        reply_limit = limit if max_tokens in (None, -1) else check_int("max_tokens", max_tokens, 0)
        for_reply = min(_LEFT_FOR_REPLY * room, reply_limit)
        if turns == self.dropped_turns or length(self.dropped_turns) + for_reply <= limit:
            return self.dropped_turns

        droppable = turns
        if length(turns - 1) < limit:
            droppable -= 1  # the latest turn stays, since the new message is likely to be about it
        wanted = shortest + _KEPT_AFTER_DROP * room
        # A binary search for the fewest dropped turns that make the prompt short enough.
        return bisect_left(range(droppable), True, self.dropped_turns, key=lambda dropped: length(dropped) <= wanted)


def inline_part(runtime: Runtime, part: dict[str, Any], room: int | None = None) -> dict[str, Any]:
    """An image or a sound as inline data, which no longer depends on its file or object."""
    medium = medium_of(part, "the message")
    return {"type": medium.kind, medium.kind: runtime.towers.inline(medium, room)}


def _refuse_unfit(options: Mapping[str, Any]) -> None:
    if options.get("context") is not None:
        raise InvalidArgument("a session keeps its keys and values in the model's own cache, so it takes no context=")
    if options.get("beams") not in (None, 1):
        raise InvalidArgument("a session shows its reply as it is written, so it takes no beams. Use chat")


def _inline_media(runtime: Runtime, content: Content, room: int | None = None) -> Content:
    if not isinstance(content, list):
        return content
    return [inline_part(runtime, part, room) if is_medium(part) else part for part in content]


def reserved(path: FilePath) -> AbstractContextManager[None]:
    """For the length of the block, no other process or thread can save a session there."""
    return sole_writer(path, "chat")


def _checked_notes(notes: Mapping[str, Any], path: FilePath) -> tuple[list[Message], int]:
    """The messages and the number of dropped turns. `save_cache` lets anyone write any notes."""
    if "messages" not in notes:
        raise BadSavedState(f"{path} is a prompt cache, not a chat session")
    messages = notes["messages"]
    if not isinstance(messages, list) or not all(map(_is_message, messages)):
        raise BadSavedState(f'{path} is not a chat session: its "messages" do not each have a role and a content')
    try:
        dropped = check_int('"dropped_turns"', notes.get("dropped_turns", 0), 0)
    except InvalidArgument as error:
        raise BadSavedState(f"{path} is not a chat session: its {error}") from None
    turns = sum(1 for message in messages if message["role"] == "user")
    return messages, min(dropped, turns)


def _is_message(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    return isinstance(value.get("role"), str) and isinstance(value.get("content"), str | list)


def _shown(content: object) -> str:
    if not isinstance(content, list):
        return str(content)
    return " ".join(f"[{part['type']}]" if is_medium(part) else str(part.get("text")) for part in content)


def _user(text: Content) -> Message:
    return {"role": "user", "content": text}
