"""`LM`, the object that `load` returns. Each method hands its work to a folder below."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, Literal, Self, Unpack, overload

import torch
from torch import Tensor

from ..convert import (
    Checkpoint,
    Conversion,
    Destination,
    Media,
    Placement,
    Slice,
    TowerSource,
    WriteOptions,
    as_transformers,
    build_model,
    build_sense,
    checked_media,
    export,
    model_name,
    read_control_vector,
    snapshot,
    to_transformers,
    tower_of,
)
from ..engine import Context, Engine, Generation, Options, Piece
from ..engine.drafts import drafter
from ..engine.engines import Engines
from ..engine.options import GenerationOptions
from ..errors import BadCheckpoint, InvalidArgument
from ..kernels.devices import checked_dtype
from ..lab import Adapter, ControlVector, Patching, Session, Trace, Training, steering
from ..lab.closing import free
from ..lab.display import labelled_rows, model_facts, spell
from ..lab.edit import Edit
from ..lab.lora import RANK, TARGETS, AdaptersInUse, Patterns
from ..lab.patching import Metric, answer_metric, patch
from ..lab.towers import editing_all
from ..lab.trace import trace
from ..lab.tuning.data import Data
from ..lab.tuning.finetune import Finetuning
from ..lab.tuning.training import Callback, Schedule
from ..lab.weighting import weighted
from ..media import Senses
from ..model import Decoder
from ..model.arguments import refuse_closed
from ..model.towers import Sense
from ..text import ChatTemplate, Messages, Tokenizer
from ..text.framing import ChatOptions, Framing
from ..text.prompt import Prompt
from ..text.reader import PromptLike, PromptReader, as_list, is_chat

Source = str | os.PathLike[str]
Prompts = Sequence[PromptLike] | Iterator[PromptLike]  # a str is one too, so the overloads for one prompt come first
Pooling = Literal["mean", "last", "cls"]
Adapters = Adapter | Sequence[Adapter] | Mapping[Adapter, float] | None
ControlVectors = ControlVector | Sequence[ControlVector] | Mapping[ControlVector, float] | None
_DEFAULT_CAPACITY = 32_768


class CallOptions(GenerationOptions, ChatOptions, total=False):
    """The options of `generate`, `chat`, `stream` and a session. docs/python.md explains them."""

    special: bool | None
    draft: "Literal['ngram'] | LM | None"


def _load_sense(towers: TowerSource, model: Decoder, dtype: torch.dtype | None, kind: str) -> Sense:
    device = model.device  # which a closed model refuses
    return build_sense(towers.open(kind), device, dtype)


class LM:
    """A model with its tokenizer and a cache."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        placement: Placement,
        capacity: int | None,
        template: ChatTemplate | None = None,
        cache_dtype: torch.dtype | None = None,
        model: Decoder | None = None,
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
        self._reader.slots_of = self._senses.slots
        self._adapters = AdaptersInUse(self._origin, self._reader)
        capacity = capacity or max(_DEFAULT_CAPACITY, config.context_length)
        self._engines = Engines(capacity, cache_dtype or placement.dtype or torch.float16)
        try:
            self._defaults = Options().updated(checkpoint.sampling)
        except InvalidArgument as error:
            raise BadCheckpoint(f"{checkpoint.path} has an impossible sampling default: {error}") from None

    @cached_property
    def model(self) -> Decoder:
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

    # Generating

    @overload
    def generate(self, prompt: PromptLike, *, n: None = None, **options: Unpack[CallOptions]) -> Generation: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: PromptLike, *, n: int, **options: Unpack[CallOptions]) -> list[Generation]: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Prompts, *, n: None = None, **options: Unpack[CallOptions]) -> list[Generation]: ...
    @overload
    def generate(self, prompt: Prompts, *, n: int, **options: Unpack[CallOptions]) -> list[list[Generation]]: ...
    def generate(self, prompt: PromptLike | Prompts, **options: Any) -> object:
        """Completes text, ids or a `Prompt`. A list of prompts gives a list, and so does `n`."""
        (prompts, several), special = as_list(prompt), options.pop("special", None)
        return self._generate([self._reader.plain(each, special) for each in prompts], self._options(options), several)

    @overload
    def chat(self, messages: Messages, *, n: None = None, **options: Unpack[CallOptions]) -> Generation: ...
    @overload
    def chat(self, messages: Messages, *, n: int, **options: Unpack[CallOptions]) -> list[Generation]: ...
    @overload
    def chat(
        self, messages: Sequence[Messages], *, n: None = None, **options: Unpack[CallOptions]
    ) -> list[Generation]: ...
    @overload
    def chat(
        self, messages: Sequence[Messages], *, n: int, **options: Unpack[CallOptions]
    ) -> list[list[Generation]]: ...
    def chat(self, messages: Any, **options: Any) -> object:
        """The reply to a conversation. A list of conversations gives a list, and so does `n`."""
        several = isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)
        checked = self._options(options, framing := self._reader.framing(options))
        prompts = [
            self._reader.chat(chat, framing, self._room(checked)) for chat in (messages if several else [messages])
        ]
        return self._generate(prompts, checked, several)

    def stream(self, prompt: PromptLike | Messages, **options: Unpack[CallOptions]) -> Iterator[Piece]:
        """Like `generate` for a prompt and like `chat` for messages, one `Piece` per token."""
        given: Any = prompt
        if not is_chat(prompt):
            return self._engine().stream(self._reader.plain(given, options.get("special")), self._options(options))
        checked = self._options(options, framing := self._reader.framing(options))
        return self._engine().stream(self._reader.chat(given, framing, self._room(checked)), checked)

    def session(self, system: str | None = None, **options: Unpack[CallOptions]) -> Session:
        """A new conversation. The options hold for every reply."""
        return Session.start(self, system, options)

    def load_session(self, path: Source, **options: Unpack[CallOptions]) -> Session:
        """Resumes a file from `Session.save` or from `gemma3n chat --session`."""
        return Session.load(self, path, options)

    def encode_chat(
        self, messages: Messages, *, special: bool | None = None, **options: Unpack[ChatOptions]
    ) -> list[int]:
        """The ids that `chat` generates from. Those of an image or a sound only hold its place."""
        if unknown := options.keys() - ChatOptions.__annotations__.keys():
            raise TypeError(f"encode_chat has no option {min(unknown)!r}")
        framing = self._reader.framing({**options, "special": special})
        return self._reader.plain(self._reader.outline(messages, framing).ids).ids

    # Embeddings and scores

    @overload
    def embed(  # type: ignore[overload-overlap]
        self,
        texts: PromptLike,
        pooling: Pooling | Literal["none"] = ...,
        *,
        normalize: bool = ...,
        special: bool | None = ...,
    ) -> Tensor: ...
    @overload
    def embed(
        self, texts: Prompts, pooling: Pooling = ..., *, normalize: bool = ..., special: bool | None = ...
    ) -> Tensor: ...
    @overload
    def embed(
        self, texts: Prompts, pooling: Literal["none"], *, normalize: bool = ..., special: bool | None = ...
    ) -> list[Tensor]: ...
    def embed(
        self,
        texts: PromptLike | Prompts,
        pooling: str = "mean",
        *,
        normalize: bool = False,
        special: bool | None = None,
    ) -> Tensor | list[Tensor]:
        """The final hidden states, pooled: float32 [hidden] on the CPU, or [texts, hidden] for a list.

        pooling: "mean", "last", "cls" for the first token, or "none" for [tokens, hidden], and a list of those.
        normalize: scales each vector to length 1.
        """
        prompts, several = as_list(texts)
        engine = self._engine("in a hook" if self._engine().is_in_step else "main")
        vectors = engine.embed([self._reader.plain(each, special) for each in prompts], pooling, normalize)
        if not several or pooling == "none":
            return vectors if several else vectors[0]
        return torch.stack(vectors) if vectors else torch.empty(0, self.model.config.hidden_size)

    @overload
    def score(  # type: ignore[overload-overlap]
        self,
        prompt: PromptLike | Messages,
        continuation: PromptLike,
        *,
        per_token: Literal[False] = ...,
        special: bool | None = ...,
    ) -> float: ...
    @overload
    def score(  # type: ignore[overload-overlap]
        self,
        prompt: PromptLike | Messages,
        continuation: PromptLike,
        *,
        per_token: Literal[True],
        special: bool | None = ...,
    ) -> list[float]: ...
    @overload
    def score(
        self,
        prompt: PromptLike | Messages,
        continuation: Prompts,
        *,
        per_token: Literal[False] = ...,
        special: bool | None = ...,
    ) -> list[float]: ...
    @overload
    def score(
        self,
        prompt: PromptLike | Messages,
        continuation: Prompts,
        *,
        per_token: Literal[True],
        special: bool | None = ...,
    ) -> list[list[float]]: ...
    def score(
        self,
        prompt: PromptLike | Messages,
        continuation: PromptLike | Prompts,
        *,
        per_token: bool = False,
        special: bool | None = None,
    ) -> object:
        """The log-likelihood of text or ids after a prompt, or as the reply to messages. A list gives a list.

        per_token: gives each token's log-probability, in place of their sum.
        """
        continuations, several = as_list(continuation)
        read = [self._reader.continuation(each, special) for each in continuations]
        logprobs = self._engine().score(self._reader.read(prompt, special, self._room()), read)
        scores = logprobs if per_token else [math.fsum(each) for each in logprobs]
        return scores if several else scores[0]

    # Caches

    def context(self, capacity: int = 4096, *, keep_window: bool = True, micro_batch: int | None = None) -> Context:
        """A new cache of `capacity` cells to decode into. Unless `keep_window`, it frees cells behind the window."""
        return Context(self.model, capacity, self._engines.cache_dtype, keep_window, micro_batch)

    def save_cache(self, path: Source, notes: Mapping[str, Any] | None = None) -> None:
        """Writes the keys and values of the latest generation, and any JSON `notes`."""
        self._engine().save(path, notes)

    def load_cache(self, path: Source) -> dict[str, Any]:
        """Lets later prompts reuse what they have in common with a saved cache. Returns its notes."""
        return self._engine().load(path)

    def clear_cache(self) -> None:
        """Forgets every computed prefix, and the embeddings of images and sound."""
        self._senses.forget()
        self._engine().forget()

    # Looking inside and steering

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

    # Adapters

    @property
    def lora(self) -> Mapping[Adapter, float]:
        """The adapters in use, with their scales."""
        return MappingProxyType(self._adapters.scales)

    def load_lora(self, path: Source, scale: float = 1.0) -> Adapter:
        """Reads a PEFT or MLX folder or a GGUF adapter, and applies it as `set_lora` does."""
        self.set_lora(adapter := self._adapters.read(self.model, path), scale)
        return adapter

    def new_lora(
        self,
        rank: int = RANK,
        *,
        alpha: float | None = None,
        targets: Patterns = TARGETS,
        train: Patterns = (),
        seed: int = 0,
    ) -> Adapter:
        """Applies an adapter that changes nothing yet, for a training loop of your own. Alpha is twice the rank."""
        self.set_lora(adapter := self._adapters.new(self.model, rank, alpha, targets, seed, train))
        return adapter

    def set_lora(self, adapter: Adapters, scale: float = 1.0) -> None:
        """Uses one adapter, {adapter: scale} or None, in place of any earlier one."""
        self._adapters.use(self.model, weighted(adapter, scale, "scale"))

    def finetune(
        self,
        data: Data,
        output: Source | None = None,
        *,
        eval_data: Data | None = None,
        special: bool | None = None,
        rank: int | None = None,
        alpha: float | None = None,
        targets: Patterns | None = None,
        train: Patterns | None = None,
        start: Adapter | Source | None = None,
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
        callback: Callback | None = None,
        distributed: bool = True,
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
        tuning = Finetuning(self.model, self._adapters, distributed)
        adapter = tuning.first_adapter(start, rank, alpha, targets, train, seed)
        examples = tuning.examples(data, max_length, special, adapter)
        held_out = [] if eval_data is None else tuning.examples(eval_data, max_length, special, adapter)
        return tuning.run(adapter, start is None, examples, held_out, schedule, output, force, progress, callback)

    # Saving and closing

    def save(
        self,
        dest: Source,
        *,
        type: str | None = None,
        tensor_types: Mapping[str, str] | None = None,
        imatrix: Source | None = None,
        override_kv: Mapping[str, Any] | None = None,
        split_max_size: int | str | None = None,
        media: Media = None,
        dry_run: bool = False,
        force: bool = False,
    ) -> Conversion:
        """Writes the model with its present weights, to a .gguf file or a folder. See `convert_model`."""
        destination = Destination(dest, force)
        options = WriteOptions.checked(destination.is_gguf, type, tensor_types, override_kv, imatrix, split_max_size)
        checkpoint, loaded = (
            self._snapshot(),
            {kind: tower_of(kind, each) for kind, each in self._senses.loaded.items()},
        )
        given = checked_media(media)
        towers = (
            self._towers.all_to_convert(loaded)
            if given is None
            else replace(self._towers, given=given).all_to_convert({})
        )
        return export(checkpoint, towers, destination, options, Slice(), dry_run)

    def to_transformers(self, dtype: torch.dtype | str | None = None) -> Any:
        """A transformers model with a copy of the present weights: in their type, or float32 if they are quantized."""
        return to_transformers(self._snapshot(), checked_dtype(dtype))

    def as_transformers(self) -> Any:
        """A `PreTrainedModel` over these very modules, which stay packed. Its `tokenizer` is transformers' too."""
        return as_transformers(self.model, self._present_origin())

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
        return labelled_rows(repr(self), model_facts(self.model, self.lora) if "model" in vars(self) else [])

    def _snapshot(self) -> Checkpoint:
        return snapshot(self.model, self._present_origin())

    def _present_origin(self) -> Checkpoint:
        return replace(self._origin, chat_template=self._reader.template)

    def _spelling(self) -> Callable[[int], str]:
        return partial(spell, self._origin.tokenizer) if self._origin.tokenizer else str

    def _engine(self, role: str = "main") -> Engine:
        return self._engines.get(role, self.model, self.tokenizer)

    def _room(self, options: Options | None = None) -> int | None:
        return None if options and options.context_shift else self._engine().scheduler.limit

    def _generate(self, prompts: list[Prompt], options: Options, several: bool) -> object:
        flat, n = self._engine().generate(prompts, options), options.n
        results = [flat[start : start + n] for start in range(0, len(flat), n)] if n else flat
        return results if several else results[0]

    def _options(self, given: Mapping[str, Any], framing: Framing | None = None) -> Options:
        """framing: for a chat."""
        if not framing and (misplaced := [name for name in ChatOptions.__annotations__ if given.get(name)]):
            raise InvalidArgument(f"{misplaced[0]} goes with messages, and not with a plain prompt")
        draft = given.get("draft")
        guesser = draft._engine("draft") if isinstance(draft, LM) else draft
        own = {name: value for name, value in given.items() if name not in (*ChatOptions.__annotations__, "special")}
        options = self._defaults.updated(own | {"draft": drafter(guesser, self.tokenizer, self._reader.vocab_size)})
        ends = self._reader.required_template().stop_strings(self.tokenizer) if framing else ()
        return replace(options, stop=options.stop + ends, toolbox=framing.toolbox if framing else None)
