"""The methods of `LM` for looking inside the model, steering it and adapting it. The work is done in `lab`."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, NoReturn, Self, cast

import torch

from ..convert import (
    Adapter,
    Checkpoint,
    ControlVector,
    FilePath,
    adapter_destination,
    gguf_names,
    is_gguf_name,
    model_name,
    read_adapter,
    read_control_vector,
    template_under,
)
from ..engine import Engine
from ..errors import InvalidArgument
from ..errors.checks import whole
from ..kernels.devices import explaining_memory
from ..lab import Session, Trace, Training, steering
from ..lab.data import Data, read_records
from ..lab.display import labelled_rows, model_facts, spell
from ..lab.edit import Edit, editing
from ..lab.examples import Example, tokenize
from ..lab.lora import RANK, TARGETS, attach, new_adapter
from ..lab.resume import model_identity
from ..lab.session import Speaker
from ..lab.trace import record
from ..lab.training import Schedule, Trainer
from ..lab.weighting import weighted
from ..model import Decoder
from ..text import ChatTemplate, Tokenizer
from ..text.files import make_folder

Adapters = Adapter | Sequence[Adapter] | Mapping[Adapter, float] | None
ControlVectors = ControlVector | Sequence[ControlVector] | Mapping[ControlVector, float] | None
_TRACING_ADVICE = "Use a shorter prompt, fewer patterns or logits=False"
_TRAINING_ADVICE = "Lower max_length or the rank, and keep gradient checkpointing on"


class Experiments(ABC):
    """docs/lab.md and docs/lora.md describe these methods."""

    _origin: Checkpoint
    _engines: dict[str, Engine]
    _chosen_template: ChatTemplate | None
    _own_template: ChatTemplate | None
    _adapters: dict[Adapter, float] | None = None

    @cached_property
    def model(self) -> Decoder:
        _closed()  # the instance's own attribute hides this, until `close` deletes it

    @property
    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...
    @abstractmethod
    def _any_ids(self, prompt: Any, special: bool | None = False) -> list[int]: ...
    @abstractmethod
    def _required_template(self) -> ChatTemplate: ...

    def __repr__(self) -> str:
        config = self._origin.config
        state = f"{config.layers} layers" if "model" in vars(self) else "closed"
        return f"LM({model_name(self._origin.path)!r}, {config.architecture}, {state})"

    def _repr_html_(self) -> str:
        facts = list(model_facts(self.model).items()) if "model" in vars(self) else []
        facts += [("LoRA", f"{adapter} at scale {scale:g}") for adapter, scale in self.lora.items()]
        if "model" in vars(self) and (layers := steering.steered_layers(self.model)):
            facts.append(("Control vector", f"in layers {', '.join(map(str, layers))}"))
        return labelled_rows(Experiments.__repr__(self), facts)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the weights, the mapped files and the cache. Running the model is an error from then on."""
        if (model := vars(self).pop("model", None)) is None:
            return
        on_gpu = any(parameter.is_cuda for parameter in model.parameters())
        # A notebook's history and tracebacks keep modules alive, so dropping our own reference is not enough.
        for module in model.modules():
            module._parameters.clear()
            module._buffers.clear()
            vars(module).pop("by_columns", None)
            module.register_forward_pre_hook(_closed)
        self._origin = replace(self._origin, unused={}, unshifted_norms={}, gguf_values={})
        self._engines, self._adapters = {}, None
        gc.collect()
        if on_gpu:
            torch.cuda.empty_cache()

    def trace(
        self, prompt: Any, *patterns: str | Sequence[str], logits: bool = True, special: bool | None = None
    ) -> Trace:
        """Runs text, ids or messages, and keeps the outputs of the modules that match; by default, of the layers."""
        ids = self._any_ids(prompt, special)
        flat = [each for given in patterns for each in (given if isinstance(given, list | tuple) else [given])]
        with explaining_memory(self.model.device, f"tracing {len(ids)} tokens", _TRACING_ADVICE):
            outputs = record(self.model, ids, cast(list[str], flat) or ["layers.*"], logits)
        tokenizer = self._origin.tokenizer
        return Trace(outputs, ids, partial(spell, tokenizer) if tokenizer else str, lambda: self.model)

    @contextmanager
    def edit(self, edits: Mapping[str, Edit]) -> Iterator[None]:
        """Within the block, the output of each module that matches a pattern passes through its function."""
        try:
            with editing(self.model, edits):
                yield
        finally:
            for engine in self._engines.values():  # a stream that began earlier may have stepped within the block
                engine.forget()

    def session(self, system: str | None = None, **options: Any) -> Session:
        """A new conversation. The options are those of `chat`, and hold for every reply."""
        if system is not None and not isinstance(system, str):
            raise InvalidArgument(f"the system message must be text, not {system!r:.80}")
        return Session(cast(Speaker, self), [] if system is None else [{"role": "system", "content": system}], options)

    def load_session(self, path: FilePath, **options: Any) -> Session:
        """Resumes a file from `Session.save` or from `gemma3n chat --session`."""
        return Session.load(cast(Speaker, self), path, options)

    def derive_control_vector(
        self, positive: Any, negative: Any, *, pooling: str = "last", special: bool | None = None
    ) -> ControlVector:
        """The way from the negative prompts to the positive ones, at their "last" token or their "mean"."""
        groups = ([self._any_ids(prompt, special) for prompt in _prompts(group)] for group in (positive, negative))
        return steering.derive(self.model, next(groups), next(groups), pooling)

    def load_control_vector(
        self, path: FilePath, strength: float = 1.0, layers: Iterable[int] | None = None
    ) -> ControlVector:
        """Reads llama.cpp's form, and applies it as `set_control_vector` does."""
        self.set_control_vector(vector := read_control_vector(path), strength, layers)
        return vector

    def set_control_vector(
        self, vector: ControlVectors, strength: float = 1.0, layers: Iterable[int] | None = None
    ) -> None:
        """Steers with one vector, with {vector: strength} or with None, in place of any earlier one."""
        steering.steer(self.model, weighted(vector, strength, "strength"), layers)

    @property
    def lora(self) -> Mapping[Adapter, float]:
        """The adapters in use, with their scales."""
        return MappingProxyType(self._adapters or {})

    def load_lora(self, path: FilePath, scale: float = 1.0) -> Adapter:
        """Reads a PEFT or MLX folder or a GGUF adapter, and applies it as `set_lora` does."""
        self.set_lora(adapter := read_adapter(path, self._origin, self.model.device), scale)
        return adapter

    def new_lora(
        self, rank: int = RANK, *, alpha: float | None = None, targets: str | Iterable[str] = TARGETS, seed: int = 0
    ) -> Adapter:
        """Applies an adapter that changes nothing yet, for a training loop of your own. Alpha is twice the rank."""
        self.set_lora(adapter := new_adapter(self._origin, self.model.device, rank, alpha, targets, seed))
        return adapter

    def set_lora(self, adapter: Adapters, scale: float = 1.0) -> None:
        """Uses one adapter, {adapter: scale} or None, in place of any earlier one."""
        scales = weighted(adapter, scale, "scale")
        attach(self.model, scales)
        self._adapters = scales
        self._origin.chat_template = self._chosen_template or template_under(scales, self._own_template)

    def finetune(
        self,
        data: Data,
        output: FilePath | None = None,
        *,
        eval_data: Data | None = None,
        special: bool | None = None,
        rank: int | None = None,
        alpha: float | None = None,
        targets: str | Iterable[str] | None = None,
        start: Adapter | FilePath | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: int = 4,
        learning_rate: float = 2e-4,
        max_length: int = 512,
        seed: int = 0,
        eval_every: int | None = None,
        gradient_checkpointing: bool = True,
        checkpoint_seconds: float = 60,
        progress: bool = True,
        force: bool = False,
    ) -> Training:
        """Trains an adapter on files, a table or a list of records, and leaves it in use.

        With `output`, it saves the adapter there, and the same call resumes a run that was cut off.
        """
        schedule = Schedule(
            epochs=epochs,
            steps=steps,
            batch_size=batch_size,
            learning_rate=learning_rate,
            seed=seed,
            eval_every=eval_every,
            checkpoint_seconds=checkpoint_seconds,
            gradient_checkpointing=gradient_checkpointing,
        )
        if eval_every and eval_data is None:
            raise InvalidArgument("eval_every needs eval_data")
        if steering.steered_layers(self.model):
            raise InvalidArgument("the adapter would be fitted to the control vector in use: set_control_vector(None)")
        dest = None if output is None else adapter_destination(output, force).absolute()
        adapter = self._first_adapter(start, rank, alpha, targets, seed)
        examples = self._examples(data, max_length, special)
        held_out = [] if eval_data is None else self._examples(eval_data, max_length, special)
        checkpoint = None
        if dest:
            if is_gguf_name(dest):
                gguf_names(self._origin.config, list(adapter.factors))  # a refusal should not wait for the training
            make_folder(dest.parent)
            checkpoint = dest.with_name(f"{dest.name[:200]}.checkpoint")
        earlier, trainer = self.lora, Trainer(self.model, adapter, examples, held_out, schedule)
        try:
            self.set_lora(adapter if start is not None else None)  # a new adapter's values follow from the seed
            identity = model_identity(self.model) if checkpoint else {}
            self.set_lora(adapter)
            with torch.inference_mode(False), explaining_memory(self.model.device, "training", _TRAINING_ADVICE):
                result = trainer.run(checkpoint, force, identity, progress)
        except BaseException as error:
            if isinstance(error, Exception) or not trainer.result.losses:  # an interrupt keeps what has been learnt
                self.set_lora(earlier)
            raise
        if dest and checkpoint:
            adapter.save(dest, force=force)
            checkpoint.unlink(missing_ok=True)
        return result

    def _first_adapter(
        self, start: Adapter | FilePath | None, rank: int | None, alpha: float | None, targets: Any, seed: int
    ) -> Adapter:
        device = self.model.device
        if start is None:
            rank, targets = RANK if rank is None else rank, TARGETS if targets is None else targets
            return new_adapter(self._origin, device, rank, alpha, targets, seed)
        if any(option is not None for option in (rank, alpha, targets)):
            raise InvalidArgument("the adapter to start from has its own rank, alpha and targets")
        if isinstance(start, Adapter):
            return Adapter(start.factors, start.alpha, self._origin, device)
        return read_adapter(start, self._origin, device)

    def _examples(self, data: Data, max_length: int, special: bool | None = None) -> list[Example]:
        config = self._origin.config
        length = min(whole("max_length", max_length, 2), config.context_length)
        return tokenize(read_records(data), self.tokenizer, self._required_template, length, config.vocab_size, special)


def _prompts(given: Any) -> Sequence[Any]:
    """One prompt or conversation, or several, as several."""
    several = isinstance(given, list | tuple) and not (given and isinstance(given[0], Mapping | int))
    return given if several else [given]


def _closed(*_: object) -> NoReturn:
    raise InvalidArgument("the model was closed. Load it again with gemma3n.load")
