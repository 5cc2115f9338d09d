"""Chat messages as people and frameworks write them, checked and brought to one form."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ..errors import InvalidArgument

Messages = Sequence[Mapping[str, Any]]
Message = dict[str, Any]
Content = str | list[dict[str, Any]]  # a text, or parts such as {"type": "text", "text": "Hi"}

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "model", "gpt", "chatgpt", "ai", "bot", "chatbot"),
    "tool": ("tool",),
}
_STANDARD_ROLES = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}
_MAX_NESTING = 64


def standard_role(written: str) -> str | None:
    return _STANDARD_ROLES.get(written.strip().lower())


def checked_messages(messages: Messages, template_roles: Collection[str]) -> list[Message]:
    """A copy in plain lists and dicts. template_roles: those that the template names, which may be its own."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InvalidArgument('a chat is a non-empty list of messages such as {"role": "user", "content": "Hi"}')
    checked = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InvalidArgument(f'message {index} needs a "role" and a "content"')
        role = _role(message["role"], index, template_roles)
        _check_content(message.get("content"), index)
        checked.append({**message, "role": role})
    return map_strings(checked, str)


def _role(written: str, index: int, template_roles: Collection[str]) -> str:
    standard = standard_role(written)
    if written in template_roles and standard not in template_roles:
        return written
    if standard is None:  # many templates would write any word as a role, and the model would not know it
        raise InvalidArgument(f"message {index} has the role {written!r:.40}; use system, user or assistant")
    return standard


def _check_content(content: object, index: int) -> None:
    if not isinstance(content, str | list):
        raise InvalidArgument(f'the "content" of message {index} must be text, not {content!r:.40}')
    for part in content if isinstance(content, list) else ():
        if not _is_text_part(part):
            is_media = isinstance(part, Mapping) and re.search("image|audio|video", str(part.get("type")))
            form = f'a part is {{"type": "text", "text": "Hi"}}, not {part!r:.60}'
            why = "images and audio are not supported" if is_media else form
            raise InvalidArgument(f'the "content" of message {index} must be text; {why}')


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def text_of(content: Content) -> str:
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def with_one_system_message(messages: list[Message], keep_later: bool) -> list[Message]:
    """Joins the system messages into a first one. keep_later: those that follow another role stay where they are."""
    system: list[Message] = []
    others: list[Message] = []
    for message in messages:
        moves = message["role"] == "system" and not (keep_later and others)
        (system if moves else others).append(message)
    if not system:
        return others
    content = system[0]["content"]
    # Gemma's template reads only the first part of a system message.
    if len(system) > 1 or (isinstance(content, list) and len(content) != 1):
        content = "\n\n".join(text_of(message["content"]) for message in system)
    return [system[0] | {"content": content}, *others]


def map_strings(value: Any, change: Callable[[str], str], room: int = _MAX_NESTING) -> Any:
    if not room:
        raise InvalidArgument(f"the messages are nested more than {_MAX_NESTING} deep")
    if isinstance(value, Mapping):
        return {map_strings(key, change): map_strings(item, change, room - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change, room - 1) for item in value]
    return change(value) if isinstance(value, str) else value
