"""Earlier tool calls and their results in a conversation, in the form that a template needs."""

import json
from collections.abc import Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any

from ...errors import InvalidArgument
from ..messages import Content, Message, joined, map_strings
from .syntax import COMMON

_MAX_ARGUMENT_DEPTH = 48
_INTRODUCTION = "You can call these functions:"
_INSTRUCTION = (
    'To call one, write:\n<tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call>\n'
    "Its result comes back in <tool_response>. If you need none, just answer."
)


def with_parsed_calls(messages: list[Message]) -> list[Message]:
    """Parses each call's arguments: OpenAI's clients send them as JSON text, and templates expect a dict."""
    parsed = []
    for index, message in enumerate(messages):
        calls = message.get("tool_calls") or []
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        if not calls:
            parsed.append(others)
            continue
        listed = calls if isinstance(calls, list) else [None]
        parsed.append(others | {"tool_calls": [_parsed(call, index) for call in listed]})
    return parsed


def _parsed(call: Any, index: int) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        form = '{"id": ..., "type": "function", "function": {"name": ..., "arguments": ...}}'
        raise InvalidArgument(f"the tool_calls of message {index} must be a list of {form}")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError, InvalidArgument):  # another model's faulty call is shown as it was
            arguments = _decoded(arguments)
    return {**call, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _decoded(arguments: str) -> Any:
    """Raises if the text is not JSON, is nested too deeply for a template, or has half of a surrogate pair."""
    value = json.loads(arguments)
    map_strings(value, lambda text: text.encode().decode(), room=_MAX_ARGUMENT_DEPTH)
    return {} if value is None else value


def in_plain_turns(messages: list[Message], tools: list[dict[str, Any]] | None) -> list[Message]:
    """For a template that knows no tools: they are described in the system message, and results come from the user."""
    turns: list[Message] = []
    messages = _in_order_of_calls(messages)
    for previous, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = joined("\n", "<tool_response>", _escaped(joined("", message["content"])), "</tool_response>")
            earlier = turns.pop()["content"] if previous.get("role") == "tool" else ""
            turns.append({"role": "user", "content": joined("\n", earlier, result)})
        elif calls := message.get("tool_calls"):
            written = (COMMON.written(**call["function"]) for call in calls)
            turns.append({"role": message["role"], "content": joined("\n", message["content"], *written)})
        else:
            turns.append(message)
    if not tools:
        return turns
    described = [{key: value for key, value in tool["function"].items() if key != "strict"} for tool in tools]
    lines = [_INTRODUCTION, *(json.dumps(each, ensure_ascii=False) for each in described), _INSTRUCTION]
    place = next((i for i, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    return [*turns[:place], {"role": "system", "content": "\n".join(lines)}, *turns[place:]]


def _in_order_of_calls(messages: list[Message]) -> list[Message]:
    """Sorts results into the order of their calls. Plain turns have no ids, so only the order pairs them up."""
    ordered: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        calls = ordered[-1].get("tool_calls", []) if is_result and ordered else []
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        ordered += sorted(group, key=lambda message: places.get(str(message.get("tool_call_id")), len(places)))
    return ordered


def _escaped(result: Content) -> Content:
    """Escapes the closing tag in a result, which could otherwise end early and go on as the user's words."""
    if isinstance(result, str):
        return result.replace("</tool_response", "<\\/tool_response")
    return [part | {"text": _escaped(part["text"])} if "text" in part else part for part in result]
