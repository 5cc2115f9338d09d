"""`Checkpoint`: a model's config, tensors and tokenizer, independent of the file format."""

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
from .provenance import Provenance

HEAD = "lm_head.weight"
TABLE = "embed_tokens.weight"
DENSE_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Stored:
    """A tensor as its file stores it, usually mapped: dense, or `uint8` rows of the quantized type `packing`."""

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
        """Frees the file's pages that have been read. `MappedFile.release` says when that is safe."""
        if self.file:
            self.file.release()
        else:  # a loaded model's tensor, whose pages must stay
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
    provenance: Provenance = field(default_factory=Provenance)
    updates: dict[str, Factors] = field(default_factory=dict)  # a conversion adds B A to these matrices

    suppressed: list[int] = field(default_factory=list)  # ids that are never sampled
    pooling_config: PoolingConfig = field(default_factory=PoolingConfig)  # for embeddings

    options: dict[str, Any] = field(default_factory=dict)  # defaults beyond `sampling`; see default_options.py
    projector: Path | None = None  # as one of Ollama's manifests names it


def some(names: list[str]) -> str:
    """For a message: the first name, and how many others there are."""
    if len(names) == 1:
        return names[0]
    return f"{names[0]} and {len(names) - 1} more"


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
    end_id = tokenizer.markers.ids.get(template.end_of_turn[0]) if tokenizer else None
    if tokenizer is None or end_id is None:
        return None
    is_named_tuned = re.search(r"(?<![a-z0-9])(it|instruct|chat)(?![a-z0-9])", name.lower())
    return template if known_tuned or tokenizer.eos_id == end_id or is_named_tuned else None


@contextmanager
def reading_tokenizer(origin: Path) -> Iterator[None]:
    """Turns a tokenizer library's errors into BadCheckpoint."""
    try:
        yield
    except Error:
        raise
    except Exception as error:  # the tokenizers library raises plain Exception
        raise BadCheckpoint(f"the tokenizer in {origin} is damaged: {error}") from None


def sampling_defaults(fields: Fields, options: dict[str, str]) -> dict[str, float]:
    """The file's default sampling options. `options` maps the file's keys to our names."""
    values: dict[str, float] = {}
    for key, name in options.items():
        if key in fields:
            values[name] = fields.get(key, int if name == "top_k" else float)
    if values.get("top_k", 0) < 0:  # -1 is a common way to say "off"
        values["top_k"] = 0
    return values


def special_tokens(origin: Path, fields: Fields, key: str, vocabulary: int) -> list[int]:
    """The ids under a key. Programs write -1 for "none", and GGUF stores that without its sign."""
    tokens = [token for token in fields.items(key, int, []) if token not in (-1, 2**32 - 1)]
    return [checked_token(origin, token, vocabulary) for token in tokens]


def checked_token(origin: Path, token: int, vocabulary: int) -> int:
    if not 0 <= token < vocabulary:
        raise BadCheckpoint(f"{origin} names the special token {token}, but its vocabulary has {vocabulary} pieces")
    return token
