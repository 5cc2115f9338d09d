import importlib
import json
import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

from ...errors import Error, InvalidArgument, PromptTooLong
from ...lab.session import Session, reserved
from ...text.files import decode_text, user_path
from ...text.messages import Content
from ..lm import LM
from .common import load_with_options, note, report

_HELP = (
    "Ctrl-C stops a reply, /clear starts over, and Ctrl-D or /exit leaves. End a line with \\ to continue it.\n"
    "/image FILE and /audio FILE add a file to your next message."
)


def run(args: Namespace) -> None:
    if sys.stdin is None:
        raise InvalidArgument("stdin is closed, so there are no messages to answer")
    with reserved(args.session) if args.session else nullcontext():  # first: a refusal should not wait for a download
        lm, options = load_with_options(args)
        _converse(_open_session(lm, options, args), args.session)


def _open_session(lm: LM, options: dict[str, Any], args: Namespace) -> Session:
    file = user_path(args.session) if args.session else None
    if file and file.exists() and file.stat().st_size:  # `mktemp` makes an empty one
        session = lm.load_session(file, **options)
        note(f"[resumed {len(session.messages)} messages from {args.session}]")
    else:
        session = lm.session(**options)
    if args.system is not None:
        others = [message for message in session.messages if message["role"] != "system"]
        session.messages = [{"role": "system", "content": args.system}, *others]
    if not args.context_shift:
        session.dropped_turns = 0
    lm.encode_chat([*session.messages, {"role": "user", "content": "Hi"}])  # a refusal comes before anyone types
    return session


def _converse(session: Session, path: str | None) -> None:
    if path:
        session.save(path)  # a file that cannot be replaced fails before anyone types
    if sys.stdin.isatty():
        note(_HELP)
    attached: list[dict[str, Any]] = []
    for text in _user_turns():
        command, _, rest = text.partition(" ")
        if text in ("/exit", "/quit"):
            return
        if text == "/help":
            note(_HELP)
        elif text == "/clear":
            session.clear()
            attached = []
        elif command in ("/image", "/audio"):
            attached += _attachment(session, command[1:], rest.strip())
        else:
            _answer(session, [*attached, {"type": "text", "text": text}] if attached else text)
            attached = []
        if path:
            session.save(path)


def _attachment(session: Session, kind: str, typed: str) -> list[dict[str, Any]]:
    try:
        if not typed:
            raise InvalidArgument(f"/{kind} needs a file, as in /{kind} FILE")
        parts = session._inline([{"type": kind, kind: _path(typed)}])
    except Error as error:
        if not sys.stdin.isatty():
            raise
        note(f"gemma3n: error: {error}")
        return []
    note(f"[{typed} goes with your next message]")
    return parts


def _path(typed: str) -> str:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    with suppress(ValueError):
        if not os.path.exists(user_path(typed)) and len(words := shlex.split(typed)) == 1:
            return words[0]
    return typed


def _answer(session: Session, text: Content) -> None:
    try:
        report(session.send(text))
    except KeyboardInterrupt:
        print(flush=True)
        note("[interrupted]")
    except PromptTooLong as error:
        if not sys.stdin.isatty():
            raise
        note(f"gemma3n: error: {error}. Type /clear, or restart with --context-shift")


def _user_turns() -> Iterator[str]:
    pending: list[str] = []
    for line in _typed_lines(pending) if sys.stdin.isatty() else _piped_lines():
        pending.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            text, pending[:] = "\n".join(pending).strip(), []
            if text:
                yield text
    if not sys.stdin.isatty() and (text := "\n".join(pending).strip()):
        yield text


def _typed_lines(pending: list[str]) -> Iterator[str]:
    with suppress(ImportError):
        importlib.import_module("readline")  # gives input() line editing and history
    while True:
        try:
            prompt = ". " if pending else "> "
            if not sys.stdout.isatty():
                print(prompt, end="", file=sys.stderr, flush=True)
            yield input(prompt if sys.stdout.isatty() else "")
        except KeyboardInterrupt:
            pending.clear()
            note("\n[Ctrl-D or /exit leaves]")
        except EOFError:
            note("")
            return


def _piped_lines() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        whole = line if json.detect_encoding(line).startswith("utf-8") else line + sys.stdin.buffer.read()
        yield from decode_text(whole, "the input", first_line=number).removesuffix("\n").split("\n")
