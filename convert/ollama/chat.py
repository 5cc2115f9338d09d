"""The chat template of one of Ollama's models, from its TEMPLATE, SYSTEM and MESSAGE layers."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...errors import BadCheckpoint, ChatTemplateError, Error
from ...files.reading import read_text
from ...text import ChatTemplate, Tokenizer
from ...text.messages import Message, standard_role
from ...text.parts import PromptLayout
from ..architectures import architecture_of
from ..checkpoint import Checkpoint, fallback_template
from ..fields import Fields
from .go_template import to_jinja
from .store import Manifest

_PASSES_THROUGH = re.compile(r"\s*(\{\{\s*\.Prompt\s*\}\}\s*)?")  # what Ollama stores for a model without a template
_SYSTEM: Message = {"role": "system", "content": "Rules"}
_TURNS: list[Message] = [
    {"role": "user", "content": "First"},
    {"role": "assistant", "content": "Reply"},
    {"role": "user", "content": "Second"},
]
_OPENING = """
{%- if messages[0].role == 'system' -%}
    {%- set messages = messages[:1] + opening_turns + messages[1:] -%}
{%- else -%}
    {%- set messages = opening_system + opening_turns + messages -%}
{%- endif -%}
"""


def chat_template(manifest: Manifest, checkpoint: Checkpoint) -> ChatTemplate | None:
    """If the layers cannot be used, this gives a template that refuses every chat, so the model still loads."""
    if checkpoint.tokenizer is None:
        return None
    try:
        return _from_layers(manifest, checkpoint, checkpoint.tokenizer)
    except Error as error:
        refusal = (
            f"the TEMPLATE, SYSTEM or MESSAGE of Ollama's {manifest.name} cannot be used ({error}). "
            "Give a template with --chat-template (in Python, chat_template=)"
        )
        return ChatTemplate(f"{{{{ raise_exception({json.dumps(refusal, ensure_ascii=False)}) }}}}")


def _from_layers(manifest: Manifest, checkpoint: Checkpoint, tokenizer: Tokenizer) -> ChatTemplate | None:
    template = _turn_template(manifest, checkpoint, tokenizer)
    system = _last_text(manifest, "system")
    turns = _opening_turns(manifest)
    if template is None or not (system or turns):
        return template
    opening_system: list[Message] = [{"role": "system", "content": system}] if system else []
    source = _set("opening_system", opening_system) + _set("opening_turns", turns) + _OPENING + template.source
    return _WithSystem(source, template.end_of_turn, opening_system)


class _WithSystem(ChatTemplate):
    """Adds the system message early, since a description of tools would otherwise be taken for the user's own."""

    def __init__(self, source: str, end_of_turn: Sequence[str], system: list[Message]) -> None:
        super().__init__(source, end_of_turn)
        self._system = system

    def __reduce__(self) -> tuple:
        return _WithSystem, (self.source, self.end_of_turn, self._system)

    def layout(self, messages: Any, *args: Any, **options: Any) -> PromptLayout:
        first = messages[0] if isinstance(messages, list | tuple) and messages else None
        if isinstance(first, Mapping) and standard_role(str(first.get("role"))) != "system":
            messages = [*self._system, *messages]
        return super().layout(messages, *args, **options)


def _turn_template(manifest: Manifest, checkpoint: Checkpoint, tokenizer: Tokenizer) -> ChatTemplate | None:
    """The model's usual template if Ollama's writes the same chats, because the usual one also knows the tools."""
    name = architecture_of(checkpoint.config).usual_template(checkpoint.config)
    usual = checkpoint.chat_template or fallback_template(tokenizer, name, manifest.name, known_tuned=True)
    if manifest.config.get("renderer", str, ""):  # Ollama then writes the model's own format in code
        return usual
    go_source = _last_text(manifest, "template") or _last_text(manifest, "prompt")
    if _PASSES_THROUGH.fullmatch(go_source):
        return checkpoint.chat_template
    theirs = ChatTemplate(to_jinja(go_source))
    bos = "" if tokenizer.bos_id is None else tokenizer.piece(tokenizer.bos_id)
    sample = theirs.render([_SYSTEM, *_TURNS])  # raises now if the translation cannot run
    if usual and _render_alike(usual, theirs, bos):
        return usual
    source = theirs.source
    if tokenizer.adds_bos and not sample.startswith(bos):
        source = "{{ bos_token }}" + source
    if usual and ".Tools" in go_source and "tool_calls" in usual.source:
        has_tools = "tools or messages | selectattr('tool_calls') | list"
        source = f"{{% if {has_tools} %}}{usual.source}{{% else %}}{source}{{% endif %}}"
    return ChatTemplate(source)


def _render_alike(usual: ChatTemplate, theirs: ChatTemplate, bos: str) -> bool:
    """Whether both render the same chats, apart from the system message, to which Ollama gives a turn of its own."""

    def written(template: ChatTemplate, messages: list[Message]) -> str:
        return template.render(messages, bos).removeprefix(bos)

    try:
        if any(written(usual, turns) != written(theirs, turns) for turns in (_TURNS[:1], _TURNS)):
            return False
        usual_words, their_words = (re.findall(r"\w+", written(each, [_SYSTEM, *_TURNS])) for each in (usual, theirs))
    except ChatTemplateError:
        return False
    return set(usual_words) == set(their_words)


def _last_text(manifest: Manifest, kind: str) -> str:
    return read_text(manifest.layers[kind][-1]) if kind in manifest.layers else ""


def _opening_turns(manifest: Manifest) -> list[Message]:
    try:
        stored = json.loads(_last_text(manifest, "messages") or "[]")
    except ValueError as error:
        raise BadCheckpoint(f"the messages are not valid JSON: {error}") from None
    origin = f"Ollama's {manifest.name}"
    turns = [Fields(values, origin) for values in Fields({"messages": stored}, origin).items("messages", dict, [])]
    return [{"role": turn.get("role", str).lower(), "content": turn.get("content", str, "")} for turn in turns]


def _set(variable: str, messages: list[Message]) -> str:
    return f"{{%- set {variable} = {json.dumps(messages, ensure_ascii=False)} -%}}"
