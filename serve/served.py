"""What the server and batch jobs need from a loaded model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..engine import Engine, Options
from ..engine.fingerprint import fingerprint, fingerprint_v1
from ..text import Messages


@dataclass(frozen=True)
class Served:
    name: str
    engine: Engine
    prompt_ids: Callable[[Any], list[int]]  # of a text, or of ids that it checks
    chat_ids: Callable[[Messages], list[int]]
    options: Callable[[dict[str, Any], bool], Options]  # (given, for a chat): checked, with the model's defaults

    @cached_property
    def weights(self) -> str:
        """The model's fingerprint, with any adapters."""
        return fingerprint(self.engine.model)

    @property
    def weights_v1(self) -> str:
        """What a batch output of format version 1 has in its place."""
        return fingerprint_v1(self.engine.model)[:8]


def whole_numbers(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON does not tell 3.0 from 3, and pandas writes the first for a column with empty cells."""
    return {key: int(v) if isinstance(v, float) and v.is_integer() else v for key, v in fields.items()}
