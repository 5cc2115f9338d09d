"""WordPiece, Unigram and RWKV World vocabularies in GGUF. The keys go without "tokenizer.ggml."."""

import base64
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from ...text import Tokenizer
from ...text.backends.tokenizers_backend import TokenizersBackend
from ...text.backends.world_backend import WorldBackend
from ...text.vocabulary import SPACE, Kind, Vocabulary
from ..fields import Fields

_LOWERCASE = "normalizer.lowercase"
_CHARSMAP = "precompiled_charsmap"


def _as_word_piece(piece: str) -> str:
    """GGUF marks the pieces that start a word, and WordPiece marks those that do not."""
    return piece[1:] if piece.startswith(SPACE) else f"##{piece}"


def _as_gguf_piece(piece: str) -> str:
    return piece[2:] if piece.startswith("##") else SPACE + piece


def _word_pieces(fields: Fields, vocabulary: Vocabulary) -> TokenizersBackend:
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

    entries = zip(vocabulary.pieces, vocabulary.kinds, strict=True)
    pieces = [_as_word_piece(piece) if kind == Kind.NORMAL else piece for piece, kind in entries]
    unknown = pieces[fields.get("unknown_token_id", int)] if "unknown_token_id" in fields else "[UNK]"
    tokenizer = Tokenizer(models.WordPiece({piece: token for token, piece in enumerate(pieces)}, unk_token=unknown))
    strips = fields.get("normalizer.strip_accents", bool, None)
    tokenizer.normalizer = normalizers.BertNormalizer(
        strip_accents=strips, lowercase=fields.get(_LOWERCASE, bool, True)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return TokenizersBackend.with_added(tokenizer, Vocabulary(pieces, vocabulary.kinds))


def _unigram(fields: Fields, vocabulary: Vocabulary) -> TokenizersBackend:
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    size = max(token for token, kind in enumerate(vocabulary.kinds) if kind != Kind.UNUSED) + 1
    pieces = vocabulary.pieces[:size]
    kinds = vocabulary.kinds[:size]
    scored = list(zip(pieces, fields.items("scores", float)[:size], strict=True))
    tokenizer = Tokenizer(models.Unigram(scored, fields.get("unknown_token_id", int, 2)))
    steps: list[normalizers.Normalizer] = []
    if _CHARSMAP in fields:
        steps.append(normalizers.Precompiled(bytes(fields.items(_CHARSMAP, int))))
    if fields.get("remove_extra_whitespaces", bool, False):
        steps.append(normalizers.Replace(Regex(" {2,}"), " "))
    scheme = "always" if fields.get("add_space_prefix", bool, True) else "never"
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return TokenizersBackend.with_added(tokenizer, Vocabulary(pieces, kinds))


def _world(fields: Fields, vocabulary: Vocabulary) -> WorldBackend:
    entries = zip(vocabulary.pieces[1:], vocabulary.kinds[1:], strict=True)
    return WorldBackend.from_pieces(piece for piece, kind in entries if kind != Kind.UNUSED)


READERS: dict[str, Callable[[Fields, Vocabulary], Any]] = {"bert": _word_pieces, "t5": _unigram, "rwkv": _world}


def other_vocabulary_keys(tokenizer: Tokenizer) -> tuple[Vocabulary, dict[str, Any]] | None:
    """The tokenizer's vocabulary and its other keys. None if it is of none of these three kinds."""
    backend = tokenizer.backend
    if isinstance(backend, WorldBackend):
        return _plain_vocabulary(tokenizer), {"model": "rwkv"}
    if not isinstance(backend, TokenizersBackend) or backend.kind == "BPE":
        return None
    settings = json.loads(backend.serialized())
    vocabulary = _plain_vocabulary(tokenizer)
    model = settings["model"]
    normalizer = settings["normalizer"] or {}
    if backend.kind == "WordPiece":
        entries = zip(vocabulary.pieces, vocabulary.kinds, strict=True)
        vocabulary.pieces = [_as_gguf_piece(piece) if kind == Kind.NORMAL else piece for piece, kind in entries]
        keys = {
            "model": "bert",
            "unknown_token_id": model["vocab"][model["unk_token"]],
            "seperator_token_id": tokenizer.eos_id,
        }
        return vocabulary, keys | {
            _LOWERCASE: bool(normalizer.get("lowercase")),
            "normalizer.strip_accents": normalizer.get("strip_accents"),
        }
    if backend.kind != "Unigram":
        return None
    vocabulary.scores = [float(score) for _, score in model["vocab"]] + [0.0] * (len(tokenizer) - len(model["vocab"]))
    vocabulary.kinds[model["unk_id"]] = Kind.UNKNOWN
    table = next((step[_CHARSMAP] for step in normalizer.get("normalizers", [normalizer]) if step.get(_CHARSMAP)), None)
    keys = {
        "model": "t5",
        "add_space_prefix": backend.adds_space,
        "remove_extra_whitespaces": len(backend.encode("a  a", True)) == len(backend.encode("a a", True)),
    }
    return vocabulary, keys | {_CHARSMAP: np.frombuffer(base64.b64decode(table), np.uint8) if table else None}


def _plain_vocabulary(tokenizer: Tokenizer) -> Vocabulary:
    controls = set(tokenizer.backend.controls.values())
    tokens = range(len(tokenizer))
    return Vocabulary(
        list(map(tokenizer.piece, tokens)), [Kind.CONTROL if t in controls else Kind.NORMAL for t in tokens]
    )
