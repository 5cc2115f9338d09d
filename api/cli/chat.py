import importlib
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..errors import InvalidArgument, PromptTooLong
from ..lm import LM
from ..text.files import decode_text
from .common import load_with_options, note, report

Message = dict[str, str]


def run(args: Namespace) -> None:
    lm, options = load_with_options(args)
    messages = _resume(lm, args.session)
    if args.system is not None:
        messages = [{"role": "system", "content": args.system}, *(m for m in messages if m["role"] != "system")]
    lm.encode_chat([*messages, {"role": "user", "content": "Hi"}])  # a missing template fails before anyone types
    _save(lm, args.session, messages)  # and so does a path that cannot be written
    if sys.stdin.isatty():
        note("Ctrl-C stops a reply, /clear starts over, and Ctrl-D or /exit leaves. End a line with \\ to continue it.")
    for text in _user_turns():
        if text in ("/exit", "/quit"):
            return
        if text == "/clear":
            messages = [message for message in messages if message["role"] == "system"]
        else:
            asked = [*messages, {"role": "user", "content": text}]
            try:
                reply = _reply(lm, asked, options)
            except PromptTooLong as error:
                if not sys.stdin.isatty():
                    raise
                note(f"gemma3n: error: {error}. Type /clear, or restart with --context-shift")
                continue
            messages = messages if reply is None else [*asked, {"role": "assistant", "content": reply}]
        _save(lm, args.session, messages)


def _resume(lm: LM, path: str | None) -> list[Message]:
    if not path or not os.path.exists(os.path.expanduser(path)):
        return []
    messages = lm.load_cache(path).get("messages")
    if not isinstance(messages, list):
        raise InvalidArgument(f"{path} is a prompt cache, not a chat session")
    note(f"[resumed {len(messages)} messages from {path}]")
    return messages


def _save(lm: LM, path: str | None, messages: list[Message]) -> None:
    if path:
        lm.save_cache(path, {"messages": messages})


def _user_turns() -> Iterator[str]:
    pending: list[str] = []
    for line in _typed_lines(pending) if sys.stdin.isatty() else _piped_lines():
        pending.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            text, pending[:] = "\n".join(pending).strip(), []
            if text:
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
    for line in sys.stdin.buffer:
        whole = line + sys.stdin.buffer.read() if line.startswith((b"\xff\xfe", b"\xfe\xff")) else line  # UTF-16
        yield from decode_text(whole, "the input").removesuffix("\n").split("\n")


def _reply(lm: LM, messages: list[Message], options: dict[str, Any]) -> str | None:
    """Streams the reply. If Ctrl-C cuts it short, the part that was written stands; None if there is none."""
    written = ""
    try:
        for piece in lm.stream(messages, **options):
            written += piece.text
            print(piece.text, end="\n" if piece.result else "", flush=True)
            if piece.result:
                report(piece.result)
    except KeyboardInterrupt:
        print(flush=True)
        note("[interrupted]")
        return written or None
    return written
