"""Context shift: drops about half of a full sequence, and moves the rest down.

A span of given embeddings stays or goes whole, with the token that announces it.
"""

from itertools import pairwise
from typing import NamedTuple

from .request import Sequence
from .sequence_cache import SequenceCache


class Shift(NamedTuple):
    keep: int
    dropped: int
    recomputes: bool  # whether what is left must be computed again


def shift(cache: SequenceCache, sequence: Sequence, held: int) -> None:
    """held: how many of its tokens the cache holds."""
    first_tokens = sequence.kept_by_shift or 0
    keep, dropped, recomputes = plan_shift(sequence.tokens, first_tokens, held, cache.windows, cache.rewind_slack)
    can_recompute = sequence.base is None  # a user's own rows may have been edited
    sequence.shareable = False
    sequence.is_rewritten = True
    try:
        if recomputes and can_recompute:
            cache.seq_rm(sequence.id)
        cache.cut_rows(sequence.id, keep, keep + dropped)
        del sequence.tokens[keep : keep + dropped]
    except BaseException:  # after Ctrl-C, the rows may no longer match the tokens
        if can_recompute:
            cache.seq_rm(sequence.id)
        raise
    finally:
        sequence.offset = cache.end(sequence.id) - cache.length(sequence.id)


def plan_shift(tokens: list[int], keep: int, held: int, windows: list[int], slack: int) -> Shift:
    """tokens: a sequence's, which are negative in a span. There are more of them than the `held` ones."""
    keep = _cut_at_or_before(tokens, keep)
    movable = held - keep

    # Afterwards a window must not reach the kept tokens, whose sliding cells may have been released.
    most = movable
    for window in windows:
        if keep and held > window + slack:
            most = min(most, movable - window + 1)

    wanted = max(1, movable // 2)
    if most > 0:
        wanted = min(wanted, most)
    end = _cut_at_or_before(tokens, keep + wanted)
    if end <= keep:  # a span begins there, and is longer than what was wanted
        end = next(place for place in range(keep + 1, len(tokens)) if tokens[place] >= 0)
    return Shift(keep, end - keep, recomputes=end - keep > most)


def longest_span(tokens: list[int]) -> int:
    """The most tokens in a row that a shift cannot split."""
    cuts = [0, *(place for place, token in enumerate(tokens) if token >= 0), len(tokens)]
    return max(stop - start for start, stop in pairwise(cuts))


def _cut_at_or_before(tokens: list[int], place: int) -> int:
    while place and tokens[place] < 0:
        place -= 1
    return place
