"""A user's own changes to the logits, in the form of transformers' logits processors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import InvalidArgument

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]
"""processor(ids [1, tokens], scores [1, vocab]) -> scores. The ids are the prompt's and those generated so far."""


def as_processors(given: Any) -> tuple[LogitsProcessor, ...]:
    processors = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(map(callable, processors)):
        raise InvalidArgument(f"logits_processor must be a function of ids and scores, or a list, not {given!r:.80}")
    return processors


@torch.no_grad()
def processed(
    logits: Tensor, ids: Sequence[int], processors: Iterable[LogitsProcessor], drawable: np.ndarray | slice
) -> Tensor:
    """[vocab] -> [vocab]. drawable: picks the tokens that sampling may choose among."""
    history = torch.tensor([ids], device=logits.device)
    scores = logits[None].clone()
    for processor in processors:
        scores = processor(history, scores)
        if not isinstance(scores, Tensor) or scores.shape != (1, len(logits)):
            found = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise InvalidArgument(f"logits_processor must return scores of shape [1, {len(logits)}], not {found}")
    scores = scores[0].to(logits).clamp_max(torch.finfo(logits.dtype).max)
    if logits.isfinite().all() and not scores[drawable].max().isfinite():
        raise InvalidArgument("logits_processor returned NaN, or left no token that can be chosen")
    return scores
