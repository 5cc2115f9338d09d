"""Guessing the next tokens from the text so far."""

import numpy as np

_LONGEST_MATCH, _SHORTEST_MATCH = 8, 2


def ngram_draft(tokens: list[int], count: int) -> list[int]:
    """What followed the latest earlier occurrence of the longest suffix that has one."""
    text = np.array(tokens)
    ends, matched = np.arange(len(text) - 1), 0  # where an occurrence of the suffix ends
    while matched < min(_LONGEST_MATCH, len(text)):
        longer = ends[ends >= matched]
        longer = longer[text[longer - matched] == text[-1 - matched]]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if matched < _SHORTEST_MATCH:
        return []
    # A short match is weak evidence, and every wrong guess costs a row of the next step.
    return np.resize(text[ends[-1] + 1 :], min(count, matched - 1)).tolist()
