"""A loaded model under the name that clients know it by."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..engine.engine import Engine
from ..engine.requests import GenerationRequest
from ..engine.saving.fingerprint import fingerprint, fingerprint_v1
from ..runtime import Runtime
from ..text import Messages


@dataclass(frozen=True)
class Served:
    name: str
    runtime: Runtime

    @cached_property
    def engine(self) -> Engine:
        return self.runtime.engine()

    @property
    def token_limit(self) -> int | None:
        """The model's own default for max_tokens, such as Ollama's num_predict."""
        return self.runtime.origin.options.get("max_tokens")

    def chat_requests(
        self, messages: Messages, given: dict[str, Any], streamed: bool = False
    ) -> list[GenerationRequest]:
        prompts, options = self.runtime.prepare_chats(self.engine, [messages], given)
        return self.engine.requests(prompts, options, streamed)

    @cached_property
    def weights(self) -> str:
        """The model's fingerprint, with any adapters, and with any chat template but its own."""
        template = self.runtime.reader.other_template
        digest = f"-{zlib.crc32(template.source.encode(errors='replace')):08x}" if template else ""
        return fingerprint(self.engine.model) + digest

    @property
    def weights_v1(self) -> str:
        """What a batch output of format version 1 has in its place."""
        return fingerprint_v1(self.engine.model)[:8]
