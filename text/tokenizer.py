"""The tokenizer: text to token ids and back, over one of the backends in backends/."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from ..errors import InvalidArgument
from ..errors.checks import check_int
from .markers import Markers
from .vocabulary import END_MARKERS, SPARE_PIECE


class Backend(Protocol):
    size: int
    controls: dict[str, int]  # the id of each control marker, such as <end_of_turn>
    adds_space: bool  # whether encoding puts a space before the text
    adds_space_after_marker: bool  # whether the text after a marker gets one too

    def encode(self, text: str, at_start: bool) -> list[int]:
        """Plain text to ids. It never gives a control id, and adds no space unless `at_start`."""

    def piece(self, token: int) -> str:
        """The token's entry in the vocabulary."""

    def spell(self, token: int) -> bytes:
        """The bytes that the token stands for."""

    def serialized(self) -> bytes | str:
        """The bytes of a tokenizer.model, or the text of a tokenizer.json."""


class Tokenizer:
    def __init__(
        self,
        backend: Backend,
        bos_id: int | None,
        eos_ids: list[int],
        adds_bos: bool,
        pad_id: int | None = None,
        adds_eos: bool = False,
    ) -> None:
        self._backend = backend
        self._spare_ids = {  # of pieces such as <unused0>, which count as text; see SPARE_PIECE
            piece: token
            for piece, token in backend.controls.items()
            if SPARE_PIECE.fullmatch(piece) and token not in (bos_id, pad_id, *eos_ids)
        }
        markers = {piece: token for piece, token in backend.controls.items() if piece not in self._spare_ids}
        self.markers = Markers(markers)
        self._control_ids = set(backend.controls.values()) - set(self._spare_ids.values())
        self.bos_id = bos_id
        self.pad_id = pad_id
        self.eos_id = eos_ids[0] if eos_ids else None
        self.adds_bos = adds_bos and bos_id is not None
        self.adds_eos = adds_eos and self.eos_id is not None
        # Files often name only one of the markers that end a reply.
        end_ids = [backend.controls[marker] for marker in END_MARKERS if marker in backend.controls]
        self.stop_ids = frozenset([*eos_ids, *end_ids])

    @property
    def backend(self) -> Backend:
        return self._backend

    def __len__(self) -> int:
        return self._backend.size

    def __repr__(self) -> str:
        return f"Tokenizer({len(self)} pieces)"

    def encode(self, text: str, bos: bool = True, special: bool = False) -> list[int]:
        """Ids for `text`.

        bos: start with exactly one BOS, if the model uses one. For an encoder, also end with its EOS.
        special: read control markers such as <end_of_turn> as their ids. By default they stay text.
        """
        if not isinstance(text, str):
            raise InvalidArgument(f"the text to encode must be a str, not {type(text).__name__}")
        return self.encode_parts(self.markers.split(text) if special else [text], bos)

    def encode_continuation(self, text: str, special: bool = False) -> list[int]:
        """Ids for text that goes on from other text: no BOS and no space is put before it."""
        return self._encode(self.markers.split(text) if special else [text], at_start=False)

    def encode_parts(self, parts: Iterable[str | int], bos: bool) -> list[int]:
        """Ids for a mix of plain text and control ids."""
        ids = self._encode(parts, at_start=True)
        if bos and self.adds_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            ids.insert(0, self.bos_id)
        if bos and self.adds_eos and self.eos_id is not None and ids[-1:] != [self.eos_id]:
            ids.append(self.eos_id)
        return ids

    def _encode(self, parts: Iterable[str | int], at_start: bool) -> list[int]:
        ids: list[int] = []
        for part in self._with_spare_ids(parts):
            if isinstance(part, int):
                ids.append(part)
                at_start = part in self._control_ids and self._backend.adds_space_after_marker
            elif part:
                ids += self._backend.encode(part, at_start)
                at_start = False
        return ids

    def _with_spare_ids(self, parts: Iterable[str | int]) -> Iterator[str | int]:
        """The parts, with each spare piece in their text replaced by its id."""
        for part in parts:
            if isinstance(part, int):
                yield part
                continue
            _require_unicode(part)
            done = 0
            for found in SPARE_PIECE.finditer(part):
                if found[0] in self._spare_ids:
                    yield part[done : found.start()]
                    yield self._spare_ids[found[0]]
                    done = found.end()
            yield part[done:]

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """The text of `ids`. Control markers are left out unless `special`."""
        data = b"".join(self.token_bytes(token, special) for token in ids)
        if self._backend.adds_space:
            data = data.removeprefix(b" ")
        return data.decode(errors="replace")

    def token_bytes(self, token: int, special: bool = False) -> bytes:
        """The bytes of one token, which may be part of a character."""
        token = self._checked(token)
        if token in self._control_ids and not special:
            return b""
        return self._backend.spell(token)

    def piece(self, token: int) -> str:
        """The vocabulary's entry for a token, such as "▁the" or "<0x0A>"."""
        return self._backend.piece(self._checked(token))

    def difference(self, other: "Tokenizer") -> str | None:
        """How two vocabularies differ, judged by a sample. Markers and a little padding at the end do not count."""
        size = min(len(self), len(other))
        longer = max(self, other, key=len)
        extra = set(range(size, len(longer))) - set(longer.backend.controls.values())
        extra_with_text = [token for token in extra if longer.token_bytes(token)]
        if len(extra_with_text) > size // 100:
            return f"{len(other)} pieces against {len(self)}"
        spare = {*self._spare_ids.values(), *other._spare_ids.values()}  # fine-tunes rename these
        for token in range(0, size, max(1, size // 1000)):
            ours, theirs = self.token_bytes(token), other.token_bytes(token)
            if ours and theirs and ours != theirs and token not in spare:
                return f"token {token} is {other.piece(token)!r} against {self.piece(token)!r}"
        return None

    def _checked(self, token: int) -> int:
        token = check_int("a token id", token)
        if not 0 <= token < len(self):
            raise InvalidArgument(f"token id {token} is outside the vocabulary, 0 to {len(self) - 1}")
        return token


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"the text is not valid Unicode at character {error.start}; was it UTF-8?") from None
