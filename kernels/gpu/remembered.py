"""Choices that were made by timing this machine. Each is a small file in the user's cache folder."""

import hashlib
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gemma3n")


def remembered(circumstances: object, choices: Collection[str], choose: Callable[[], str]) -> str:
    """What `choose` gave the first time that the `repr` of the circumstances was this one."""
    folder = cache_folder() / "tuning"
    path = folder / hashlib.sha256(repr((circumstances, sorted(choices))).encode()).hexdigest()[:24]
    with suppress(OSError, ValueError):
        if (choice := path.read_text().removesuffix("\n")) in choices:
            return choice
    choice = choose()
    with suppress(OSError):  # a read-only home costs only the timing, at each start
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{choice}\n")
    return choice
