"""A model that reads a whole text at once, in both directions, and gives a vector for each token."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..backbone import Backbone
from ..config import Config
from ..weights import expect_many_rows


class Encoder(Backbone):
    def __init__(self, config: Config, make_layer: Callable[[Any, int], nn.Module], embedding_scale: float) -> None:
        super().__init__(config, make_layer, embedding_scale)
        expect_many_rows(self.layers)

    def hidden_states(self, *args: Any, **options: Any) -> Tensor:
        """[batch, kept tokens, vector size]"""
        return self.vectors(super().hidden_states(*args, **options))

    def vectors(self, hidden: Tensor) -> Tensor:
        """The head: [..., hidden] -> [..., vector size]"""
        return hidden
