"""Locks between processes. The system frees one when its holder dies, and no file stays once it is released."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class Busy(Exception):
    """The lock is held already."""


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds the lock file `path`.

    The last holder may unlink the file between our opening and our locking it, and a newcomer then locks a new one.
    So a lock counts only if the name led to one and the same file before and after it was taken.
    """
    from filelock import FileLock, Timeout

    while True:
        with path.open("ab") as before:
            try:
                lock = FileLock(path).acquire(blocking=False)
            except Timeout:
                raise Busy from None
            with lock:
                if not _still_names(path, before.fileno()):
                    continue
                try:
                    yield
                    return
                finally:
                    before.close()  # Windows removes no file that is open
                    with suppress(OSError):  # before the release, so the name can only be this very file's
                        path.unlink()


def _still_names(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False
