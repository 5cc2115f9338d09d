"""Tokenizing with the tokenizers library, from a tokenizer.json or from byte-level pieces and merges."""

import json
from typing import TYPE_CHECKING, Any, Self, cast

from ...errors import UnsupportedModel
from ..vocabulary import GEMMA_MARKER, GEMMA_TEXT, SPACE, Kind, Vocabulary, byte_of

if TYPE_CHECKING:
    import tokenizers

_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_WORDS = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CASED = r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10d0}-\x{10ff}\x{1c80}-\x{1c8f}\x{1d400}-\x{1d7ff}]]"
_PUNCTUATION = "[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]"
_EAST_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]"
# How byte-level vocabularies cut text into words, by llama.cpp's names: each pattern cuts what the last one left.
SPLITTERS: dict[str, tuple[str, ...]] = {
    "gpt-2": (_GPT2_WORDS,),
    **dict.fromkeys(("smollm", "refact"), (r"\p{N}", _GPT2_WORDS)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), (_LLAMA3_WORDS,)),
    "tekken": (_TEKKEN_WORDS,),
    "deepseek-llm": (r"[\r\n]", rf"\s?{_CASED}+", rf"\s?{_PUNCTUATION}+", r"\s+$", f"{_EAST_ASIAN}+", r"\p{N}"),
}


def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level BPE spells printable bytes as themselves, and the others as the characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(b): bytes([b]) for b in printable} | {chr(0x100 + i): bytes([b]) for i, b in enumerate(others)}


_BYTE_ALPHABET = _byte_alphabet()
_NO_ADDED_SPACE = {"prepend_scheme": "never", "add_prefix_space": False}


def _without_added_space(step: Any) -> Any:
    """A normalizer or pre-tokenizer of a tokenizer.json, less whatever puts a space before the text."""
    if isinstance(step, dict):
        if step.get("type") == "Prepend":
            return {"type": "Sequence", "normalizers": []}
        return {key: _NO_ADDED_SPACE.get(key, _without_added_space(value)) for key, value in step.items()}
    if isinstance(step, list):
        return [_without_added_space(each) for each in step]
    return step


def _patterns(step: Any) -> list[str]:
    """Every "pattern" in a normalizer or pre-tokenizer of a tokenizer.json, at any depth."""
    if isinstance(step, dict) and "pattern" in step:
        return list(step["pattern"].values())
    if isinstance(step, dict):
        return _patterns(list(step.values()))
    if isinstance(step, list):
        return [pattern for each in step for pattern in _patterns(each)]
    return []


def _ids_and_merges(vocabulary: Vocabulary) -> tuple[dict[str, int], list[tuple[str, str]]]:
    ids = {piece: token for token, piece in enumerate(vocabulary.pieces)}
    merges = []
    for merge in vocabulary.merges:
        left, _, right = merge.partition(" ")
        merges.append((left, right))
    return ids, merges


def parse_tokenizer(text: str) -> "tokenizers.Tokenizer":
    from tokenizers import Tokenizer, models

    tokenizer = Tokenizer.from_str(text)
    # The library's JSON parser can get the last bit of a score wrong. That bit decides whether "----" is split into
    # "-" and "---" or the other way round, so the scores are read again with Python's parser.
    if isinstance(tokenizer.model, models.Unigram):
        model = json.loads(text)["model"]
        scored = [(piece, score) for piece, score in model["vocab"]]
        tokenizer.model = models.Unigram(scored, model.get("unk_id"), model.get("byte_fallback", False))
    return tokenizer


class TokenizersBackend:
    def __init__(self, tokenizer: "tokenizers.Tokenizer", markers: set[str]) -> None:
        from tokenizers import AddedToken

        added = tokenizer.get_added_tokens_decoder()
        markers = {piece for piece in markers if tokenizer.token_to_id(piece) is not None}
        flagged = {entry.content for entry in added.values() if entry.special}
        markers |= flagged
        markers |= {entry.content for entry in added.values() if GEMMA_MARKER.fullmatch(entry.content)}
        unflagged = markers - flagged
        tokenizer.add_special_tokens([AddedToken(piece, special=True, normalized=False) for piece in sorted(unflagged)])
        tokenizer.encode_special_tokens = True  # that is, encode them as ordinary text
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self.added = set(added)  # the ids that are matched before the text is cut into words
        self._variants: dict[tuple[bool, bool], tokenizers.Tokenizer] = {}
        self.kind = type(tokenizer.model).__name__  # "BPE", "WordPiece" or "Unigram"
        self._byte_level = "ByteLevel" in repr(tokenizer.decoder)
        self.size = max(tokenizer.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1)
        self.controls = {piece: cast(int, tokenizer.token_to_id(piece)) for piece in markers}
        self.adds_space = b"".join(map(self.spell, self.encode("a", at_start=True))) == b" a"
        only_at_start = "first" in repr(tokenizer.pre_tokenizer).lower()  # Metaspace's prepend_scheme
        self.adds_space_after_marker = self.adds_space and not only_at_start

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tokenizer": self.serialized(), "_variants": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _tokenizer=parse_tokenizer(state["_tokenizer"]))
        self._tokenizer.encode_special_tokens = True  # the library does not serialize this setting

    @classmethod
    def from_json(cls, text: str, markers: set[str]) -> Any:
        tokenizer = parse_tokenizer(text)
        is_gemma = tokenizer.token_to_id("<start_of_turn>") is not None
        if not is_gemma:
            return cls(tokenizer, markers)
        added = tokenizer.get_added_tokens_decoder().values()
        if any(entry.special and GEMMA_TEXT.fullmatch(entry.content) for entry in added):
            settings = json.loads(text)
            for entry in settings["added_tokens"]:
                if GEMMA_TEXT.fullmatch(entry["content"]):
                    entry["special"] = False
            tokenizer = parse_tokenizer(json.dumps(settings))
        return cls(tokenizer, {piece for piece in markers if not GEMMA_TEXT.fullmatch(piece)})

    @classmethod
    def from_vocabulary(cls, vocabulary: Vocabulary, splitter: str) -> Self:
        """`splitter` is llama.cpp's name for the rule that cuts text into words."""
        from tokenizers import Regex, Tokenizer, decoders, models
        from tokenizers import pre_tokenizers as pre

        if splitter not in SPLITTERS:
            raise UnsupportedModel(f"the pre-tokenizer {splitter!r} is not supported; {', '.join(SPLITTERS)} are")
        takes_whole_words = splitter.startswith(("llama", "tekken"))
        tokenizer = Tokenizer(models.BPE(*_ids_and_merges(vocabulary), ignore_merges=takes_whole_words))
        steps: list[pre.PreTokenizer] = [pre.Split(Regex(pattern), "isolated") for pattern in SPLITTERS[splitter]]
        tokenizer.pre_tokenizer = pre.Sequence([*steps, pre.ByteLevel(add_prefix_space=False, use_regex=False)])
        tokenizer.decoder = decoders.ByteLevel()
        return cls.with_added(tokenizer, vocabulary)

    @classmethod
    def from_merges(cls, vocabulary: Vocabulary) -> Self:
        """From SentencePiece's pieces with a list of merges. No pre-tokenizer cuts the text into words first."""
        from tokenizers import Tokenizer, decoders, models, normalizers

        tokenizer = Tokenizer(models.BPE(*_ids_and_merges(vocabulary), unk_token="<unk>", byte_fallback=True))
        tokenizer.normalizer = normalizers.Replace(" ", SPACE)
        tokenizer.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
        kinds = []
        for piece, kind in zip(vocabulary.pieces, vocabulary.kinds, strict=True):
            is_text = kind == Kind.BYTE or (kind == Kind.CONTROL and GEMMA_TEXT.fullmatch(piece))
            kinds.append(Kind.NORMAL if is_text else kind)
        return cls.with_added(tokenizer, Vocabulary(vocabulary.pieces, kinds))

    @classmethod
    def with_added(cls, tokenizer: "tokenizers.Tokenizer", vocabulary: Vocabulary) -> Self:
        """Registers every piece that is not a normal one as an added token."""
        from tokenizers import AddedToken

        tokenizer.add_tokens(
            [
                AddedToken(piece, special=kind != Kind.USER_DEFINED, normalized=False)
                for piece, kind in zip(vocabulary.pieces, vocabulary.kinds, strict=True)
                if kind != Kind.NORMAL
            ]
        )
        return cls(tokenizer, set())

    def wrapping(self) -> tuple[list[int], list[int]]:
        """The ids that the post-processor puts before a text, and those after it."""
        encoding = self._tokenizer.encode("a")
        own = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        if not own:
            return encoding.ids, []
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

    def patterns(self) -> list[str]:
        """The strings and regular expressions in its normalizer and its pre-tokenizer."""
        steps = (self._tokenizer.normalizer, self._tokenizer.pre_tokenizer)
        return _patterns([json.loads(step.__getstate__()) for step in steps if step is not None])

    def _variant(self, continues: bool, hides_controls: bool) -> "tokenizers.Tokenizer":
        """The library's tokenizer, or a cached copy with changed settings.

        continues: add no space before the text.
        hides_controls: never match a control piece, which a Unigram model would do in any text.
        """
        if not continues and not hides_controls:
            return self._tokenizer
        key = (continues, hides_controls)
        if key not in self._variants:
            settings = json.loads(self.serialized())
            if continues:
                for step in ("normalizer", "pre_tokenizer"):
                    settings[step] = _without_added_space(settings[step])
            if hides_controls:
                settings["added_tokens"] = [entry for entry in settings["added_tokens"] if not entry["special"]]
                for entry in settings["model"]["vocab"]:
                    if entry[0] in self.controls:
                        entry[0] = f" {entry[0]}"  # this never matches, since the text's spaces are replaced first
            tokenizer = parse_tokenizer(json.dumps(settings))
            tokenizer.encode_special_tokens = True
            self._variants[key] = tokenizer
        return self._variants[key]

    def encode(self, text: str, at_start: bool) -> list[int]:
        is_unigram = self.kind == "Unigram"
        if is_unigram and at_start:
            text = text.rstrip()  # as SentencePiece does
        continues = not at_start and self.adds_space
        hides_controls = is_unigram and self._has_controls(text)
        return self._variant(continues, hides_controls).encode(text, add_special_tokens=False).ids

    def _has_controls(self, text: str) -> bool:
        normalizer = self._tokenizer.normalizer
        normalized = normalizer.normalize_str(text) if normalizer else text
        return any(piece in normalized for piece in self.controls)

    def serialized(self) -> str:
        return self._tokenizer.to_str()

    def piece(self, token: int) -> str:
        return self._tokenizer.id_to_token(token) or ""

    def spell(self, token: int) -> bytes:
        piece = self.piece(token)
        if self.kind == "WordPiece":
            return (piece[2:] if piece.startswith("##") else f" {piece}").encode()
        if not self._byte_level:
            return byte_of(piece) or piece.replace(SPACE, " ").encode()
        if token in self.added:
            return piece.encode()
        return b"".join(_BYTE_ALPHABET.get(char) or char.encode() for char in piece)
