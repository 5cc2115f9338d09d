"""RWKV's World tokenizer: at each place, the longest run of bytes that is a token."""

import ast
from collections.abc import Iterable

WORLD_FILE = "rwkv_vocab_v20230424.txt"
_END = "<s>"  # id 0, which the file leaves out


class WorldBackend:
    adds_space = adds_space_after_marker = False

    def __init__(self, tokens: list[bytes]) -> None:
        """tokens: from id 1 on."""
        self._tokens = [_END.encode(), *tokens]
        self.size = len(self._tokens)
        self.controls = {_END: 0}
        self._ids = {token: number for number, token in enumerate(tokens, 1)}
        lengths: dict[bytes, set[int]] = {}  # of the tokens that may match, by a text's first two bytes
        for token in tokens:
            lengths.setdefault(token[:2], {1}).add(len(token))
        self._lengths = {start: sorted(each, reverse=True) for start, each in lengths.items()}
        if missing := [byte for byte in range(256) if bytes([byte]) not in self._ids]:
            raise ValueError(f"it has no token for the byte {missing[0]}")

    @classmethod
    def from_file(cls, text: str) -> "WorldBackend":
        """Each line has an id, a literal in Python's form, and its length."""
        tokens: list[bytes] = []
        for expected, line in enumerate(filter(str.strip, text.split("\n")), 1):
            number, rest = line.split(maxsplit=1)
            if int(number) != expected:
                raise ValueError(f"the id {number} stands where {expected} belongs")
            token = ast.literal_eval(rest.rsplit(maxsplit=1)[0])
            tokens.append(token.encode() if isinstance(token, str) else token)
        return cls(tokens)

    @classmethod
    def from_pieces(cls, pieces: Iterable[str]) -> "WorldBackend":
        """From a GGUF's pieces, which spell their bytes with Python's escapes."""
        return cls([piece.encode().decode("unicode_escape").encode("latin-1") for piece in pieces])

    def encode(self, text: str, at_start: bool) -> list[int]:
        data = text.encode()
        ids = []
        start = 0
        while start < len(data):
            lengths = self._lengths.get(data[start : start + 2], (1,))  # longest first
            candidates = (data[start : start + length] for length in lengths)
            token = next(candidate for candidate in candidates if candidate in self._ids)
            ids.append(self._ids[token])
            start += len(token)
        return ids

    def piece(self, token: int) -> str:
        return repr(self._tokens[token])[2:-1]  # without the b'' around it

    def spell(self, token: int) -> bytes:
        return self._tokens[token]

    def serialized(self) -> str:
        numbered = enumerate(self._tokens[1:], 1)
        return "".join(f"{number} {token!r} {len(token)}\n" for number, token in numbered)
