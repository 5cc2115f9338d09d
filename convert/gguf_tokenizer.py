"""A tokenizer from GGUF metadata, and the metadata for a SentencePiece vocabulary."""

from pathlib import Path
from typing import Any

from ..errors import BadCheckpoint, UnsupportedModel
from ..text import Tokenizer
from ..text.sentencepiece_backend import SentencePieceBackend, scores_from_merges
from ..text.tokenizers_backend import TokenizersBackend
from ..text.vocabulary import SPACE, Kind, Vocabulary
from .checkpoint import checked_token, reading_tokenizer
from .fields import Fields

_PREFIX = "tokenizer.ggml."


def read_tokenizer(path: Path, architecture: str, metadata: Fields) -> Tokenizer | None:
    fields = Fields(metadata.values, path, _PREFIX)
    if "tokens" not in fields:
        return None
    family, pieces = fields.get("model", str), fields.items("tokens", str)
    if family not in ("llama", "gpt2"):
        raise UnsupportedModel(f"{path} has a {family!r} tokenizer; llama (SentencePiece) and gpt2 are supported")
    vocabulary = Vocabulary(pieces, fields.items("token_type", int, [Kind.NORMAL] * len(pieces)))
    if family == "llama":
        vocabulary.scores = fields.items("scores", float)
    else:
        vocabulary.merges = fields.items("merges", str)
    if len(vocabulary.kinds) != len(pieces) or (family == "llama" and len(vocabulary.scores) != len(pieces)):
        raise BadCheckpoint(f"{path}: the tokenizer's types or scores do not match its {len(pieces)} pieces")

    gemma = architecture != "llama"
    splitter = fields.get("pre", str, "gpt-2")
    with reading_tokenizer(path):
        if family == "gpt2" and SPACE not in pieces:
            backend = TokenizersBackend.from_vocabulary(vocabulary, splitter)
            adds_bos = splitter.startswith("llama")
        else:
            if family == "gpt2":  # Ollama's label for a SentencePiece vocabulary, whose scores say nothing
                vocabulary.scores = scores_from_merges(pieces, vocabulary.merges)
            backend = SentencePieceBackend.from_vocabulary(vocabulary, fields.get("add_space_prefix", bool, not gemma))
            adds_bos = True
    bos, *eos = (
        [checked_token(path, token, len(pieces)) for token in fields.items(key, int, [])]
        for key in ("bos_token_id", "eos_token_id", "eos_token_ids", "eot_token_id", "eom_token_id")
    )
    bos_id = bos[0] if bos else backend.controls.get("<bos>")
    eos_ids = [token for tokens in eos for token in tokens]
    return Tokenizer(backend, bos_id, eos_ids, gemma or fields.get("add_bos_token", bool, adds_bos))


def gemma_vocabulary_metadata(vocabulary: Vocabulary) -> dict[str, Any]:
    keys = {
        "model": "llama",
        "pre": "default",
        "tokens": [
            piece.replace(SPACE, " ") if kind == Kind.USER_DEFINED else piece
            for piece, kind in zip(vocabulary.pieces, vocabulary.kinds, strict=True)
        ],
        "scores": vocabulary.scores,
        "token_type": [int(kind) for kind in vocabulary.kinds],
        "bos_token_id": vocabulary.pieces.index("<bos>"),
        "eos_token_id": vocabulary.pieces.index("<eos>"),
        "padding_token_id": vocabulary.pieces.index("<pad>"),
        "add_bos_token": True,
        "add_space_prefix": False,
    }
    return {_PREFIX + key: value for key, value in keys.items()}
