"""Guesses by a drafter that has no cache of its own, and reads the main model's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cache import EngineCache, PoolPlan
from ..errors import InvalidArgument
from ..model import Decoder


class Prediction(NamedTuple):
    length: int  # of a request's tokens
    state: Tensor  # [hidden]: the main model's, from which the last of them was chosen


class Assisted:
    def __init__(self, assistant: Any, main: Decoder, vocabulary: int) -> None:
        """assistant: has `guess`, as in model/families/gemma4_assistant.py."""
        self._assistant, self._main, self._vocabulary = assistant, main, vocabulary
        own, config = assistant.config, main.config
        donors = {spec.attention.common_to_kind[:4]: spec.attention.kv_source for spec in config.layer_specs}
        self._donors = [donors.get(spec.attention.common_to_kind[:4], -1) for spec in own.layer_specs]
        if (own.main_hidden_size, own.vocab_size) != (config.hidden_size, config.vocab_size) or -1 in self._donors:
            raise InvalidArgument(
                f"this drafter belongs to another model: one of width {own.main_hidden_size} with {own.vocab_size} "
                "ids, whose keys, values and window it shares. Each size of Gemma 4 has its own"
            )
        if assistant.device != main.device:
            raise InvalidArgument(f"the drafter is on {assistant.device}, but the cache is on {main.device}")

    @torch.no_grad()
    def guesses(self, cache: EngineCache, seq: int, token: int, state: Tensor, count: int) -> list[int]:
        """token: the newest, which is not yet in the cache. state: the one that predicted it."""
        device = self._main.device
        reading = cache.attend([PoolPlan(*(x.to(device) for x in each)) for each in cache.reading_plan(seq)])
        ids, position = (torch.tensor([[x]], device=device) for x in (token, cache.seq_pos_max(seq) + 1))
        guessed, state = [], state[None, None]

        def attend(layer: int, q: Tensor, *_: None, **options: object) -> Tensor:
            return reading(self._donors[layer], q, None, None)

        for _ in range(count):
            logits, state = self._assistant.guess(self._main.embed_tokens(ids), state, position, attend)
            guessed.append(ids := logits[..., : self._vocabulary].argmax(-1))
        return torch.cat(guessed).flatten().tolist()
