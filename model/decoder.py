"""A backbone with a head that gives logits over the vocabulary."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from .arguments import check_labels
from .backbone import Backbone
from .config import Config
from .loss import IGNORED, capped, mean_cross_entropy
from .weights import Linear, Matrix


class Decoder(Backbone):
    def __init__(self, config: Config, make_layer: Callable[[Any, int], nn.Module], embedding_scale: float) -> None:
        super().__init__(config, make_layer, embedding_scale)
        self.lm_head = Linear(config.hidden_size, config.vocab_size)
        if config.tied_head:
            self.tie_head()
            self.register_load_state_dict_post_hook(_tie_if_equal)

    def output(self, hidden: Tensor) -> Tensor:
        return self.logits(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., hidden] -> [..., vocab]"""
        return capped(self.lm_head(hidden), self.config.logit_cap)

    def loss(
        self,
        ids: Tensor | None,
        labels: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        embeddings: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """The mean cross-entropy of each label after the tokens before it, without ever holding all logits.

        labels: [batch, tokens], by default the ids. -100, padding and the first token of a document are not scored.
        """
        ids, embeddings, attend = self.checked_inputs(ids, embeddings, positions, None, attention_mask)
        if labels is None:
            labels = ids
        documents = attend.documents
        check_labels(labels, *documents.shape, self.config.vocab_size)  # type: ignore[call-arg]
        assert labels is not None
        continues_document = documents == documents.roll(1, -1)
        targets = labels.to(documents).where(continues_document, IGNORED)[:, 1:]
        hidden = self.hidden_states(ids, embeddings, attend.positions, None, attend)[:, :-1]
        return mean_cross_entropy(self.lm_head, self.config, hidden.flatten(0, 1), targets.flatten())

    def tie_head(self) -> None:
        self.lm_head.set_weight(self.embed_tokens.weight, self.embed_tokens.packing)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `.to()` calls. torch keeps parameters tied, but not buffers."""
        was_tied = _have_matrices(self) and self.lm_head.weight is self.embed_tokens.weight
        super()._apply(fn, recurse)
        if was_tied and self.lm_head.weight is not self.embed_tokens.weight:
            self.tie_head()
        return self


def _have_matrices(model: Decoder) -> bool:
    """Whether the head and the table are still ours, which a user may have wrapped or replaced."""
    return isinstance(model.lm_head, Matrix) and isinstance(model.embed_tokens, Matrix)


def _tie_if_equal(model: Decoder, _: object) -> None:
    """Loading a state may have given each a new tensor."""
    if not _have_matrices(model):
        return
    head = model.lm_head.weight
    table = model.embed_tokens.weight
    is_alike = (model.lm_head.packing, head.dtype) == (model.embed_tokens.packing, table.dtype)
    if head is table or not is_alike or table.is_meta:
        return
    if head.is_meta or torch.equal(head, table):
        model.tie_head()
