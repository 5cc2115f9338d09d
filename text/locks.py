"""Locks between processes. The system frees one when its holder dies, and no file stays once it is released."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_held: set[tuple[int, int, Path]] = set()  # process, thread and lock file


class Busy(Exception):
    """Another process or thread holds the lock."""


@contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[None]:
    """Holds the lock file `path`. A thread that holds it already passes."""
    claim = (os.getpid(), threading.get_ident(), path)
    if claim in _held:
        yield
        return
    with _acquired(path, wait):
        try:
            _held.add(claim)
            yield
        finally:
            _held.discard(claim)
            with suppress(OSError):  # before the release, so the name can only be this very file's
                path.unlink()


@contextmanager
def _acquired(path: Path, wait: bool) -> Iterator[None]:
    """The last holder may unlink the file between our opening and our locking it, and a newcomer then locks a new one.

    So a lock counts only if the name led to one and the same file before and after it was taken.
    """
    from filelock import FileLock, Timeout

    while True:
        with path.open("ab") as before:
            try:
                lock = FileLock(path).acquire(blocking=wait)
            except Timeout:
                raise Busy from None
            with lock:
                if _still_names(path, before.fileno()):
                    yield
                    return


def _still_names(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False
