"""A head whose logits have a constant factor."""

from torch import Tensor

from ..decoder import Decoder
from ..weights import Linear


class ScaledHead(Linear):
    def __init__(self, hidden: int, vocab: int, scale: float) -> None:
        super().__init__(hidden, vocab)
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x * self.scale)


def scale_head(model: Decoder, scale: float) -> None:
    model.lm_head = ScaledHead(model.config.hidden_size, model.config.vocab_size, scale)
    if model.config.tied_head:
        model.tie_head()
