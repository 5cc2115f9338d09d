"""The layouts of a training record, each read as a text or a conversation."""

import json
import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ...convert import warn
from ...errors import InvalidArgument
from ...text.parts import KINDS, is_medium, medium_of
from ...text.prompt import Prompt

LAYOUTS = 'a record has "messages", "prompt" and "completion", "text", "conversations", or "instruction" and "output"'


class Record(NamedTuple):
    where: str  # for messages: the file and the line
    content: str | list[Any] | Prompt  # a text, a conversation, or tokens as they are
    complete: bool = True  # whether the model should learn to stop after it


def field_name(key: object) -> str:
    return str(key).strip().lower()


def find_layout(keys: Iterable[object]) -> tuple[str, ...] | None:
    """The first layout whose fields are all among `keys`."""
    names = set(map(field_name, keys))
    return next((fields for fields in _READERS if names.issuperset(fields)), None)


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and any(
        isinstance(item, Mapping) and ("role" in item or item.keys() >= {"from", "value"}) for item in value
    )


def record_of(where: str, value: Any) -> Record:
    try:
        return Record(where, _content(_plain(value)))
    except InvalidArgument as error:
        raise InvalidArgument(f"{where}: {error}") from None


def _content(value: Any) -> str | list[Any] | Prompt:
    if isinstance(value, str | Prompt):
        return value
    if is_conversation(value):
        return _messages({"messages": value})
    if not isinstance(value, Mapping):
        raise InvalidArgument(f"{LAYOUTS}, but this is {value!r:.60}")
    row = {field_name(key): _plain(cell) for key, cell in value.items()}
    # A table of mixed layouts has empty cells. Where no layout is filled in, the reader names the empty one.
    layout = find_layout(name for name, cell in row.items() if cell not in (None, "")) or find_layout(row)
    if layout is None:
        raise InvalidArgument(f"{LAYOUTS}, but this one has {list(value)!r:.100}")
    content = _READERS[layout](row)
    return content if isinstance(content, str) else _with_media(content, row)


def _with_media(messages: list[Any], row: dict[str, Any]) -> list[Any]:
    """Each of TRL's empty parts, and each <image> or <audio> in a text, stands for the next entry of that column."""
    columns = {kind: deque(_column(row, kind)) for kind in KINDS}
    marks = "|".join(f"<{kind}>" for kind in KINDS if columns[kind])

    def filled(part: Any) -> Any:
        if is_medium(part) and medium_of(part, "").source is None and columns.get(part["type"]):
            return {**part, part["type"]: columns[part["type"]].popleft()}
        return part

    def with_parts(message: Any) -> Any:
        content = message.get("content") if isinstance(message, Mapping) else None
        if marks and isinstance(content, str) and len(pieces := re.split(f"({marks})", content)) > 1:
            content = [{"type": x[1:-1]} if i % 2 else {"type": "text", "text": x} for i, x in enumerate(pieces) if x]
        return message | {"content": list(map(filled, content))} if isinstance(content, list) else message

    messages = list(map(with_parts, messages))
    for kind in filter(columns.get, KINDS):
        warn(f'some records have an {kind} that is left out. Mark its place with <{kind}> or {{"type": "{kind}"}}')
    return messages


def _column(row: dict[str, Any], kind: str) -> list[Any]:
    name = f"{kind}s" if row.get(f"{kind}s") else kind
    if not (cell := row.get(name)):
        return []
    return _list(row, name) if isinstance(cell, list) or (isinstance(cell, str) and cell.startswith('["')) else [cell]


def _plain(value: Any) -> Any:
    """pandas gives NaN for an empty cell, and an array for a list."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and math.isnan(value) else value


def _text(row: dict[str, Any], name: str = "text") -> str:
    if not isinstance(text := row.get(name), str):
        raise InvalidArgument(f'"{name}" must be text, ' + ("but is empty" if text is None else f"not {text!r:.60}"))
    return text


def _list(row: dict[str, Any], name: str) -> list[Any]:
    value = row[name]
    if isinstance(value, str):  # as a CSV cell holds one
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise InvalidArgument(f'"{name}" must be a list, or one written as JSON, not {value!r:.60}') from None
    if not isinstance(value, list | tuple):
        raise InvalidArgument(f'"{name}" must be a list, not {value!r:.60}')
    return list(map(_plain, value))


def _messages(row: dict[str, Any], name: str = "messages") -> list[Any]:
    return list(map(_message, _list(row, name)))


def _message(turn: Any) -> Any:
    """The chat template checks it, and knows ShareGPT's roles."""
    if not isinstance(turn, Mapping):
        return turn
    if turn.get("role") is None and "from" in turn:
        return {"role": turn["from"], "content": turn.get("value")}
    return {key: _plain(value) for key, value in turn.items()}


def _turns(row: dict[str, Any], name: str, role: str) -> list[Any]:
    """A field that holds one message's text or parts, or whole messages."""
    if is_conversation(row[name]):
        return _messages(row, name)
    return [{"role": role, "content": row[name] if isinstance(row[name], list) else _text(row, name)}]


def _system(row: dict[str, Any]) -> list[Any]:
    return _turns(row, "system", "system") if row.get("system") else []


def _after_system(row: dict[str, Any], messages: list[Any]) -> list[Any]:
    """Some data sets repeat a conversation's own system message in a column."""
    has_own = any(isinstance(message, Mapping) and message.get("role") == "system" for message in messages)
    return messages if has_own else _system(row) + messages


def _chat(row: dict[str, Any]) -> list[Any]:
    return _after_system(row, _messages(row))


def _prompt_and_completion(row: dict[str, Any]) -> list[Any]:
    return _after_system(row, _turns(row, "prompt", "user") + _turns(row, "completion", "assistant"))


def _sharegpt(row: dict[str, Any]) -> list[Any]:
    return _after_system(row, _messages(row, "conversations"))


def _alpaca(row: dict[str, Any]) -> list[Any]:
    history = _list(row, "history") if row.get("history") else []
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise InvalidArgument(f'"history" must be a list of [question, reply] pairs, not {history!r:.60}')
    question = [_text(row, "instruction"), "" if row.get("input") is None else _text(row, "input")]
    pairs = [*history, ("\n\n".join(filter(None, question)), _text(row, "output"))]
    roles = ("user", "assistant")
    return _system(row) + [{"role": r, "content": text} for pair in pairs for r, text in zip(roles, pair, strict=True)]


# In order of preference. Beside ShareGPT's or Alpaca's fields, "text" is what the author rendered from them.
_READERS: dict[tuple[str, ...], Callable[[dict[str, Any]], str | list[Any]]] = {
    ("messages",): _chat,
    ("prompt", "completion"): _prompt_and_completion,
    ("text",): _text,
    ("conversations",): _sharegpt,
    ("instruction", "output"): _alpaca,
}
