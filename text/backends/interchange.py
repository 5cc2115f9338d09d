"""A loaded tokenizer in the forms that files hold: a plain vocabulary, or a Hugging Face folder's files."""

import json
from typing import Any

from ...errors import UnsupportedModel
from ..tokenizer import Tokenizer
from ..vocabulary import SPACE, Kind, Vocabulary, byte_of
from .sentencepiece_backend import read_vocabulary, scores_from_merges
from .tokenizers_backend import parse_tokenizer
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
    from tokenizers.processors import TemplateProcessing

    serialized, files = tokenizer.backend.serialized(), {}
    if isinstance(tokenizer.backend, WorldBackend):
        return {WORLD_FILE: tokenizer.backend.serialized().encode()}
    if isinstance(serialized, bytes):
        files["tokenizer.model"] = serialized  # llama.cpp's converter cannot do without it
        fast = _from_sentencepiece(read_vocabulary(serialized), tokenizer.backend.adds_space)
    else:
        fast = parse_tokenizer(serialized)
    ids = {"bos": tokenizer.bos_id, "eos": tokenizer.eos_id, "pad": tokenizer.pad_id}
    markers = {f"{role}_token": tokenizer.piece(token) for role, token in ids.items() if token is not None}
    if added := [role for role, adds in (("bos", tokenizer.adds_bos), ("eos", tokenizer.adds_eos)) if adds]:
        specials = [{"id": role, "ids": [ids[role]], "tokens": [markers[f"{role}_token"]]} for role in added]
        single = [part for part in ("bos", "$A", "eos") if part in (*added, "$A")]
        second = [f"{part}:1".replace("$A", "$B") for part in single if part != "bos" or not tokenizer.adds_eos]
        fast.post_processor = TemplateProcessing(single=single, pair=single + second, special_tokens=specials)
    settings = markers | {
        "tokenizer_class": "PreTrainedTokenizerFast",  # the class that takes tokenizer.json as it is
        "unk_token": getattr(fast.model, "unk_token", None),
        "add_bos_token": tokenizer.adds_bos,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": context_length,
        "added_tokens_decoder": {
            token: {"content": entry.content, "special": entry.special, "normalized": entry.normalized}
            for token, entry in sorted(fast.get_added_tokens_decoder().items())
        },
    }
    files["tokenizer_config.json"] = (json.dumps(settings, indent=2) + "\n").encode()
    return files | {"tokenizer.json": fast.to_str().encode()}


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
