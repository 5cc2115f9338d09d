"""A model that reads a whole text at once, in both directions, and gives a vector for each token."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor, nn

from ...errors import InvalidArgument
from ..config import Config
from ..decoder import Decoder
from .many_rows import expect_many_rows


class Encoder(Decoder):
    def __init__(self, config: Config, make_layer: Callable[[Any, int], nn.Module], embedding_scale: float) -> None:
        super().__init__(config, make_layer, embedding_scale)
        del self.lm_head
        expect_many_rows(self.layers)

    def hidden_states(self, *args: Any, **options: Any) -> Tensor:
        return self.vectors(super().hidden_states(*args, **options))

    def forward(self, ids: Tensor | None = None, **options: Any) -> Tensor:  # type: ignore[override]
        """Takes what `Decoder.forward` takes, and returns [batch, tokens, vector size]."""
        return self.hidden_states(ids, **options)

    def vectors(self, hidden: Tensor) -> Tensor:
        """[..., hidden] -> [..., vector size]"""
        return hidden

    def logits(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidArgument(f"this model cannot predict tokens. It {self.config.purpose.value}")

    loss = logits
