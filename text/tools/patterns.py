"""A schema's `pattern` as a terminal of llguidance's Lark.

A terminal matches a whole text and has no assertions such as anchors, but it has `&` and `~`, which can say the same.
"""

import re
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import cache, partial

from .schemas import is_regular

ANY_TEXT = "/(?s:.*)/"
_EMPTY = '""'
_MAX_LENGTH = 100_000  # each assertion repeats what follows it
_ATOM = re.compile(
    r"""\\[pPxu]\{[^}]*\} | \\.
      | \[\^?\]? (?: \[:\w+:\] | \\. | [^\]\\] )* \]
      | \( (?: \?P?<\w+> | \?<?[=!] | \?[a-zA-Z-]*: )?
      | .""",
    re.S | re.X,
)
_FLAGS = re.compile(r"\(\?([is]+)\)")
_STARTS = ("^", r"\A")
_ENDS = ("$", r"\z", r"\Z")
_BOUNDARIES = (r"\b", r"\B")
_LOOK_AHEADS = ("(?=", "(?!")
_ASSERTIONS = (*_STARTS, *_ENDS, *_BOUNDARIES, *_LOOK_AHEADS)
_QUANTIFIERS = ("*", "+", "?", "{")


class _Previous(Enum):
    """What comes before a place in the text, which is all that an anchor or a word boundary asks."""

    NOTHING = auto()
    WORD_CHARACTER = auto()
    OTHER_CHARACTER = auto()


_ENDING_IN = {_Previous.WORD_CHARACTER: r"/(?s:.*)\w/", _Previous.OTHER_CHARACTER: r"/(?s:.*)\W/"}
_BEGINS_WITH_WORD = r"/\w(?s:.*)/"

_Rest = Callable[[_Previous], str | None]
"""The terminal for the rest of the text, or None if no text can match."""


class UnsupportedPattern(ValueError):
    """It has a back-reference or a look-behind, or it repeats a group with an anchor or a look-ahead."""


def regex_terminal(regex: str) -> str:
    """For a regular expression that matches a whole text."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(regex)}/"


def is_supported(pattern: str) -> bool:
    try:
        pattern_terminal(pattern)
    except UnsupportedPattern:
        return False
    return True


def pattern_terminal(pattern: str) -> str:
    """The texts in which the pattern is found."""
    flags = _FLAGS.match(pattern)
    atoms = _ATOM.findall(pattern[flags.end() :] if flags else pattern)
    match = _Translator(flags[1] if flags else "").choice(atoms, _anything)
    terminal = _after(ANY_TEXT, match, _Previous.NOTHING)
    if terminal is None:
        raise UnsupportedPattern(pattern)
    return terminal


class _Translator:
    """Each method gives the texts that begin with a match of some atoms, and go on as `rest`."""

    def __init__(self, flags: str) -> None:
        self._flags = flags

    def choice(self, atoms: list[str], rest: _Rest) -> _Rest:
        branches: list[list[list[str]]] = [[]]
        for piece in _pieces(atoms):
            if piece == ["|"]:
                branches.append([])
            else:
                branches[-1].append(piece)
        sequences = [self._sequence(branch, rest) for branch in branches]
        return cache(lambda previous: _either([sequence(previous) for sequence in sequences]))

    def _sequence(self, pieces: list[list[str]], rest: _Rest) -> _Rest:
        if not pieces:
            return rest
        plain = next((i for i, piece in enumerate(pieces) if _has_assertion(piece)), len(pieces))
        if plain:
            return cache(partial(_after, self._plain(pieces[:plain]), self._sequence(pieces[plain:], rest)))
        opening, *inner = pieces[0]
        following = pieces[1:]
        if following and following[0][0] in _QUANTIFIERS:
            raise UnsupportedPattern("".join(pieces[0]))
        after = self._sequence(following, rest)
        if opening in _LOOK_AHEADS:
            return cache(partial(_looking_ahead, opening, self.choice(inner[:-1], _anything), after))
        if opening in _ASSERTIONS:
            return cache(partial(_anchored, opening, after))
        if opening not in ("(", "(?:") and not opening.endswith(">"):
            raise UnsupportedPattern(opening)
        return self.choice(inner[:-1], after)

    def _plain(self, pieces: list[list[str]]) -> str:
        regex = "".join(atom for piece in pieces for atom in piece)
        if not is_regular(regex):
            raise UnsupportedPattern(regex)
        return regex_terminal(f"(?{self._flags}:{regex})")


def _anything(previous: _Previous) -> str:
    return ANY_TEXT


def _either(terminals: list[str | None]) -> str | None:
    possible = " | ".join(each for each in terminals if each is not None)
    if len(possible) > _MAX_LENGTH:
        raise UnsupportedPattern("it has too many assertions")
    return f"({possible})" if possible else None


def _after(head: str, rest: _Rest, previous: _Previous) -> str | None:
    """The terminal `head`, and then the rest, which may depend on how the head ends."""
    if_empty = rest(previous)
    if all(rest(last) == if_empty for last in _ENDING_IN):
        return f"({head} {if_empty})" if if_empty else None
    choices: list[str | None] = []
    if if_empty:
        choices.append(f"({head} & {_EMPTY}) {if_empty}")
    for last, ending in _ENDING_IN.items():
        if rest(last):
            choices.append(f"({head} & {ending}) {rest(last)}")
    return _either(choices)


def _looking_ahead(opening: str, ahead: _Rest, rest: _Rest, previous: _Previous) -> str | None:
    condition = ahead(previous)
    after = rest(previous)
    if after is None or condition is None:
        return after if opening == "(?!" else None
    return f"({after} & ~{condition})" if opening == "(?!" else f"({after} & {condition})"


def _anchored(anchor: str, rest: _Rest, previous: _Previous) -> str | None:
    after = rest(previous)
    if after is None:
        return None
    if anchor in _STARTS:
        return after if previous is _Previous.NOTHING else None
    if anchor in _ENDS:
        return _EMPTY if after == ANY_TEXT else f"({after} & {_EMPTY})"
    follows_word = previous is _Previous.WORD_CHARACTER
    needs_word = follows_word if anchor == r"\B" else not follows_word
    return f"({after} & {_BEGINS_WITH_WORD})" if needs_word else f"({after} & ~{_BEGINS_WITH_WORD})"


def _pieces(atoms: list[str]) -> Iterator[list[str]]:
    """The atoms one by one, but a group's all together."""
    piece = []
    depth = 0
    for atom in atoms:
        piece.append(atom)
        if atom.startswith("("):
            depth += 1
        elif atom == ")":
            depth -= 1
        if depth == 0:
            yield piece
            piece = []
    if piece:
        raise UnsupportedPattern("".join(atoms))


def _has_assertion(piece: list[str]) -> bool:
    return any(atom in _ASSERTIONS for atom in piece)
