"""What the scheduler and the executor hand each other in a step."""

import math
from dataclasses import dataclass, field
from typing import Generic

from .request import Output, R


@dataclass(frozen=True)
class Observers:
    """What a user has put into the model, as far as it restricts a step."""

    needs_every_token: bool = False  # some Python must see each token, so no prefix is reused
    has_hooks: bool = False  # which may treat a step's last token specially
    has_edits: bool = False  # which get a prompt whole


@dataclass(frozen=True)
class Work(Generic[R]):
    """One request's part in a step: its tokens from `start` to `stop`, and then up to `max_drafts` guesses."""

    request: R
    start: int
    stop: int
    max_drafts: int = 0
    first_observed: float = math.inf  # from this token on, a cache policy needs the queries

    @property
    def cells(self) -> int:
        return self.stop - self.start + self.max_drafts


@dataclass(frozen=True)
class StepPlan(Generic[R]):
    work: list[Work[R]] = field(default_factory=list)
    is_started: bool = False  # whether the executor began this step at the end of the last one
    is_steady: bool = False  # whether the next step will only decode the tokens that this one chooses


@dataclass(frozen=True)
class Results(Generic[R, Output]):
    outputs: dict[R, Output] = field(default_factory=dict)  # a request that has failed has none
    started_next: bool = False  # whether the executor has already begun the next step, for the same requests
