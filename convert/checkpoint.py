"""A checkpoint in a form that no longer depends on its file format."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..errors import BadCheckpoint, Error
from ..kernels.memory import MappedFile, require_intact
from ..model import Config
from ..text import ChatTemplate, Tokenizer
from ..text.embedding import PoolingConfig
from .fields import Fields

HEAD, TABLE = "lm_head.weight", "embed_tokens.weight"
DENSE_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Stored:
    """A tensor as the file has it, mapped: dense, or `uint8` rows with a packing."""

    data: Tensor
    packing: str | None = None
    file: MappedFile | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        if self.packing is None:
            return tuple(self.data.shape)
        return (*self.data.shape[:-1], kernels.row_width(self.data, self.packing))

    @property
    def type(self) -> str:
        return self.packing or next(name for name, dtype in DENSE_TYPES.items() if dtype == self.data.dtype)

    def __getitem__(self, rows: int | slice | Tensor) -> "Stored":
        return replace(self, data=self.data[rows])

    def dequantize(self) -> Tensor:
        return kernels.dequantize(self.data, self.packing)

    def release(self) -> None:
        """Keeps a pass over a large tensor from filling memory. See `MappedFile.release` for when that is safe."""
        if self.file:
            self.file.release()
        else:  # a live model's, whose pages must stay
            require_intact([self.data])


class Factors(NamedTuple):
    """A low-rank change B A to a matrix."""

    a: Tensor  # [rank, columns]
    b: Tensor  # [rows, rank]


@dataclass
class Checkpoint:
    path: Path
    format: str  # "GGUF", "Hugging Face", or "memory" for a model that no file holds
    config: Config
    tensors: dict[str, Stored]  # exactly those that the model needs, by their names in it
    tokenizer: Tokenizer | None
    chat_template: ChatTemplate | None
    sampling: dict[str, float]  # the file's defaults, by the names of our options

    # What running the model does not need, but a conversion carries over
    unused: dict[str, Stored] = field(default_factory=dict)  # K and V tensors of the layers that share KV
    unshifted_norms: dict[str, Tensor] = field(default_factory=dict)  # see norm_shift.py
    gguf_values: dict[str, bytes] = field(default_factory=dict)  # metadata, still encoded
    hf_config: dict[str, Any] = field(default_factory=dict)  # the text model's part of config.json
    multimodal: bool = False  # whether the folder's text model is part of a larger one
    hf_generation: dict[str, Any] = field(default_factory=dict)  # generation_config.json
    files: tuple[Path, ...] = ()  # those with weights or GGUF metadata, which a conversion must not replace
    tokenizer_stamps: dict[str, tuple[int, int]] = field(default_factory=dict)  # see hf.tokenizer.side_file_stamps
    repository: str = ""  # its address on the hub, if it came from there
    updates: dict[str, Factors] = field(default_factory=dict)  # a conversion adds B A to these matrices

    suppressed: list[int] = field(default_factory=list)  # ids that are never sampled
    pooling_config: PoolingConfig = field(default_factory=PoolingConfig)  # for embeddings

    # What only Ollama's manifests say
    options: dict[str, Any] = field(default_factory=dict)  # defaults beyond `sampling`, such as stop strings
    projector: Path | None = None


def some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def model_name(path: Path) -> str:
    path = path.absolute()
    if path.parent.name == "snapshots":  # the hub's cache: models--OWNER--NAME/snapshots/COMMIT
        return path.parent.parent.name.split("--", 2)[-1]
    return path.name


def fallback_template(
    tokenizer: Tokenizer | None, usual: str, name: str, known_tuned: bool = False
) -> ChatTemplate | None:
    """The built-in template called `usual`, for an instruction-tuned model whose file has none."""
    template = ChatTemplate.find(usual)
    if not tokenizer or (end_id := tokenizer.markers.ids.get(template.end_of_turn[0])) is None:
        return None
    named_so = re.search(r"(?<![a-z0-9])(it|instruct|chat)(?![a-z0-9])", name.lower())
    return template if known_tuned or tokenizer.eos_id == end_id or named_so else None


@contextmanager
def reading_tokenizer(origin: Path) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # the tokenizers library raises the bare class
        raise BadCheckpoint(f"the tokenizer in {origin} is damaged: {error}") from None


def sampling_defaults(fields: Fields, options: dict[str, str]) -> dict[str, float]:
    """`options` maps the file's keys to our names."""
    values = {
        name: fields.get(key, int if name == "top_k" else float) for key, name in options.items() if key in fields
    }
    return values | {"top_k": 0} if values.get("top_k", 0) < 0 else values  # -1 is a common way to say "off"


def special_tokens(origin: Path, fields: Fields, key: str, vocabulary: int) -> list[int]:
    """The ids under a key. Programs write -1 for "none", and GGUF stores that without its sign."""
    tokens = [token for token in fields.items(key, int, []) if token not in (-1, 2**32 - 1)]
    return [checked_token(origin, token, vocabulary) for token in tokens]


def checked_token(origin: Path, token: int, vocabulary: int) -> int:
    if not 0 <= token < vocabulary:
        raise BadCheckpoint(f"{origin} names the special token {token}, but its vocabulary has {vocabulary} pieces")
    return token
