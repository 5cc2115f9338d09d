"""Chat messages as people and frameworks write them, checked and brought to one form."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from ..errors import InvalidArgument
from .parts import Medium, is_medium, medium_of

Messages = Sequence[Mapping[str, Any]]
Message = dict[str, Any]
Content = str | list[dict[str, Any]]  # a text, or parts such as {"type": "text", "text": "Hi"}

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "model", "gpt", "chatgpt", "ai", "bot", "chatbot"),
    "tool": ("tool", "function"),
}
_STANDARD_ROLES = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}
_MAX_NESTING = 64


def standard_role(written: str) -> str | None:
    return _STANDARD_ROLES.get(written.strip().lower())


def checked_messages(
    messages: Messages, template_roles: Collection[str], mends: bool
) -> tuple[list[Message], list[Medium]]:
    """A copy in plain lists and dicts, and its media. Each of those leaves a part {"medium": its index} behind.

    template_roles: those that the template names, which may be its own. mends: whether null content is empty.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InvalidArgument('a chat is a non-empty list of messages such as {"role": "user", "content": "Hi"}')
    checked, media = [], list[Medium]()
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InvalidArgument(f'message {index} needs a "role" and a "content"')
        if key := next((key for key in ("images", "audios") if message.get(key)), None):  # as in Ollama's interface
            raise InvalidArgument(f'message {index} has "{key}", but they must be parts of its "content"')
        if message.get("function_call") and not message.get("tool_calls"):  # OpenAI's older form of one call
            message = {**message, "tool_calls": [message["function_call"]]}
        role = _role(message["role"], index, template_roles)
        given = _given_content(message, role) if mends or message.get("tool_calls") else message.get("content")
        checked.append({**message, "role": role, "content": _content(given, index, media)})
    return map_strings(checked, str), media


def _role(written: str, index: int, template_roles: Collection[str]) -> str:
    standard = standard_role(written)
    if written in template_roles and standard not in template_roles:
        return written
    if standard is None:  # many templates would write any word as a role, and the model would not know it
        raise InvalidArgument(f"message {index} has the role {written!r:.40}; use system, user or assistant")
    return standard


def _given_content(message: Mapping[str, Any], role: str) -> object:
    """Clients write null for a reply that only calls tools or refuses, and for an empty message."""
    if message.get("content") is None and ("content" in message or role == "assistant"):
        return message.get("refusal") or ""
    return message.get("content")


def _content(content: object, index: int, media: list[Medium]) -> object:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidArgument(f'the "content" of message {index} must be text, not {content!r:.40}')
    parts = []
    for part in content:
        if isinstance(part, Mapping) and part.get("type") == "refusal":
            part = {"type": "text", "text": part.get("refusal")}
        if is_medium(part):
            media.append(medium_of(part, f"message {index}"))
        elif not _is_text_part(part):
            forms = 'a part is {"type": "text", "text": "Hi"}, an image or audio'
            raise InvalidArgument(f'the "content" of message {index} must be text; {forms}, not {part!r:.60}')
        parts.append({"medium": len(media) - 1} if is_medium(part) else part)
    return parts


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def text_of(content: Content) -> str:
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def joined(separator: str, *contents: Content) -> Content:
    """Without the empty ones. Parts stay parts if they have keys of their own."""
    given = [content for content in contents if content]
    if all(part.keys() == {"type", "text"} for content in given if isinstance(content, list) for part in content):
        return separator.join(map(text_of, given))
    return [part for each in given for part in (each if isinstance(each, list) else [{"type": "text", "text": each}])]


def alternating(messages: list[Message]) -> list[Message]:
    """For a template that insists on user, assistant, user: neighbours of one role are joined, and the user begins."""
    turns: list[Message] = []
    for role, group in groupby(messages, itemgetter("role")):
        first, *others = group
        if role == "assistant" and all(turn["role"] == "system" for turn in turns):
            turns.append({"role": "user", "content": ""})
        if role == "tool" or any("tool_calls" in message for message in others):
            turns += [first, *others]
        else:
            turns.append(
                first | {"content": joined("\n\n", *(each["content"] for each in (first, *others)))}
                if others
                else first
            )
    return turns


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
