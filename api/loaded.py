"""What an `LM` holds, from loading to closing. Its methods are in the files that derive from this."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal, Self

import torch

from ..convert import (
    Checkpoint,
    Placement,
    TowerSource,
    build_model,
    build_sense,
    model_name,
)
from ..engine import Engine, Options
from ..engine.engines import Engines
from ..errors import BadCheckpoint, InvalidArgument
from ..lab.closing import free
from ..lab.display import labelled_rows, model_facts
from ..lab.lora import AdaptersInUse
from ..media import Senses
from ..model import Backbone
from ..model.arguments import refuse_closed
from ..model.towers import Sense
from ..text import ChatTemplate, Tokenizer
from ..text.reader import PromptLike, PromptReader

Source = str | os.PathLike[str]
Prompts = Sequence[PromptLike] | Iterator[PromptLike]  # a str is one too, so the overloads for one prompt come first
_DEFAULT_CAPACITY = 32_768


def _load_sense(towers: TowerSource, model: Backbone, dtype: torch.dtype | None, kind: str) -> Sense:
    device = model.device  # which a closed model refuses
    return build_sense(towers.open(kind), device, dtype)


class Loaded:
    def __init__(
        self,
        checkpoint: Checkpoint,
        placement: Placement,
        capacity: int | None,
        template: ChatTemplate | None = None,
        cache_dtype: torch.dtype | None = None,
        model: Backbone | None = None,
        towers: TowerSource | None = None,
    ) -> None:
        config, name = checkpoint.config, model_name(checkpoint.path)
        self.model = build_model(checkpoint, placement) if model is None else model
        # Without their files: a map cannot be copied, and a conversion would release it, and any edits with it.
        unused = {name: replace(tensor, file=None) for name, tensor in checkpoint.unused.items()}
        self._origin = replace(checkpoint, tensors={}, unused=unused)
        self._towers = towers or TowerSource.of(checkpoint, None)
        self._senses = Senses(partial(_load_sense, self._towers, self.model, placement.dtype), config.vocab_size)
        self._reader = PromptReader(
            name, config.vocab_size, config.hidden_size, checkpoint.tokenizer, checkpoint.chat_template, template
        )
        self._reader.slots_of, self._reader.source_ending = self._senses.slots, config.source_ending
        self._adapters = AdaptersInUse(self._origin, self._reader)
        capacity = capacity or max(_DEFAULT_CAPACITY, config.context_length)
        self._engines = Engines(capacity, cache_dtype or placement.dtype or torch.float16)
        try:
            self._defaults = Options().updated(checkpoint.sampling)
        except InvalidArgument as error:
            raise BadCheckpoint(f"{checkpoint.path} has an impossible sampling default: {error}") from None

    @cached_property
    def model(self) -> Backbone:
        refuse_closed()  # the instance's own attribute hides this, until `close` deletes it

    @property
    def tokenizer(self) -> Tokenizer:
        return self._reader.tokenizer

    @property
    def device(self) -> torch.device:
        """Where the model computes."""
        return self.model.device

    @property
    def has_chat_template(self) -> bool:
        return self._reader.template is not None

    def tower(self, kind: Literal["image", "audio"]) -> Sense:
        """The modules that embed images or sound. They are loaded at the first use."""
        return self._senses[kind]

    def close(self) -> None:
        """Frees the weights, the mapped files and the cache. Running the model is an error from then on."""
        if (model := vars(self).pop("model", None)) is not None:
            self._origin = replace(self._origin, unused={}, unshifted_norms={}, gguf_values={})
            self._adapters = AdaptersInUse(self._origin, self._reader)
            self._engines.clear()
            for module in (*self._senses.close(), model):
                free(module)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engines": self._engines.unused_copy()}

    def __repr__(self) -> str:
        config = self._origin.config
        state = f"{config.layers} layers" if "model" in vars(self) else "closed"
        return f"LM({self._reader.model_name!r}, {config.architecture}, {state})"

    def _repr_html_(self) -> str:
        return labelled_rows(
            repr(self), model_facts(self.model, self._adapters.scales) if "model" in vars(self) else []
        )

    def _engine(self, role: str = "main") -> Engine:
        return self._engines.get(role, self.model, self.tokenizer)
