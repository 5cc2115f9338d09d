"""`LM`, the object that `load` returns. Each method hands its work to a folder below."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Unpack, overload

import torch

from ..convert import (
    Checkpoint,
    Conversion,
    Destination,
    Media,
    Slice,
    WriteOptions,
    as_transformers,
    checked_media,
    export,
    snapshot,
    to_transformers,
    tower_of,
)
from ..engine import Context, Generation, Options, Piece
from ..engine.drafting.choice import choose_drafter
from ..engine.options import GenerationOptions
from ..errors import InvalidArgument
from ..kernels.devices import checked_dtype
from ..kernels.memory import require_intact
from ..lab import Session
from ..text import Messages
from ..text.framing import THINKING, ChatOptions, Framing
from ..text.prompt import Prompt
from ..text.reader import PromptLike, as_list, is_chat
from .adapting import Adapting
from .experiments import Experiments
from .loaded import Prompts, Source
from .retrieval import Retrieval


class CallOptions(GenerationOptions, ChatOptions, total=False):
    """The options of `generate`, `chat`, `stream` and a session. docs/python.md explains them."""

    special: bool | None
    draft: "Literal['ngram'] | LM | None"


class LM(Retrieval, Experiments, Adapting):
    """A model with its tokenizer and a cache."""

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

    # Scoring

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
        self.model.config.require_generation("decode")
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

    # Saving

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
        checkpoint = self._snapshot()
        if (given := checked_media(media)) is None:
            towers = self._towers.all_to_convert(
                {kind: tower_of(kind, each) for kind, each in self._senses.loaded.items()}
            )
        else:
            towers = replace(self._towers, given=given).all_to_convert({})
        return export(checkpoint, towers, destination, options, Slice(), dry_run)

    def to_transformers(self, dtype: torch.dtype | str | None = None) -> Any:
        """A transformers model with a copy of the present weights: in their type, or float32 if they are quantized."""
        return to_transformers(self._snapshot(), checked_dtype(dtype))

    def as_transformers(self) -> Any:
        """A `PreTrainedModel` over these very modules, which stay packed. Its `tokenizer` is transformers' too."""
        return as_transformers(self.model, self._present_origin())

    def _snapshot(self) -> Checkpoint:
        require_intact(self.model.state_dict().values())
        return snapshot(self.model, self._present_origin())

    def _present_origin(self) -> Checkpoint:
        return replace(self._origin, chat_template=self._reader.template)

    def _room(self, options: Options | None = None) -> int | None:
        return None if options and options.context_shift else self._engine().limit

    def _generate(self, prompts: list[Prompt], options: Options, several: bool) -> object:
        flat, n = self._engine().generate(prompts, options), options.n
        results = [flat[start : start + n] for start in range(0, len(flat), n)] if n else flat
        return results if several else results[0]

    def _options(self, given: Mapping[str, Any], framing: Framing | None = None) -> Options:
        """framing: for a chat."""
        if framing:
            self.model.config.require_causal_lm("chat")
        self.model.config.require_generation("generate")
        if not framing and (misplaced := [name for name in ChatOptions.__annotations__ if given.get(name)]):
            raise InvalidArgument(f"{misplaced[0]} goes with messages, and not with a plain prompt")
        draft = given.get("draft")
        if isinstance(draft, LM):
            draft = draft.model if draft.model.config.is_drafter else draft._engine("draft")
        own = {name: value for name, value in given.items() if name not in (*ChatOptions.__annotations__, "special")}
        options = self._defaults.updated(own | {"draft": choose_drafter(draft, engine := self._engine())})
        options = options.without(token for token in self._origin.suppressed if token < engine.vocabulary)
        if not framing:
            return options
        stop = options.stop + self._reader.required_template().stop_strings(self.tokenizer)
        return replace(options, stop=stop, toolbox=framing.toolbox, thinks=bool(framing.variables.get(THINKING)))
