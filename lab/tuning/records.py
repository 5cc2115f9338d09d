"""Training records: the layouts messages, prompt, text, ShareGPT and Alpaca, each read as a text or a conversation."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ...errors import InvalidArgument
from ...text.chat_columns import chat_options_in
from ...text.media_columns import is_blank, refuse_media_columns, with_media
from ...text.messages import standard_role
from ...text.prompt import Prompt
from .fields import NAMES, is_reply, refuse_bad_example, refuse_unusable, with_weights

LAYOUTS = 'a record has "messages", "prompt" and "completion", "text", "conversations", or "instruction" and "output"'


class Record(NamedTuple):
    where: str  # the file and the line, for errors
    content: str | list[Any] | Prompt  # a text, a conversation, or tokens as they are
    complete: bool = True  # whether the model should learn to stop after it
    settings: Mapping[str, Any] = {}  # a conversation's `ChatOptions`


def field_name(key: object) -> str:
    return str(key).strip().lower()


def find_layout(keys: Iterable[object]) -> tuple[str, ...] | None:
    """The first layout whose fields are all among `keys`."""
    names = set(map(field_name, keys))
    return next((fields for fields in _READERS if names.issuperset(fields)), None)


def is_meaningful(name: str) -> bool:
    """Whether a field of this name is read or refused, unlike a data set's own column."""
    optional = ("system", "system_prompt", "input", "history", "image", "images", "audio", "audios")
    return name in optional or name in NAMES or any(name in layout for layout in _READERS)


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and any(
        isinstance(item, Mapping) and ("role" in item or item.keys() >= {"from", "value"}) for item in value
    )


def record_of(where: str, value: Any) -> Record:
    try:
        return _record(where, _plain(value))
    except InvalidArgument as error:
        raise InvalidArgument(f"{where}: {error}") from None


def _record(where: str, value: Any) -> Record:
    if isinstance(value, str | Prompt):
        return Record(where, value)
    if is_conversation(value):
        value = {"messages": value}
    if not isinstance(value, Mapping):
        raise InvalidArgument(f"{LAYOUTS}, but this is {value!r:.60}")
    row = _row(value)
    refuse_unusable(row)
    # A table of mixed layouts has empty cells. Where no layout is filled in, the reader names the empty one.
    layout = find_layout(name for name, cell in row.items() if cell not in (None, "")) or find_layout(row)
    if layout is None:
        raise InvalidArgument(f"{LAYOUTS}, but this one has {list(value)!r:.100}")
    content = _READERS[layout](row)
    if isinstance(content, str):
        return Record(where, content)
    refuse_bad_example(row)
    return Record(where, with_media(with_weights(content), row), settings=chat_options_in(row))


def _row(record: Mapping[Any, Any]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for key, cell in record.items():
        name = "_".join(field_name(key).replace("-", " ").split())  # a spreadsheet's header may say "System Prompt"
        if name == "system_prompt":
            name = "system"
        cell = _plain(cell)
        if is_blank(row.get(name)):
            row[name] = cell
        elif is_meaningful(name) and not is_blank(cell) and cell != row[name]:
            raise InvalidArgument(f'{key!r} is a second, different "{name}"')
    return row


def _plain(value: Any) -> Any:
    """pandas gives NaN for an empty cell, and an array for a list."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return None if isinstance(value, float) and math.isnan(value) else value


def _text(row: dict[str, Any], name: str) -> str:
    text = row.get(name)
    if text is None:
        raise InvalidArgument(f'"{name}" must be text, but is empty')
    if not isinstance(text, str):
        raise InvalidArgument(f'"{name}" must be text, not {text!r:.60}')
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
    """A turn, perhaps in ShareGPT's form, as a message. The chat template checks it, and knows ShareGPT's roles."""
    if not isinstance(turn, Mapping):
        return turn
    if turn.get("role") is None and "from" in turn:
        others = {key: value for key, value in turn.items() if key not in ("from", "value")}
        turn = others | {"role": turn["from"], "content": turn.get("value")}
    # Arrow gives a message every key that any other has, as null.
    message = {key: _plain(value) for key, value in turn.items() if value is not None or key == "content"}
    if isinstance(message.get("thinking"), str):  # the name in gpt-oss's data
        message.setdefault("reasoning_content", message["thinking"])
    return message


def _turns(row: dict[str, Any], name: str, role: str) -> list[Any]:
    """A field that holds one message's text or parts, or whole messages."""
    if is_conversation(row[name]):
        return _messages(row, name)
    return [{"role": role, "content": row[name] if isinstance(row[name], list) else _text(row, name)}]


def _system(row: dict[str, Any]) -> list[Any]:
    return _turns(row, "system", "system") if row.get("system") else []


def _history(row: dict[str, Any]) -> list[Any]:
    pairs = [] if is_blank(row.get("history")) else _list(row, "history")
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise InvalidArgument(f'"history" must be a list of [question, reply] pairs, not {pairs!r:.60}')
    return [message for question, reply in pairs for message in _exchange(question, reply)]


def _require_history_within(row: dict[str, Any], messages: list[Any]) -> None:
    """Beside a whole conversation, "history" may only repeat its turns."""
    contents = [message.get("content") for message in messages if isinstance(message, Mapping)]
    if any(earlier["content"] not in contents for earlier in _history(row)):
        raise InvalidArgument('"history" has turns that the conversation lacks. Write them into it')


def _exchange(question: str, reply: str) -> list[Any]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]


def _after_system(row: dict[str, Any], messages: list[Any]) -> list[Any]:
    """Some data sets repeat a conversation's own system message in a column."""
    column = _system(row)
    own = [each for each in messages if isinstance(each, Mapping) and standard_role(str(each.get("role"))) == "system"]
    if not own:
        return column + messages
    if column and column[0].get("content") != own[0].get("content"):
        raise InvalidArgument('"system" differs from the conversation\'s own system message. Keep one of them')
    return messages


def _plain_text(row: dict[str, Any]) -> str:
    text = _text(row, "text")
    refuse_media_columns(row)
    if find_layout(name for name, cell in row.items() if name != "text" and not is_blank(cell)):
        return text  # which the author rendered from the other fields
    unused = list(chat_options_in(row))
    for name in ("system", "history", "prompt", "completion"):
        if not is_blank(row.get(name)) and str(row[name]) not in text:
            unused.append(name)
    if unused:
        raise InvalidArgument(
            f'"{unused[0]}" cannot go with a plain "text". Write the record as "messages", or rename that column'
        )
    return text


def _chat(row: dict[str, Any]) -> list[Any]:
    messages = _messages(row)
    _require_history_within(row, messages)
    if is_conversation(row.get("prompt")):
        prompt = _messages(row, "prompt")
        if messages[: len(prompt)] != prompt:
            raise InvalidArgument('"prompt" is a conversation that "messages" does not begin with. Keep one of them')
    if is_blank(row.get("completion")) or not messages:
        return _after_system(row, messages)
    completion = _turns(row, "completion", "assistant")
    if not is_reply(messages[-1]):
        return _after_system(row, _as_prompt(messages) + completion)
    # Some data sets repeat the last reply in a column.
    if not is_reply(completion[-1]) or completion[-1].get("content") != messages[-1].get("content"):
        raise InvalidArgument('"completion" differs from the last reply in "messages". Keep one of them')
    return _after_system(row, messages)


def _prompt_and_completion(row: dict[str, Any]) -> list[Any]:
    if not is_blank(row.get("input")) and isinstance(row["prompt"], str) and str(row["input"]) not in row["prompt"]:
        raise InvalidArgument('"input" goes with "instruction" and "output". Write it into "prompt", or rename it')
    prompt = _as_prompt(_history(row) + _turns(row, "prompt", "user"))
    return _after_system(row, prompt + _turns(row, "completion", "assistant"))


def _as_prompt(messages: list[Any]) -> list[Any]:
    """As in TRL, the replies within a prompt are not learnt."""
    return [{"weight": 0} | message if is_reply(message) else message for message in messages]


def _sharegpt(row: dict[str, Any]) -> list[Any]:
    messages = _messages(row, "conversations")
    _require_history_within(row, messages)
    return _after_system(row, messages)


def _alpaca(row: dict[str, Any]) -> list[Any]:
    instruction = _text(row, "instruction")
    extra_input = "" if row.get("input") is None else _text(row, "input")
    question = "\n\n".join(part for part in (instruction, extra_input) if part)
    return _system(row) + _history(row) + _exchange(question, _text(row, "output"))


# In order of preference. Beside ShareGPT's or Alpaca's fields, "text" is what the author rendered from them.
_READERS: dict[tuple[str, ...], Callable[[dict[str, Any]], str | list[Any]]] = {
    ("messages",): _chat,
    ("prompt", "completion"): _prompt_and_completion,
    ("text",): _plain_text,
    ("conversations",): _sharegpt,
    ("instruction", "output"): _alpaca,
}
