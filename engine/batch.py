"""A flat batch of tokens from one or more sequences, and its validation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..cache import Integers
from ..errors import InvalidBatch
from ..errors.checks import integers, token_ids
from ..model import Config
from ..text.prompt import Prompt


@dataclass
class Batch:
    """One entry per token in each field.

    tokens: ids. Beside `embeddings` they only choose Gemma 3n's per-layer rows.
    seqs: the sequence of each token, or one id for all.
    embeddings: [tokens, hidden], in place of the tokens' own. They may repeat a sequence's last position.
    positions: by default, each sequence continues at its last position plus one.
    logits: which tokens need logits; by default, the last of each sequence. Their rows come in batch order.
    """

    tokens: Integers | None = None
    seqs: Integers | int = 0
    embeddings: Tensor | None = None
    positions: Integers | None = None
    logits: Sequence[bool] | np.ndarray | Tensor | None = None


@dataclass(frozen=True)
class Inputs:
    """A validated batch."""

    tokens: np.ndarray
    seqs: np.ndarray
    embeddings: Tensor | None
    positions: np.ndarray | None
    wanted: np.ndarray  # bool
    is_embedded: np.ndarray | None = None  # bool: which rows of `embeddings` count; by default all
    observed: np.ndarray | None = None  # bool: the tokens whose queries a cache policy needs; by default none

    def select(self, part: np.ndarray) -> "Inputs":
        return replace(self, **{name: field[part] for name, field in vars(self).items() if field is not None})


def validate(batch: Batch, config: Config) -> Inputs:
    embeddings = None if batch.embeddings is None else _embeddings(batch.embeddings, config.hidden_size)
    if batch.tokens is not None:
        tokens = token_ids(batch.tokens, config.vocab_size, None if embeddings is None else len(embeddings))
    else:
        tokens = np.zeros(0 if embeddings is None else len(embeddings), np.int64)
    count = len(tokens)
    if not count:
        raise InvalidBatch("the batch has no tokens and no embeddings")
    seqs = integers("seqs", [batch.seqs] * count if isinstance(batch.seqs, int | np.integer) else batch.seqs, count)
    if seqs.min() < 0:
        raise InvalidBatch(f"sequence ids cannot be negative, like {seqs.min()}")
    if batch.logits is None:
        wanted = np.zeros(count, bool)
        _, last_from_end = np.unique(seqs[::-1], return_index=True)  # of each sequence
        wanted[count - 1 - last_from_end] = True
    else:
        wanted = integers("logits", batch.logits, count, booleans=True) != 0
    positions = None if batch.positions is None else integers("positions", batch.positions, count)
    return Inputs(tokens, seqs, embeddings, positions, wanted)


def _embeddings(values: Any, hidden: int) -> Tensor:
    try:
        embeddings = torch.as_tensor(values).detach().float()
    except (ValueError, TypeError, RuntimeError):
        raise InvalidBatch(f"embeddings must be a tensor of shape [tokens, {hidden}]") from None
    if embeddings.ndim != 2 or embeddings.shape[1] != hidden:
        raise InvalidBatch(f"embeddings must have shape [tokens, {hidden}], not {list(embeddings.shape)}")
    if not embeddings.isfinite().all():
        raise InvalidBatch("the embeddings contain NaN or infinity")
    return embeddings


def prompt_inputs(prompt: Prompt, start: int, stop: int, seq: int, needs_logits: bool) -> Inputs:
    """For those of its tokens, with any spans among them. Only the last can need logits."""
    count = stop - start
    wanted = np.zeros(count, bool)
    wanted[-1] = needs_logits
    inputs = Inputs(np.array(prompt.ids[start:stop], np.int64), np.full(count, seq), None, None, wanted)
    given = {place - start: row for place, row in prompt.embedded().items() if start <= place < stop}
    if not given:
        return inputs
    rows = torch.stack(list(given.values()))
    embeddings = rows.new_zeros(count, rows.shape[1]).index_put_((torch.tensor(list(given)),), rows)
    return replace(inputs, embeddings=embeddings, is_embedded=np.isin(np.arange(count), list(given)))
