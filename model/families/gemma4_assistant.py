"""Gemma 4's drafter. It has no keys or values: its layers attend to those of the model that it guesses for."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...errors import InvalidArgument
from ..attend import Attend
from ..decoder import Decoder
from ..gemma4 import Gemma4Config, Gemma4Layer
from ..specs import Purpose
from ..weights import Linear


@dataclass(frozen=True, kw_only=True)
class AssistantConfig(Gemma4Config):
    architecture = "gemma4-assistant"
    purpose = Purpose.DRAFT

    main_hidden_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_sizes("main_hidden_size")


class Assistant(Decoder):
    config: AssistantConfig

    def __init__(self, config: AssistantConfig) -> None:
        super().__init__(config, partial(Gemma4Layer, has_kv=False), embedding_scale=1.0)
        self.pre_projection = Linear(2 * config.main_hidden_size, config.hidden_size)
        self.post_projection = Linear(config.hidden_size, config.main_hidden_size)

    def guess(self, embedding: Tensor, state: Tensor, position: Tensor, attend: Attend) -> tuple[Tensor, Tensor]:
        """The logits [batch, 1, vocab] after the newest token, and the state for the next guess.

        embedding, state: [batch, 1, main hidden]: the main model's, of that token and of the one that predicted it.
        position: [batch, 1]. It stays that of the main model's newest token for all guesses in a row.
        """
        x = self.pre_projection(torch.cat([embedding, state], -1))
        hidden = super().hidden_states(None, x, position, None, attend)
        return self.logits(hidden), self.post_projection(hidden)

    def hidden_states(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidArgument(f"this model cannot run by itself. It {self.config.purpose.value}")
