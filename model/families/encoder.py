"""A model that reads a whole text at once, in both directions, and gives a vector for each token. It needs no cache."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor, nn

from ...errors import InvalidArgument
from ..config import Config
from ..decoder import Decoder


class Encoder(Decoder):
    def __init__(self, config: Config, make_layer: Callable[[Any, int], nn.Module], embedding_scale: float) -> None:
        super().__init__(config, make_layer, embedding_scale)
        del self.lm_head

    def forward(self, *args: Any, **options: Any) -> Tensor:
        """Takes what `Decoder.forward` takes, and returns [batch, tokens, vector size]."""
        return self.vectors(self.hidden_states(*args, **options))

    def vectors(self, hidden: Tensor) -> Tensor:
        """[..., hidden] -> [..., vector size]"""
        return hidden

    def rank(self, first: Tensor) -> Tensor:
        """For a reranker: the vectors of the texts' first tokens [texts, vector size] -> scores [texts]"""
        raise NotImplementedError

    def logits(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidArgument(f"this model predicts no tokens: it {self.config.purpose.value}")

    loss = logits
