"""A request, as the executor sees it."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ...cache import EngineCache
from ...model.segments import Segments
from ...scheduling import Request, Sequence, Work
from ...text.prompt import Prompt
from ..results import Piece
from ..sampling.rules import Choice, TokenRule


@dataclass(frozen=True)
class Needs:
    """What a request needs from a step."""

    rows: range  # the tokens whose outputs it needs, counted from its first in the step
    rules: list[TokenRule] = field(default_factory=list)  # if it needs logits: one for each of those rows
    hidden_states: bool = False
    # Guessed tokens, to decode after its own. It needs their outputs too.
    drafts: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class StepOutput:
    """What it gets."""

    choices: list[Choice]  # one for each rule
    hidden_states: Tensor | None  # [rows + drafts, hidden]
    drafts: list[int]
    choose_after: Callable[[int, TokenRule], Choice]  # samples the token after the draft with that index


def is_embedded(token: int) -> bool:
    """Whether a sequence's token is given by its embedding, as an image's are.

    Such a token is a negative hash, so that prefixes match only if the embeddings do. See `Prompt.identities`.
    """
    return token < 0


class EngineRequest(Request[StepOutput]):
    streamed = False

    def __init__(self, sequence: Sequence, prompt: Prompt, segments: Segments) -> None:
        super().__init__(sequence)
        self.pieces: deque[Piece] = deque()  # those of a stream that have not been read
        self._segments = segments
        # The id and the embedding of each token in a span, by the negative number that it has in the sequence.
        self._span_ids = {sequence.tokens[place]: prompt.ids[place] for place in prompt.embedded()}
        self._span_embeddings = {sequence.tokens[place]: row for place, row in prompt.embedded().items()}

    @property
    def generated_tokens(self) -> int:
        return 0

    @abstractmethod
    def needs(self, work: Work, cache: EngineCache) -> Needs:
        """Called once for each step, just before it runs."""

    def processed(self, rule: TokenRule, logits: Tensor, vocabulary: int) -> TokenRule:
        """Lets it change one of its rules, once the logits [vocab] are known."""
        return rule

    def ids(self, tokens: list[int]) -> list[int]:
        """The vocabulary's ids for some of its sequence's tokens."""
        if not self._span_ids:
            return tokens
        return [self._span_ids.get(token, token) for token in tokens]

    def embedding(self, token: int) -> Tensor:
        """[hidden], for a token that lies in a span."""
        return self._span_embeddings[token]

    def segment_around(self, cut: int) -> range:
        tokens = self.sequence.tokens
        if self._segments.is_causal or cut >= len(tokens):
            return range(cut, cut)
        return self._segments.around(np.array(self.ids(tokens)), cut)
