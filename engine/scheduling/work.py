"""One request's part in a step, and the batch of several."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from ..batch import Inputs
from ..request import Request
from ..sampling import TokenRule


@dataclass
class Work:
    request: Request
    tokens: list[int]  # to decode, drafts included
    drafts: list[int]
    outputs: range  # the places among them that need logits or hidden states
    rules: list[TokenRule]  # one for each row of logits

    @classmethod
    def choosing(cls, request: Request, tokens: list[int], drafts: list[int], rules: list[TokenRule]) -> "Work":
        return cls(request, tokens, drafts, range(len(tokens) - len(rules), len(tokens)), rules)


def batch_of(work: list[Work]) -> Inputs:
    inputs = Inputs(
        tokens=np.array([token for w in work for token in w.request.ids(w.tokens)], np.int64),
        seqs=np.repeat([w.request.seq for w in work], [len(w.tokens) for w in work]),
        embeddings=None,
        positions=None,
        wanted=np.array([i in w.outputs for w in work for i in range(len(w.tokens))]),
    )
    if not (given := [w.request.embedding(token) for w in work for token in w.tokens if token < 0]):
        return inputs
    is_embedded = np.array([token < 0 for w in work for token in w.tokens])
    embeddings = given[0].new_zeros(len(is_embedded), len(given[0]))
    embeddings[torch.from_numpy(is_embedded)] = torch.stack(given)
    return replace(inputs, embeddings=embeddings, is_embedded=is_embedded)
