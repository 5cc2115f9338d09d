"""Prompt lookup: guesses that the text will repeat itself."""

from itertools import cycle, islice
from typing import NamedTuple

from .drafter import DraftInput

LONGEST_MATCH = 8
_SHORTEST_MATCH = 2
_SEARCHED = 32_768  # of the latest tokens, so that an endless text does not slow down


class NgramDrafter:
    needs_hidden_state = False

    def guess(self, given: DraftInput, count: int) -> list[int]:
        return given.forced[:count] or ngram_draft(given.ids, count)


class Repeat(NamedTuple):
    matched: int  # how many of the last tokens occurred earlier
    following: list[int]  # what came after them there


def find_repeat(tokens: list[int], count: int) -> Repeat:
    """The latest earlier occurrence of the longest suffix that has one, with the `count` tokens after it."""
    tokens = tokens[-_SEARCHED:]
    text = "".join(map(chr, tokens))  # Python searches a string far faster than a list
    repeat = Repeat(0, [])
    for matched in range(_SHORTEST_MATCH, LONGEST_MATCH + 1):
        start = text.rfind(text[-matched:], 0, -1)
        if start < 0:
            break
        # If that reaches the end, the text is in a loop.
        following = cycle(tokens[start + matched : start + matched + count])
        repeat = Repeat(matched, list(islice(following, count)))
    return repeat


def ngram_draft(tokens: list[int], count: int) -> list[int]:
    matched, following = find_repeat(tokens, count)
    return following[: matched - 1]  # a short match is weak evidence, and every wrong guess costs a row of the step
