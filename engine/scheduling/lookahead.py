"""Keeps a GPU busy while the host turns tokens into text: the next step starts as soon as its tokens are chosen.

Like a draft, such a step only adds a row beyond what its request has got. If its logits are dropped, the scheduler
removes that row and computes it again.
"""

from collections.abc import Callable, Container
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..context import Context
from ..request import Request
from ..sampling import Choice, TokenRule


class Ahead(NamedTuple):
    requests: list[Request]
    logits: Tensor  # [requests, vocab], which the device may still be computing

    def still_wanted(self, active: Container[Request]) -> tuple[dict[Request, list[TokenRule]], Tensor]:
        """The rule and the logits of each request that has not ended or paused meanwhile."""
        rules = {r: rule for r in self.requests if r in active and (rule := r.rules(len(r.tokens), []))}
        if len(rules) == len(self.requests):
            return rules, self.logits
        return rules, self.logits[[row for row, request in enumerate(self.requests) if request in rules]]


def goes_on(request: Request, rules: list[TokenRule], limit: int) -> bool:
    """Whether its next step will decode just the token that is being chosen, unless that ends it."""
    is_drawing = len(rules) == 1 and rules[0].token is None and not request.options.draft
    return is_drawing and request.tokens_left > 1 and len(request.tokens) < limit


def look_ahead(context: Context, requests: list[Request], choices: Callable[[], list[Choice]]) -> Ahead | None:
    seqs = [request.seq for request in requests]
    if not context.cache.has_room(len(seqs), seqs):
        return None
    return Ahead(requests, context.decode_next(np.array(seqs), lambda: [choice.token for choice in choices()]))
