"""`gemma3n chat`."""

import os
import shlex
import sys
from argparse import Namespace
from contextlib import closing, nullcontext, suppress
from itertools import count
from typing import Any

from ...errors import Error, InvalidArgument, PromptTooLong
from ...files.reading import user_path
from ...lab.session import Session, inline_part, reserved
from ...text.messages import Content
from ..lm import LM
from .common import load_with_options, note, report
from .terminal import as_command, user_turns

_HELP = """Ctrl-C stops a reply, and Ctrl-D or /exit leaves. End a line with \\ to continue it.
/system TEXT sets the system message, /undo takes back a turn, /retry answers it again, and /clear starts over.
/image FILE and /audio FILE add a file to your next message. To begin a message with a slash, type two."""


def run(args: Namespace) -> None:
    if sys.stdin is None:
        raise InvalidArgument("stdin is closed, so there are no messages to answer")
    with reserved(args.session) if args.session else nullcontext():  # first: a refusal should not wait for a download
        lm, options = load_with_options(args)
        _converse(lm, _open_session(lm, options, args), args.session)


def _open_session(lm: LM, options: dict[str, Any], args: Namespace) -> Session:
    file = user_path(args.session) if args.session else None
    if file and file.exists() and file.stat().st_size:  # `mktemp` makes an empty one
        session = lm.load_session(file, **options)
        note(f"[resumed {len(session.messages)} messages from {args.session}]")
    else:
        session = lm.session(**options)
    if args.system is not None:
        _set_system(session, args.system)
    if not args.context_shift:
        session.dropped_turns = 0
    lm.encode_chat([*session.messages, {"role": "user", "content": "Hi"}])  # a refusal comes before anyone types
    return session


def _converse(lm: LM, session: Session, path: str | None) -> None:
    if path:
        session.save(path)  # a file that cannot be replaced fails before anyone types
    if sys.stdin.isatty():
        note(_HELP)
    attached: list[dict[str, Any]] = []
    with closing(user_turns()) as turns:
        for text in turns:
            command, argument = as_command(text) or (None, text)
            if command in ("exit", "quit"):
                return
            try:
                if command == "clear" and path:
                    _set_aside(session, path)
                _handle(lm, session, attached, command, argument)
                if path:
                    _save(session, path)
            except Error as error:
                if not sys.stdin.isatty():
                    raise
                advice = ". Type /clear, or restart with --context-shift" if isinstance(error, PromptTooLong) else ""
                note(f"gemma3n: error: {error}{advice}")


def _save(session: Session, path: str) -> None:
    """A Ctrl-C that was meant for the reply may come a moment too late."""
    try:
        session.save(path)
    except KeyboardInterrupt:
        session.save(path)


def _set_aside(session: Session, path: str) -> None:
    """Keeps the conversation under the first free name such as PATH.1, because a new one is about to take its file."""
    if all(message["role"] == "system" for message in session.messages):
        return
    names = (f"{user_path(path)}.{number}" for number in count(1))
    copy = next(name for name in names if not os.path.lexists(name))
    session.save(copy)
    note(f"[the conversation so far is kept in {copy}]")


def _handle(lm: LM, session: Session, attached: list[dict[str, Any]], command: str | None, text: str) -> None:
    """Runs a slash command, or else sends the text. attached: the media for the next message."""
    questions = [message["content"] for message in session.messages if message["role"] == "user"]
    match command:
        case None:
            if text.startswith("/") and as_command(text[1:]):
                text = text[1:]  # two slashes stand for one
            content = [*attached, {"type": "text", "text": text}] if attached else text
            attached.clear()
            _answer(session, content)
        case "help" | "?":
            note(_HELP)
        case "clear":
            session.clear()
            attached.clear()
        case "system" if text:
            _set_system(session, text)
        case "system":
            system = [message["content"] for message in session.messages if message["role"] == "system"]
            note(str(system[0]) if system else "[no system message]")
        case "undo" | "retry" if not questions:
            note(f"[there is nothing to {command}]")
        case "undo":
            session.rewind()
            note("[the last turn is taken back]")
        case "retry":
            _retry(session, questions[-1])
        case "image" | "audio" if text:
            attached.append(inline_part(lm.runtime, {"type": command, command: _path(text)}))
            note(f"[{text} goes with your next message]")
        case "image" | "audio":
            raise InvalidArgument(f"/{command} needs a file, as in /{command} FILE")
        case _:
            note(f"[unknown command /{command}, which was not sent. /help lists the commands]")


def _set_system(session: Session, text: str) -> None:
    others = [message for message in session.messages if message["role"] != "system"]
    session.messages = [{"role": "system", "content": text}, *others]


def _retry(session: Session, question: Content) -> None:
    """The old reply stays unless a new one comes."""
    messages = list(session.messages)
    dropped_turns = session.dropped_turns
    session.rewind()
    try:
        _answer(session, question)
    finally:
        if len(session.messages) < len(messages):
            session.messages = messages
            session.dropped_turns = dropped_turns


def _path(typed: str) -> str:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    with suppress(ValueError):
        words = shlex.split(typed)
        if len(words) == 1 and not os.path.exists(user_path(typed)):
            return words[0]
    return typed


def _answer(session: Session, text: Content) -> None:
    try:
        report(session.send(text))
    except KeyboardInterrupt:
        print(flush=True)
        note("[interrupted]")
