"""What every drafter is given, and what it returns."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ...cache import EngineCache


@dataclass(frozen=True)
class DraftInput:
    ids: list[int]  # the sequence so far. The last is not yet in the cache
    cache: EngineCache  # the main model's, only to be read
    seq: int
    hidden_state: Tensor | None  # [hidden]: the main model's, from which the last id was chosen, if that is known


class Drafter(Protocol):
    needs_hidden_state: bool

    def guess(self, given: DraftInput, count: int) -> list[int]:
        """Up to `count` guesses at the tokens that follow.

        Each must be an id of the main model. A wrong guess costs only time. An `Error` ends that request alone.
        """
