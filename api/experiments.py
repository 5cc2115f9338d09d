"""The methods of `LM` that look inside a model and steer it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, overload

from ..convert import (
    read_control_vector,
)
from ..errors import InvalidArgument
from ..lab import ControlVector, Patching, Trace, steering
from ..lab.display import spell
from ..lab.edit import Edit
from ..lab.patching import Metric, answer_metric, patch
from ..lab.towers import editing_all
from ..lab.trace import trace
from ..lab.weighting import weighted
from ..text import Messages
from ..text.reader import PromptLike, as_list, is_chat
from .loaded import Loaded, Prompts, Source

ControlVectors = ControlVector | Sequence[ControlVector] | Mapping[ControlVector, float] | None


class Experiments(Loaded):
    @overload
    def trace(  # type: ignore[overload-overlap]
        self,
        prompt: PromptLike | Messages,
        *patterns: str | Sequence[str],
        logits: bool = ...,
        grad: bool = ...,
        special: bool | None = ...,
    ) -> Trace: ...
    @overload
    def trace(
        self,
        prompt: Prompts | Sequence[Messages],
        *patterns: str | Sequence[str],
        logits: bool = ...,
        grad: bool = ...,
        special: bool | None = ...,
    ) -> list[Trace]: ...
    def trace(
        self,
        prompt: Any,
        *patterns: str | Sequence[str],
        logits: bool = True,
        grad: bool = False,
        special: bool | None = None,
    ) -> object:
        """Runs a prompt or messages, and keeps the outputs of the modules that match; by default, of the layers.

        A list of prompts gives a list. With `grad`, a backward pass from the logits fills each output's `grad`.
        """
        prompts, several = ([prompt], False) if is_chat(prompt) else as_list(prompt)
        reads = [partial(self._reader.read, each, special) for each in prompts or [prompt]]
        traces = [
            trace(lambda: self.model, self._senses, each, patterns, logits, grad, self._spelling()) for each in reads
        ]
        return traces if several else traces[0]

    def patch(
        self,
        source: PromptLike | Messages,
        target: PromptLike | Messages,
        answer: str | int | Metric,
        against: str | int | None = None,
        *,
        pattern: str = "layers.*",
        special: bool | None = None,
    ) -> Patching:
        """Runs the target with one activation from the source at a time, for every layer, stream and token.

        answer: the next token whose log-probability is measured, or its logit's lead `against` another; or a function
            of the last token's logits [vocab].
        """
        if callable(answer) and against is not None:
            raise InvalidArgument("against goes with an answer that is a token, and not with a function")
        rival = None if against is None else self._reader.one_token("against", against)
        metric = answer if callable(answer) else answer_metric(self._reader.one_token("answer", answer), rival)
        first, second = (self._reader.read(each, special) for each in (source, target))
        return patch(self.model, first, second, metric, pattern, list(map(self._spelling(), first.ids)))

    @contextmanager
    def edit(self, edits: Mapping[str, Edit]) -> Iterator[None]:
        """Within the block, the output of each module that matches a pattern passes through its function."""
        try:
            with editing_all(self.model, self._senses, edits):
                yield
        finally:
            self._engines.forget()  # a stream that began earlier may have stepped within the block

    def derive_control_vector(
        self,
        positive: steering.Group,
        negative: steering.Group,
        *,
        pooling: Literal["last", "mean"] = "last",
        special: bool | None = None,
    ) -> ControlVector:
        """The way from the negative prompts to the positive ones, at their "last" token or their "mean"."""
        return steering.derive(self.model, lambda given: self._reader.read(given, special), positive, negative, pooling)

    def load_control_vector(
        self, path: Source, strength: float = 1.0, layers: Iterable[int] | None = None
    ) -> ControlVector:
        """Reads llama.cpp's form, and applies it as `set_control_vector` does."""
        self.set_control_vector(vector := read_control_vector(path), strength, layers)
        return vector

    def set_control_vector(
        self, vector: ControlVectors, strength: float = 1.0, layers: Iterable[int] | None = None
    ) -> None:
        """Steers with one vector, with {vector: strength} or with None, in place of any earlier one."""
        steering.steer(self.model, weighted(vector, strength, "strength"), layers)

    def _spelling(self) -> Callable[[int], str]:
        return partial(spell, self._origin.tokenizer) if self._origin.tokenizer else str
