"""The tuning cache: choices that were made by timing this machine. Each is a small file in the user's cache folder."""

import hashlib
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gemma3n")


def cached_choice(key: object, choices: Collection[str], choose: Callable[[], str]) -> str:
    """What `choose` returned the first time that it was asked about these choices and a key with this `repr`."""
    folder = cache_folder() / "tuning"
    digest = hashlib.sha256(repr((key, sorted(choices))).encode()).hexdigest()
    path = folder / digest[:24]
    with suppress(OSError, ValueError):  # a missing or damaged file
        choice = path.read_text().removesuffix("\n")
        if choice in choices:
            return choice
    choice = choose()
    with suppress(OSError):  # with a read-only home, the timing is repeated at each start
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{choice}\n")
    return choice
