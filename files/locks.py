"""File locks between processes. The system frees a lock when its holder dies, and releasing one deletes its file."""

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
    So a lock counts only if `path` names the same file before and after it was taken. Raises `Busy` if it is held.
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
                    before.close()  # Windows cannot delete an open file
                    with suppress(OSError):  # done while locked, so that it cannot delete a newcomer's file
                        path.unlink()


def _still_names(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False
