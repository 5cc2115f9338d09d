"""How the requests of one lane share a step: chunked prefill."""

import math

from .plan import Observers, Work
from .request import Lane, R, Request
from .sequence_cache import SequenceCache
from .upkeep import Upkeep, first_observed

_SCORED_ROWS = 128  # of prompts' logits in one step: 134 MB with Gemma's vocabulary


def plan_chunks(
    cache: SequenceCache, upkeep: Upkeep, requests: list[R], budget: int, observers: Observers
) -> list[Work[R]]:
    """requests: prepared, and the oldest first. budget: the prompt tokens of a step."""
    starts = {request: request.sequence.decoded(cache) for request in requests}
    backlogs = [len(request.sequence.tokens) - start for request, start in starts.items()]
    shares = prompt_shares(backlogs, budget)
    rows_left = _SCORED_ROWS
    work = []
    for (request, start), backlog, share in zip(starts.items(), backlogs, shares, strict=True):
        stop = start + share
        first_scored = request.first_awaited if request.lane is Lane.TEXT else None
        if first_scored is not None:
            stop = min(stop, first_scored + rows_left)
        if observers.has_hooks and stop > start:
            stop = _stop_under_hooks(request, start, stop, observers)
        if not cache.can_rewind:  # so a prefix can be kept only at the end of a step
            stop = min([stop, *(length for length in request.sequence.checkpoints if length > start)])
        limit = upkeep.limit(request.sequence)
        due = upkeep.next_due(request.sequence)
        stop = _stop_between_segments(request, start, min(stop, due), limit)
        if stop == start:
            continue
        if first_scored is not None:
            rows_left = max(0, rows_left - max(0, stop - first_scored))
        is_crowded = request.sequence.drafts_only_alone and len(requests) > 1
        may_draft = backlog == 1 and not observers.has_hooks and not is_crowded
        drafts = _room_for_drafts(request, due) if may_draft else 0
        work.append(Work(request, start, stop, drafts, first_observed(request, limit)))
    return work


def prompt_shares(backlogs: list[int], budget: int) -> list[int]:
    """The tokens that each request may compute, from those that it has left. The oldest request comes first.

    A single token is always granted. The oldest prompt gets a quarter of the budget, so that it never stands still.
    The rest goes to the shortest prompts first, so that they pass long ones.
    """
    shares = [1 if backlog == 1 else 0 for backlog in backlogs]
    prompts = [index for index, backlog in enumerate(backlogs) if backlog > 1]
    if not prompts:
        return shares
    oldest = prompts[0]
    shares[oldest] = min(backlogs[oldest], math.ceil(budget / 4))
    budget -= shares[oldest]
    for index in sorted(prompts, key=lambda index: backlogs[index]):
        granted = min(backlogs[index] - shares[index], budget)
        shares[index] += granted
        budget -= granted
    return shares


def _stop_under_hooks(request: Request, start: int, stop: int, observers: Observers) -> int:
    """A hook sees the same steps whether a continuation is scored or generated: the prompt, then token by token."""
    prompt_end = request.sequence.continuation_start
    if start >= prompt_end:
        return start + 1
    return prompt_end if observers.has_edits else min(stop, prompt_end)


def _stop_between_segments(request: Request, start: int, stop: int, limit: int) -> int:
    if stop == start:
        return start
    segment = request.segment_around(stop)
    if segment.start > start:
        return segment.start
    # The chunk begins with that segment, so it takes all of it or nothing.
    return segment.stop if segment.stop <= limit else start


def _room_for_drafts(request: Request, limit: int) -> int:
    sequence = request.sequence
    return int(max(0, min(sequence.max_drafts, request.tokens_left - 1, limit - len(sequence.tokens))))
