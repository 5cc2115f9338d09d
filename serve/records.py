"""A batch job's lines: what one asks for, and the line that answers it."""

import json
import zlib
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from ..engine.requests import GenerationRequest
from ..errors import Error, InvalidArgument
from ..files.json_lines import parse_json_line, whole_numbers
from ..text.chat_columns import CHAT_COLUMNS, chat_options_in
from ..text.chat_options import THINKING
from ..text.media_columns import is_blank, refuse_media_columns, with_media
from ..text.reader import is_chat
from .line_fields import CHAT_OPTIONS, OPTIONS, check_keys
from .served import Served

VERSION = 2  # of an output line; those of version 1 do not say
FOR_PLAIN_PROMPTS = dict.fromkeys(CHAT_OPTIONS)  # the flags set these for chats alone
_REPORTED = ("text", "finish_reason", "prompt_tokens", "tokens", "logprobs")
_REPORTED_IF_ANY = ("top_logprobs", "reasoning", "tool_calls")


class Line(NamedTuple):
    number: int
    text: str

    @property
    def checksum(self) -> str:
        """Ties a result to its input, so that a job is never resumed on another."""
        return f"{zlib.crc32(self.text.strip().encode(errors='surrogateescape')):08x}"


@dataclass
class Task:
    head: dict[str, Any]
    request: GenerationRequest | None = None
    error: Exception | None = None

    @classmethod
    def of(cls, line: Line, served: Served, defaults: dict[str, Any]) -> "Task":
        origin = {"line": line.number, "checksum": line.checksum, "version": VERSION}
        task = cls(origin | {"model": served.name, "weights": served.weights})
        try:
            record = parse_json_line(line.text)
            if not isinstance(record, dict):
                raise InvalidArgument('a line is an object such as {"prompt": "Once upon"} or {"messages": [...]}')
            task.head |= {name: _checked_id(record[name]) for name in ("id", "custom_id") if name in record}
            task.request = _request(record, line.number, served, defaults)
        except Error as error:
            task.error = error
        return task

    @property
    def done(self) -> bool:
        return self.request is None or self.request.done

    def output(self) -> str:
        if self.request is None or self.request.error:
            error = self.request.error if self.request else self.error
            message = f"line {self.head['line']}: {error}"
            return json.dumps(self.head | {"error": message, "error_type": type(error).__name__})
        result = asdict(self.request.result)
        fields = {name: result[name] for name in _REPORTED}
        fields |= {name: result[name] for name in _REPORTED_IF_ANY if result[name]}
        return json.dumps(self.head | fields)


def _checked_id(value: Any) -> Any:
    try:
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        raise InvalidArgument("the id holds Infinity or is nested too deep, so JSON cannot repeat it") from None
    return value


def _request(record: dict[str, Any], number: int, served: Served, defaults: dict[str, Any]) -> GenerationRequest:
    record = {key: value for key, value in record.items() if value is not None}  # as a table's empty cells
    check_keys(record)
    if ("messages" in record) == ("prompt" in record):
        raise InvalidArgument('a line needs either "prompt" or "messages"')
    own = _own_options(record)
    given = defaults | own
    if "seed" not in own and defaults.get("seed") is not None:  # or every line would draw the same numbers
        given["seed"] = defaults["seed"] * 2**32 + number
    variables = own.get("chat_template_kwargs")
    if "thinking" not in own and isinstance(variables, dict) and THINKING in variables:
        given["thinking"] = None  # the line overrides the flag, under either name
    columns = {key.strip().lower(): value for key, value in record.items()}
    prompt = record["messages"] if "messages" in record else record["prompt"]
    if "messages" in record or is_chat(prompt):  # TRL has a conversation as the prompt
        messages = with_media(prompt, columns) if isinstance(prompt, list) else prompt
        return served.chat_requests(messages, given)[0]
    refuse_media_columns(columns)
    for name in CHAT_OPTIONS:
        if own.get(name):
            raise InvalidArgument(f'{name} goes with "messages", and not with a plain prompt')
    options = served.runtime.options(given | FOR_PLAIN_PROMPTS)
    return served.engine.requests([served.runtime.reader.plain(prompt)], options)[0]


def _own_options(record: dict[str, Any]) -> dict[str, Any]:
    options = whole_numbers({name: record[name] for name in OPTIONS if name in record})
    for name in CHAT_COLUMNS:
        if isinstance(options.get(name), str) and is_blank(options[name]):
            del options[name]
    return options | chat_options_in(record)
