"""`load`, and the object that it returns."""

import math
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..convert import (
    Checkpoint,
    Conversion,
    Destination,
    Placement,
    Slice,
    WriteOptions,
    build_model,
    export,
    model_name,
    open_checkpoint,
    snapshot,
    to_transformers,
)
from ..engine import Context, Engine, Options, Piece
from ..engine.drafts import ngram_draft
from ..engine.options import Drafter
from ..errors import BadCheckpoint, ChatTemplateError, InvalidArgument, ModelNotFound
from ..errors.checks import token_ids, whole
from ..kernels import devices
from ..model import Decoder
from ..text import ChatTemplate, Messages, Tokenizer
from ..text.prompts import encode_continuation, encode_prompt, reads_markers
from .experiments import Experiments

Source = str | os.PathLike[str]
Prompt = str | Sequence[int] | np.ndarray | torch.Tensor

_DEMO = Path(str(files("gemma3n") / "demo.gguf"))
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DEFAULT_CAPACITY = 32_768


def load(
    source: Source,
    device: str | torch.device | None = None,
    dtype: torch.dtype | str | None = None,
    *,
    revision: str | None = None,
    chat_template: Source | None = None,
    capacity: int | None = None,
    prune_layers: Iterable[int] | None = None,
    ffn_widths: int | Iterable[int] | None = None,
    slice: str | None = None,
    unpack: bool | None = None,
    table_on_device: bool = False,
) -> "LM":
    """Opens a model.

    source: a GGUF file, a Hugging Face folder, "owner/repo[:QUANT]" or "demo".
    device: any torch device; by default a CUDA or Apple GPU if there is one, and else the CPU.
    dtype: None is the fastest. torch.float32 is exact, also over quantized weights.
    revision: a branch, a tag or a commit of a source on the hub.
    chat_template: a Jinja file, or "gemma", "chatml" or "rwkv-world", in place of the checkpoint's own.
    capacity: how many tokens `generate`, `chat` and `stream` may hold at once. Memory is taken only as they come.
    prune_layers: layers to leave out, counted from 0.
    ffn_widths: how many leading units of each FFN to keep: one number, or one for each layer.
    slice: "e2b" takes Gemma 3n E2B out of E4B.
    unpack: whether to unpack quantized weights once, to 16 bits or to `dtype`. By default, only on a GPU that has no
        kernels for them and has the memory.
    table_on_device: puts Gemma 3n's per-layer table on the GPU. By default only the rows in use travel there.
    """
    if unpack not in (None, True, False) or table_on_device not in (True, False):
        raise InvalidArgument(f"unpack and table_on_device are True or False, not {unpack!r} and {table_on_device!r}")
    automatic = devices.named(device) is None
    placement = Placement(devices.choose(device), _checked_dtype(dtype), unpack, table_on_device, automatic)
    capacity = None if capacity is None else whole("capacity", capacity, 1, 2**31 - 1)
    template = None if chat_template is None else ChatTemplate.find(chat_template)
    cut = Slice.checked(prune_layers, ffn_widths, slice)
    checkpoint = cut.apply(open_source(source, revision))
    return LM(checkpoint, placement.settled(checkpoint), capacity, template)


def open_source(source: Source, revision: str | None = None) -> Checkpoint:
    return open_checkpoint(_DEMO if source == "demo" and revision is None else source, revision)


class LM(Experiments):
    """A model with its tokenizer and a cache. docs/python.md lists the options of `generate`, `chat` and `stream`."""

    def __init__(
        self, checkpoint: Checkpoint, placement: Placement, capacity: int | None, template: ChatTemplate | None = None
    ) -> None:
        self.model: Decoder = build_model(checkpoint, placement)
        # Without their files: a map cannot be copied, and a conversion would release it, and any edits with it.
        unused = {name: replace(tensor, file=None) for name, tensor in checkpoint.unused.items()}
        self._chosen_template, self._own_template = template, checkpoint.chat_template
        self._origin = replace(checkpoint, tensors={}, unused=unused, chat_template=template or self._own_template)
        self._cache_dtype = placement.dtype or torch.float16
        self._capacity = capacity or max(_DEFAULT_CAPACITY, checkpoint.config.context_length)
        self._engines: dict[str, Engine] = {}
        self._engines_lock = threading.Lock()
        try:
            self._defaults = Options().updated(checkpoint.sampling)
        except InvalidArgument as error:
            raise BadCheckpoint(f"{checkpoint.path} has an impossible sampling default: {error}") from None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engines": {}, "_engines_lock": None}  # a copy starts with an empty cache

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _engines_lock=threading.Lock())

    @property
    def tokenizer(self) -> Tokenizer:
        if self._origin.tokenizer is None:
            raise ModelNotFound(
                f"{self._origin.path} has no tokenizer (in a folder: tokenizer.json or tokenizer.model), "
                "so only lm.model and lm.context() work"
            )
        return self._origin.tokenizer

    @property
    def device(self) -> torch.device:
        """Where the model computes."""
        return self.model.device

    @property
    def has_chat_template(self) -> bool:
        return self._origin.chat_template is not None

    def context(self, capacity: int = 4096, *, keep_window: bool = True, micro_batch: int | None = None) -> Context:
        """A new cache of `capacity` cells to decode into. Unless `keep_window`, it frees cells behind the window."""
        return Context(self.model, capacity, self._cache_dtype, keep_window, micro_batch)

    def generate(self, prompt: Prompt | Sequence[Prompt], *, special: bool | None = None, **options: Any) -> Any:
        """Completes text or ids, giving a `Generation`. A list of prompts gives a list, and so does `n`.

        special: whether markers such as <end_of_turn> are tokens. By default they stay text, with a warning.
        """
        prompts, several = _as_list(prompt)
        return self._generate([self._prompt_ids(each, special) for each in prompts], self._options(options), several)

    def chat(self, messages: Messages | Sequence[Messages], *, special: bool | None = None, **options: Any) -> Any:
        """The reply to a conversation, as a `Generation`. A list of conversations gives a list, and so does `n`."""
        several = isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)
        chats: Any = messages if several else [messages]
        prompts = [self.encode_chat(chat, special=special) for chat in chats]
        return self._generate(prompts, self._options(options, chat=True), several)

    def stream(self, prompt: Prompt | Messages, *, special: bool | None = None, **options: Any) -> Iterator[Piece]:
        """Like `generate` for a prompt and like `chat` for messages, one `Piece` per token."""
        ids, checked = self._any_ids(prompt, special), self._options(options, _is_chat(prompt))
        if checked.n not in (None, 1):
            raise InvalidArgument("a stream has one sample; for n samples, use generate or chat")
        return self._engine().stream(ids, checked)

    def embed(
        self,
        texts: Prompt | Sequence[Prompt],
        pooling: str = "mean",
        *,
        normalize: bool = False,
        special: bool | None = None,
    ) -> Any:
        """The final hidden states, pooled: float32 [hidden] on the CPU, or [texts, hidden] for a list.

        pooling: "mean", "last", "cls" for the first token, or "none" for [tokens, hidden], and a list of those.
        normalize: scales each vector to length 1.
        """
        prompts, several = _as_list(texts)
        embedder = self._engine().embedder([self._prompt_ids(each, special) for each in prompts], pooling)
        for _ in embedder.steps():
            pass
        vectors = embedder.results(normalize)
        if not several or pooling == "none":
            return vectors if several else vectors[0]
        return torch.stack(vectors) if vectors else torch.empty(0, self.model.config.hidden_size)

    def score(
        self,
        prompt: Prompt | Messages,
        continuation: Prompt | Sequence[Prompt],
        *,
        per_token: bool = False,
        special: bool | None = None,
    ) -> Any:
        """The log-likelihood of text or ids after a prompt, or as the reply to messages. A list gives a list.

        per_token: gives each token's log-probability, in place of their sum.
        """
        continuations, several = _as_list(continuation)
        encoded = [encode_continuation(self.tokenizer, c, special) if isinstance(c, str) else c for c in continuations]
        logprobs = self._engine().score(self._any_ids(prompt, special), [self._prompt_ids(ids) for ids in encoded])
        scores: list[Any] = logprobs if per_token else [math.fsum(each) for each in logprobs]
        return scores if several else scores[0]

    def encode_chat(self, messages: Messages, *, special: bool | None = None) -> list[int]:
        """The ids that `chat` generates from."""
        ids = self._required_template().encode(messages, self.tokenizer, special=reads_markers(special))
        return self._prompt_ids(ids)

    def save(
        self,
        dest: Source,
        *,
        type: str | None = None,
        tensor_types: Mapping[str, str] | None = None,
        imatrix: Source | None = None,
        override_kv: Mapping[str, Any] | None = None,
        split_max_size: int | str | None = None,
        dry_run: bool = False,
        force: bool = False,
    ) -> Conversion:
        """Writes the model with its present weights, to a .gguf file or a folder. See `convert_model`."""
        destination = Destination(dest, force)
        options = WriteOptions.checked(destination.is_gguf, type, tensor_types, override_kv, imatrix, split_max_size)
        return export(snapshot(self.model, self._origin), destination, options, Slice(), dry_run)

    def to_transformers(self, dtype: torch.dtype | str | None = None) -> Any:
        """A transformers model with a copy of the present weights: in their type, or float32 if they are quantized."""
        return to_transformers(snapshot(self.model, self._origin), _checked_dtype(dtype))

    def save_cache(self, path: Source, notes: Mapping[str, Any] | None = None) -> None:
        """Writes the keys and values of the latest generation, and any JSON `notes`."""
        self._engine().save(path, notes)

    def load_cache(self, path: Source) -> dict[str, Any]:
        """Lets later prompts reuse what they have in common with a saved cache. Returns its notes."""
        return self._engine().load(path)

    def clear_cache(self) -> None:
        """Forgets every computed prefix."""
        self._engine().forget()

    def _engine(self, role: str = "main") -> Engine:
        with self._engines_lock:
            engine = self._engines.get(role)
            if engine is None or engine.model is not self.model or engine.scheduler.context._device != self.device:
                self._engines[role] = Engine(self.model, self.tokenizer, self._capacity, self._cache_dtype)
            return self._engines[role]

    def _generate(self, prompts: list[list[int]], options: Options, several: bool) -> Any:
        results: list[Any] = self._engine().generate(prompts, options)
        if n := options.n:
            results = [results[start : start + n] for start in range(0, len(results), n)]
        return results if several else results[0]

    def _any_ids(self, prompt: Any, special: bool | None = False) -> list[int]:
        return self.encode_chat(prompt, special=special) if _is_chat(prompt) else self._prompt_ids(prompt, special)

    def _prompt_ids(self, prompt: Prompt, special: bool | None = False) -> list[int]:
        """By default it warns of no marker: a server's log is no place for what its clients write."""
        first = prompt[0] if isinstance(prompt, list | tuple) and prompt else prompt
        if first is None or isinstance(first, Mapping) or (isinstance(first, str) and first is not prompt):
            raise InvalidArgument("a prompt is one text or a list of token ids; for messages, use chat")
        ids = encode_prompt(self.tokenizer, prompt, special) if isinstance(prompt, str) else prompt
        return token_ids(ids, self.model.config.vocab_size).tolist()

    def _required_template(self) -> ChatTemplate:
        if self._origin.chat_template is None:
            raise ChatTemplateError(
                f"{model_name(self._origin.path)} has no chat template, so it is probably a base model. "
                "Use generate, or load it with a chat template: gemma, chatml, rwkv-world or a file"
            )
        return self._origin.chat_template

    def _options(self, given: dict[str, Any], chat: bool = False) -> Options:
        options = self._defaults.updated(given | {"draft": self._drafter(given.get("draft"))})
        ends = self._required_template().stop_strings(self.tokenizer) if chat else ()
        return options.updated({"stop": options.stop + ends})

    def _drafter(self, draft: object) -> Drafter | None:
        if draft is None or draft == "ngram":
            return ngram_draft if draft else None
        if not isinstance(draft, LM):
            raise InvalidArgument(f'draft must be "ngram" or a loaded model, not {draft!r}')
        if problem := self.tokenizer.difference(draft.tokenizer):
            raise InvalidArgument(f"the draft model has another tokenizer: {problem}")
        engine, vocabulary = draft._engine("draft"), self.model.config.vocab_size
        return lambda tokens, count: [min(token, vocabulary - 1) for token in engine.draft(tokens, count)]


def _as_list(prompt: Any) -> tuple[Sequence[Prompt], bool]:
    """One prompt or several as a list, and whether they were several."""
    if isinstance(prompt, Iterator) or (getattr(prompt, "ndim", 0) == 1 and isinstance(next(iter(prompt), 0), str)):
        prompt = list(prompt)  # such as a generator, or a table's column
    several = isinstance(prompt, list | tuple) and (not prompt or not _is_id(prompt[0]))
    return prompt if several else [prompt], several


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _is_id(item: object) -> bool:
    return isinstance(item, int | float) or (getattr(item, "ndim", None) == 0 and not isinstance(item, str))


def _checked_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    dtype = _DTYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype is None or (isinstance(dtype, torch.dtype) and dtype in _DTYPES.values()):
        return dtype
    raise InvalidArgument(f"dtype must be None or one of {', '.join(_DTYPES)}, not {dtype!r}")
