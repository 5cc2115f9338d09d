"""A request that scores some of its prompt's tokens, generates more, or both."""

import math
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ...cache import EngineCache
from ...errors import Error, NumericalError, PromptTooLong
from ...model.segments import Segments
from ...scheduling import Sequence, Work
from ...text import Tokenizer
from ...text.prompt import Prompt
from ..drafting.auto import MOST_AUTO_DRAFTS
from ..drafting.drafter import Drafter, DraftInput
from ..options import Options
from ..sampling.rules import Choice, TokenRule
from ..sampling.sampler import Sampler
from .base import EngineRequest, Needs, StepOutput
from .reply import Reply

_MAX_UNREAD_PIECES = 16
_USUAL_DRAFTS = 4
_LONGEST_HISTORY = 32_768  # tokens under a cache policy, whose text may have no end and should not slow down


def broken_logits() -> NumericalError:
    return NumericalError(
        "the model produced NaN or infinite logits. Either its weights are damaged, or an activation "
        "overflowed float16; dtype=float32 rules out the second"
    )


class _Prediction(NamedTuple):
    """The hidden state [hidden] from which the last of a sequence's `length` tokens was chosen."""

    length: int
    hidden_state: Tensor


class GenerationRequest(EngineRequest):
    def __init__(
        self,
        seq: int,
        prompt: Prompt,
        segments: Segments,
        options: Options,
        tokenizer: Tokenizer,
        sampler: Sampler,
        drafter: Drafter | None,
        streamed: bool = False,
        scored_from: int | None = None,
    ) -> None:
        """scored_from: the first of the prompt's tokens, from 1 on, whose log-probability is wanted."""
        self._drafter = drafter
        is_automatic = options.draft == "auto"
        usual_drafts = MOST_AUTO_DRAFTS if is_automatic else _USUAL_DRAFTS
        sequence = Sequence(
            seq,
            prompt.identities(),
            prompt_length=len(prompt),
            continuation_start=len(prompt) if scored_from is None else scored_from,
            kept_by_shift=options.keep if options.context_shift and not options.cache_policy else None,
            policy=options.cache_policy,
            policy_start=len(prompt),
            max_drafts=(options.draft_tokens or usual_drafts) if drafter else 0,
            drafts_only_alone=is_automatic,  # a batch already shares each pass over the weights
            checkpoints={len(prompt)},
        )
        super().__init__(sequence, prompt, segments)
        self.options = options
        self.streamed = streamed
        self.prompt_scores: list[Choice] = []
        self.stop_choice: Choice | None = None  # the stop token that ended it
        self.sampler = sampler
        self._prediction: _Prediction | None = None
        self._source_length = segments.source_length(np.array(prompt.ids))

        self._reply = Reply(tokenizer, prompt.ids, options, streamed, self._source_length)
        self.result = self._reply.result
        self.pieces = self._reply.pieces

    @property
    def generated_tokens(self) -> int:
        return len(self.result.tokens)

    @property
    def prompt_logprobs(self) -> list[float]:
        return [choice.logprob for choice in self.prompt_scores]

    @property
    def reasoning_tokens(self) -> int:
        return len(self.result.tokens) - len(self._reply.thought.answer)

    # For the scheduler

    @property
    def finished(self) -> bool:
        return self.result.finish_reason is not None

    @property
    def paused(self) -> bool:
        return len(self.pieces) >= _MAX_UNREAD_PIECES

    @property
    def tokens_left(self) -> float:
        if self.options.max_tokens is None:
            return math.inf
        return self.options.max_tokens - len(self.result.tokens)

    @property
    def first_awaited(self) -> int | None:
        unscored = self._unscored
        return unscored.start - 1 if unscored else None  # a token's score is in its predecessor's logits

    def stop_at_limit(self) -> None:
        if self.result.tokens:
            self._reply.finish("length")
        else:
            self.error = PromptTooLong(
                f"the prompt's {self.result.prompt_tokens} tokens do not fit, even as far as the cache can drop any. "
                "The capacity must exceed the budget and the sliding window together"
            )

    # Before a step

    def needs(self, work: Work, cache: EngineCache) -> Needs:
        tokens = self.sequence.tokens
        unscored = self._unscored
        scored = tokens[unscored.start : min(work.stop + 1, unscored.stop)]
        rules = [TokenRule(self.options, token=token) for token in self.ids(scored)]

        drafts = []
        if work.stop == len(tokens):
            try:
                rules.append(self._next_rule())
                drafts = self._guess(work.max_drafts, cache)
            except Error as error:  # from its drafter or its grammar. It ends this request alone
                self.error = error

        if drafts:
            self.sequence.ends_in_guess = True
        count = work.stop - work.start
        wants_states = self._drafter is not None and self._drafter.needs_hidden_state
        return Needs(range(count - len(rules), count), rules, wants_states, drafts)

    def processed(self, rule: TokenRule, logits: Tensor, vocabulary: int) -> TokenRule:
        if not self.tokens_left:
            return rule
        try:
            return self.sampler.processed(rule, logits, vocabulary)
        except Exception as error:  # from a user's logits processor. It ends this request alone
            self.error = error
            return rule

    @property
    def _unscored(self) -> range:
        """The places in the prompt whose tokens still await their score."""
        return range(self.sequence.continuation_start + len(self.prompt_scores), self.sequence.prompt_length)

    def _next_rule(self) -> TokenRule:
        history = self._history() if self.sampler.needs_history else []
        return self.sampler.rule(history, self.result.tokens, self._reply.thought)

    def _history(self) -> list[int]:
        """The ids that a penalty or a logits processor is given."""
        tokens = self.sequence.tokens
        if self.sequence.policy:
            return self.ids(tokens[-_LONGEST_HISTORY:])
        return self.ids(tokens[self._source_length :])

    def _guess(self, count: int, cache: EngineCache) -> list[int]:
        if not count or self._drafter is None:
            return []
        sequence = self.sequence
        hidden_state = None
        if self._prediction and self._prediction.length == len(sequence.tokens):
            hidden_state = self._prediction.hidden_state
        draws = self.sampler.draws._replace(start=len(self.result.tokens))
        forced = self.sampler.forced(self._reply.thought)
        given = DraftInput(self.ids(sequence.tokens), forced, cache, sequence.id, hidden_state, self.options, draws)
        guesses = self._drafter.guess(given, count)
        return list(takewhile(self._segments.stands_alone, guesses))

    # After a step

    def take(self, output: StepOutput) -> None:
        self.result.reused_tokens = self.reused_tokens
        self.result.drafted_tokens += len(output.drafts)
        if self.done:
            return
        if any(math.isnan(choice.logprob) for choice in output.choices):
            self.error = broken_logits()
            return
        scored = len(self._unscored)
        self.prompt_scores += output.choices[:scored]
        if len(output.choices) > scored:
            self._take_new_tokens(output)

    def _take_new_tokens(self, output: StepOutput) -> None:
        """A draft stands only where it is the very token that was sampled, so drafts cannot change the output."""
        choice = output.choices[-1]
        for index, guess in enumerate([*output.drafts, None]):
            if not self._accept(choice):
                return
            if output.hidden_states is not None:
                row = len(output.choices) - 1 + index
                self._prediction = _Prediction(len(self.sequence.tokens), output.hidden_states[row])
            if choice.token != guess:
                return
            self.result.accepted_tokens += 1
            if self.done:
                return
            try:
                choice = output.choose_after(index, self._next_rule())
            except Error as error:  # from its grammar. It ends this request alone
                self.error = error
                return
            if math.isnan(choice.logprob):
                self.error = broken_logits()
                return

    def _accept(self, choice: Choice) -> bool:
        """Appends the token, or ends the request in its place. Returns whether it was appended."""
        self._reply.note_prompt_done()
        length = len(self.sequence.tokens)
        mark = self._reply.mark()
        try:
            return self._append_or_finish(choice)
        except BaseException:  # Ctrl-C in another request's call: this one goes on, and samples the token again
            del self.sequence.tokens[length:]
            self._reply.roll_back(mark)
            raise

    def _append_or_finish(self, choice: Choice) -> bool:
        reply = self._reply
        if not self.tokens_left:
            reply.finish("length")
            return False
        if choice.token in self.sampler.stop_ids:
            self.stop_choice = choice
            self.sequence.ends_in_guess = False  # these logits came from the newest token's own row
            reply.finish("stop", choice.token)
            return False
        self.sequence.tokens.append(choice.token)
        reply.append(choice)
        if reply.has_stop_string or self.sampler.is_complete(reply.thought):
            reply.finish("stop")
        elif not self.tokens_left:
            reply.finish("length")
        return True
