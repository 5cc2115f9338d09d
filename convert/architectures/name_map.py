"""Translates tensor names between ours and a file's."""

import re
from collections.abc import Iterable, Mapping


class NameMap:
    """Maps a piece of our name to the file's: {"layers.#.mlp": "blocks.#.ffn"}, where # stands for a number.

    A piece matches only whole dot-separated parts. Only the first piece that matches is replaced.
    """

    def __init__(self, pairs: Mapping[str, str] | None = None) -> None:
        self._pairs = list((pairs or {}).items())

    def theirs(self, name: str) -> str:
        return _translated(name, self._pairs)

    def ours(self, name: str) -> str:
        return _translated(name, ((theirs, ours) for ours, theirs in self._pairs))


def _translated(name: str, pairs: Iterable[tuple[str, str]]) -> str:
    for old, new in pairs:
        pattern = r"(\d+)".join(map(re.escape, old.split("#")))
        found = re.search(rf"(?<![^.]){pattern}(?![^.])", name)
        if found:
            return name[: found.start()] + new.replace("#", "{}").format(*found.groups()) + name[found.end() :]
    return name
