"""A loaded tokenizer in the forms that files hold: a plain vocabulary, or a Hugging Face folder's files."""

import json
from typing import Any

from ...errors import UnsupportedModel
from ..tokenizer import Tokenizer
from ..vocabulary import SPACE, Kind, Vocabulary, byte_of
from .agreement import differing_text
from .sentencepiece_backend import read_vocabulary, scores_from_merges
from .tokenizers_backend import TokenizersBackend, parse_tokenizer
from .world_backend import WORLD_FILE, WorldBackend


def vocabulary_of(tokenizer: Tokenizer) -> Vocabulary:
    """With scores if the pieces are SentencePiece's, and with merges if it has any."""
    serialized = tokenizer.backend.serialized()
    if isinstance(serialized, bytes):
        return read_vocabulary(serialized)
    settings = json.loads(serialized)
    model, byte_level = settings["model"], "ByteLevel" in json.dumps(settings["decoder"])
    if model["type"] != "BPE" or not (byte_level or SPACE in model["vocab"]):
        raise UnsupportedModel(
            f"a GGUF can hold SentencePiece or byte-level BPE, but not this {model['type']} tokenizer"
        )
    pieces = list(map(tokenizer.piece, range(len(tokenizer))))
    kinds: list[int] = [
        Kind.BYTE if byte_of(p) and not byte_level else Kind.NORMAL if p else Kind.UNUSED for p in pieces
    ]
    for entry in settings["added_tokens"]:
        kinds[entry["id"]] = Kind.BYTE if kinds[entry["id"]] == Kind.BYTE else Kind.USER_DEFINED
    for token in tokenizer.backend.controls.values():
        kinds[token] = Kind.CONTROL
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    if byte_level:
        return Vocabulary(pieces, kinds, merges=merges)
    if (unknown := model["unk_token"] or "<unk>") in model["vocab"]:
        kinds[model["vocab"][unknown]] = Kind.UNKNOWN
    return Vocabulary(pieces, kinds, scores_from_merges(pieces, merges), merges)


def tokenizer_files(tokenizer: Tokenizer, context_length: int) -> dict[str, bytes]:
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
        inputs.append("token_type_ids")  # by which BERT tells a document from its query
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
            fast.post_processor = _wrapper({role: (ids[role], settings[f"{role}_token"]) for role in wrapping})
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


def _gives_same_ids(fast: Any, tokenizer: Tokenizer) -> bool:
    """A tokenizer.json cannot follow every SentencePiece model: not one with a space prefix and user-defined pieces."""
    backend = TokenizersBackend.from_json(fast.to_str(), set(tokenizer.backend.controls))
    eos_ids = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    converted = Tokenizer(backend, tokenizer.bos_id, eos_ids, tokenizer.adds_bos, tokenizer.pad_id)
    return differing_text(tokenizer, converted) is None


def _wrapper(markers: dict[str, tuple[int | None, str]]) -> Any:
    """The post-processor that adds "bos", "eos" or both. Each is given as its id and its piece."""
    from tokenizers.processors import TemplateProcessing

    single = [part for part in ("bos", "$A", "eos") if part in (*markers, "$A")]
    second = [f"{part}:1".replace("$A", "$B") for part in single if part != "bos" or "eos" not in markers]
    specials = [{"id": role, "ids": [token], "tokens": [piece]} for role, (token, piece) in markers.items()]
    return TemplateProcessing(single=single, pair=single + second, special_tokens=specials)


def _from_sentencepiece(vocabulary: Vocabulary, adds_space: bool) -> Any:
    from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

    entries = list(zip(vocabulary.pieces, vocabulary.kinds, vocabulary.scores, strict=True))
    while entries[-1][1] == Kind.UNUSED:  # a GGUF's padding
        entries.pop()
    # SentencePiece joins any two neighbours that spell a piece, the best-scoring piece first.
    normal = {piece: score for piece, kind, score in entries if kind == Kind.NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(normal, key=lambda piece: -normal[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in normal and piece[cut:] in normal
    ]
    ids = {piece: token for token, (piece, _, _) in enumerate(entries)}
    unknown = next(piece for piece, kind, _ in entries if kind == Kind.UNKNOWN)
    fast = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    fast.normalizer = normalizers.Sequence(
        [normalizers.Prepend(SPACE)] * adds_space + [normalizers.Replace(" ", SPACE)]
    )
    spell = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    fast.decoder = decoders.Sequence(spell + [decoders.Strip(" ", 1, 0)] * adds_space)
    # A run of spaces can match its piece only after they are respelled. But normalizing would prefix the piece too.
    fast.add_tokens(
        [
            AddedToken(
                piece, special=kind != Kind.USER_DEFINED, normalized=kind == Kind.USER_DEFINED and not adds_space
            )
            for piece, kind, _ in entries
            if kind in (Kind.CONTROL, Kind.UNKNOWN, Kind.USER_DEFINED)
        ]
    )
    return fast
