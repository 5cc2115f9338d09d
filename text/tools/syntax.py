"""The syntax of a model's tool calls, which is learnt by having its chat template render a probe call."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ...errors import ChatTemplateError

_NAME = "probe_function"
_DESCRIPTION = "It only probes."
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
        tag = _TAG.match(self.opening)
        return tag[0] if tag else self.opening

    @property
    def may_follow_text(self) -> bool:
        """Without a tag, a call could not be told from JSON in the middle of a reply."""
        return bool(_TAG.match(self.opening))

    def written(self, name: str, arguments: Any) -> str:
        return f"{self.opening}{name}{self.middle}{json.dumps(arguments, ensure_ascii=False)}{self.closing}"


# For a template without a syntax of its own. Many models have seen this one in training.
COMMON = CallSyntax('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", repeats=True)


def learn_syntax(render: Render, before_stop: Callable[[str], str]) -> CallSyntax | None:
    """The template's syntax, or None if it does not show the tools or writes calls that we cannot read.

    before_stop: cuts a text at the end of its turn.
    """
    parameters = {"type": "object", "properties": {"probe_key": {"type": "integer", "description": "A number."}}}
    tools = [{"type": "function", "function": {"name": _NAME, "description": _DESCRIPTION, "parameters": parameters}}]
    question = {"role": "user", "content": "Go"}

    def reply(calls: int, value: object = 1) -> str:
        """What the template writes for a reply with so many probe calls. Empty if it does not show the tools."""
        call = {"id": "call00001", "type": "function", "function": {"name": _NAME, "arguments": {"probe_key": value}}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call] * calls}
        prompt = render([question], ask=True, tools=tools)
        whole = render([question, answer], ask=False, tools=tools)
        if _DESCRIPTION not in prompt:
            return ""
        common = os.path.commonprefix([prompt, whole])  # noqa: RUF071 (these are not paths)
        common = re.sub("<[^<>]*$", "", common)  # two different tags may begin alike
        return before_stop(_EMPTY_THOUGHT.sub("", whole[len(common) :])).strip()

    syntax = None
    with suppress(ChatTemplateError):
        one_call = _CALL.split(reply(1))  # the text before the name, before the arguments, and after them
        if len(one_call) != 3 or not one_call[0]:
            return None
        opening, middle, closing = one_call
        bare_string = _BARE_STRING.search(reply(1, "probe_text"))
        if not bare_string and '"probe_key"' not in reply(1):
            return None
        syntax = CallSyntax(opening, middle, closing, quote=bare_string[1] if bare_string else None)
        two_calls = _CALL.split(reply(2))  # a template that allows only one call raises here
        if len(two_calls) == 5:
            between = two_calls[2]
            if re.fullmatch(rf"{re.escape(closing)}\s*{re.escape(opening)}", between):
                syntax = replace(syntax, repeats=syntax.may_follow_text)
            else:
                syntax = replace(syntax, between=between)
    return syntax
