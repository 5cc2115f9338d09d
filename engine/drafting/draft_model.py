"""Guesses by a second model with the same tokenizer, which has an engine and a cache of its own."""

from ...errors import InvalidArgument
from ...text.prompt import Prompt
from ..engine import Engine
from .drafter import DraftInput


class ModelDrafter:
    needs_hidden_state = False

    def __init__(self, engine: Engine, main: Engine) -> None:
        purpose = engine.config.purpose
        if purpose is not main.config.purpose:
            raise InvalidArgument(f"a draft model must be of the main model's kind, but this one {purpose.value}")
        problem = main.tokenizer.difference(engine.tokenizer)
        if problem:
            raise InvalidArgument(f"the draft model has another tokenizer: {problem}")
        self._engine = engine
        self._highest_id = main.config.vocab_size - 1

    def guess(self, given: DraftInput, count: int) -> list[int]:
        engine = self._engine
        if len(given.ids) > engine.limit or max(given.ids) >= engine.config.vocab_size:
            return []
        (request,) = engine.requests([Prompt(given.ids)], given.sampling(count, engine.sampled_vocab_size))
        request.sampler.draws = given.draws
        engine.complete([request], checks_weights=False)  # a stale prefix could only make the guesses worse
        # The draft model's table may have more padding rows than the main model's.
        return [min(token, self._highest_id) for token in request.result.tokens]
