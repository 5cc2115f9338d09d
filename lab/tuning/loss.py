"""Next-token loss and its gradient, in little memory: a few examples at a time, and a slice of the logits."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...model import Config, Decoder
from .examples import Example
from .memory import trimming_heap

_LOGITS_AT_ONCE = 1 << 24  # 64 rows of Gemma's vocabulary
_TOKENS_AT_ONCE = 512  # short examples share a pass, because each pass unpacks every matrix


def rows_at_once(config: Config) -> int:
    return max(1, _LOGITS_AT_ONCE // config.vocab_size)


def mean_loss(model: Decoder, examples: Sequence[Example], backward: bool) -> float:
    """The mean over all scored tokens. With `backward`, its gradient is added to the trainable parameters'."""
    count, total = sum(int(example.scored[1:].sum()) for example in examples), 0.0
    with torch.set_grad_enabled(backward):
        for group in _groups(examples):
            ids, scored = _padded([each.ids for each in group]), _padded([each.scored for each in group])
            ids, scored = ids.long().to(model.device), scored[:, 1:].to(model.device)
            with trimming_heap(model, ids.numel()) if backward else nullcontext():
                embeddings = model.embed(ids, [each.embedded for each in group])
                hidden = model.hidden_states(ids[:, :-1], None if embeddings is None else embeddings[:, :-1])[scored]
                total += _head_loss(model, hidden, ids[:, 1:][scored], 1 / count)
    return total


def _head_loss(model: Decoder, hidden: Tensor, targets: Tensor, weight: float) -> float:
    """hidden [tokens, hidden], targets [tokens]. Each slice's logits are gone before the next slice's are made."""
    rows, total = rows_at_once(model.config), hidden.new_zeros(())
    slices = [part.detach().requires_grad_(hidden.requires_grad) for part in hidden.split(rows)]
    for part, wanted in zip(slices, targets.split(rows), strict=True):
        loss = F.cross_entropy(model.logits(part), wanted, reduction="sum") * weight
        if loss.requires_grad:
            loss.backward()
        total += loss.detach()
    if hidden.requires_grad:
        hidden.backward(torch.cat([part.grad for part in slices if part.grad is not None]))
    return total.item()


def _groups(examples: Sequence[Example]) -> Iterator[list[Example]]:
    group: list[Example] = []
    for example in sorted(examples, key=lambda example: len(example.ids)):
        if group and (len(group) + 1) * len(example.ids) > _TOKENS_AT_ONCE:
            yield group
            group = []
        group.append(example)
    yield group


def _padded(rows: Sequence[np.ndarray]) -> Tensor:
    """[rows, longest]. No real token attends to what follows it, so padding at the end needs no mask."""
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, rows)), batch_first=True)
