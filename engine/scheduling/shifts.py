"""Which tokens a context shift drops. A span, with the token that announces it, stays or goes whole."""

from collections.abc import Sequence
from typing import NamedTuple


class Shift(NamedTuple):
    keep: int
    dropped: int
    is_afresh: bool  # whether what is left must be computed again


def plan_shift(tokens: Sequence[int], keep: int, full: int, windows: Sequence[int], slack: int) -> Shift:
    """tokens: a request's, which are negative in a span. They are more than the `full` that the cache holds."""
    keep = _cut_at_or_before(tokens, keep)
    half = max(1, (full - keep) // 2)
    # The window must not reach kept tokens that may have been released, which depends on the other requests.
    most = min([full - keep, *(full - keep - window + 1 for window in windows if keep and full > window + slack)])
    end = _cut_at_or_before(tokens, keep + (min(half, most) if most > 0 else half))
    if end <= keep:
        end = next(place for place in range(keep + 1, len(tokens)) if tokens[place] >= 0)
    return Shift(keep, end - keep, end - keep > most)


def longest_unbroken(tokens: Sequence[int]) -> int:
    """The most tokens in a row that a shift cannot part."""
    cuts = [0, *(place for place, token in enumerate(tokens) if token >= 0), len(tokens)]
    return max(map(int.__sub__, cuts[1:], cuts))


def _cut_at_or_before(tokens: Sequence[int], place: int) -> int:
    while place and tokens[place] < 0:
        place -= 1
    return place
