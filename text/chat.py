"""Chat templates, rendered in Jinja's sandbox. What a user wrote never becomes a control token."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from ..errors import ChatTemplateError, InvalidArgument
from .builtin_templates import BUILTIN_TEMPLATES
from .files import read_text, user_path
from .tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]

_PRIVATE_CHARACTERS = range(0xF0000, 0x10FFFE)
_MAX_NESTING = 64


class ChatTemplate:
    def __init__(self, source: str, end_of_turn: Sequence[str] = ()) -> None:
        self.source = source
        self._end_of_turn = end_of_turn

    def __reduce__(self) -> tuple:
        return ChatTemplate, (self.source, self._end_of_turn)  # a compiled template cannot be copied

    @classmethod
    def find(cls, name: str | os.PathLike[str]) -> "ChatTemplate":
        """A built-in template by its name, or the template in a file."""
        if isinstance(name, str) and name in BUILTIN_TEMPLATES:
            return cls(*BUILTIN_TEMPLATES[name])
        if not os.path.exists(user_path(name)):
            builtins = ", ".join(BUILTIN_TEMPLATES)
            raise ChatTemplateError(f"the chat template {str(name)!r} is neither a file nor one of: {builtins}")
        return cls.read(name)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "ChatTemplate":
        source = read_text(path)
        wrapped = str(path).endswith(".json") or re.match(r"\s*<(!doctype|html)", source, re.I)
        if wrapped or not re.search(r"\{[{%][^}]*\bmessages\b", source):
            raise ChatTemplateError(f"{path} is not a Jinja chat template, which renders `messages`")
        return cls(source)

    def stop_strings(self, tokenizer: Tokenizer) -> tuple[str, ...]:
        """The ends of a turn that this vocabulary has no stop token for."""
        return tuple(end for end in self._end_of_turn if tokenizer.markers.ids.get(end) not in tokenizer.stop_ids)

    def encode(self, messages: Messages, tokenizer: Tokenizer, ask: bool = True) -> list[int]:
        """The messages and, with `ask`, the opening of the next reply."""
        plain = _map_strings(_checked(messages), str)  # refuses deep nesting before json.dumps meets it
        used = set(self.source + json.dumps(plain, ensure_ascii=False, default=str))
        guard = next((chr(code) for code in _PRIVATE_CHARACTERS if chr(code) not in used), None)
        if guard is None:
            raise InvalidArgument("the messages use every private-use character of Unicode")
        defused = _map_strings(plain, lambda text: tokenizer.markers.defuse(text, guard))
        bos, eos = ("" if i is None else tokenizer.piece(i) for i in (tokenizer.bos_id, tokenizer.eos_id))
        text = self.render(defused, bos_token=bos, eos_token=eos, ask=ask)
        parts = tokenizer.markers.split(text.lstrip() if bos and text.lstrip().startswith(bos) else text)
        restored = [part.replace(guard, "") if isinstance(part, str) else part for part in parts]
        return tokenizer.encode_parts(restored, bos=True)

    def render(self, messages: Messages, bos_token: str = "", eos_token: str = "", ask: bool = True) -> str:
        try:
            return self._compiled.render(
                messages=messages, add_generation_prompt=ask, bos_token=bos_token, eos_token=eos_token
            )
        except ChatTemplateError:
            raise
        except Exception as error:  # a template is foreign code and can fail in any way
            line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
            raise ChatTemplateError(f"the chat template failed{line}: {error}") from None

    @cached_property
    def _compiled(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        # The dialect that transformers defines, and that checkpoints are written in.
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.globals.update(raise_exception=_reject, strftime_now=lambda form: datetime.now().strftime(form))
        jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **options | {"ensure_ascii": False})
        # {% generation %} only labels text for training.
        source = re.sub(r"(\{%[-+]?\s*)(end)?generation\b", lambda m: f"{m[1]}{m[2] or ''}with", self.source)
        return jinja.from_string(source)


def _reject(message: str) -> NoReturn:
    raise ChatTemplateError(f"the chat template rejects these messages: {message}")


def _checked(messages: Messages) -> list[dict[str, Any]]:
    """The messages, each with its content as one string."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InvalidArgument('a chat is a non-empty list of messages such as {"role": "user", "content": "Hi"}')
    checked = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InvalidArgument(f'message {index} needs a "role" and a "content"')
        content = message.get("content")
        if isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str):
            why = "; images and audio are not supported" if isinstance(content, list) else f", not {content!r:.40}"
            raise InvalidArgument(f'the "content" of message {index} must be text{why}')
        role = "system" if message["role"] == "developer" else message["role"]  # OpenAI's newer name
        checked.append({**message, "role": role, "content": content})
    return checked


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _map_strings(value: Any, change: Callable[[str], str], room: int = _MAX_NESTING) -> Any:
    if not room:
        raise InvalidArgument(f"the messages are nested more than {_MAX_NESTING} deep")
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change, room - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change, room - 1) for item in value]
    return change(value) if isinstance(value, str) else value
