"""Prompt lookup: guesses that the text will repeat itself."""

import numpy as np

from .drafter import DraftInput

_LONGEST_MATCH = 8
_SHORTEST_MATCH = 2
_SEARCHED = 32_768  # of the latest tokens, so that an endless text does not slow down


class NgramDrafter:
    needs_hidden_state = False

    def guess(self, given: DraftInput, count: int) -> list[int]:
        return ngram_draft(given.ids[-_SEARCHED:], count)


def ngram_draft(tokens: list[int], count: int) -> list[int]:
    """What followed the latest earlier occurrence of the longest suffix that has one."""
    text = np.array(tokens)
    ends = np.arange(len(text) - 1)  # where an occurrence of the suffix ends
    matched = 0
    while matched < min(_LONGEST_MATCH, len(text)):
        longer = ends[ends >= matched]
        longer = longer[text[longer - matched] == text[-1 - matched]]
        if not len(longer):
            break
        ends = longer
        matched += 1
    if matched < _SHORTEST_MATCH:
        return []
    # A short match is weak evidence, and every wrong guess costs a row of the next step.
    return np.resize(text[ends[-1] + 1 :], min(count, matched - 1)).tolist()
