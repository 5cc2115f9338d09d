"""What the server and batch jobs need from a loaded model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..engine import Engine, Options
from ..text import Messages


@dataclass(frozen=True)
class Served:
    name: str
    engine: Engine
    prompt_ids: Callable[[Any], list[int]]  # of a text, or of ids that it checks
    chat_ids: Callable[[Messages], list[int]]
    options: Callable[[dict[str, Any], bool], Options]  # (given, for a chat): checked, with the model's defaults
