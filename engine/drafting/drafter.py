"""What every drafter is given, and what it returns."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ...cache import EngineCache
from ..options import Options
from ..sampling.noise import Draws


@dataclass(frozen=True)
class DraftInput:
    ids: list[int]  # the sequence so far. The last is not yet in the cache
    forced: list[int]  # the next tokens, as far as a grammar leaves no choice
    cache: EngineCache  # the main model's, only to be read
    seq: int
    hidden_state: Tensor | None  # [hidden]: the main model's, from which the last id was chosen, if that is known
    options: Options
    draws: Draws  # from the next token on. A drafter that samples with these draws what the main model will

    def sampling(self, count: int, vocabulary: int) -> Options:
        """The options that shape the distribution, for `count` guesses among that many ids."""
        own = self.options
        return Options(
            max_tokens=count,
            temperature=own.temperature,
            top_k=own.top_k,
            top_p=own.top_p,
            min_p=own.min_p,
            repetition_penalty=own.repetition_penalty,
            logit_bias={token: bias for token, bias in own.logit_bias.items() if token < vocabulary},
            ignore_eos=own.ignore_eos,
            seed=self.draws.seed,
        )


class Drafter(Protocol):
    needs_hidden_state: bool

    def guess(self, given: DraftInput, count: int) -> list[int]:
        """Up to `count` guesses at the tokens that follow.

        Each must be an id of the main model. A wrong guess costs only time. An `Error` ends that request alone.
        """
