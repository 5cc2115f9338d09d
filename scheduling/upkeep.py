"""What happens to a sequence between steps: wrong drafts go, a policy acts, and a full context is given room.

Each of these falls due at a token that follows from the sequence alone. No chunk or draft passes that token, so the
text is the same in any batch.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import InvalidArgument
from .request import Request, SelfExtend, Sequence
from .sequence_cache import Policy, SequenceCache
from .shifts import shift


class Upkeep:
    def __init__(self, cache: SequenceCache, context_length: int) -> None:
        self._cache = cache
        self._context_length = context_length

    def prepare(self, request: Request) -> None:
        """Makes the request's sequence ready for more tokens, or ends the request."""
        sequence = request.sequence
        sequence.swapped = None
        held = self.take_back(request, min(request.computed(self._cache), len(sequence.tokens) - 1))
        next_stop = request.segment_around(held + 1).stop  # of the shortest possible step
        self.compress(sequence, next_stop)
        limit = self.limit(sequence)
        if next_stop <= limit:
            return
        if sequence.kept_by_shift is not None and sequence.kept_by_shift < limit:
            shift(self._cache, sequence, held)
        else:
            request.stop_at_limit()

    def take_back(self, request: Request, length: int) -> int:
        """Removes what follows so many tokens, such as rejected drafts. Returns how many the sequence then holds."""
        sequence = request.sequence
        if length < sequence.decoded(self._cache):
            if sequence.base is None and not sequence.is_rewritten:  # so more can go, and be computed again
                length = self._cache.resumable_length(sequence.id, request.segment_around(length).start)
            self._cache.seq_rm(sequence.id, max(0, length + sequence.offset))
        sequence.ends_in_guess = False
        return length

    def compress(self, sequence: Sequence, next_stop: int) -> None:
        """Applies its policy or Self-Extend, if that is due or if the tokens up to `next_stop` would not fit."""
        if sequence.policy:
            self._apply_policy(sequence, sequence.policy, next_stop)
        if sequence.self_extend:
            self._group_positions(sequence, sequence.self_extend)

    def limit(self, sequence: Sequence) -> int:
        """How many of its tokens fit in the context and in the cache, as its rows are now."""
        most_rows = self._cache.capacity - (sequence.base.other_cells if sequence.base else 0)
        evicted = sequence.decoded(self._cache) - self._cache.length(sequence.id)
        return min(self._context_length - sequence.offset, most_rows + evicted)

    def next_due(self, sequence: Sequence) -> int:
        """How many of its tokens may be decoded before it needs `prepare` again."""
        due = self.limit(sequence)
        if sequence.policy:
            due = min(due, self._policy_due(sequence, sequence.policy))
        if sequence.self_extend:
            due = min(due, self._grouping_due(sequence, sequence.self_extend))
        return due

    def _policy_due(self, sequence: Sequence, policy: Policy) -> int:
        held = sequence.decoded(self._cache)
        if held < sequence.policy_start:
            return sequence.policy_start
        return held + policy.budget + policy.interval - self._cache.full_rows(sequence.id)

    def _apply_policy(self, sequence: Sequence, policy: Policy, next_stop: int) -> None:
        cache = self._cache
        cache.drop_spent_queries(sequence.id, policy)
        held = sequence.decoded(cache)
        is_after_prompt = held == sequence.policy_start
        is_due = is_after_prompt or held >= self._policy_due(sequence, policy) or next_stop > self.limit(sequence)
        if is_due and cache.full_rows(sequence.id) > policy.budget:
            with self._rewriting(sequence):
                cache.evict([sequence.id], policy)
        has_gaps = cache.length(sequence.id) < cache.end(sequence.id)
        if has_gaps and next_stop + sequence.offset > self._context_length:
            with self._rewriting(sequence):
                cache.close_gaps(sequence.id)

    def _grouping_due(self, sequence: Sequence, rule: SelfExtend) -> int:
        return self._cache.grouped_end(sequence.id) + rule.window + rule.block - sequence.offset

    def _group_positions(self, sequence: Sequence, rule: SelfExtend) -> None:
        cache = self._cache
        start = cache.grouped_end(sequence.id)
        if cache.rows_from(sequence.id, start) != cache.end(sequence.id) - start:
            raise InvalidArgument(
                f"self_extend needs consecutive positions from {start} on, but the sequence has gaps. "
                "Close them with seq_move"
            )
        blocks = (cache.end(sequence.id) - start - rule.window) // rule.block
        if blocks > 0:
            with self._rewriting(sequence):
                cache.group_positions(sequence.id, start, blocks * rule.block, rule.group)

    @contextmanager
    def _rewriting(self, sequence: Sequence) -> Iterator[None]:
        """Around an operation of the cache. After Ctrl-C it may have taken effect, and after an error it has not."""
        held = sequence.decoded(self._cache)
        was_rewritten = sequence.is_rewritten
        sequence.shareable = False
        sequence.is_rewritten = True
        try:
            yield
        except Exception:
            sequence.is_rewritten = was_rewritten
            raise
        finally:
            sequence.offset = self._cache.end(sequence.id) - held


def first_observed(request: Request, limit: int) -> float:
    """The first token whose queries its policy needs. It acts after the prompt, or before what passes the limit."""
    sequence = request.sequence
    if sequence.policy is None or not sequence.policy.observed_tokens:
        return math.inf
    acts_at = sequence.policy_start if sequence.policy_start <= limit else request.segment_around(limit).start
    return max(0, acts_at - sequence.policy.observed_tokens)
