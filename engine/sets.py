"""Keeps the items of a set in a tool call distinct, which no grammar can do.

A set is an array with `uniqueItems`, or the keys of an object that must have several.
"""

import json
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..errors import InvalidArgument
from ..text.tools.arguments import QUOTE_BYTE, Container
from ..text.tools.config import ToolConfig
from ..text.tools.reply import CallReader
from ..text.tools.schemas import alternatives_at, has_distinct_items

if TYPE_CHECKING:
    from llguidance import LLMatcher

Trie = dict[int, "Trie"]  # by byte; an empty one ends a repeated item
_COMMA = ord(",")
_LONGEST_CLOSING = 8  # bytes before the comma in a token such as "]},


class SortedVocabulary:
    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = pieces
        self._ids = sorted(range(len(pieces)), key=pieces.__getitem__)
        self._sorted = [pieces[token] for token in self._ids]

    def starting_with(self, prefix: bytes) -> list[int]:
        start = bisect_left(self._sorted, prefix)
        end = bisect_left(self._sorted, prefix + b"\xff\xff")  # no piece goes on with these bytes
        return self._ids[start:end]


class _Repeats:
    """The texts that would repeat an item of one set, each from the comma before it to the mark after it."""

    def __init__(self, is_array: bool, is_json: bool) -> None:
        self.trie: Trie = {}
        self._is_array = is_array
        self._is_json = is_json
        self._count = 0

    def update(self, items: list[bytes]) -> None:
        for item in items[self._count :]:
            self.trie = self.with_item(item)
        self._count = len(items)

    def with_item(self, item: bytes) -> Trie:
        """A trie that has this item too. It shares the branches that stay as they are."""
        root = dict(self.trie)
        separator = b", " if self._is_json else b","
        for spelling in self._spellings(item):
            node = root
            for byte in separator + spelling:
                node[byte] = dict(node.get(byte, {}))
                node = node[byte]
            node.update({mark: {} for mark in (b",]" if self._is_array else b":")})
        return root

    def _spellings(self, item: bytes) -> list[bytes]:
        if self._is_array:
            whole = item.removesuffix(b".0")
            return [whole, whole + b".0"] if whole.lstrip(b"-").isdigit() else [item]
        if self._is_json:
            return [json.dumps(item.decode(), ensure_ascii=False).encode()]
        return [item, QUOTE_BYTE + item + QUOTE_BYTE]


class SetGuard:
    """Forbids the tokens after which an item could only end as a repeat of an earlier one."""

    def __init__(
        self,
        tool_config: ToolConfig,
        vocabulary: SortedVocabulary,
        matcher: "LLMatcher",
        new_reader: Callable[[], CallReader],
    ) -> None:
        """matcher: for the same grammar, over a vocabulary of single bytes. It stays at the start."""
        self._tool_config = tool_config
        self._vocabulary = vocabulary
        self._start = matcher
        self._new_reader = new_reader
        self._matcher = matcher.deep_copy()
        self._reader = new_reader()
        self._sets: dict[Container, _Repeats | None] = {}  # for the open ones; None if repeats are allowed

    def copy(self) -> "SetGuard":
        """Another one, at the start."""
        return SetGuard(self._tool_config, self._vocabulary, self._start, self._new_reader)

    def consume(self, tokens: list[int]) -> None:
        for token in tokens:
            self._reader.push(token)
            self._matcher.consume_tokens(list(self._vocabulary.pieces[token]))

    def restrict(self, allowed: np.ndarray) -> None:
        """allowed: bool [vocabulary], which is changed in place."""
        arguments = self._reader.arguments
        if arguments is None:
            return
        for container, repeats in self._open_sets(arguments.containers):
            begun = bytes(arguments.written[container.item_start :])  # from the bracket or the comma
            allowed[list(self._repeating_tokens(repeats, begun))] = False
            if container.is_array:
                allowed[self._exhausted_commas(repeats, begun)] = False
            if not allowed.any():
                raise InvalidArgument(
                    f"a set in the call of {self._reader.name} needs another item, but its schema allows no new one"
                )

    def _open_sets(self, containers: list[Container]) -> list[tuple[Container, _Repeats]]:
        known = self._sets
        self._sets = {}
        sets = []
        for depth, container in enumerate(containers):
            repeats = known[container] if container in known else self._new_repeats(container, containers[:depth])
            self._sets[container] = repeats
            if repeats:
                repeats.update(container.items)
                sets.append((container, repeats))
        return sets

    def _repeating_tokens(self, repeats: _Repeats, begun: bytes) -> Iterator[int]:
        node = repeats.trie
        for byte in begun:
            if byte not in node:
                return
            node = node[byte]
        yield from self._dead_ends(node, b"")

    def _exhausted_commas(self, repeats: _Repeats, begun: bytes) -> list[int]:
        """The tokens that end the current item and ask for another, if the current one is the last that is new."""
        forced = b""
        following = self._next_bytes()
        while len(following) == 1 and _COMMA not in following and len(forced) < _LONGEST_CLOSING:
            forced += bytes(following)
            self._matcher.consume_token(forced[-1])
            following = self._next_bytes()
        is_exhausted = False
        if _COMMA in following and ord(" ") not in following:  # where a space may follow, the comma is in a string
            self._matcher.consume_token(_COMMA)
            is_exhausted = self._must_repeat(repeats.with_item((begun[1:] + forced).lstrip(b" "))[_COMMA])
            self._matcher.rollback(1)
        self._matcher.rollback(len(forced))
        return self._vocabulary.starting_with(forced + b",") if is_exhausted else []

    def _new_repeats(self, container: Container, parents: list[Container]) -> _Repeats | None:
        kind = "array" if container.is_array else "object"
        choices = alternatives_at(self._tool_config.parameters(self._reader.name), [parent.step for parent in parents])
        fitting = [choice for choice in choices if choice["type"] == kind]
        if fitting and all(map(has_distinct_items, fitting)):
            return _Repeats(container.is_array, is_json=self._tool_config.syntax.quote is None)
        return None

    def _dead_ends(self, node: Trie, text: bytes) -> Iterator[int]:
        """The tokens that begin with `text` and leave only repeats. The matcher has consumed `text`."""
        tokens = self._vocabulary.starting_with(text) if text else None
        if tokens == []:
            return
        if self._must_repeat(node):
            yield from tokens or range(len(self._vocabulary.pieces))
            return
        for byte in self._next_bytes() & node.keys():
            self._matcher.consume_token(byte)
            yield from self._dead_ends(node[byte], text + bytes([byte]))
            self._matcher.rollback(1)

    def _must_repeat(self, node: Trie) -> bool:
        """Whether every text that the grammar allows from here stays within the trie."""
        pending: list[tuple[bytes, Trie]] = [(b"", node)]
        while pending:
            text, node = pending.pop()
            if not node:
                continue
            self._matcher.consume_tokens(list(text))
            following = self._next_bytes()
            self._matcher.rollback(len(text))
            if not following <= node.keys():
                return False
            pending += [(text + bytes([byte]), node[byte]) for byte in following]
        return True

    def _next_bytes(self) -> set[int]:
        return set(np.flatnonzero(np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)).tolist())
