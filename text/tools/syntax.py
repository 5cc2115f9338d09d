"""How a model writes a call. Its own way is learnt by having its chat template write one."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ...errors import ChatTemplateError

_NAME, _DESCRIPTION = "probe_function", "It only probes."
_CALL = re.compile(rf'{_NAME}(.*?)\{{\s*(?:"probe_key": ?|probe_key:)1\s*\}}', re.S)
_BARE_STRING = re.compile(r"\{probe_key:(<[^<>]+>)probe_text\1\}")
_EMPTY_THOUGHT = re.compile(r"\s*<think>\s*</think>")
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")

Render = Callable[..., str]  # (messages, ask=, tools=)


@dataclass(frozen=True)
class CallSyntax:
    """A call is: opening, name, middle, arguments, closing."""

    opening: str
    middle: str
    closing: str
    repeats: bool = False  # whether several calls simply follow one another
    between: str | None = None  # or else, if they form one list: from one's arguments to the next's name
    quote: str | None = None  # around a string, where the arguments are not JSON; see grammar.py

    @property
    def trigger(self) -> str:
        """Once the model has written this, it is making a call."""
        return tag[0] if (tag := _TAG.match(self.opening)) else self.opening

    @property
    def may_follow_text(self) -> bool:
        """Without a tag, a call could not be told from JSON in the middle of a reply."""
        return bool(_TAG.match(self.opening))

    def written(self, name: str, arguments: Any) -> str:
        return f"{self.opening}{name}{self.middle}{json.dumps(arguments, ensure_ascii=False)}{self.closing}"


# For a template that has none. Many models have met it in training.
COMMON = CallSyntax('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", repeats=True)


def learn_syntax(render: Render, before_stop: Callable[[str], str]) -> CallSyntax | None:
    """None unless the template shows tools, calls that we can read, and results. before_stop: cuts a turn's end."""
    parameters = {"type": "object", "properties": {"probe_key": {"type": "integer", "description": "A number."}}}
    tools = [{"type": "function", "function": {"name": _NAME, "description": _DESCRIPTION, "parameters": parameters}}]
    question = {"role": "user", "content": "Go"}

    def written(calls: int, value: object = 1) -> str:
        call = {"id": "call00001", "type": "function", "function": {"name": _NAME, "arguments": {"probe_key": value}}}
        asked, answer = render([question], ask=True, tools=tools), {"role": "assistant", "content": ""}
        whole = render([question, answer | {"tool_calls": [call] * calls}], ask=False, tools=tools)
        common = re.sub("<[^<>]*$", "", os.path.commonprefix([asked, whole]))  # noqa: RUF071 (two tags may begin alike)
        return before_stop(_EMPTY_THOUGHT.sub("", whole[len(common) :])).strip() if _DESCRIPTION in asked else ""

    def reply(calls: int) -> list[str]:
        """Its text before, within and after each call."""
        return _CALL.split(written(calls))

    syntax = None
    with suppress(ChatTemplateError):
        if len(one := reply(1)) != 3 or not one[0]:
            return None
        bare = _BARE_STRING.search(written(1, "probe_text"))
        if not (bare or '"probe_key"' in written(1)):
            return None
        syntax = CallSyntax(one[0], one[1], one[2], quote=bare[1] if bare else None)
        if len(two := reply(2)) == 5:  # a template that allows only one raises
            repeats = bool(re.fullmatch(rf"{re.escape(one[2])}\s*{re.escape(one[0])}", two[2]))
            syntax = replace(syntax, repeats=repeats and syntax.may_follow_text, between=None if repeats else two[2])
    return syntax
