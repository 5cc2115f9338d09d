"""Reads a tokenizer from GGUF metadata, and writes one as such metadata."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...errors import BadCheckpoint, UnsupportedModel
from ...model import Config
from ...text import Tokenizer
from ...text.backends.agreement import PROSE, differing_text
from ...text.backends.interchange import vocabulary_of
from ...text.backends.sentencepiece_backend import SentencePieceBackend, scores_from_merges
from ...text.backends.tokenizers_backend import SPLITTERS, TokenizersBackend
from ...text.backends.world_backend import WorldBackend
from ...text.vocabulary import END_MARKERS, SPACE, Kind, Vocabulary
from ..architectures import GGUFFormat, gguf_format_of
from ..caveats import warn
from ..checkpoint import reading_tokenizer, special_tokens
from ..diagnose import refuse_unread_tokenizer
from ..fields import Fields
from .other_vocabularies import READERS, other_vocabulary_keys

_PREFIX = "tokenizer.ggml."
_TOKENIZER_JSON = "gemma3n_tokenizer_json"  # see _with_same_ids
_VISIBLE_MARKER = re.compile(
    r'<\|"\|>|<\|?(channel|tool_call|tool_response)\|?>'
)  # llama.cpp parses these out of a reply
_USUAL_BOS = ("<bos>", "<s>", "[CLS]")  # for a file that names none
_USUAL_EOS = ("<eos>", "</s>", "[SEP]")


def read_tokenizer(path: Path, architecture: GGUFFormat, metadata: Fields) -> Tokenizer | None:
    fields = Fields(metadata.values, path, _PREFIX)
    if "tokens" not in fields:
        return None
    family = fields.get("model", str)
    pieces = fields.items("tokens", str)
    own_family = architecture.gguf_tokenizer
    if own_family and "merges" in fields and fields.raw("pre") == own_family:  # Ollama names the family in "pre"
        family = own_family
    known = ("llama", "gpt2", "gemma4", *READERS)
    if family not in known:
        raise UnsupportedModel(f"{path} has a {family!r} tokenizer; supported: {', '.join(known)}")
    vocabulary = Vocabulary(pieces, fields.items("token_type", int, [Kind.NORMAL] * len(pieces)))
    if family == "llama":
        vocabulary.scores = _scores(fields, pieces)
    elif family not in READERS:
        vocabulary.merges = fields.items("merges", str)
    if len(vocabulary.kinds) != len(pieces) or (family == "llama" and len(vocabulary.scores) != len(pieces)):
        raise BadCheckpoint(f"{path}: the tokenizer's types or scores do not match its {len(pieces)} pieces")

    splitter = fields.get("pre", str, "gpt-2")
    with reading_tokenizer(path):
        if _TOKENIZER_JSON in fields:
            backend = TokenizersBackend.from_json(fields.get(_TOKENIZER_JSON, str), set())
            adds_bos = False
        elif family in READERS:
            backend = READERS[family](fields, vocabulary)
            adds_bos = False
        elif family == "gemma4":
            backend = TokenizersBackend.from_merges(vocabulary)
            adds_bos = True
        elif family == "gpt2" and SPACE not in pieces:
            backend = TokenizersBackend.from_vocabulary(vocabulary, splitter)
            adds_bos = splitter.startswith(("llama", "tekken"))
        else:
            if family == "gpt2":  # Ollama's label for a SentencePiece vocabulary, whose scores say nothing
                vocabulary.scores = scores_from_merges(pieces, vocabulary.merges)
            adds_space = fields.get("add_space_prefix", bool, architecture.adds_space_prefix)
            backend = SentencePieceBackend.from_vocabulary(vocabulary, adds_space)
            adds_bos = True
    if family == "bert" and not fields.raw("eos_token_id"):
        fields = fields.updated({"eos_token_id": fields.raw("seperator_token_id")})  # GGUF's spelling
    bos_ids = special_tokens(path, fields, "bos_token_id", len(pieces))
    if not bos_ids:
        bos_ids = [backend.controls[piece] for piece in _USUAL_BOS if piece in backend.controls]
    bos_id = bos_ids[0] if bos_ids else None
    eos_ids = []
    for key in ("eos_token_id", "eos_token_ids", "eot_token_id", "eom_token_id"):
        eos_ids += special_tokens(path, fields, key, len(pieces))
    if not eos_ids:
        eos_ids = [backend.controls[piece] for piece in _USUAL_EOS if piece in backend.controls]
    if isinstance(backend, WorldBackend):  # llama.cpp also stops at a blank line, which only ends a turn
        return Tokenizer(backend, None, [0], adds_bos=False)
    pad_id = next((token for token in fields.items("padding_token_id", int, []) if 0 <= token < len(pieces)), None)
    adds_bos = architecture.always_adds_bos or fields.get("add_bos_token", bool, adds_bos)
    # An EOS after a prompt would end the reply before it began, so only an embedder gets one.
    embeds = metadata.get(f"{architecture.name}.pooling_type", int, 0) > 0
    adds_eos = architecture.always_adds_eos or (embeds and fields.get("add_eos_token", bool, False))
    return Tokenizer(backend, bos_id, eos_ids, adds_bos, pad_id, adds_eos)


def suits_llama_cpp(metadata: Fields, table_rows: int) -> bool:
    """Whether llama.cpp reads this vocabulary as we do, so that a conversion can copy it."""
    fields = Fields(metadata.values, metadata.origin, _PREFIX)
    pieces = fields.items("tokens", str, [])
    if pieces and len(pieces) != table_rows:
        return False
    if fields.raw("model") in READERS:
        return True
    if fields.raw("model") == "gpt2":
        return SPACE not in pieces  # Ollama gives that label to SentencePiece's vocabularies too
    is_ollamas = fields.raw("model") == "llama" and fields.raw("pre") == "gemma4"
    return not pieces or (_has_real_scores(fields) and not is_ollamas)


def _scores(fields: Fields, pieces: list[str]) -> list[float]:
    if _has_real_scores(fields):
        return fields.items("scores", float)
    merges = fields.items("merges", str, [])
    if merges:
        return scores_from_merges(pieces, merges)
    # SentencePiece lists its pieces from the best down, so their order can stand in for the scores.
    return [-float(token) for token in range(len(pieces))]


def _has_real_scores(fields: Fields) -> bool:
    """Ollama's converter gives each piece of a tokenizer.json its id for a score, which ranks the worst first."""
    if "scores" not in fields:
        return False
    scores = fields.items("scores", float)
    return len(scores) < 2 or scores != list(range(len(scores)))


def tokenizer_metadata(origin: Path, tokenizer: Tokenizer | None, config: Config) -> dict[str, Any]:
    if tokenizer is None:
        refuse_unread_tokenizer(origin)
        warn(f"{origin} has no tokenizer, so the result has none")
        return {_PREFIX + "model": "none"}
    vocabulary, keys = _vocabulary_keys(origin, tokenizer, config)
    unknown = vocabulary.kinds.index(Kind.UNKNOWN) if Kind.UNKNOWN in vocabulary.kinds else None
    ids = {"bos": tokenizer.bos_id, "eos": tokenizer.eos_id, "unknown": unknown, "padding": tokenizer.pad_id}
    # Readers know the usual end markers by name. llama.cpp has keys for two more, and we read a list of any length.
    stops = sorted(t for t in tokenizer.stop_ids - {tokenizer.eos_id} if tokenizer.piece(t) not in END_MARKERS)
    ids |= dict(zip(("eot", "eom"), stops, strict=False))
    keys |= {
        f"{role}_token_id": token for role, token in ids.items() if token is not None and token < config.vocab_size
    }
    keys["add_bos_token"] = tokenizer.adds_bos
    if len(stops) > 2:
        keys["eos_token_ids"] = stops
    if tokenizer.adds_eos:
        keys["add_eos_token"] = True
    keys |= gguf_format_of(config).tokenizer_keys(config)
    return _with_same_ids(origin, tokenizer, config, {_PREFIX + key: value for key, value in keys.items()})


def _vocabulary_keys(origin: Path, tokenizer: Tokenizer, config: Config) -> tuple[Vocabulary, dict[str, Any]]:
    """The vocabulary at the size of the model's table, and the keys that describe it."""
    other = other_vocabulary_keys(tokenizer)
    if other:
        vocabulary, keys = other
        vocabulary = _resized(vocabulary, config.vocab_size)
        keys["tokens"] = vocabulary.pieces
        keys["token_type"] = [int(kind) for kind in vocabulary.kinds]
        if vocabulary.scores:
            keys["scores"] = vocabulary.scores
        return vocabulary, {key: value for key, value in keys.items() if value is not None}
    vocabulary = _resized(vocabulary_of(tokenizer), config.vocab_size)
    if vocabulary.scores and vocabulary.merges and gguf_format_of(config).gguf_tokenizer == "gemma4":
        return vocabulary, _gemma4_keys(vocabulary)
    if vocabulary.scores:
        return vocabulary, _sentencepiece_keys(vocabulary) | {"add_space_prefix": tokenizer.backend.adds_space}
    return vocabulary, {
        "model": "gpt2",
        "pre": _splitter(origin, tokenizer),
        "tokens": vocabulary.pieces,
        "token_type": [int(kind) for kind in vocabulary.kinds],
        "merges": vocabulary.merges,
    }


def _with_same_ids(origin: Path, tokenizer: Tokenizer, config: Config, metadata: dict[str, Any]) -> dict[str, Any]:
    """Reads the metadata back, and refuses if it gives other ids.

    A tokenizer.json that was made from a SentencePiece model often differs from that model at odd spaces, as Llama 2's
    and T5's do. GGUF's own keys then describe the original model, and the tokenizer.json is kept beside them.
    """
    again = read_tokenizer(origin, gguf_format_of(config), Fields(metadata, origin))
    assert again is not None
    text = differing_text(tokenizer, again)
    if text is None:
        return metadata
    serialized = tokenizer.backend.serialized()
    if metadata[_PREFIX + "model"] in ("llama", "t5") and isinstance(serialized, str):
        text = differing_text(tokenizer, again, odd_spacing=False)
        if text is None:
            return metadata | {_PREFIX + _TOKENIZER_JSON: serialized}
    raise UnsupportedModel(
        f"the tokenizer in {origin} has rules that a GGUF cannot hold: {text!r:.60} would get other ids. "
        "Convert the model to a folder instead"
    )


def _resized(vocabulary: Vocabulary, size: int) -> Vocabulary:
    """llama.cpp wants one named piece for each row of the table."""
    missing = max(size - len(vocabulary.pieces), 0)
    return replace(
        vocabulary,
        pieces=[piece or f"[PAD{token}]" for token, piece in enumerate(vocabulary.pieces[:size] + [""] * missing)],
        kinds=vocabulary.kinds[:size] + [Kind.UNUSED] * missing,
        scores=vocabulary.scores[:size] + [-10_000.0] * missing if vocabulary.scores else [],
    )


def _splitter(origin: Path, tokenizer: Tokenizer) -> str:
    """llama.cpp's name for the rule by which this tokenizer cuts text into words."""
    from tokenizers import Tokenizer as Fast

    def words(serialized: Any) -> object:
        rule = Fast.from_str(serialized).pre_tokenizer
        return rule.pre_tokenize_str(PROSE) if rule else None

    found = words(tokenizer.backend.serialized())
    for name in SPLITTERS:
        if found == words(TokenizersBackend.from_vocabulary(Vocabulary([], []), name).serialized()):
            return name
    raise UnsupportedModel(f"{origin} has a pre-tokenizer other than those supported in GGUF: {', '.join(SPLITTERS)}")


def _sentencepiece_keys(vocabulary: Vocabulary) -> dict[str, Any]:
    return {
        "model": "llama",
        "pre": "default",
        "tokens": [
            piece.replace(SPACE, " ") if kind == Kind.USER_DEFINED else piece
            for piece, kind in zip(vocabulary.pieces, vocabulary.kinds, strict=True)
        ],
        "scores": vocabulary.scores,
        "token_type": [int(kind) for kind in vocabulary.kinds],
    }


def _gemma4_keys(vocabulary: Vocabulary) -> dict[str, Any]:
    kinds = zip(vocabulary.pieces, vocabulary.kinds, strict=True)
    return {
        "model": "gemma4",
        "tokens": vocabulary.pieces,
        "scores": vocabulary.scores,
        "token_type": [int(Kind.USER_DEFINED if _VISIBLE_MARKER.fullmatch(piece) else kind) for piece, kind in kinds],
        "merges": vocabulary.merges,
        "add_space_prefix": False,
    }


def gemma_vocabulary_metadata(vocabulary: Vocabulary) -> dict[str, Any]:
    keys = _sentencepiece_keys(vocabulary) | {
        "bos_token_id": vocabulary.pieces.index("<bos>"),
        "eos_token_id": vocabulary.pieces.index("<eos>"),
        "padding_token_id": vocabulary.pieces.index("<pad>"),
        "add_bos_token": True,
        "add_space_prefix": False,
    }
    return {_PREFIX + key: value for key, value in keys.items()}
