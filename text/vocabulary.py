"""A vocabulary as plain lists, and what makes a piece a control marker."""

import re
from dataclasses import dataclass, field
from enum import IntEnum

SPACE = "\u2581"  # how SentencePiece spells a space
BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
END_MARKERS: tuple[str, ...] = (
    "<eos>",
    "<end_of_turn>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<turn|>",
    "<|tool_response>",  # Gemma 4 opens a result's tag when it has made its calls
)

# Files disagree on the type of Gemma's markers. Typed as ordinary pieces, they could be forged by a user's text.
GEMMA_MARKER = re.compile(
    r"<(?:pad|bos|eos|mask|unused\d+|(?:start|end)_of_(?:turn|image|audio)|(?:image|audio)_soft_token)>"
    r"|<\|(?:turn|image|audio|channel|tool(?:_call|_response)?)>|<(?:turn|image|audio|channel|tool(?:_call|_response)?)\|>"
    r'|<\|"\|>'
)

# Fine-tunes give these a meaning, such as the end of a thought. They are stored as markers, as llama.cpp stores them,
# but each is one id in any text and is shown when decoded, as in transformers.
SPARE_PIECE = re.compile(r"<unused\d+>")

# transformers flags these as special when it converts Gemma's tokenizer.model, but they are text.
GEMMA_TEXT = re.compile(
    r"[\s\u2581]+|</?(?:table|caption|t(?:head|body|foot|[rhd])|h[1-6]|blockquote|strong|em|[abisu]|su[bp]|code"
    r"|html|body|img|span|bbox|ul|li|div|iframe|footer)>"
)


class Kind(IntEnum):
    """Piece types, numbered as in SentencePiece and GGUF."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass
class Vocabulary:
    pieces: list[str]
    kinds: list[int]
    scores: list[float] = field(default_factory=list)  # SentencePiece: the higher, the earlier a piece is merged
    merges: list[str] = field(default_factory=list)  # byte-level BPE: "left right", earliest first


def byte_of(piece: str) -> bytes | None:
    """The byte that a fallback piece such as <0x0A> stands for."""
    match = BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(match[1]) if match else None
