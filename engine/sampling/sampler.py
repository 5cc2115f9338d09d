"""A request's sampling state: its random numbers, its penalties and its place in a grammar."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from ...text.thinking import Thought
from ..options import MAX_BIAS, Options
from ..schema import Constraint
from .noise import Draws, random_seed
from .processors import processed
from .rules import TokenRule


class Sampler:
    def __init__(self, options: Options, sample: int, stop_ids: frozenset[int], constraint: Constraint | None) -> None:
        """sample: which of the prompt's `n` samples this is."""
        self.stop_ids = options.stop_ids(stop_ids)
        self._options = options
        is_random = options.seed is None and options.temperature > 0 and options.max_tokens != 0
        self.draws = Draws(random_seed() if is_random else options.seed or 0, sample)
        self._constraint = constraint

    @property
    def needs_history(self) -> bool:
        return self._options.repetition_penalty != 1 or bool(self._options.logits_processor)

    def rule(self, history: list[int], generated: list[int], thought: Thought) -> TokenRule:
        """For the next token.

        history: the ids of the prompt and the reply, if it `needs_history`. generated: those of the reply.
        """
        biases = self._biases(generated)
        if len(generated) < self._options.min_tokens:
            biases = {**biases, **dict.fromkeys(self.stop_ids, -2 * MAX_BIAS)}
        return TokenRule(self._options, history, self.draws.key(len(generated)), self._allowed(thought), biases=biases)

    def forced(self, thought: Thought) -> list[int]:
        """The next tokens, as far as a grammar leaves no choice."""
        if self._constraint is None or thought.is_open:
            return []
        return self._constraint.forced(thought.answer)

    def processed(self, rule: TokenRule, logits: Tensor, vocabulary: int) -> TokenRule:
        """The rule, with the scores that the user's logits processors make of the logits [vocab]."""
        if rule.token is not None or not self._options.logits_processor:
            return rule
        drawable = slice(vocabulary) if rule.allowed is None else np.flatnonzero(rule.allowed)
        return rule._replace(scores=processed(logits, rule.history, self._options.logits_processor, drawable))

    def is_complete(self, thought: Thought) -> bool:
        """Whether a grammar allows nothing more."""
        return self._constraint is not None and self._constraint.is_complete(thought.answer)

    def _biases(self, generated: list[int]) -> Mapping[int, float]:
        """As OpenAI defines them, the two penalties count only the tokens of the reply."""
        options = self._options
        if not (options.frequency_penalty or options.presence_penalty):
            return options.logit_bias
        biases = dict(options.logit_bias)
        for token, count in Counter(generated).items():
            biases[token] = biases.get(token, 0) - count * options.frequency_penalty - options.presence_penalty
        return biases

    def _allowed(self, thought: Thought) -> np.ndarray | None:
        """bool [vocabulary]. A schema or a grammar of calls governs only the answer, and not the reasoning."""
        if self._constraint is None:
            return None
        in_answer = self._constraint.allowed(thought.answer)
        if thought.is_open:
            # Reasoning is free, except for the tokens that end it and so begin the answer.
            ends = [token for token in (*self.stop_ids, thought.call) if token is not None and token < len(in_answer)]
            allowed = np.ones_like(in_answer)
            allowed[ends] = in_answer[ends]
            return allowed
        if thought.opening is not None and not thought.answer:
            options = self._options
            is_free = (
                not options.has_format and options.tool_config is not None and options.tool_config.choice == "auto"
            )
            in_answer[thought.opening] = is_free or options.thinks
        return in_answer
