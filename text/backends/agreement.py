"""Looks for a text to which two tokenizers give different ids, so that a conversion can refuse to change them."""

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
_ENDS = ("a", "a ", "a  ", "a\n", "\na", "\ta", "a" * 150, "1234567890" * 3, "a" + " " * 40 + "a")
_ODD_ENDS = (" ", " a", "  a", "a \x7f")
# Every Latin character, and a sample of the other scripts and symbols, which normalizers change by the block.
_CHARACTERS = (
    range(0x21, 0x250),
    range(0x250, 0x3400, 7),
    range(0x3400, 0xD800, 251),
    range(0xF900, 0x10000, 7),
    range(0x1D400, 0x1F700, 61),
)
_OTHER_SPACES = re.compile(r"[^\S \t\r\n]|\u2581")
_AT_ONCE = 64  # characters or pieces in one text
_PIECES_TRIED, _ADDED_TOKENS_TRIED = 10_000, 1000


def differing_text(original: Tokenizer, converted: Tokenizer, odd_spacing: bool = True) -> str | None:
    """A short one. The texts that are tried have the added tokens, and a sample of the characters and the pieces.

    odd_spacing: whether to try the texts that a tokenizer.json often spaces otherwise than the SentencePiece model that
        it was made from: with a leading space, with a marker or an added token, or with Unicode's other spaces.
    """
    added = _added_tokens(original)
    texts = [PROSE, *_ENDS, *_characters(), *_pieces(original, added), *_in_rules(original)]
    if odd_spacing:
        texts += [*_ODD_ENDS, *_around(original, added)]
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
    while len(found) > 1:
        middle = len(found) // 2
        half = next(filter(differs, (found[:middle], found[middle:])), None)
        if half is None:
            break
        found = half
    return found


def _characters() -> Iterator[str]:
    yield "".join(f"a{chr(code)}" for code in range(0x20))
    for codes in _CHARACTERS:
        for start in range(0, len(codes), _AT_ONCE):
            yield "a " + " ".join(map(chr, codes[start : start + _AT_ONCE])) + " a"


def _pieces(tokenizer: Tokenizer, added: set[int]) -> Iterator[str]:
    """Apart and joined, which tries the order of the merges."""
    tokens = range(0, len(tokenizer), 1 + len(tokenizer) // _PIECES_TRIED)
    for start in range(0, len(tokens), _AT_ONCE):
        chosen = [token for token in tokens[start : start + _AT_ONCE] if token not in added]
        pieces = [tokenizer.token_bytes(token).decode(errors="ignore") for token in chosen]
        yield "a " + " ".join(piece.strip() for piece in pieces)
        yield "a" + "".join(pieces)


def _in_rules(tokenizer: Tokenizer) -> Iterator[str]:
    """What the patterns of a tokenizer.json replace or split at."""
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


def _around(tokenizer: Tokenizer, added: set[int]) -> Iterator[str]:
    """An added token may swallow the spaces beside it, match in any case, or match only as a word."""
    pieces = [tokenizer.token_bytes(token, special=True).decode(errors="ignore") for token in sorted(added)]
    by_shape = {re.sub(r"\d+", "0", piece): piece for piece in pieces}  # one of <unused1>, <unused2> and so on
    for piece in list(by_shape.values())[:_ADDED_TOKENS_TRIED]:
        yield from (f"{piece}a", f"a{piece}a", f"a {piece} a", f"a {piece.swapcase()} a")
