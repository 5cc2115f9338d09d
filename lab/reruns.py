"""Runs a prompt again and again with one change, without the layers below that change."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..model import Backbone
from ..model.attention import LayerTokens
from ..model.dense_attend import DenseAttend
from ..model.paths import batch_axis, hooked, layer_of
from ..text.prompt import Prompt


class Reruns:
    """It keeps each layer's output from a first run, and the keys and values that later layers share."""

    def __init__(self, model: Backbone, prompt: Prompt) -> None:
        self.model = model
        self._prompt = prompt
        self._outputs: list[Tensor] = []
        self._donated: dict[int, tuple[Tensor, Tensor]] = {}
        # The layers of T5 and RWKV pass on more than their outputs, so those always run whole.
        if model.dense_attend is DenseAttend:
            self._run(1, self._run_and_keep)

    def last_logits(self, rows: int, path: str, change: Callable[[Tensor], Tensor]) -> Tensor:
        """[rows, vocab], for a batch of that many copies of the prompt, where `change` edits what the path names."""
        place = layer_of(path) if self._outputs else None
        is_layer_output = place is not None and path == f"layers.{place}"
        first_to_run = place or 0
        if is_layer_output:  # which is recalled, and then changed
            first_to_run += 1

        def run_or_recall(layer: nn.Module, *args: Any) -> Tensor:
            if not first_to_run or _tokens_among(args).layer >= first_to_run:
                return self.model.run_layer(layer, *args)
            tokens = _tokens_among(args)
            output = self._recall(tokens, rows)
            return change(output) if is_layer_output and tokens.layer == place else output

        with nullcontext() if is_layer_output else hooked(self.model, path, change):
            return self.model.logits(self._run(rows, run_or_recall)[:, -1:])[:, 0]

    @torch.no_grad()
    def _run(self, rows: int, run_layer: Callable[..., Tensor]) -> Tensor:
        stand_in = copy.copy(self.model)  # it shares the modules, and other threads keep the model's own method
        stand_in.run_layer = run_layer  # type: ignore[method-assign]
        ids = torch.tensor([self._prompt.ids] * rows, device=self.model.device)
        return stand_in.hidden_states(ids, stand_in.embed(ids, [self._prompt.embedded()] * rows))

    def _run_and_keep(self, layer: nn.Module, *args: Any) -> Tensor:
        self._outputs.append(self.model.run_layer(layer, *args))
        self._donated = _dense(_tokens_among(args)).donated
        return self._outputs[-1]

    def _recall(self, tokens: LayerTokens, rows: int) -> Tensor:
        if tokens.layer in self._donated:
            keys, values = (each.expand(rows, -1, -1, -1) for each in self._donated[tokens.layer])
            _dense(tokens).donated[tokens.layer] = keys, values
        output = self._outputs[tokens.layer]
        shape = list(output.shape)
        shape[batch_axis(f"layers.{tokens.layer}", self.model)] = rows
        return output.expand(shape)


def _tokens_among(args: tuple) -> LayerTokens:
    return next(arg for arg in args if isinstance(arg, LayerTokens))


def _dense(tokens: LayerTokens) -> DenseAttend:
    assert isinstance(tokens.attend, DenseAttend)
    return tokens.attend
