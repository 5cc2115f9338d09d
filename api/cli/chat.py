import importlib
import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..errors import InvalidArgument, PromptTooLong
from ..lab.session import Message, without_turns
from ..lm import LM
from ..text.files import decode_text
from .common import load_with_options, note, report, resume

_HELP = "Ctrl-C stops a reply, /clear starts over, and Ctrl-D or /exit leaves. End a line with \\ to continue it."


def run(args: Namespace) -> None:
    lm, options = load_with_options(args)
    messages, dropped = _resume(lm, args.session)
    if args.system is not None:
        messages = [{"role": "system", "content": args.system}, *(m for m in messages if m["role"] != "system")]
    lm.encode_chat([*messages, {"role": "user", "content": "Hi"}])  # a missing template fails before anyone types
    _save(lm, args.session, messages, dropped)  # and so does a path that cannot be written
    if sys.stdin.isatty():
        note(_HELP)
    for text in _user_turns():
        if text in ("/exit", "/quit"):
            return
        if text == "/help":
            note(_HELP)
        elif text == "/clear":
            messages, dropped = [message for message in messages if message["role"] == "system"], 0
            lm.clear_cache()  # or the session file would still hold the conversation's tokens
        else:
            asked = [*messages, {"role": "user", "content": text}]
            dropped = _turns_to_drop(lm, asked, dropped) if args.context_shift else 0
            try:
                reply = _reply(lm, without_turns(asked, dropped), options)
            except PromptTooLong as error:
                if not sys.stdin.isatty():
                    raise
                note(f"gemma3n: error: {error}. Type /clear, or restart with --context-shift")
                continue
            messages = messages if reply is None else [*asked, {"role": "assistant", "content": reply}]
        _save(lm, args.session, messages, dropped)


def _turns_to_drop(lm: LM, messages: list[Message], dropped: int) -> int:
    """At three quarters of the context, it drops down to half. So the next turns find their prefix in the cache."""

    def share(count: int) -> float:
        return len(lm.encode_chat(without_turns(messages, count))) / lm._engine().scheduler.limit

    if share(dropped) <= 0.75:
        return dropped
    earlier = sum(message["role"] == "user" for message in messages) - 1
    return next((count for count in range(dropped, earlier) if share(count) <= 0.5), earlier)


def _resume(lm: LM, path: str | None) -> tuple[list[Message], int]:
    """The messages, and how many of their turns no longer fit the context."""
    if (notes := resume(lm, path)) is None:
        return [], 0
    if not isinstance(notes.get("messages"), list):
        raise InvalidArgument(f"{path} is a prompt cache, not a chat session")
    note(f"[resumed {len(notes['messages'])} messages from {path}]")
    return notes["messages"], notes.get("dropped_turns", 0)


def _save(lm: LM, path: str | None, messages: list[Message], dropped: int) -> None:
    if path:
        lm.save_cache(path, {"messages": messages} | ({"dropped_turns": dropped} if dropped else {}))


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
