"""Guesses by Gemma 4's drafter, which has no cache of its own, and reads the main model's."""

from typing import cast

import torch
from torch import Tensor

from ...cache import PoolPlan
from ...errors import InvalidArgument
from ...model import Backbone
from ...model.families.gemma4_assistant import Assistant
from ...model.specs import AttentionSpec
from ..sampling.choices import PendingChoices
from ..sampling.rules import TokenRule
from .drafter import DraftInput


class AssistantDrafter:
    needs_hidden_state = True

    def __init__(self, model: Backbone, main: Backbone, vocabulary: int) -> None:
        """vocabulary: how many ids the main model may write."""
        assistant = cast(Assistant, model)
        own = assistant.config
        last_donors = {_cell_shape(spec): spec.kv_source for spec in main.config.attention_specs}
        shapes = [_cell_shape(spec) for spec in own.attention_specs]
        has_same_sizes = (own.main_hidden_size, own.vocab_size) == (main.config.hidden_size, main.config.vocab_size)
        if not has_same_sizes or not set(shapes) <= last_donors.keys():
            raise InvalidArgument(
                f"this drafter belongs to another model: one of width {own.main_hidden_size} with {own.vocab_size} "
                "ids, whose keys, values and window it shares. Each size of Gemma 4 has its own"
            )
        if assistant.device != main.device:
            raise InvalidArgument(f"the drafter is on {assistant.device}, but the cache is on {main.device}")
        self._assistant = assistant
        self._main = main
        self._vocabulary = vocabulary
        self._donors = [last_donors[shape] for shape in shapes]  # the main model's layer that each of its own reads

    @torch.no_grad()
    def guess(self, given: DraftInput, count: int) -> list[int]:
        if given.hidden_state is None:
            return []
        device = self._main.device
        cache = given.cache
        plan = [PoolPlan(*(tensor.to(device) for tensor in pool)) for pool in cache.reading_plan(given.seq)]
        read_cache = cache.attend(plan)

        def attend(layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, edit_weights: object = None) -> Tensor:
            return read_cache(self._donors[layer], q, None, None)

        position = torch.tensor([[cache.seq_pos_max(given.seq) + 1]], device=device)
        token = torch.tensor([given.ids[-1:]], device=device)
        state = given.hidden_state[None, None]
        guessed = []
        options = given.sampling(count, self._vocabulary)
        for ahead in range(count):
            logits, state = self._assistant.guess(self._main.embed_tokens(token), state, position, attend)
            if options.temperature == 0:  # which need not wait for the device
                token = logits[..., : self._vocabulary].argmax(-1)
            else:
                rule = TokenRule(options, noise=given.draws.key(ahead), biases=options.logit_bias)
                (choice,) = PendingChoices(logits[0], [rule], self._vocabulary).choices
                token = torch.tensor([[choice.token]], device=device)
            guessed.append(token)
        return torch.cat(guessed).flatten().tolist()


def _cell_shape(spec: AttentionSpec) -> tuple[int, int, int, int | None]:
    return spec.kv_heads, spec.key_size, spec.value_size, spec.window
