"""Comparing two tokenizers: finds a text to which they give different ids, so that a conversion can be refused."""

import re
from collections.abc import Iterator

from ..tokenizer import Tokenizer
from ..vocabulary import Kind
from .sentencepiece_backend import SentencePieceBackend, read_vocabulary
from .tokenizers_backend import TokenizersBackend

PROSE = (
    "Hello world, it's 12345 o'CLOCK (or 3.14);  she'LL see\n\n    if x:\r\n\treturn  [1]\n"
    "na\u00efve e\u0301 \u65e5\u672c \U0001f999! camelCase HTTPServer a/b//\nc ``so'' 1,000.50$ ... \n \n end"
)
_EDGE_CASES = ("a", "a ", "a  ", "a\n", "\na", "\ta", "a" * 150, "1234567890" * 3, "a" + " " * 40 + "a")
_ODD_SPACING_CASES = (" ", " a", "  a", "a \x7f")
# Every Latin character, and a sample of the other scripts and symbols, which normalizers change by the block.
_CHARACTERS = (
    range(0x21, 0x250),
    range(0x250, 0x3400, 7),
    range(0x3400, 0xD800, 251),
    range(0xF900, 0x10000, 7),
    range(0x1D400, 0x1F700, 61),
)
_OTHER_SPACES = re.compile(r"[^\S \t\r\n]|\u2581")
_ITEMS_PER_TEXT = 64  # characters or pieces in one text
_PIECES_TRIED = 10_000
_ADDED_TOKENS_TRIED = 1000


def differing_text(original: Tokenizer, converted: Tokenizer, odd_spacing: bool = True) -> str | None:
    """A short text to which the two give different ids, or None.

    It tries the added tokens, and a sample of the characters and of the pieces.
    odd_spacing: whether to try texts with a leading space, a marker, an added token or Unicode's other spaces.
        On those, a tokenizer.json often differs from the SentencePiece model that it was made from.
    """
    added = _added_tokens(original)
    texts = [PROSE, *_EDGE_CASES, *_character_texts(), *_piece_texts(original, added), *_pattern_texts(original)]
    if odd_spacing:
        texts += [*_ODD_SPACING_CASES, *_added_token_texts(original, added)]
    else:
        texts = [_OTHER_SPACES.sub("", text).lstrip() for text in texts]

    def encode(tokenizer: Tokenizer, text: str) -> list[int]:
        return tokenizer.encode(text, bos=False, special=odd_spacing)

    def differs(text: str) -> bool:
        expected = encode(original, text)
        has_rows = max(expected, default=0) < len(converted)  # a token that the model has no row for is not converted
        return has_rows and encode(converted, text) != expected

    found = next(filter(differs, texts), None)
    if found is None:
        return None
    while len(found) > 1:  # shorten it, for as long as one half still differs
        middle = len(found) // 2
        half = next(filter(differs, (found[:middle], found[middle:])), None)
        if half is None:
            break
        found = half
    return found


def _character_texts() -> Iterator[str]:
    yield "".join(f"a{chr(code)}" for code in range(0x20))
    for codes in _CHARACTERS:
        for start in range(0, len(codes), _ITEMS_PER_TEXT):
            yield "a " + " ".join(map(chr, codes[start : start + _ITEMS_PER_TEXT])) + " a"


def _piece_texts(tokenizer: Tokenizer, added: set[int]) -> Iterator[str]:
    """Texts of the vocabulary's pieces, with spaces between them and without. These test the order of the merges."""
    tokens = range(0, len(tokenizer), 1 + len(tokenizer) // _PIECES_TRIED)
    for start in range(0, len(tokens), _ITEMS_PER_TEXT):
        chosen = [token for token in tokens[start : start + _ITEMS_PER_TEXT] if token not in added]
        pieces = [tokenizer.token_bytes(token).decode(errors="ignore") for token in chosen]
        yield "a " + " ".join(piece.strip() for piece in pieces)
        yield "a" + "".join(pieces)


def _pattern_texts(tokenizer: Tokenizer) -> Iterator[str]:
    """Texts with the strings that a tokenizer.json replaces or splits at."""
    if isinstance(tokenizer.backend, TokenizersBackend):
        for pattern in tokenizer.backend.patterns():
            for literal in (pattern, *re.findall(r"\w{2,}", pattern)):
                yield f"a{literal}a {literal} a"


def _added_tokens(tokenizer: Tokenizer) -> set[int]:
    backend = tokenizer.backend
    tokens = set(backend.controls.values())
    if isinstance(backend, TokenizersBackend):
        tokens |= backend.added
    elif isinstance(backend, SentencePieceBackend):
        kinds = read_vocabulary(backend.serialized()).kinds
        tokens |= {token for token, kind in enumerate(kinds) if kind == Kind.USER_DEFINED}
    return tokens


def _added_token_texts(tokenizer: Tokenizer, added: set[int]) -> Iterator[str]:
    """Texts around the added tokens, which may swallow nearby spaces, ignore case, or match only as whole words."""
    pieces = [tokenizer.token_bytes(token, special=True).decode(errors="ignore") for token in sorted(added)]
    by_shape = {re.sub(r"\d+", "0", piece): piece for piece in pieces}  # one of <unused1>, <unused2> and so on
    for piece in list(by_shape.values())[:_ADDED_TOKENS_TRIED]:
        yield from (f"{piece}a", f"a{piece}a", f"a {piece} a", f"a {piece.swapcase()} a")
