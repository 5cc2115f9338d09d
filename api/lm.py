"""`load`, and the object that it returns."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .convert import Checkpoint, build_model, open_checkpoint
from .convert.checkpoint import model_name
from .convert.destination import Destination
from .convert.export import Conversion, export
from .convert.from_model import snapshot, to_transformers
from .convert.options import WriteOptions
from .convert.slicing import Slice
from .engine import Context, Engine, Options, Piece
from .engine.batch import token_ids
from .engine.context import MICRO_BATCH
from .engine.drafts import ngram_draft
from .engine.options import Drafter
from .errors import BadCheckpoint, ChatTemplateError, InvalidArgument, ModelNotFound
from .experiments import Experiments
from .model import Decoder
from .text import ChatTemplate, Messages, Tokenizer

Source = str | os.PathLike[str]
Prompt = str | Sequence[int] | np.ndarray | torch.Tensor

_DEMO = Path(__file__).with_name("demo.gguf")
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DEFAULT_CAPACITY = 32_768


def load(
    source: Source,
    device: str | torch.device | None = None,
    dtype: torch.dtype | str | None = None,
    *,
    chat_template: Source | None = None,
    capacity: int | None = None,
    prune_layers: Iterable[int] | None = None,
    ffn_widths: int | Iterable[int] | None = None,
    slice: str | None = None,
) -> "LM":
    """Opens a model.

    source: a GGUF file, a Hugging Face folder, "owner/repo[:QUANT]" or "demo".
    device: any torch device; by default the CPU.
    dtype: None is the fastest. torch.float32 is exact, also over quantized weights.
    chat_template: a Jinja file, or "gemma", "chatml" or "rwkv-world", in place of the checkpoint's own.
    capacity: how many tokens `generate`, `chat` and `stream` may hold at once. Memory is taken only as they come.
    prune_layers: layers to leave out, counted from 0.
    ffn_widths: how many leading units of each FFN to keep: one number, or one for each layer.
    slice: "e2b" takes Gemma 3n E2B out of E4B.
    """
    device, dtype = _checked_device(device), _checked_dtype(dtype)
    if capacity is not None and (type(capacity) is not int or not 0 < capacity < 2**31):
        raise InvalidArgument(f"capacity must be a positive number of tokens, not {capacity!r}")
    template = None if chat_template is None else ChatTemplate.find(chat_template)
    cut = Slice.checked(prune_layers, ffn_widths, slice)
    checkpoint = cut.apply(open_source(source))
    checkpoint.chat_template = template or checkpoint.chat_template
    return LM(checkpoint, device, dtype, capacity)


def open_source(source: Source) -> Checkpoint:
    return open_checkpoint(_DEMO if source == "demo" else source)


class LM(Experiments):
    """A model with its tokenizer and a cache. docs/python.md lists the options of `generate`, `chat` and `stream`."""

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None, capacity: int | None
    ) -> None:
        self.model: Decoder = build_model(checkpoint, device, dtype)
        # Without their files: a map cannot be copied, and a conversion would release it, and any edits with it.
        unused = {name: replace(tensor, file=None) for name, tensor in checkpoint.unused.items()}
        self._origin = replace(checkpoint, tensors={}, unused=unused)
        self._cache_dtype = dtype or torch.float16
        self._capacity = capacity or max(_DEFAULT_CAPACITY, checkpoint.config.context_length)
        self._engines: dict[str, Engine] = {}
        try:
            self._defaults = Options().updated(checkpoint.sampling)
        except InvalidArgument as error:
            raise BadCheckpoint(f"{checkpoint.path} has an impossible sampling default: {error}") from None

    def __repr__(self) -> str:
        config = self.model.config
        return f"LM({model_name(self._origin.path)!r}, {config.architecture}, {config.layers} layers)"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engines": {}}  # a copy starts with an empty cache

    @property
    def tokenizer(self) -> Tokenizer:
        if self._origin.tokenizer is None:
            raise ModelNotFound(
                f"{self._origin.path} has no tokenizer (in a folder: tokenizer.json or tokenizer.model), "
                "so only lm.model and lm.context() work"
            )
        return self._origin.tokenizer

    @property
    def has_chat_template(self) -> bool:
        return self._origin.chat_template is not None

    def context(self, capacity: int = 4096, *, keep_window: bool = True, micro_batch: int = MICRO_BATCH) -> Context:
        """A new cache of `capacity` cells to decode into. Unless `keep_window`, it frees cells behind the window."""
        return Context(self.model, capacity, self._cache_dtype, keep_window, micro_batch)

    def generate(self, prompt: Prompt | Sequence[Prompt], **options: Any) -> Any:
        """Completes text or ids, giving a `Generation`. A list of prompts gives a list, and so does `n`."""
        several = isinstance(prompt, list | tuple) and (not prompt or not _is_id(prompt[0]))
        prompts: Any = prompt if several else [prompt]
        return self._generate([self._prompt_ids(each) for each in prompts], self._options(options), several)

    def chat(self, messages: Messages | Sequence[Messages], **options: Any) -> Any:
        """The reply to a conversation, as a `Generation`. A list of conversations gives a list, and so does `n`."""
        several = isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)
        chats: Any = messages if several else [messages]
        return self._generate([self.encode_chat(chat) for chat in chats], self._options(options, chat=True), several)

    def stream(self, prompt: Prompt | Messages, **options: Any) -> Iterator[Piece]:
        """Like `generate` for a prompt and like `chat` for messages, one `Piece` per token."""
        chat = isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
        ids = self.encode_chat(prompt) if chat else self._prompt_ids(prompt)  # type: ignore[arg-type]
        checked = self._options(options, chat)
        if checked.n not in (None, 1):
            raise InvalidArgument("a stream has one sample; for n samples, use generate or chat")
        self._engine().check(ids, checked)
        return self._engine().stream(ids, checked)

    def encode_chat(self, messages: Messages) -> list[int]:
        """The ids that `chat` generates from."""
        ids = self._required_template().encode(messages, self.tokenizer)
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
        if role not in self._engines or self._engines[role].model is not self.model:
            self._engines[role] = Engine(self.model, self.tokenizer, self._capacity, self._cache_dtype)
        return self._engines[role]

    def _generate(self, prompts: list[list[int]], options: Options, several: bool) -> Any:
        results: list[Any] = self._engine().generate(prompts, options)
        if n := options.n:
            results = [results[start : start + n] for start in range(0, len(results), n)]
        return results if several else results[0]

    def _prompt_ids(self, prompt: Prompt) -> list[int]:
        first = prompt[0] if isinstance(prompt, list | tuple) and prompt else prompt
        if first is None or isinstance(first, Mapping) or (isinstance(first, str) and first is not prompt):
            raise InvalidArgument("a prompt is one text or a list of token ids; for messages, use chat")
        return token_ids(
            self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt, self.model.config
        ).tolist()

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


def _is_id(item: object) -> bool:
    return isinstance(item, int | float) or getattr(item, "ndim", None) == 0


def _checked_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    dtype = _DTYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype is None or (isinstance(dtype, torch.dtype) and dtype in _DTYPES.values()):
        return dtype
    raise InvalidArgument(f"dtype must be None or one of {', '.join(_DTYPES)}, not {dtype!r}")


def _checked_device(device: str | torch.device | None) -> torch.device:
    try:
        probe = torch.zeros(1, device=device or "cpu")
        probe.cpu()  # fails on the meta device, which holds no values
        return probe.device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InvalidArgument(f"the device {device!r} cannot be used: {str(error).splitlines()[0]:.200}") from None
