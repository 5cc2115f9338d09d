"""A batch job's lines: what one asks for, and the line that answers it."""

import difflib
import json
import zlib
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from ..engine.request import Request
from ..errors import Error, InvalidArgument
from ..text.lines import parse_json_line, whole_numbers
from .served import Served

VERSION = 2  # of an output line; those of version 1 do not say
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")
OPTIONS: tuple[str, ...] = ("max_tokens", *_SAMPLING, "stop", "ignore_eos", "top_logprobs", "schema")
OPTIONS += ("repeat_penalty", "frequency_penalty", "presence_penalty", "logit_bias", "chat_template_kwargs", "thinking")
FOR_PLAIN_PROMPTS = dict.fromkeys(("chat_template_kwargs", "thinking"))  # which the flags set for chats alone
_REPORTED = ("text", "finish_reason", "prompt_tokens", "tokens", "logprobs")
# Other keys are a data set's own columns. These would be ignored against their author's intent.
_ELSEWHERE = {"n", "max_new_tokens", "max_completion_tokens", "response_format", "json_schema", "stop_sequences"}
_ELSEWHERE |= {"system", "system_prompt", "tools"}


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
    request: Request | None = None
    error: Exception | None = None

    @classmethod
    def of(cls, line: Line, served: Served, defaults: dict[str, Any]) -> "Task":
        origin = {"line": line.number, "checksum": line.checksum, "version": VERSION}
        task = cls(origin | {"model": served.name, "weights": served.weights})
        try:
            record = parse_json_line(line.text)
            if not isinstance(record, dict):
                raise InvalidArgument('a line is an object such as {"prompt": "Once upon"} or {"messages": [...]}')
            task.head |= {"id": _checked_id(record["id"])} if "id" in record else {}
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
        names = _REPORTED + tuple(filter(result.get, ("top_logprobs", "reasoning")))
        return json.dumps(self.head | {name: result[name] for name in names})


def _checked_id(value: Any) -> Any:
    try:
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        raise InvalidArgument("the id holds Infinity or is nested too deep, so JSON cannot repeat it") from None
    return value


def _request(record: dict[str, Any], number: int, served: Served, defaults: dict[str, Any]) -> Request:
    record = {key: value for key, value in record.items() if value is not None}  # as a table's empty cells
    for key in record.keys() - OPTIONS:
        if difflib.get_close_matches(key.lower().replace("-", "_"), [*OPTIONS, *_ELSEWHERE], cutoff=0.9):
            raise InvalidArgument(f"there is no option {key!r}; a line can set {', '.join(OPTIONS)}")
    if (chat := "messages" in record) == ("prompt" in record):
        raise InvalidArgument('a line needs either "prompt" or "messages"')
    given = defaults | whole_numbers({name: record[name] for name in OPTIONS if name in record})
    if "seed" not in record and defaults.get("seed") is not None:  # or every line would draw the same numbers
        given["seed"] = defaults["seed"] * 2**32 + number
    if chat:
        return served.chat_requests(record["messages"], given)[0]
    given |= FOR_PLAIN_PROMPTS
    return served.engine.requests([served.reader.plain(record["prompt"])], served.options(given, None))[0]
