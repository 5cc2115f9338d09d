"""The tools of one request, checked, and the grammar that keeps the model's calls valid."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...errors import InvalidArgument
from .bare import bare_rules
from .schemas import closed
from .syntax import CallSyntax

MAX_TOOLS, MAX_CALLS = 512, 32
_NAME = re.compile(r"[\w.:/-]{1,128}", re.A)
_ANY_TEXT = r"TEXT: /(?s:.*)/"


@dataclass(frozen=True, eq=False)
class Toolbox:
    tools: list[dict[str, Any]]  # in OpenAI's shape
    syntax: CallSyntax
    choice: str  # "auto", "required", or "named"
    allowed: tuple[str, ...]
    is_parallel: bool

    @classmethod
    def checked(cls, tools: Any, choice: Any, parallel: Any, syntax: Callable[[], CallSyntax]) -> "Toolbox | None":
        """None if no tool may be called."""
        if not isinstance(tools, list | tuple | None) or len(tools or ()) > MAX_TOOLS:
            raise InvalidArgument(f"tools must be a list of up to {MAX_TOOLS} tools")
        if parallel not in (None, True, False):
            raise InvalidArgument(f"parallel_tool_calls must be true or false, not {parallel!r:.40}")
        checked = [_checked_tool(tool, index) for index, tool in enumerate(tools or ())]
        names = tuple(tool["function"]["name"] for tool in checked)
        if len(set(names)) < len(names):
            raise InvalidArgument(f"two tools have the name {max(names, key=names.count)}")
        if choice == "none" or (choice in (None, "auto") and not checked):
            return None
        if choice in (None, "auto", "required") and checked:
            return cls(checked, syntax(), choice or "auto", names, parallel is not False)
        match choice:
            case {"function": {"name": str(name)}} if name in names:
                return cls(checked, syntax(), "named", (name,), False)
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as some}}:
                allowed = tuple(_checked_tool(tool, index)["function"]["name"] for index, tool in enumerate(some))
                if set(allowed) <= set(names):
                    return cls(checked, syntax(), mode, allowed, parallel is not False)
        forms = '"auto", "none", "required" or {"type": "function", "function": {"name": NAME}}'
        raise InvalidArgument(f"tool_choice must be {forms} among the tools {list(names)!s:.200}, not {choice!r:.100}")

    def grammar(self, embed: Callable[..., str], answer: Mapping[str, Any] | None) -> str:
        """In llguidance's Lark. embed(schema, is_strict) makes a rule. answer: the schema of a plain reply."""
        syntax, quoted = self.syntax, json.dumps
        functions = [tool["function"] for tool in self.tools if tool["function"]["name"] in self.allowed]
        heads = [f"{quoted(each['name'] + syntax.middle)} arguments_{i}" for i, each in enumerate(functions)]
        rules = [f"call: {' | '.join(heads)}", _ANY_TEXT, f"lead[lazy]: TEXT {quoted(syntax.trigger)}"]
        for i, function in enumerate(functions):
            schema, as_json = closed(function["parameters"]), partial(embed, is_strict=bool(function.get("strict")))
            whole = as_json(schema)  # which checks it too
            rules += (
                bare_rules(f"arguments_{i}", syntax.quote, schema, as_json)
                if syntax.quote
                else [f"arguments_{i}: {whole}"]
            )
        more = f"({quoted(syntax.between)} call){{0,{MAX_CALLS - 1}}}" if self.is_parallel and syntax.between else ""
        rules.append(
            f"rest: {quoted(syntax.opening.removeprefix(syntax.trigger))} call {more} {quoted(syntax.closing)}"
        )
        # After a call the model is free, and the reader ends the reply unless it begins another.
        rules.append("calls: rest" + " (lead rest)* TEXT" * (self.is_parallel and syntax.repeats))
        at_once = f"{quoted(syntax.trigger)} calls"
        if self.choice != "auto":
            start = at_once
        elif answer is not None:
            start = f"{at_once} | {embed(answer, True)}"
        elif syntax.may_follow_text:
            start = "TEXT | lead calls"
        else:
            start = f"OTHER | {at_once}"
            rules.append(f"OTHER: TEXT & ~({quoted(syntax.trigger)} TEXT)")
        return "\n".join([f"start: {start}", *rules])


def _checked_tool(tool: Any, index: int) -> dict[str, Any]:
    function = (
        tool.get("function") if isinstance(tool, Mapping) and tool.get("type", "function") == "function" else None
    )
    if not isinstance(function, Mapping) or not _NAME.fullmatch(
        name if isinstance(name := function.get("name"), str) else ""
    ):
        form = '{"type": "function", "function": {"name": "get_time", "description": ..., "parameters": SCHEMA}}'
        raise InvalidArgument(f"tool {index} must be like {form}, not {tool!r:.100}")
    parameters = function.get("parameters") or {"properties": {}}
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise InvalidArgument(f"the parameters of the tool {name} must be the JSON schema of an object")
    given = {key: value for key, value in function.items() if value is not None}
    try:
        return json.loads(
            json.dumps({"type": "function", "function": given | {"parameters": {"type": "object", **parameters}}})
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"the tool {name} is not valid JSON: {error}") from None
