"""The vocabularies that merge nothing: WordPiece, Unigram and RWKV's. The keys go without their prefix."""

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

_LOWERCASE, _MAP = "normalizer.lowercase", "precompiled_charsmap"


def _word_pieces(fields: Fields, vocabulary: Vocabulary) -> Any:
    """A GGUF marks the pieces that start a word, and WordPiece those that do not."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

    pieces = [
        piece if kind != Kind.NORMAL else piece[1:] if piece.startswith(SPACE) else f"##{piece}"
        for piece, kind in zip(vocabulary.pieces, vocabulary.kinds, strict=True)
    ]
    unknown = pieces[fields.get("unknown_token_id", int)] if "unknown_token_id" in fields else "[UNK]"
    tokenizer = Tokenizer(models.WordPiece({piece: token for token, piece in enumerate(pieces)}, unk_token=unknown))
    strips = fields.get("normalizer.strip_accents", bool, None)
    tokenizer.normalizer = normalizers.BertNormalizer(
        strip_accents=strips, lowercase=fields.get(_LOWERCASE, bool, True)
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return TokenizersBackend.with_added(tokenizer, Vocabulary(pieces, vocabulary.kinds))


def _unigram(fields: Fields, vocabulary: Vocabulary) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    size = max(token for token, kind in enumerate(vocabulary.kinds) if kind != Kind.UNUSED) + 1
    pieces, kinds = vocabulary.pieces[:size], vocabulary.kinds[:size]
    scored = list(zip(pieces, fields.items("scores", float)[:size], strict=True))
    tokenizer = Tokenizer(models.Unigram(scored, fields.get("unknown_token_id", int, 2)))
    steps: list[Any] = [normalizers.Precompiled(bytes(fields.items(_MAP, int)))] if _MAP in fields else []
    steps += [normalizers.Replace(Regex(" {2,}"), " ")] * fields.get("remove_extra_whitespaces", bool, False)
    scheme = "always" if fields.get("add_space_prefix", bool, True) else "never"
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return TokenizersBackend.with_added(tokenizer, Vocabulary(pieces, kinds))


def _world(fields: Fields, vocabulary: Vocabulary) -> Any:
    entries = zip(vocabulary.pieces[1:], vocabulary.kinds[1:], strict=True)
    return WorldBackend.from_pieces(piece for piece, kind in entries if kind != Kind.UNUSED)


READERS: dict[str, Callable[[Fields, Vocabulary], Any]] = {"bert": _word_pieces, "t5": _unigram, "rwkv": _world}


def written(tokenizer: Tokenizer) -> tuple[Vocabulary, dict[str, Any]] | None:
    """Its pieces and its other keys, if it is of these kinds."""
    backend = tokenizer.backend
    if isinstance(backend, WorldBackend):
        return _plain(tokenizer), {"model": "rwkv"}
    if not isinstance(backend, TokenizersBackend) or backend.kind == "BPE":
        return None
    settings, vocabulary = json.loads(backend.serialized()), _plain(tokenizer)
    model, normalizer = settings["model"], settings["normalizer"] or {}
    if backend.kind == "WordPiece":
        entries = zip(vocabulary.pieces, vocabulary.kinds, strict=True)
        vocabulary.pieces = [
            p if kind != Kind.NORMAL else p[2:] if p.startswith("##") else SPACE + p for p, kind in entries
        ]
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
    table = next((step[_MAP] for step in normalizer.get("normalizers", [normalizer]) if step.get(_MAP)), None)
    keys = {
        "model": "t5",
        "add_space_prefix": backend.adds_space,
        "remove_extra_whitespaces": len(backend.encode("a  a", True)) == len(backend.encode("a a", True)),
    }
    return vocabulary, keys | {_MAP: table and np.frombuffer(base64.b64decode(table), np.uint8)}


def _plain(tokenizer: Tokenizer) -> Vocabulary:
    controls = set(tokenizer.backend.controls.values())
    tokens = range(len(tokenizer))
    return Vocabulary(
        list(map(tokenizer.piece, tokens)), [Kind.CONTROL if t in controls else Kind.NORMAL for t in tokens]
    )
