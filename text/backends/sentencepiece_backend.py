"""Tokenizing with sentencepiece, from a tokenizer.model or from a list of pieces."""

from functools import cached_property
from typing import TYPE_CHECKING, Self

from ..vocabulary import GEMMA_MARKER, GEMMA_TEXT, SPACE, Kind, Vocabulary, byte_of

if TYPE_CHECKING:
    from sentencepiece import SentencePieceProcessor
    from sentencepiece.sentencepiece_model_pb2 import ModelProto


def _model_proto() -> "ModelProto":
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2.ModelProto()


def _processor(proto: "ModelProto") -> "SentencePieceProcessor":
    import sentencepiece

    return sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())


def read_vocabulary(serialized: bytes) -> Vocabulary:
    """The pieces of a tokenizer.model."""
    pieces = _model_proto().FromString(serialized).pieces
    return Vocabulary([p.piece for p in pieces], [p.type for p in pieces], [p.score for p in pieces])


class SentencePieceBackend:
    def __init__(self, proto: "ModelProto", controls: dict[str, int]) -> None:
        self._processor = _processor(proto)
        self.size = len(proto.pieces)
        self.controls = controls
        self.adds_space = self.adds_space_after_marker = proto.normalizer_spec.add_dummy_prefix

    @classmethod
    def from_model(cls, serialized: bytes, added: dict[int, tuple[str, bool]], markers: set[str]) -> Self:
        """From a tokenizer.model. `added` maps ids to (piece, is a marker), and may extend the vocabulary."""
        proto = _model_proto().FromString(serialized)
        if not proto.pieces:
            raise ValueError("it has no pieces")
        while len(proto.pieces) in added:
            proto.pieces.add(piece=added[len(proto.pieces)][0], type=Kind.USER_DEFINED)
        markers = markers | {piece for piece, is_marker in added.values() if is_marker}
        is_gemma = any(entry.piece == "<start_of_turn>" for entry in proto.pieces)
        if is_gemma:
            markers = {piece for piece in markers if not GEMMA_TEXT.fullmatch(piece)}
        controls = {}
        for token, entry in enumerate(proto.pieces):
            piece = entry.piece
            if entry.type in (Kind.CONTROL, Kind.UNKNOWN):
                controls[piece] = token
            elif piece in markers or GEMMA_MARKER.fullmatch(piece):
                entry.type = Kind.CONTROL
                controls[piece] = token
        return cls(proto, controls)

    @classmethod
    def from_vocabulary(cls, vocabulary: Vocabulary, adds_space: bool) -> Self:
        proto = _model_proto()
        proto.trainer_spec.model_type = proto.trainer_spec.BPE
        proto.normalizer_spec.add_dummy_prefix = adds_space
        proto.normalizer_spec.remove_extra_whitespaces = False
        pieces = [piece.replace(" ", SPACE) for piece in vocabulary.pieces]
        kinds, controls = _repair(pieces, vocabulary.kinds)
        proto.trainer_spec.byte_fallback = Kind.BYTE in kinds
        add = proto.pieces.add
        for piece, kind, score in zip(pieces, kinds, vocabulary.scores, strict=True):
            add(piece=piece, type=kind, score=score)
        return cls(proto, controls)

    @cached_property
    def _continuing(self) -> "SentencePieceProcessor":
        """The processor for text that goes on from other text: it neither adds a leading space nor strips one."""
        proto = _model_proto().FromString(self.serialized())
        proto.normalizer_spec.add_dummy_prefix = False
        proto.normalizer_spec.remove_extra_whitespaces = False
        return _processor(proto)

    def encode(self, text: str, at_start: bool) -> list[int]:
        if self.adds_space and not at_start:
            return self._continuing.encode(text)
        return self._processor.encode(text)

    def serialized(self) -> bytes:
        return self._processor.serialized_model_proto()

    def piece(self, token: int) -> str:
        return self._processor.id_to_piece(token)

    def spell(self, token: int) -> bytes:
        if self._processor.is_unused(token):
            return b""
        piece = self.piece(token)
        byte = byte_of(piece) if self._processor.is_byte(token) else None
        return byte or piece.replace(SPACE, " ").encode()


def _repair(pieces: list[str], stored_kinds: list[int]) -> tuple[list[int], dict[str, int]]:
    """Makes a stored vocabulary acceptable to sentencepiece. Returns each piece's kind, and the control markers' ids.

    Pieces that are empty, repeated or hold a NUL are renamed in place.
    """
    kinds = list(stored_kinds)
    if len(set(pieces)) < len(pieces) or not all(pieces) or "\0" in "".join(pieces):
        seen = {""}
        for token, piece in enumerate(pieces):
            if piece in seen or "\0" in piece:
                pieces[token] = f"<unusable piece {token}>"
                kinds[token] = Kind.UNUSED
            seen.add(piece)
    controls = {}
    normal = int(Kind.NORMAL)  # a plain int is faster, and there may be 262,144 pieces
    maybe_special = [token for token, piece in enumerate(pieces) if kinds[token] != normal or piece[0] == "<"]
    for token in maybe_special:
        piece = pieces[token]
        if byte_of(piece):
            kinds[token] = Kind.BYTE
        elif kinds[token] in (Kind.CONTROL, Kind.UNKNOWN) or piece == "<unk>" or GEMMA_MARKER.fullmatch(piece):
            kinds[token] = Kind.CONTROL
            controls[piece] = token
    if Kind.UNKNOWN in stored_kinds:
        kinds[stored_kinds.index(Kind.UNKNOWN)] = Kind.UNKNOWN
    elif "<unk>" in controls:
        kinds[controls["<unk>"]] = Kind.UNKNOWN
    return kinds, controls


def scores_from_merges(pieces: list[str], merges: list[str]) -> list[float]:
    """Ranks each piece by the first merge that makes it."""
    rank: dict[str, int] = {}
    for order, merge in enumerate(merges):
        rank.setdefault(merge.replace(" ", "", 1), order)
    return [-float(rank.get(piece.replace(" ", SPACE), len(merges))) for piece in pieces]
