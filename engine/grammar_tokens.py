"""A model's vocabulary as llguidance needs it."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING

from ..text import Tokenizer
from ..text.markers import Markers
from ..text.tools.arguments import QUOTE_BYTE
from ..text.tools.grammar import QUOTE_TOKEN
from .sets import SortedVocabulary

if TYPE_CHECKING:
    from llguidance import LLTokenizer

Encode = Callable[[str], list[int]]


class GrammarTokens:
    """The vocabulary, with one more id that stands for all the stop tokens, of which there may be none."""

    def __init__(self, tokenizer: Tokenizer, size: int, shown: frozenset[int], quote: int | None) -> None:
        """shown: the control tokens that count as their text. quote: the one around the strings of a call."""
        self._pieces = [tokenizer.token_bytes(token, token in shown) for token in range(size)]
        self.stop_ids = [token for token in tokenizer.stop_ids if token < size]
        for token in self.stop_ids:
            self._pieces[token] = b""
        self._quote = quote
        markers = Markers({tokenizer.piece(token): token for token in shown if token != quote})
        self._errors: list[BaseException] = []
        with self.raising_callback_errors():
            self.tokens = _described(self._pieces, quote, partial(_encode, tokenizer, markers), self._errors)

    @cached_property
    def single_bytes(self) -> "LLTokenizer":
        """A vocabulary for the same grammars, in which each byte is the token of that id."""
        pieces = [bytes([byte]) for byte in range(256)]
        with self.raising_callback_errors():
            return _described(pieces, ord(QUOTE_BYTE), lambda text: list(text.encode()), self._errors)

    @cached_property
    def sorted(self) -> SortedVocabulary:
        """The tokens as they are spelled in `single_bytes`."""
        pieces = list(self._pieces)
        if self._quote is not None:
            pieces[self._quote] = QUOTE_BYTE
        return SortedVocabulary(pieces)

    @contextmanager
    def raising_callback_errors(self) -> Iterator[None]:
        """Around calls of llguidance, which would report a Ctrl-C in its callback as a fault of the grammar."""
        try:
            yield
        finally:
            if self._errors:
                raise self._errors.pop()


def _encode(tokenizer: Tokenizer, markers: Markers, text: str) -> list[int]:
    tokens = []
    for part in markers.split(text):
        if isinstance(part, int):
            tokens.append(part)
        elif part:
            tokens += tokenizer.backend.encode(part, at_start=False)
    return tokens


def _described(pieces: list[bytes], quote: int | None, encode: Encode, errors: list[BaseException]) -> "LLTokenizer":
    from llguidance import LLTokenizer

    end = len(pieces)
    tokens = [*pieces, b"<end>"]
    special = [end]
    if quote is not None:
        tokens[quote] = QUOTE_TOKEN.encode()
        special.append(quote)
    answers = _answers(encode, errors)
    next(answers)
    # This has the attributes of llguidance's TokenizerWrapper, whose own Python frame could be interrupted.
    wrapper = partial(answers.send)
    vars(wrapper).update(
        is_tokenizer_wrapper=True, tokens=tokens, special_token_ids=special, eos_token_id=end, bos_token_id=None
    )
    return LLTokenizer(wrapper)  # type: ignore[arg-type]


def _answers(encode: Encode, errors: list[BaseException]) -> Generator[list[int], str, None]:
    """Encodes each text that it is sent. Whatever is raised meanwhile goes into `errors`.

    A pending signal is raised as soon as Python code runs. A function would not yet have entered its `try` by then,
    but a generator resumes inside it.
    """
    while True:
        try:
            tokens: list[int] = []
            while True:
                tokens = encode((yield tokens))
        except GeneratorExit:
            return
        except BaseException as error:
            errors.append(error)
