"""Guessing the next tokens: from the text so far, or by another model."""

import numpy as np

from ..errors import InvalidArgument
from ..model import Decoder
from ..model.specs import Purpose
from .assisted import Assisted
from .engine import Engine
from .options import Drafter

_LONGEST_MATCH, _SHORTEST_MATCH = 8, 2


def drafter(source: object, main: Engine) -> Drafter | Assisted | None:
    """From None, "ngram", a drafter's modules or another model's engine."""
    if isinstance(source, Decoder) and source.config.purpose is Purpose.DRAFT:
        return Assisted(source, main.model, main.vocabulary)
    if source is None or source == "ngram":
        return ngram_draft if source else None
    if not isinstance(source, Engine):
        raise InvalidArgument(f'draft must be "ngram" or a loaded model, not {source!r}')
    if (purpose := source.model.config.purpose) is not main.model.config.purpose:
        raise InvalidArgument(f"a draft model must be of the main model's kind, but this one {purpose.value}")
    if problem := main.tokenizer.difference(source.tokenizer):
        raise InvalidArgument(f"the draft model has another tokenizer: {problem}")
    vocabulary = main.model.config.vocab_size
    return lambda tokens, count: [min(token, vocabulary - 1) for token in source.draft(tokens, count)]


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
