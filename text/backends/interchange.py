"""Exporting a tokenizer: as a plain vocabulary for a GGUF, or as the files of a Hugging Face folder."""

import json
from typing import TYPE_CHECKING, Any

from ...errors import UnsupportedModel
from ..tokenizer import Tokenizer
from ..vocabulary import SPACE, Kind, Vocabulary, byte_of
from .agreement import differing_text
from .sentencepiece_backend import read_vocabulary, scores_from_merges
from .tokenizers_backend import TokenizersBackend, parse_tokenizer
from .world_backend import WORLD_FILE, WorldBackend

if TYPE_CHECKING:
    import tokenizers


def vocabulary_of(tokenizer: Tokenizer) -> Vocabulary:
    """With scores if the pieces are SentencePiece's, and with merges if it has any."""
    serialized = tokenizer.backend.serialized()
    if isinstance(serialized, bytes):
        return read_vocabulary(serialized)
    settings = json.loads(serialized)
    model = settings["model"]
    byte_level = "ByteLevel" in json.dumps(settings["decoder"])
    if model["type"] != "BPE" or not (byte_level or SPACE in model["vocab"]):
        raise UnsupportedModel(
            f"a GGUF can hold SentencePiece or byte-level BPE, but not this {model['type']} tokenizer"
        )
    pieces = list(map(tokenizer.piece, range(len(tokenizer))))
    kinds: list[int] = [_kind_of(piece, byte_level) for piece in pieces]
    for entry in settings["added_tokens"]:
        if kinds[entry["id"]] != Kind.BYTE:
            kinds[entry["id"]] = Kind.USER_DEFINED
    for token in tokenizer.backend.controls.values():
        kinds[token] = Kind.CONTROL
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    if byte_level:
        return Vocabulary(pieces, kinds, merges=merges)
    unknown = model["unk_token"] or "<unk>"
    if unknown in model["vocab"]:
        kinds[model["vocab"][unknown]] = Kind.UNKNOWN
    return Vocabulary(pieces, kinds, scores_from_merges(pieces, merges), merges)


def _kind_of(piece: str, byte_level: bool) -> Kind:
    if not piece:
        return Kind.UNUSED
    if byte_of(piece) and not byte_level:
        return Kind.BYTE
    return Kind.NORMAL


def tokenizer_files(tokenizer: Tokenizer, context_length: int) -> dict[str, bytes]:
    """The contents of a Hugging Face folder's tokenizer files, by their names."""
    serialized = tokenizer.backend.serialized()
    if isinstance(tokenizer.backend, WorldBackend):
        return {WORLD_FILE: tokenizer.backend.serialized().encode()}
    files = {}
    if isinstance(serialized, bytes):
        files["tokenizer.model"] = serialized  # llama.cpp's converter cannot do without it
        fast = _from_sentencepiece(read_vocabulary(serialized), tokenizer.backend.adds_space)
    else:
        fast = parse_tokenizer(serialized)
    ids = {"bos": tokenizer.bos_id, "eos": tokenizer.eos_id, "pad": tokenizer.pad_id}
    settings: dict[str, Any] = {
        f"{role}_token": tokenizer.piece(token) for role, token in ids.items() if token is not None
    }
    inputs = ["input_ids", "attention_mask"]
    if isinstance(tokenizer.backend, TokenizersBackend) and tokenizer.backend.kind == "WordPiece":
        inputs.append("token_type_ids")  # with these, BERT tells a document from its query
    settings |= {
        "unk_token": getattr(fast.model, "unk_token", None),
        "add_bos_token": tokenizer.adds_bos,
        "clean_up_tokenization_spaces": False,
        "model_input_names": inputs,
        "model_max_length": context_length,
    }
    added = dict(sorted(fast.get_added_tokens_decoder().items()))
    wrapping = [role for role, adds in (("bos", tokenizer.adds_bos), ("eos", tokenizer.adds_eos)) if adds]
    if isinstance(serialized, str) or _gives_same_ids(fast, tokenizer):
        if wrapping:
            fast.post_processor = _post_processor({role: (ids[role], settings[f"{role}_token"]) for role in wrapping})
        files["tokenizer.json"] = fast.to_str().encode()
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"  # the class that takes tokenizer.json as it is
    else:
        added = {token: entry for token, entry in added.items() if entry.special}
        settings["tokenizer_class"] = "SentencePieceBackend"  # the class that takes tokenizer.model as it is
        settings["special_tokens_pattern"] = "_".join(wrapping) or "none"
        settings["add_eos_token"] = tokenizer.adds_eos
    settings["added_tokens_decoder"] = {
        token: {"content": entry.content, "special": entry.special, "normalized": entry.normalized}
        for token, entry in added.items()
    }
    return files | {"tokenizer_config.json": (json.dumps(settings, indent=2) + "\n").encode()}


def _gives_same_ids(fast: "tokenizers.Tokenizer", tokenizer: Tokenizer) -> bool:
    """No tokenizer.json matches a SentencePiece model that has both a space prefix and user-defined pieces."""
    backend = TokenizersBackend.from_json(fast.to_str(), set(tokenizer.backend.controls))
    eos_ids = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    converted = Tokenizer(backend, tokenizer.bos_id, eos_ids, tokenizer.adds_bos, tokenizer.pad_id)
    return differing_text(tokenizer, converted) is None


def _post_processor(markers: dict[str, tuple[int | None, str]]) -> "tokenizers.processors.TemplateProcessing":
    """The post-processor that adds "bos", "eos" or both. Each is given as its id and its piece."""
    from tokenizers.processors import TemplateProcessing

    before = ["bos"] if "bos" in markers else []
    after = ["eos"] if "eos" in markers else []
    single = [*before, "$A", *after]
    # The second text of a pair has the type id 1. It gets its own BOS only if no EOS separates the two.
    second = ["$B:1", "eos:1"] if after else ["bos:1", "$B:1"]
    specials = [{"id": role, "ids": [token], "tokens": [piece]} for role, (token, piece) in markers.items()]
    return TemplateProcessing(single=single, pair=single + second, special_tokens=specials)


def _from_sentencepiece(vocabulary: Vocabulary, adds_space: bool) -> "tokenizers.Tokenizer":
    """The same BPE model for the tokenizers library."""
    from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

    entries = list(zip(vocabulary.pieces, vocabulary.kinds, vocabulary.scores, strict=True))
    while entries[-1][1] == Kind.UNUSED:  # a GGUF's padding
        entries.pop()
    # SentencePiece joins any two neighbours that spell a piece, the best-scoring piece first.
    normal = {piece: score for piece, kind, score in entries if kind == Kind.NORMAL}
    merges = []
    for piece in sorted(normal, key=lambda piece: -normal[piece]):
        for cut in range(1, len(piece)):
            left, right = piece[:cut], piece[cut:]
            if left in normal and right in normal:
                merges.append((left, right))
    ids = {piece: token for token, (piece, _, _) in enumerate(entries)}
    unknown = next(piece for piece, kind, _ in entries if kind == Kind.UNKNOWN)
    fast = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    normalizing: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        normalizing.insert(0, normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", 1, 0))
    fast.normalizer = normalizers.Sequence(normalizing)
    fast.decoder = decoders.Sequence(decoding)
    added = []
    for piece, kind, _ in entries:
        if kind == Kind.USER_DEFINED:
            # A piece for a run of spaces matches only the normalized text, where they are SPACE. But with a space
            # prefix, the normalizer would put one before the piece too.
            added.append(AddedToken(piece, special=False, normalized=not adds_space))
        elif kind in (Kind.CONTROL, Kind.UNKNOWN):
            added.append(AddedToken(piece, special=True, normalized=False))
    fast.add_tokens(added)
    return fast
