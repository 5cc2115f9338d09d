"""The default drafter: n-grams and a grammar's forced tokens, as many as are likely to save time."""

from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from ..step_costs import SIZES, StepCosts
from .drafter import DraftInput
from .ngram import LONGEST_MATCH, find_repeat

MOST_AUTO_DRAFTS = max(SIZES) - 1
_SEARCHED = 8192  # of the latest tokens. Every step pays for the search, also when it finds nothing
_FORCED = 0  # the evidence for a token that the grammar forces. Any other is the length of a match
_FIRST_CHANCES = {_FORCED: 1.0, 2: 0.2, 3: 0.35, 4: 0.5, 5: 0.55, 6: 0.6, 7: 0.65, 8: 0.8}  # by evidence
_FIRST_WEIGHT = 2  # those count as this many guesses
_DECAY = 0.95  # of what earlier guesses count, with each new one


class _Guess(NamedTuple):
    token: int
    evidence: int


class AutoDrafter:
    """For one request. It learns from every guess, also from those that it did not hand to the model."""

    needs_hidden_state = False

    def __init__(self, costs: Callable[[], StepCosts]) -> None:
        self._costs = costs
        self._tries: dict[int, float] = defaultdict(float)  # by evidence
        self._hits: dict[int, float] = defaultdict(float)
        self._last_guesses: list[_Guess] = []
        self._last_length = 0  # of the text that they follow

    def guess(self, given: DraftInput, count: int) -> list[int]:
        costs = self._costs()
        if not costs.are_known:
            return []
        self._learn(given.ids[self._last_length :])
        guesses = _guesses(given, count)
        self._last_guesses = guesses
        self._last_length = len(given.ids)

        # A guess counts only if all before it were right.
        chances = accumulate((self._chance(guess.evidence) for guess in guesses), mul)
        size = costs.best_size(list(chances), most=1 + count)
        tokens = [guess.token for guess in guesses]
        padded = tokens + tokens[-1:] * size
        return padded[: size - 1]

    def _learn(self, written: list[int]) -> None:
        for guess, token in zip(self._last_guesses, written, strict=False):
            is_right = guess.token == token
            self._tries[guess.evidence] = _DECAY * self._tries[guess.evidence] + 1
            self._hits[guess.evidence] = _DECAY * self._hits[guess.evidence] + int(is_right)
            if not is_right:
                return

    def _chance(self, evidence: int) -> float:
        hits = self._hits[evidence] + _FIRST_WEIGHT * _FIRST_CHANCES[evidence]
        return hits / (self._tries[evidence] + _FIRST_WEIGHT)


def _guesses(given: DraftInput, count: int) -> list[_Guess]:
    """The forced tokens, and then what the text repeats."""
    forced = given.forced[:count]
    matched, following = find_repeat(given.ids[-_SEARCHED:] + forced, count - len(forced))
    repeated = [_Guess(token, min(matched + place, LONGEST_MATCH)) for place, token in enumerate(following)]
    return [_Guess(token, _FORCED) for token in forced] + repeated
