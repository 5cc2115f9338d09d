"""Chat options: tools, thinking and template variables, which shape a prompt along with its messages."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from ..errors import InvalidArgument
from .messages import map_strings
from .tools.config import ToolConfig
from .tools.syntax import CallSyntax

THINKING = "enable_thinking"  # the template variable that switches reasoning on
_RESERVED = ("messages", "add_generation_prompt", "bos_token", "eos_token", "tools")


class ChatOptions(TypedDict, total=False):
    """The keyword arguments that a caller gives. `ChatSettings` is their checked form."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
    thinking: bool | None


@dataclass(frozen=True)
class ChatSettings:
    ask: bool = True  # whether the prompt opens the next reply
    special: bool = False  # whether markers in the messages are tokens
    mends: bool = False  # whether to rearrange turns that the template would reject or lose
    continues: bool = False  # whether the model continues the last message, which is the assistant's
    tool_config: ToolConfig | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # for the template

    @classmethod
    def checked(cls, given: Mapping[str, Any], special: bool, syntax: Callable[[], CallSyntax]) -> "ChatSettings":
        """given: a call's options, of which this reads the `ChatOptions`. syntax: called only if there are tools."""
        variables = given.get("chat_template_kwargs") or {}
        continues = given.get("continue_final_message")
        thinking = given.get("thinking")
        if not isinstance(variables, Mapping) or not all(isinstance(key, str) for key in variables):
            raise InvalidArgument(f"chat_template_kwargs must be a dict of names, not {variables!r:.80}")
        if reserved := [name for name in _RESERVED if name in variables]:
            raise InvalidArgument(f"chat_template_kwargs cannot set {reserved[0]}")
        if continues not in (None, True, False):
            raise InvalidArgument(f"continue_final_message must be true or false, not {continues!r:.40}")
        if continues and given.get("schema") is not None:
            raise InvalidArgument("a schema describes a whole reply, so it cannot go with continue_final_message")
        if thinking not in (None, True, False):
            raise InvalidArgument(f"thinking must be true or false, not {thinking!r:.40}")
        if thinking is not None:
            variables = {**variables, THINKING: bool(thinking)}
        tool_config = ToolConfig.checked(
            given.get("tools"), given.get("tool_choice"), given.get("parallel_tool_calls"), syntax
        )
        return cls(
            ask=True,
            special=special,
            mends=True,
            continues=bool(continues),
            tool_config=tool_config,
            variables=map_strings(variables, str),
        )
