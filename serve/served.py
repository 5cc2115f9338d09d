"""What the server and batch jobs need from a loaded model."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..engine import Engine, Options
from ..engine.requests import GenerationRequest
from ..engine.saving.fingerprint import fingerprint, fingerprint_v1
from ..text import Messages
from ..text.embedding import Recipe
from ..text.framing import Framing
from ..text.reader import PromptReader


@dataclass(frozen=True)
class Served:
    name: str
    engine: Engine
    reader: PromptReader
    options: Callable[[dict[str, Any], Framing | None], Options]  # checked, with the model's defaults
    has_tower: Callable[[str], bool] = lambda kind: False
    recipe: Recipe = field(default_factory=Recipe)

    def chat_requests(
        self, messages: Messages, given: dict[str, Any], streamed: bool = False
    ) -> list[GenerationRequest]:
        options = self.options(given, framing := self.reader.framing(given))
        return self.engine.requests([self.reader.chat(messages, framing, self.engine.limit)], options, streamed)

    @cached_property
    def weights(self) -> str:
        """The model's fingerprint, with any adapters, and with any chat template but its own."""
        template = self.reader.other_template
        digest = f"-{zlib.crc32(template.source.encode(errors='replace')):08x}" if template else ""
        return fingerprint(self.engine.model) + digest

    @property
    def weights_v1(self) -> str:
        """What a batch output of format version 1 has in its place."""
        return fingerprint_v1(self.engine.model)[:8]
