"""The `special` option: True reads markers as control tokens, False as text, and None as text with a warning."""

import warnings

from ..errors import InvalidArgument
from .tokenizer import Tokenizer

_ADVICE = "To read markers as tokens, pass special=True (on the command line, --special)"


def reads_markers(special: bool | None) -> bool:
    if special not in (None, True, False):
        raise InvalidArgument(f"special must be True or False, not {special!r:.80}")
    return bool(special)


def warn_of_markers(tokenizer: Tokenizer, text: str, what: str, advice: str = _ADVICE) -> bool:
    """Warns that the markers in `text` stay text. Returns whether it has any."""
    marker = tokenizer.markers.first_in(text)
    if marker:
        warnings.warn(f"{what} holds the marker {marker}, which stays text. {advice}", RuntimeWarning, stacklevel=2)
    return marker is not None


def encode_prompt(tokenizer: Tokenizer, text: str, special: bool | None) -> list[int]:
    if special is None:
        warn_of_markers(tokenizer, text, "the prompt")
    return tokenizer.encode(text, special=reads_markers(special))


def encode_continuation(tokenizer: Tokenizer, text: str, special: bool | None) -> list[int]:
    if special is None:
        warn_of_markers(tokenizer, text, "the continuation")
    return tokenizer.encode_continuation(text, reads_markers(special))
