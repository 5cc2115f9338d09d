"""Translates tensor names between ours and a file's."""

import re
from collections.abc import Iterable, Mapping


class NameMap:
    """Each pair is a run of a name's parts, in ours and in theirs. # stands for a number. The first to fit counts."""

    def __init__(self, pairs: Mapping[str, str] | None = None) -> None:
        self._pairs = list((pairs or {}).items())

    def theirs(self, name: str) -> str:
        return _respelled(name, self._pairs)

    def ours(self, name: str) -> str:
        return _respelled(name, (pair[::-1] for pair in self._pairs))


def _respelled(name: str, pairs: Iterable[tuple[str, str]]) -> str:
    for old, new in pairs:
        pattern = r"(\d+)".join(map(re.escape, old.split("#")))
        if found := re.search(rf"(?<![^.]){pattern}(?![^.])", name):
            return name[: found.start()] + new.replace("#", "{}").format(*found.groups()) + name[found.end() :]
    return name
