"""How a model's makers meant it to embed, and the prompts that follow from that."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import InvalidArgument
from .messages import checked_messages
from .parts import Outline, is_medium
from .prompt import Prompt
from .reader import PromptReader

POOLINGS = ("mean", "last", "cls", "none")


@dataclass(frozen=True)
class Recipe:
    pooling: str = "mean"
    normalize: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # what goes before a text, by the name of a task

    def prefix(self, task: str | None) -> str:
        """Every model takes "query" and "document", even if it tells no difference."""
        known = {"query": "", "document": self.prompts.get("passage", ""), **self.prompts}
        if task is not None and (not isinstance(task, str) or task not in known):
            raise InvalidArgument(f"task must be one of this model's: {', '.join(known)}; not {task!r:.60}")
        return known[task] if task else ""


def read_input(reader: PromptReader, given: Any, prefix: str, special: bool | None, room: int | None) -> Prompt:
    """given: what `reader.plain` takes, a part as in a message, or a list of parts. room: where to cut it."""
    parts = [given] if isinstance(given, Mapping) else given
    if isinstance(parts, list) and parts and isinstance(parts[0], Mapping):
        return _of_parts(reader, parts, prefix)
    if prefix and not isinstance(given, str):
        raise InvalidArgument("a task goes only with texts, and not with ids")
    prompt = reader.plain(prefix + given if prefix else given, special)
    if room is None or len(prompt) <= room:
        return prompt
    ending = prompt.ids[-1:] if prompt.ids[-1] == reader.tokenizer.eos_id else []
    return prompt.cut(room - len(ending)) + Prompt(ending)


def _of_parts(reader: PromptReader, parts: list[Any], prefix: str) -> Prompt:
    (message,), media = checked_messages([{"role": "user", "content": parts}], (), mends=False)
    texts: list[list[str | int]] = [["" if all(map(is_medium, parts)) else prefix]]
    for part in message["content"]:
        if "text" in part:
            texts[-1].append(part["text"])
        else:
            texts.append([])
    return reader.plain(Outline.of(texts, list(map(reader.slots_of, media)), reader.tokenizer).prompt())
