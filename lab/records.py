"""Training data as a user gives it: a text, JSON Lines, or a list."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..errors import InvalidArgument
from ..text.files import read_text, user_path

Data = str | os.PathLike[str] | Iterable[Any]
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_FORMS = 'a record has "messages", "prompt" and "completion", or "text"'


class Record(NamedTuple):
    where: str  # for messages: the file and the line
    content: str | list[Any]  # a text, or a conversation
    complete: bool = True  # whether the model should learn to stop after it


def read_records(data: Data) -> list[Record]:
    if isinstance(data, str | os.PathLike):
        records, name = _from_file(data), str(data)
    elif isinstance(data, Iterable) and not isinstance(data, Mapping | bytes):
        records, name = [_record(f"record {i}", value) for i, value in enumerate(data)], "the data"
    else:
        raise InvalidArgument(f"the data must be a path or a list of records, not {data!r:.80}")
    if not records:
        raise InvalidArgument(f"{name} is empty")
    return records


def _from_file(path: str | os.PathLike[str]) -> list[Record]:
    text = read_text(path)
    if user_path(path).suffix.lower() not in _JSON_SUFFIXES and not _looks_like_json(text):
        text = re.sub(r"\A\s*\n", "", text.rstrip())  # blank lines at the ends are an editor's
        return [Record(str(path), text + "\n", complete=False)] if text else []
    decoder, space = json.JSONDecoder(), re.compile(r"[\s\ufeff]*")  # joining files leaves their BOMs inside
    records, line, start, end = [], 1, 0, 0
    while (found := space.match(text, end)) and found.end() < len(text):
        line, start = line + text.count("\n", start, found.end()), found.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            later = getattr(error, "lineno", line)
            noticed = f" (noticed on line {later})" * (later != line)
            problem = getattr(error, "msg", str(error)).removesuffix(" at")
            raise InvalidArgument(f"{path}, line {line}: this is not valid JSON: {problem}{noticed}") from None
        if isinstance(value, list) and value and not _is_conversation(value):  # a whole data set in one array
            records += [
                _record(f"{path}, item {i} of the array that starts on line {line}", item)
                for i, item in enumerate(value, 1)
            ]
        else:
            records.append(_record(f"{path}, line {line}", value))
    return records


def _looks_like_json(text: str) -> bool:
    """By its start or by most of its lines, so that a bad first line is reported and not learnt as prose."""
    opening, lines = re.compile(r'[\s\[]*\{\s*"'), [line for line in text.split("\n") if line.strip()]
    return bool(opening.match(text)) or 2 * sum(bool(opening.match(line)) for line in lines) > len(lines)


def _is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(item, Mapping) and "role" in item for item in value)


def _record(where: str, value: Any) -> Record:
    if isinstance(value, str) or _is_conversation(value):
        value = {"text" if isinstance(value, str) else "messages": value}
    if not isinstance(value, Mapping):
        raise InvalidArgument(f"{where}: {_FORMS}, but this is {value!r:.60}")
    if (messages := value.get("messages")) is not None:
        if not isinstance(messages, list | tuple):
            raise InvalidArgument(f'{where}: "messages" must be a list, not {messages!r:.60}')
        return Record(where, list(messages))
    if value.get("prompt") is not None and value.get("completion") is not None:
        return Record(where, _turns("user", value["prompt"]) + _turns("assistant", value["completion"]))
    if "text" not in value:
        raise InvalidArgument(f"{where}: {_FORMS}, but this one has {list(value)!r:.100}")
    if not isinstance(value["text"], str):
        raise InvalidArgument(f'{where}: "text" must be text, not {value["text"]!r:.60}')
    return Record(where, value["text"])


def _turns(role: str, content: Any) -> list[Any]:
    return list(content) if _is_conversation(content) else [{"role": role, "content": content}]
