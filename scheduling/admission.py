"""Whether a waiting request can start now, and from which computed prefix."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .prefixes import Prefix, common_length
from .request import Request
from .sequence_cache import SequenceCache
from .upkeep import first_observed

WORTH_SHARING = 16  # tokens; a shorter common prefix is neither waited for nor remembered


@dataclass
class Match:
    """What the cache already holds of a prompt."""

    prefix: Prefix | None = None
    usable: int = 0  # tokens that can be taken from that prefix
    longest: int = 0  # the most tokens in common with any prefix, even one whose window is lost


def reusable_tokens(request: Request, limit: int) -> np.ndarray:
    """The start of its prompt. Tokens whose outputs or queries it needs are always computed."""
    tokens = request.sequence.tokens
    end = len(tokens) - 1 if request.first_awaited is None else request.first_awaited
    end = int(min(end, first_observed(request, limit)))
    rule = request.sequence.self_extend
    if rule:  # later tokens are computed over grouped positions
        end = min(end, rule.window + rule.block)
    return np.array(tokens[:end], np.int64)


def best_match(cache: SequenceCache, request: Request, prompt: np.ndarray, prefixes: list[Prefix]) -> Match:
    """prompt: its reusable tokens. Among equally good prefixes, the first wins."""
    match = Match()
    for prefix in prefixes:
        common = common_length(prompt, prefix.tokens)
        if common > match.usable:
            common = request.segment_around(common).start
        match.longest = max(match.longest, common)
        if common <= match.usable:
            continue
        usable = cache.resumable_length(prefix.seq, common)
        if usable > match.usable:
            match.prefix = prefix
            match.usable = usable
    return match


def wait_for_sibling(cache: SequenceCache, prompt: np.ndarray, reused: int, active: Sequence[Request]) -> bool:
    """Whether an active request is about to compute more of this prompt. If so, it will keep that part as a prefix."""
    for other in active:
        sequence = other.sequence
        computed = other.computed(cache)
        if not sequence.shareable or computed >= sequence.prompt_length:
            continue
        common = other.segment_around(common_length(prompt, np.array(sequence.tokens))).start
        gains_much = common - reused >= WORTH_SHARING
        gains_the_rest = reused < common == len(prompt)
        if common > computed and (gains_much or gains_the_rest):
            sequence.checkpoints.add(common)
            return True
    return False


def fits(cache: SequenceCache, request: Request, match: Match, active: Sequence[Request], limit: int) -> bool:
    """Whether this request and the active ones fit in the cache, after evicting idle prefixes and paused streams."""
    base = request.sequence.base
    needed = min(len(request.sequence.tokens), limit) - (base.length if base else match.usable)
    for other in active:
        backlog = len(other.sequence.tokens) - other.computed(cache)
        needed += min(backlog, limit - cache.length(other.sequence.id))
        needed += 1  # for its next token
    if needed <= cache.free_cells:
        return True
    held: dict[int, int | None] = {match.prefix.seq: match.usable} if match.prefix else {}
    held |= dict.fromkeys(other.sequence.id for other in active)
    return cache.cells_held(held) + needed <= cache.capacity


def is_crowded(backlogs: list[int], length: int, budget: int) -> bool:
    """Whether a new prompt of that length would only wait, and hold cells meanwhile.

    backlogs: the tokens that each active request has yet to compute. budget: the prompt tokens of a step.
    """
    rivals = [backlog for backlog in backlogs if backlog <= 4 * length + budget]  # it would pass much longer ones
    return sum(min(backlog, budget) for backlog in rivals) > 2 * budget
