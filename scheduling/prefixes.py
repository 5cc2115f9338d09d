"""Computed prefixes that later requests can start from. Each is a sequence of the cache, sharing its cells."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .sequence_cache import SequenceCache

MAX_ENTRIES = 64


@dataclass(eq=False)
class Prefix:
    seq: int
    tokens: np.ndarray
    trimmed: bool = False  # whether only its last window is left


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


class PrefixIndex:
    def __init__(self, cache: SequenceCache, ids: Iterator[int]) -> None:
        self._cache = cache
        self._ids = ids
        self.entries: list[Prefix] = []  # least recently used first

    def add(self, seq: int, tokens: list[int]) -> None:
        """Remembers that the first rows of `seq` are `tokens`, if a request could go on from there."""
        if not tokens or self._cache.resumable_length(seq, len(tokens)) < len(tokens):
            return
        entry = Prefix(next(self._ids), np.array(tokens))
        self._cache.copy_prefix(seq, entry.seq, len(tokens))
        self.adopt(entry)

    def adopt(self, entry: Prefix) -> None:
        """Takes over a sequence that is already in the cache."""
        for twin in [old for old in self.entries if np.array_equal(old.tokens, entry.tokens)]:
            self.drop(twin)
        self.entries.append(entry)
        if len(self.entries) > MAX_ENTRIES:
            self.drop_oldest()

    def drop(self, entry: Prefix) -> None:
        self.entries.remove(entry)
        self._cache.seq_rm(entry.seq)

    def drop_oldest(self) -> None:
        self.drop(self.entries[0])

    def clear(self) -> None:
        while self.entries:
            self.drop_oldest()

    def shrink_windows(self, limit: int) -> None:
        """Frees sliding cells until at most `limit` are in use: first all but the last windows, then whole entries."""
        for entry in self.entries:
            if self._cache.window_cells <= limit:
                return
            if not entry.trimmed:
                self._cache.release_window(entry.seq, self._cache.rewind_slack)
                entry.trimmed = True
        while self._cache.window_cells > limit and self.entries:
            self.drop_oldest()
