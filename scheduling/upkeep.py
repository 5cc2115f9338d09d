"""What happens to a sequence between steps: wrong drafts go, a policy acts, and a full context is given room.

Each of these falls due at a token that follows from the sequence alone. No chunk or draft passes that token, so the
text is the same in any batch.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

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
        needed = request.segment_around(held + 1).stop
        self.compress(sequence, needed)
        limit = self.limit(sequence)
        if needed <= limit:
            return
        if sequence.kept_by_shift is not None and sequence.kept_by_shift < limit:
            shift(self._cache, sequence, held)
        else:
            request.stop_at_limit()

    def take_back(self, request: Request, length: int) -> int:
        """Removes what follows so many tokens, such as rejected drafts. Returns how many the sequence then holds."""
        sequence = request.sequence
        if length < sequence.decoded(self._cache):
            if sequence.base is None and not sequence.shifted:  # so more can go, and be computed again
                length = self._cache.resumable_length(sequence.id, request.segment_around(length).start)
            self._cache.seq_rm(sequence.id, max(0, length + sequence.offset))
        return length

    def compress(self, sequence: Sequence, needed: int) -> None:
        """Applies its policy or Self-Extend, if that is due. needed: how many of its tokens should then fit."""
        if sequence.policy:
            self._apply_policy(sequence, sequence.policy, needed)
        if sequence.self_extend:
            self._group_positions(sequence, sequence.self_extend)

    def limit(self, sequence: Sequence) -> int:
        """How many of its tokens fit in the context and in the cache, as its rows are now."""
        cells = self._cache.capacity - (sequence.base.other_cells if sequence.base else 0)
        evicted = sequence.decoded(self._cache) - self._cache.length(sequence.id)
        return min(self._context_length - sequence.offset, cells + evicted)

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
        if held < sequence.continuation_start:
            return sequence.continuation_start
        return held + policy.budget + policy.interval - self._cache.full_rows(sequence.id)

    def _apply_policy(self, sequence: Sequence, policy: Policy, needed: int) -> None:
        cache = self._cache
        cache.drop_spent_queries(sequence.id, policy)
        held = sequence.decoded(cache)
        is_after_prompt = held == sequence.continuation_start
        is_due = is_after_prompt or held >= self._policy_due(sequence, policy) or needed > self.limit(sequence)
        if is_due and cache.full_rows(sequence.id) > policy.budget:
            sequence.shareable = False
            cache.evict([sequence.id], policy)
            sequence.shifted = True
        has_gaps = cache.length(sequence.id) < cache.end(sequence.id)
        if has_gaps and needed + sequence.offset > self._context_length:
            with self._moving(sequence):
                cache.close_gaps(sequence.id)

    def _grouping_due(self, sequence: Sequence, rule: SelfExtend) -> int:
        return self._cache.grouped_end(sequence.id) + rule.window + rule.block - sequence.offset

    def _group_positions(self, sequence: Sequence, rule: SelfExtend) -> None:
        cache = self._cache
        start = cache.grouped_end(sequence.id)
        blocks = (cache.end(sequence.id) - start - rule.window) // rule.block
        if blocks > 0:
            with self._moving(sequence):
                cache.group_positions(sequence.id, start, blocks * rule.block, rule.group)

    @contextmanager
    def _moving(self, sequence: Sequence) -> Iterator[None]:
        """Around a change of positions, whether or not it completes."""
        held = sequence.decoded(self._cache)
        sequence.shareable = False
        sequence.shifted = True
        try:
            yield
        finally:
            sequence.offset = self._cache.end(sequence.id) - held


def first_observed(sequence: Sequence, limit: int) -> float:
    """The first token whose queries its policy needs. It acts first after the prompt, or at the limit."""
    if sequence.policy is None or not sequence.policy.observed_tokens:
        return math.inf
    return max(0, min(sequence.continuation_start, limit) - sequence.policy.observed_tokens)
